//! The state of one stream: what has arrived, what waits to leave, and the credit for each.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::Bytes;
use smallvec::SmallVec;

use super::frame::{Header, Kind, MAX_DATA};
use crate::message::{Fault, Head, Part};
use crate::wire::Outbox;

/// What each direction of a stream may send before it is given credit.
pub const FIRST_WINDOW: u32 = 128 * 1024;
/// What a stream whose reader keeps up may grow to, while its link can spare that.
const FULL_WINDOW: u32 = 1024 * 1024;
const MAX_INTERIM_HEADS: usize = 16;

pub type Violation = &'static str;

pub struct StreamState {
    inbox: SmallVec<[Part; 2]>,
    /// Data that follows the inbox. Small frames share it, so that they cost no more than their bytes.
    arriving: Vec<u8>,
    pub receiving: Phase,
    receive_credit: u32,
    /// Bytes that the reader has taken and the peer has not been credited for.
    taken: u32,
    window: u32,
    hung_up: bool,

    pub waiting: VecDeque<Outgoing>,
    pub send_credit: u32,
    pub sent_last: bool,
    /// Whether the peer knows of the stream.
    pub is_announced: bool,
    pub is_in_line: bool,

    pub asks_for_tunnel: bool,
    pub fault: Option<Fault>,
    pub waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Head,
    Body,
    Done,
}

pub enum Outgoing {
    Frame(Vec<u8>),
    Data { bytes: Bytes, last: bool },
}

impl StreamState {
    pub fn new(receiving: Phase, is_announced: bool) -> Self {
        Self {
            inbox: SmallVec::new(),
            arriving: Vec::new(),
            receiving,
            receive_credit: FIRST_WINDOW,
            taken: 0,
            window: FIRST_WINDOW,
            hung_up: false,
            waiting: VecDeque::new(),
            send_credit: FIRST_WINDOW,
            sent_last: false,
            is_announced,
            is_in_line: false,
            asks_for_tunnel: false,
            fault: None,
            waker: None,
        }
    }

    pub fn receive_response(&mut self, head: Head) -> Result<(), Violation> {
        if self.receiving != Phase::Head {
            return Err("a head out of order");
        }
        if head.opens_tunnel() {
            if !self.asks_for_tunnel {
                return Err("a tunnel that nobody asked for");
            }
            self.sent_last = false;
        }
        if !head.is_interim() {
            self.receiving = if head.is_whole_message() { Phase::Done } else { Phase::Body };
        } else if self.inbox.len() >= MAX_INTERIM_HEADS {
            return Ok(());
        }
        self.inbox.push(Part::Head(head));
        Ok(())
    }

    pub fn begin_data(&mut self, length: usize) -> Result<(), Violation> {
        if self.receiving != Phase::Body {
            return Err("data outside a body");
        }
        self.receive_credit = self.receive_credit.checked_sub(length as u32).ok_or("data beyond its credit")?;
        if self.arriving.len() >= 4096 && self.arriving.capacity() - self.arriving.len() < length {
            self.seal(false);
        }
        Ok(())
    }

    /// `left` more bytes of the frame will follow.
    pub fn receive_data(&mut self, bytes: &[u8], left: usize, last: bool) {
        self.arriving.reserve(bytes.len() + left);
        self.arriving.extend_from_slice(bytes);
        if left == 0 && last {
            self.seal(true);
            self.receiving = Phase::Done;
        }
    }

    pub fn receive_ending(&mut self, part: Part) -> Result<(), Violation> {
        match (&part, self.receiving) {
            (Part::Trailers(_), Phase::Body) => self.receiving = Phase::Done,
            (Part::Hangup, Phase::Done) if !self.hung_up => self.hung_up = true,
            // It crossed the 101 that reopened the stream, and the tunnel's own end will follow.
            (Part::Hangup, Phase::Body) if self.asks_for_tunnel => return Ok(()),
            _ => return Err("the end of a message out of order"),
        }
        if !self.arriving.is_empty() {
            self.seal(false);
        }
        self.inbox.push(part);
        Ok(())
    }

    fn seal(&mut self, last: bool) {
        self.inbox.push(Part::Data { bytes: std::mem::take(&mut self.arriving).into(), last });
    }

    pub fn take_part(&mut self) -> Option<Part> {
        if self.inbox.is_empty() && !self.arriving.is_empty() {
            self.seal(false);
        }
        let part = (!self.inbox.is_empty()).then(|| self.inbox.remove(0))?;
        if let Part::Data { bytes, .. } = &part {
            self.taken += bytes.len() as u32;
        }
        Some(part)
    }

    /// The credit that is now due to the peer. Growth of the window comes out of `spare`.
    pub fn take_credit(&mut self, spare: &mut u32) -> Option<u32> {
        if self.taken < self.window / 2 || self.receiving != Phase::Body || self.fault.is_some() {
            return None;
        }
        let growth = (FULL_WINDOW - self.window).min(*spare / 4);
        *spare -= growth;
        self.window += growth;
        let credit = std::mem::take(&mut self.taken) + growth;
        self.receive_credit += credit;
        Some(credit)
    }

    pub fn growth(&self) -> u32 {
        self.window - FIRST_WINDOW
    }

    /// Writes one frame of `bytes`, as far as credit allows. Returns whether that was all of them.
    pub fn write_data(credit: &mut u32, stream: u32, bytes: &mut Bytes, last: bool, out: &mut Outbox) -> bool {
        let length = bytes.len().min(*credit as usize).min(MAX_DATA);
        let is_all = length == bytes.len();
        if length > 0 || is_all {
            *credit -= length as u32;
            out.tail().extend_from_slice(&Header { kind: Kind::Data, last: last && is_all, stream, length }.to_bytes());
            out.push(if is_all { std::mem::take(bytes) } else { bytes.split_to(length) });
        }
        is_all
    }

    /// Writes the first waiting frame.
    pub fn write_next(&mut self, id: u32, out: &mut Outbox) {
        let is_written = match self.waiting.front_mut() {
            Some(Outgoing::Data { bytes, last }) => Self::write_data(&mut self.send_credit, id, bytes, *last, out),
            Some(Outgoing::Frame(frame)) => {
                out.push(std::mem::take(frame).into());
                self.is_announced = true;
                true
            }
            None => false,
        };
        if is_written {
            self.waiting.pop_front();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.sent_last && self.waiting.is_empty() && self.receiving == Phase::Done
    }

    pub fn can_write(&self) -> bool {
        match self.waiting.front() {
            Some(Outgoing::Data { bytes, .. }) => self.send_credit > 0 || bytes.is_empty(),
            next => next.is_some(),
        }
    }

    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.waiting.clear();
        self.wake();
    }

    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn poll_fault(&mut self, waker: &Waker) -> Poll<Fault> {
        self.wait(waker);
        self.fault.clone().map_or(Poll::Pending, Poll::Ready)
    }

    pub fn wait(&mut self, waker: &Waker) {
        if !self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            self.waker = Some(waker.clone());
        }
    }
}
