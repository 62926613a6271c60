//! The sending half of a link session: encodes message parts (heads, body data and trailers) as frames for the peer
//! proxy.
//!
//! A frame goes straight to the session's `output` while that has room. Otherwise it waits on its stream, and the
//! streams are served round-robin. Body data also waits for flow-control credit from the peer.

use std::task::{Poll, Waker};

use super::{Event, Opening, Session, StreamId};
use crate::message::{Head, Part, ProxyError, Reason, detached};
use crate::transport::Receipt;
use crate::transport::flow::BulkConnection;
use crate::transport::http1::head;
use crate::transport::link::frame::{self, Kind};
use crate::transport::link::stream::{Outgoing, ReceiveState};

/// The limit on unwritten output moves between these: large batches on a fast path, and short queues on a slow one.
pub(super) const MAX_OUTPUT_LIMIT: usize = 256 * 1024;
const MIN_OUTPUT_LIMIT: usize = 16 * 1024;

impl Session {
    /// Queues a head. `opening` is used only for a request.
    pub fn send_head(&mut self, id: StreamId, opening: Opening, head: &Head) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if head.is_request() {
            stream.asks_for_tunnel = head.asks_for_tunnel();
        } else if !head.is_interim() {
            stream.is_answered = true;
            if head.opens_tunnel() {
                stream.receiving = ReceiveState::Body;
            }
        }
        let kind = match head.is_request() {
            true if opening.is_resend && self.flow.peer_adjusts_windows => Kind::Resend,
            true => Kind::Open,
            false => Kind::Head,
        };
        self.send_frame(id, kind, head.is_whole_message(), |out| {
            if head.is_request() {
                out.extend_from_slice(&opening.port.to_be_bytes());
            }
            if !head.is_tcp() {
                head::write(head, &[], out);
            }
        });
    }

    /// Queues a part. It is dropped if the stream has failed or been released.
    pub fn send(&mut self, id: StreamId, part: Part) {
        let (mut bytes, last) = match part {
            Part::Data { bytes, last } => (bytes, last),
            Part::Head(head) => return self.send_head(id, Opening::default(), &head),
            Part::Hangup => return self.send_frame(id, Kind::Hangup, true, |_| ()),
            Part::Trailers(trailers) => {
                return self.send_frame(id, Kind::Trailers, true, |out| {
                    trailers.write_lines(out);
                    out.extend_from_slice(b"\r\n");
                });
            }
        };
        let has_room = self.has_room();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.error.is_none()) else { return };
        self.liveness.record_use();
        stream.sent_last = last;
        let skips_queue = has_room && stream.waiting.is_empty();
        if BulkConnection::is_large(bytes.len()) && self.bulk_detector.record(&mut stream.bulk, bytes.len(), self.now) {
            self.events.push_back(Event::StateChanged);
        }
        if !(skips_queue && stream.write_data(id, self.flow.send, &mut bytes, last, &mut self.output)) {
            stream.waiting.push_back(Outgoing::Data { bytes: detached(bytes, last), last });
            self.enqueue(id);
            self.drain_send_queue();
        }
    }

    /// Queues a frame that needs no credit, whose payload `fill` writes. Resets the stream if the payload is too large.
    fn send_frame(&mut self, id: StreamId, kind: Kind, last: bool, fill: impl FnOnce(&mut Vec<u8>)) {
        let has_room = self.has_room();
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.error.is_none()) else { return };
        self.liveness.record_use();
        stream.sent_last = last;
        let skips_queue = has_room && stream.waiting.is_empty();
        let mut later = Vec::new();
        if !frame::write(if skips_queue { self.output.tail() } else { &mut later }, kind, last, id, fill) {
            let reason =
                if matches!(kind, Kind::Open | Kind::Resend) { Reason::HeadTooLarge } else { Reason::BadResponse };
            self.reset(id, &reason.because("too many bytes of headers for the link"));
        } else if skips_queue {
            stream.is_known_to_peer = true;
        } else {
            stream.waiting.push_back(Outgoing::Frame(later));
            self.enqueue(id);
        }
    }

    /// Ready when all that the stream has queued is in the session's `output`, or the stream has failed.
    pub fn poll_sent(&mut self, id: StreamId, waker: &Waker) -> Poll<Result<(), ProxyError>> {
        let Some(stream) = self.streams.get_mut(&id) else { return Poll::Ready(Ok(())) };
        match &stream.error {
            Some(error) => Poll::Ready(Err(error.clone())),
            None if stream.waiting.is_empty() => Poll::Ready(Ok(())),
            None => {
                stream.wait(waker);
                Poll::Pending
            }
        }
    }

    /// Whether the callee has confirmed that its application is reading this stream's request.
    pub fn receipt(&self, id: StreamId) -> Receipt {
        match self.streams.get(&id) {
            Some(stream) if stream.is_confirmed && stream.error.is_none() => Receipt::Confirmed,
            _ if self.flow.peer_adjusts_windows => Receipt::Awaited,
            _ => Receipt::Unknown,
        }
    }

    /// Adapts the output limit to whether the socket took all output at once.
    pub(crate) fn record_write(&mut self, took_all: bool) {
        let limit = if took_all { self.output_limit * 2 } else { self.output_limit / 2 };
        self.output_limit = limit.clamp(MIN_OUTPUT_LIMIT, MAX_OUTPUT_LIMIT);
    }

    /// Fails the stream, and sends a Reset frame if the peer knows of the stream.
    pub fn reset(&mut self, id: StreamId, error: &ProxyError) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.error.is_none()) else { return };
        stream.fail(error.clone());
        if stream.is_known_to_peer {
            self.write_reset(id, error);
        }
    }

    /// Writes one frame for each queued stream in turn, while the output has room. Returns whether it wrote anything.
    pub fn drain_send_queue(&mut self) -> bool {
        self.requeue_unblocked_streams();
        let before = self.output.len();
        while self.output.len() < self.output_limit
            && let Some(id) = self.send_queue.pop_front()
        {
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            stream.is_queued = false;
            let queued = self.output.len();
            stream.write_next(id, self.flow.send, &mut self.output);
            let written = self.output.len() - queued;
            if BulkConnection::is_large(written) && self.bulk_detector.record(&mut stream.bulk, written, self.now) {
                self.events.push_back(Event::StateChanged);
            }
            if stream.waiting.is_empty() { stream.wake() } else { self.enqueue(id) }
        }
        self.output.len() > before
    }

    /// Adds the stream to the send queue, if it has a frame that it may send.
    pub(super) fn enqueue(&mut self, id: StreamId) {
        let stream = self.streams.get_mut(&id);
        if let Some(stream) = stream.filter(|stream| !stream.is_queued && stream.can_write(self.flow.send)) {
            stream.is_queued = true;
            self.send_queue.push_back(id);
        }
    }

    /// Whether a frame may bypass the send queue: no stream is queued, and the output is below its limit.
    fn has_room(&self) -> bool {
        self.send_queue.is_empty() && self.output.len() < self.output_limit
    }
}
