//! Tells a dead peer from a slow application: a sidecar answers pings whatever its application does.
//!
//! It counts ticks and not time, so that a stall of our own process is never blamed on the peer.

use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(250);
const PING_AFTER: u32 = 1;
/// Out of rotation within 2 s of the last byte.
const SILENT_AFTER: u32 = 6;
/// Long enough to sit out a stall of 3 s, and short enough to answer every caller within 5 s.
const DEAD_AFTER: u32 = 17;
/// An unused link stops pinging, so that an idle proxy does nothing at all.
const COLD_AFTER: u32 = 40;

#[derive(Default)]
pub struct Liveness {
    heard: bool,
    used: bool,
    silent_ticks: u32,
    unused_ticks: u32,
    is_warm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Ping,
    Silent,
    Dead,
}

impl Liveness {
    /// Returns whether this ends a doubt about the peer.
    pub fn hear(&mut self) -> bool {
        let was_in_doubt = !self.is_vouched_for();
        (self.heard, self.is_warm, self.silent_ticks) = (true, true, 0);
        was_in_doubt
    }

    pub fn note_use(&mut self) {
        self.used = true;
    }

    /// Whether the peer has been heard lately enough to be given a request.
    pub fn is_vouched_for(&self) -> bool {
        self.is_warm && !self.is_silent()
    }

    pub fn is_silent(&self) -> bool {
        self.silent_ticks >= SILENT_AFTER
    }

    pub fn needs_ticks(&self) -> bool {
        self.is_warm || self.used || self.silent_ticks > 0
    }

    pub fn tick(&mut self) -> Verdict {
        self.unused_ticks = if std::mem::take(&mut self.used) { 0 } else { self.unused_ticks.saturating_add(1) };
        if std::mem::take(&mut self.heard) {
            self.is_warm = self.unused_ticks < COLD_AFTER;
            return Verdict::Wait;
        }
        self.silent_ticks += 1;
        match self.silent_ticks {
            PING_AFTER => Verdict::Ping,
            SILENT_AFTER => Verdict::Silent,
            DEAD_AFTER.. => Verdict::Dead,
            _ => Verdict::Wait,
        }
    }
}
