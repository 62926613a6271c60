//! Keeps the body of a request for as long as it may have to be sent again, and the buffer budget allows.
//!
//! The buffer budget is the process-wide limit on buffered bodies (`--buffer-budget`). The first `MIN_WINDOW` bytes of
//! a body are exempt from it, so a small request can be resent however full the budget is.

use crate::message::{Part, detached};
use crate::transport::Receipt;
use crate::transport::flow::{self, MIN_WINDOW, Reservation, ReservedFor};

/// The largest body that is kept. It exceeds what a link accepts before the callee reaches its application, so a
/// request refused by then can always be resent. A larger body streams through, without retries or mirrors.
const MAX_BYTES: usize = 1 << 20;

/// A callback for the end of the request body. It gets the whole body, or `None` if the body was discarded.
pub type OnComplete = Box<dyn FnOnce(Option<&[Part]>)>;

/// How long the body must be kept, which is as long as the request could be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeepUntil {
    /// Do not keep the body: the caller's sidecar has it, and does any resending.
    Never,
    /// Keep the body until an application may have seen the request.
    Delivered,
    /// Keep the body until the response begins.
    Answered,
}

/// The buffered request body, for retries and mirrors.
pub struct Replay {
    parts: Vec<Part>,
    bytes: usize,
    /// The size of the body when the budget last had room for it. A body that has outgrown this is kept only while the
    /// upstream's confirmation is awaited.
    allowed_bytes: usize,
    /// This body's share of the buffer budget.
    reserved: Reservation,
    /// Whether the body has been dropped. Later parts are then not kept either.
    is_discarded: bool,
    /// Whether the response has begun, after which only a mirror can need the body.
    is_answered: bool,
    keep_until: KeepUntil,
    /// Set while a mirror waits for the body.
    pub on_complete: Option<OnComplete>,
}

impl Replay {
    pub fn new() -> Self {
        Self {
            parts: Vec::new(),
            bytes: 0,
            allowed_bytes: 0,
            reserved: Reservation::new(ReservedFor::Copy),
            is_discarded: false,
            is_answered: false,
            keep_until: KeepUntil::Never,
            on_complete: None,
        }
    }

    pub(crate) fn keep_until(&mut self, until: KeepUntil) {
        self.keep_until = until;
    }

    /// Keeps a part that is being sent upstream. After the last part, passes the body to `on_complete`.
    pub fn record(&mut self, part: &Part) {
        self.bytes += part.size();
        if self.bytes > MAX_BYTES || (self.keep_until == KeepUntil::Never && self.on_complete.is_none()) {
            self.discard();
        }
        if !self.is_discarded {
            self.parts.push(match part.clone() {
                Part::Data { bytes, last } => Part::Data { bytes: detached(bytes, last), last },
                other => other,
            });
        }
        if let Some(on_complete) = self.on_complete.take_if(|_| part.is_last()) {
            on_complete((!self.is_discarded).then_some(&self.parts));
            if self.is_answered {
                self.discard();
            }
        }
    }

    /// Charges the body to the buffer budget, or discards it if it is no longer needed or the budget has no room.
    ///
    /// `receipt` asks the upstream connection whether it may still refuse the request:
    ///
    /// - `Awaited`: it may, and only a limited part of the body is sent until it confirms. That part is kept even if
    ///   the budget has no room.
    /// - `Unknown`: it may, until the response begins. The body is kept if there is room.
    /// - `Confirmed`: the application is reading the body. Only `KeepUntil::Answered` or a mirror still needs it.
    pub(crate) fn enforce_budget(&mut self, receipt: impl FnOnce() -> Receipt) {
        if self.is_discarded || self.bytes <= MIN_WINDOW {
            return;
        }
        let receipt = receipt();
        let is_needed =
            receipt != Receipt::Confirmed || self.keep_until == KeepUntil::Answered || self.on_complete.is_some();
        let beyond_minimum = self.bytes - MIN_WINDOW;
        if self.bytes > self.allowed_bytes
            && flow::usage().may_keep_for_resend(self.bytes, beyond_minimum - self.reserved.bytes())
        {
            self.allowed_bytes = self.bytes;
        }
        if is_needed && (self.bytes == self.allowed_bytes || receipt == Receipt::Awaited) {
            self.reserved.resize(beyond_minimum);
        } else {
            self.discard();
        }
    }

    pub(crate) fn response_began(&mut self) {
        self.is_answered = true;
        if self.on_complete.is_none() {
            self.discard();
        }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Whether all of the body that has been read so far is available for another attempt.
    pub(crate) fn is_intact(&self) -> bool {
        !self.is_discarded && self.keep_until != KeepUntil::Never
    }

    fn discard(&mut self) {
        self.parts = Vec::new();
        self.bytes = 0;
        self.is_discarded = true;
        self.reserved.resize(0);
    }
}
