//! One direction of an exchange: moves parts from a source to a sink, no faster than the sink takes them.
//!
//! A part is a head, a chunk of body, trailers or a half-close. `Relay` owns two pumps, one for each direction.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::message::{Part, ProxyError};
use crate::transport::Pipe;
use crate::transport::flow::{self, MIN_WINDOW, Reservation, ReservedFor};

/// The progress and backpressure state of one direction.
pub struct Pump {
    /// The last part has gone to the sink.
    pub is_done: bool,
    /// The sink holds parts that it has not written yet.
    pub is_unflushed: bool,
    /// The sink takes no more for now.
    pub is_blocked: bool,
    /// The source must not be read again: after a reset, a socket reports a clean end.
    has_source_failed: bool,
    /// The bytes moved so far, on which the batch size depends.
    moved: u64,
    /// When the sink stopped taking data, if it is blocked now.
    blocked_since: Option<Instant>,
    /// The total length of the earlier periods in which the sink was blocked.
    blocked_before: Duration,
    /// The buffer budget held for the last batch while the sink is blocked.
    reserved: Reservation,
}

/// Which side of a pump failed.
pub enum PumpError {
    Source(ProxyError),
    Sink(ProxyError),
}

impl Pump {
    pub fn new() -> Self {
        Self {
            is_done: false,
            is_unflushed: false,
            is_blocked: false,
            has_source_failed: false,
            moved: 0,
            blocked_since: None,
            blocked_before: Duration::ZERO,
            reserved: Reservation::new(ReservedFor::Flow),
        }
    }

    /// Whether the last part has been both sent to the sink and flushed.
    pub fn is_over(&self) -> bool {
        self.is_done && !self.is_unflushed
    }

    /// Resets the pump for a retry. The new sink has already been sent the replayed parts.
    pub(crate) fn start_over(&mut self) {
        self.is_unflushed = true;
        self.is_blocked = false;
        self.blocked_since = None;
        self.reserved.resize(0);
    }

    /// How long the sink has kept the source waiting, in all.
    pub(crate) fn time_blocked(&self) -> Duration {
        self.blocked_before + self.blocked_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Moves parts until the source or the sink would block, or `inspect` keeps one. With `reads_past_end`, the source is
    /// also read after its last part, to notice a half-close.
    pub(crate) fn run(
        &mut self,
        source: &mut dyn Pipe,
        sink: &mut dyn Pipe,
        cx: &mut Context,
        reads_past_end: bool,
        mut inspect: impl FnMut(Part) -> Option<Part>,
    ) -> Result<(), PumpError> {
        loop {
            let mut gathered = 0;
            let mut may_have_more = self.is_blocked;
            while !may_have_more
                && (reads_past_end || !self.is_done)
                && let Poll::Ready(part) = source.poll_recv(cx)
                && let Some(part) = inspect(part.map_err(|error| self.source_failed(error))?)
            {
                gathered += part.size();
                may_have_more = part.is_last() || self.is_full_batch(gathered);
                self.is_done = part.is_last();
                self.is_unflushed = true;
                sink.send(part);
            }
            self.moved += gathered as u64;
            if self.is_unflushed {
                self.is_blocked = sink.poll_flush(cx).map_err(PumpError::Sink)?.is_pending();
                self.is_unflushed = self.is_blocked;
                if self.is_blocked != self.blocked_since.is_some() {
                    self.record_blocking(gathered);
                }
            }
            if self.is_blocked || !may_have_more {
                return Ok(());
            }
        }
    }

    /// Passes on what a source sent before it was reset. Ready when there is no more, or the sink takes no more.
    pub(crate) fn poll_last_bytes(&mut self, source: &mut dyn Pipe, sink: &mut dyn Pipe, cx: &mut Context) -> Poll<()> {
        // Withhold the last part: the source was reset, and the sink must not see a clean end of stream.
        let only_data = |part: Part| (!part.is_last()).then_some(part);
        if !self.has_source_failed && matches!(self.run(source, sink, cx, false, only_data), Err(PumpError::Sink(_))) {
            return Poll::Ready(());
        }
        match self.is_blocked && !self.has_source_failed {
            true => Poll::Pending,
            false => sink.poll_flush(cx).map(drop),
        }
    }

    /// Records that the sink has blocked on a batch of `gathered` bytes, or has taken it at last.
    fn record_blocking(&mut self, gathered: usize) {
        self.blocked_before = self.time_blocked();
        self.blocked_since = self.is_blocked.then(Instant::now);
        self.reserved.resize(if self.is_blocked { gathered.saturating_sub(MIN_WINDOW) } else { 0 });
    }

    /// Whether to flush before reading more. `MIN_WINDOW` is what a stream may always buffer, outside the budget.
    fn is_full_batch(&self, gathered: usize) -> bool {
        gathered >= MIN_WINDOW && gathered >= flow::usage().read_size(self.moved)
    }

    fn source_failed(&mut self, error: ProxyError) -> PumpError {
        self.has_source_failed = true;
        PumpError::Source(error)
    }
}
