//! One end of a link, as a state machine: bytes in, parts and events out, and the reverse. No I/O and no clock.

mod receive;
mod send;

use std::collections::VecDeque;

use foldhash::HashMap;

use super::frame::{self, Header, Kind};
use super::liveness::{Liveness, Verdict};
use super::stream::{Phase, StreamState};
use crate::message::{Delivery, Fault, Head, Reason};
use crate::wire::Outbox;

/// What all streams of a link together may add to their windows.
const SPARE_WINDOW: u32 = 8 << 20;

pub type StreamId = u32;

/// Only the caller opens streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Caller,
    Callee { max_streams: usize },
}

pub struct Session {
    end: End,
    streams: HashMap<StreamId, StreamState>,
    newest: StreamId,
    spare_window: u32,
    pub output: Outbox,
    /// Streams with a frame that they may write, served in turn.
    line: VecDeque<StreamId>,
    /// The frame whose payload is arriving, with `length` counting down for data.
    frame: Option<Header>,
    partial: Vec<u8>,
    events: VecDeque<Event>,
    liveness: Liveness,
    notice: Notice,
    /// No stream is opened any more, and the link closes after its last.
    going_away: bool,
    closed: Option<Fault>,
}

#[derive(Debug)]
pub enum Event {
    /// `port` picks one of several applications behind the callee, and 0 its first.
    Opened {
        id: StreamId,
        port: u16,
        request: Result<Head, Fault>,
    },
    /// The peer's notice, its silence or its readiness for new streams has changed.
    Standing,
    Proof(Vec<u8>),
}

/// What a callee tells its callers about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notice {
    pub warning: bool,
    pub critical: bool,
    pub draining: bool,
}

impl Session {
    pub fn new(end: End) -> Self {
        Self {
            end,
            streams: HashMap::default(),
            newest: 0,
            spare_window: SPARE_WINDOW,
            output: Outbox::default(),
            line: VecDeque::new(),
            frame: None,
            partial: Vec::new(),
            events: VecDeque::new(),
            liveness: Liveness::default(),
            notice: Notice::default(),
            going_away: false,
            closed: None,
        }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The stream's head must be sent before another is opened.
    pub fn open(&mut self) -> StreamId {
        self.newest += 1;
        let mut stream = StreamState::new(Phase::Head, false);
        if !self.takes_streams() {
            stream.fail(Reason::RefusedStream.because("the link is closing"));
        }
        self.going_away |= self.newest >= StreamId::MAX / 2;
        self.streams.insert(self.newest, stream);
        self.newest
    }

    /// Forgets a stream, and cancels it if it is unfinished.
    pub fn release(&mut self, id: StreamId) {
        let Some(stream) = self.streams.remove(&id) else { return };
        self.spare_window += stream.growth();
        if !stream.is_finished() && stream.is_announced && stream.fault.is_none() {
            let reason = if self.end == End::Caller { Reason::CallerGone } else { Reason::UpstreamReset };
            self.write_reset(id, &reason.into());
        }
        if self.streams.is_empty() && self.streams.capacity() > 1024 {
            self.streams = HashMap::default();
        }
    }

    pub fn announce(&mut self, notice: Notice) {
        let flags = u8::from(notice.warning) | u8::from(notice.critical) << 1 | u8::from(notice.draining) << 2;
        self.write_control(Kind::Notice, 0, &[flags]);
    }

    pub fn send_proof(&mut self, proof: &[u8]) {
        self.write_control(Kind::Proof, 0, proof);
    }

    /// Asks for a sign of life.
    pub fn ping(&mut self) {
        self.liveness.note_use();
        self.write_control(Kind::Ping, 0, &[]);
    }

    /// Lets open streams finish and admits no more.
    pub fn go_away(&mut self) {
        if !std::mem::replace(&mut self.going_away, true) && self.end != End::Caller {
            self.write_control(Kind::GoAway, self.newest, &[]);
        }
    }

    /// Fails every stream. Those of which nothing has left are still safe to send elsewhere.
    pub fn close(&mut self, fault: Fault) {
        for stream in self.streams.values_mut().filter(|stream| !stream.is_finished()) {
            stream.fail(match self.end {
                End::Caller if stream.is_announced => fault.clone(),
                End::Caller => fault.clone().with_delivery(Delivery::Unseen),
                End::Callee { .. } => Reason::CallerGone.because(&fault),
            });
        }
        self.closed.get_or_insert(fault);
    }

    pub fn needs_ticks(&self) -> bool {
        self.end == End::Caller && self.liveness.needs_ticks()
    }

    pub fn tick(&mut self) {
        match self.liveness.tick() {
            Verdict::Wait => {}
            Verdict::Ping => self.write_control(Kind::Ping, 0, &[]),
            Verdict::Silent => self.events.push_back(Event::Standing),
            Verdict::Dead => self.close(Reason::PeerSilent.into()),
        }
    }

    pub fn takes_streams(&self) -> bool {
        !self.going_away && self.closed.is_none()
    }

    pub fn is_vouched_for(&self) -> bool {
        self.liveness.is_vouched_for()
    }

    pub fn is_silent(&self) -> bool {
        self.liveness.is_silent()
    }

    pub fn notice(&self) -> Notice {
        self.notice
    }

    pub fn closed(&self) -> Option<&Fault> {
        self.closed.as_ref()
    }

    /// Whether a graceful end has been reached.
    pub fn is_finished(&self) -> bool {
        self.going_away && self.streams.is_empty()
    }

    fn write_reset(&mut self, id: StreamId, fault: &Fault) {
        frame::write(self.output.tail(), Kind::Reset, false, id, |out| frame::write_fault(fault, out));
    }

    fn write_control(&mut self, kind: Kind, id: StreamId, payload: &[u8]) {
        frame::write(self.output.tail(), kind, false, id, |out| out.extend_from_slice(payload));
    }
}
