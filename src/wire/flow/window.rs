//! The receive window of a connection's streams: large enough for the path, and no larger than the budget allows.
//!
//! All streams of a connection share one size, as with HTTP/2's `SETTINGS_INITIAL_WINDOW_SIZE`. A new stream therefore
//! starts at full speed, and a smaller size takes unused credit back from every stream at once.

use std::time::Duration;

use super::Usage;

/// The size while the path needs no more and the budget is not short.
pub const DEFAULT_WINDOW: usize = 256 * 1024;
pub const MAX_WINDOW: usize = 16 << 20;
/// The window is this many times the bandwidth-delay product, which leaves room for growth and for retransmissions.
const HEADROOM: usize = 3;
/// Stands in for the round-trip time until that has been measured.
const ASSUMED_ROUND_TRIP: Duration = Duration::from_millis(1);
/// A window that the traffic has not needed for this long shrinks.
const SHRINK_AFTER: Duration = Duration::from_secs(5);
/// After shrinking, a window stays for this long, so that the peer is not flooded with changes.
const REGROW_AFTER: Duration = Duration::from_millis(100);

pub struct ReceiveWindow {
    size: usize,
    shrunk_at: Option<Duration>,
    round_trip: Option<Duration>,
    /// What has arrived within the present round trip, and when that began.
    sample_bytes: usize,
    sample_began: Duration,
    /// The window that the traffic needs, and when it last needed about that much.
    demand: usize,
    demand_seen_at: Duration,
}

impl ReceiveWindow {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            shrunk_at: None,
            round_trip: None,
            sample_bytes: 0,
            sample_began: Duration::ZERO,
            demand: 0,
            demand_seen_at: Duration::ZERO,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The shortest round-trip time that has been measured.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    pub fn record_round_trip(&mut self, measured: Duration) {
        self.round_trip = Some(self.round_trip.map_or(measured, |shortest| shortest.min(measured)));
    }

    pub fn record_arrival(&mut self, bytes: usize, now: Duration) {
        if now.saturating_sub(self.sample_began) > self.round_trip.unwrap_or(ASSUMED_ROUND_TRIP) {
            self.sample_bytes = 0;
            self.sample_began = now;
        }
        self.sample_bytes = self.sample_bytes.saturating_add(bytes);
        let needed = self.sample_bytes.saturating_mul(HEADROOM).min(MAX_WINDOW);
        let demand = self.demand(now);
        if needed >= demand / 2 {
            self.demand = demand.max(needed);
            self.demand_seen_at = now;
        }
    }

    /// The window that recent traffic needs to fill the path, whatever the budget.
    pub fn demand(&self, now: Duration) -> usize {
        if now.saturating_sub(self.demand_seen_at) < SHRINK_AFTER { self.demand } else { 0 }
    }

    /// Sets the size anew and returns it. `usage` leaves out what this connection has reserved for its window.
    pub fn adjust(&mut self, now: Duration, usage: &Usage, stalled_streams: usize) -> usize {
        let for_path = self.demand(now).min(usage.growth_limit()).max(DEFAULT_WINDOW);
        let wanted = for_path.min(usage.window_limit(stalled_streams));
        // Small differences are not worth a frame, except to come to rest at the default.
        if wanted == self.size || (wanted.abs_diff(self.size) <= self.size / 4 && wanted != DEFAULT_WINDOW) {
            return self.size;
        }
        if wanted < self.size {
            self.shrunk_at = Some(now);
            self.size = wanted;
        } else if self.shrunk_at.is_none_or(|shrunk_at| now >= shrunk_at + REGROW_AFTER) {
            self.size = wanted;
        }
        self.size
    }
}
