//! From the parts of streams to frames, fairly and within credit.

use std::task::{Poll, Waker};

use super::{Session, StreamId};
use crate::message::{Fault, Head, Part, Reason};
use crate::wire::http1::head;
use crate::wire::link::frame::{self, Kind};
use crate::wire::link::stream::{Outgoing, Phase, StreamState};

/// Beyond this much unwritten output, streams wait in line. It is also all that a small request can be stuck behind.
const FULL_OUTPUT: usize = 256 * 1024;

impl Session {
    pub fn send_head(&mut self, id: StreamId, port: u16, head: &Head) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if head.is_request() {
            stream.asks_for_tunnel = head.asks_for_tunnel();
        } else if head.opens_tunnel() {
            stream.receiving = Phase::Body;
        }
        let kind = if head.is_request() { Kind::Open } else { Kind::Head };
        self.send_frame(id, kind, head.is_whole_message(), |out| {
            if head.is_request() {
                out.extend_from_slice(&port.to_be_bytes());
            }
            if !head.is_tcp() {
                head::write(head, &[], out);
            }
        });
    }

    pub fn send(&mut self, id: StreamId, part: Part) {
        let (mut bytes, last) = match part {
            Part::Data { bytes, last } => (bytes, last),
            Part::Head(head) => return self.send_head(id, 0, &head),
            Part::Hangup => return self.send_frame(id, Kind::Hangup, true, |_| ()),
            Part::Trailers(trailers) => {
                return self.send_frame(id, Kind::Trailers, true, |out| {
                    trailers.write_lines(out);
                    out.extend_from_slice(b"\r\n");
                });
            }
        };
        let has_room = self.has_room();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.fault.is_none()) else { return };
        self.liveness.note_use();
        stream.sent_last = last;
        let goes_first = has_room && stream.waiting.is_empty();
        if !(goes_first && StreamState::write_data(&mut stream.send_credit, id, &mut bytes, last, &mut self.output)) {
            stream.waiting.push_back(Outgoing::Data { bytes, last });
            self.join_line(id);
            self.serve_line();
        }
    }

    fn send_frame(&mut self, id: StreamId, kind: Kind, last: bool, fill: impl FnOnce(&mut Vec<u8>)) {
        let has_room = self.has_room();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.fault.is_none()) else { return };
        self.liveness.note_use();
        stream.sent_last = last;
        let (goes_first, mut later) = (has_room && stream.waiting.is_empty(), Vec::new());
        if !frame::write(if goes_first { self.output.tail() } else { &mut later }, kind, last, id, fill) {
            let reason = if kind == Kind::Open { Reason::HeadTooLarge } else { Reason::BadResponse };
            self.reset(id, &reason.because("too many bytes of headers for the link"));
        } else if goes_first {
            stream.is_announced = true;
        } else {
            stream.waiting.push_back(Outgoing::Frame(later));
            self.join_line(id);
        }
    }

    /// Ready when the stream has nothing waiting.
    pub fn poll_sent(&mut self, id: StreamId, waker: &Waker) -> Poll<Result<(), Fault>> {
        let Some(stream) = self.streams.get_mut(&id) else { return Poll::Ready(Ok(())) };
        match &stream.fault {
            Some(fault) => Poll::Ready(Err(fault.clone())),
            None if stream.waiting.is_empty() => Poll::Ready(Ok(())),
            None => {
                stream.wait(waker);
                Poll::Pending
            }
        }
    }

    pub fn reset(&mut self, id: StreamId, fault: &Fault) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.fault.is_none()) else { return };
        stream.fail(fault.clone());
        if stream.is_announced {
            self.write_reset(id, fault);
        }
    }

    /// Gives each stream in line one frame in turn, while there is room. Returns whether it wrote anything.
    pub fn serve_line(&mut self) -> bool {
        let before = self.output.len();
        while self.output.len() < FULL_OUTPUT
            && let Some(id) = self.line.pop_front()
        {
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            stream.is_in_line = false;
            stream.write_next(id, &mut self.output);
            if stream.waiting.is_empty() { stream.wake() } else { self.join_line(id) }
        }
        self.output.len() > before
    }

    pub(super) fn join_line(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| !stream.is_in_line && stream.can_write()) {
            stream.is_in_line = true;
            self.line.push_back(id);
        }
    }

    fn has_room(&self) -> bool {
        self.line.is_empty() && self.output.len() < FULL_OUTPUT
    }
}
