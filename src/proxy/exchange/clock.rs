//! The timeouts of one exchange. One without any never touches a timer.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::message::{Fault, Reason};
use crate::routing::Timeouts;

/// After one side has shut its direction, this much silence means that the pair was abandoned.
const HALF_CLOSED_SILENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Clock {
    timeouts: Timeouts,
    request_deadline: Option<Instant>,
    idle_deadline: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Clock {
    pub fn new(timeouts: Timeouts) -> Self {
        Self { timeouts, ..Self::default() }
    }

    pub fn request_ended(&mut self) {
        if let Some(timeout) = self.timeouts.request.take() {
            self.request_deadline = Instant::now().checked_add(timeout);
        }
    }

    pub fn tunnel_opened(&mut self) {
        (self.timeouts.request, self.request_deadline) = (None, None);
    }

    pub fn half_closed(&mut self) {
        self.timeouts.idle.get_or_insert(HALF_CLOSED_SILENCE);
    }

    pub fn data_moved(&mut self) {
        self.idle_deadline = None;
    }

    pub fn poll_expired(&mut self, cx: &mut Context) -> Poll<Fault> {
        if let (Some(idle), None) = (self.timeouts.idle, self.idle_deadline) {
            self.idle_deadline = Instant::now().checked_add(idle);
        }
        let Some(deadline) = self.request_deadline.into_iter().chain(self.idle_deadline).min() else {
            return Poll::Pending;
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(cx));
        Poll::Ready(
            if self.request_deadline == Some(deadline) { Reason::RequestTimeout } else { Reason::IdleTimeout }.into(),
        )
    }
}
