//! One HTTP/2 stream, as client or server. It implements [`Pipe`], the protocol-independent interface through which the
//! proxy relays an exchange.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};

use super::client::Shared;
use super::coalesce::OpenStream;
use super::convert;
use super::flow_control::StreamTotals;
use crate::message::{Delivery, Head, Length, Part, ProxyError, Reason, detached};
use crate::transport::Pipe;
use crate::transport::flow::{self, BulkStream, MIN_WINDOW, Reservation};

pub(crate) struct Stream {
    side: Side,
    incoming: Option<RecvStream>,
    /// Data that was copied out of h2's queue under back-pressure. Its flow-control capacity is not released until it
    /// is read.
    held: Vec<u8>,
    /// The counters that this stream shares with its connection's flow control.
    totals: Rc<StreamTotals>,
    /// Whether this stream counts as a long, large transfer.
    bulk: BulkStream,
    outgoing: Option<SendStream<Bytes>>,
    /// Bytes that were queued since the last flush.
    unflushed: usize,
    /// Whether the last part queued was data that does not end the body. A flush must then wait for send capacity.
    needs_window: bool,
    /// Whether a gRPC response of unknown length has begun, so that an abort can send its error as trailers instead of
    /// a reset.
    owes_grpc_status: bool,
    error: Option<ProxyError>,
    counted: OpenStream,
}

enum Side {
    Server { respond: SendResponse<Bytes>, is_head: bool },
    Client { connection: Rc<Shared>, response: Option<ResponseFuture>, is_reused: bool },
}

impl Stream {
    pub(super) fn accepted(
        body: RecvStream,
        respond: SendResponse<Bytes>,
        is_head: bool,
        totals: Rc<StreamTotals>,
    ) -> Self {
        Self::new(Side::Server { respond, is_head }, Some(body).filter(|body| !body.is_end_stream()), totals)
    }

    /// A client's stream. h2 opens it only when the request head is sent.
    pub(super) fn unopened(connection: Rc<Shared>, is_reused: bool, totals: Rc<StreamTotals>) -> Self {
        Self::new(Side::Client { connection, response: None, is_reused }, None, totals)
    }

    fn new(side: Side, incoming: Option<RecvStream>, totals: Rc<StreamTotals>) -> Self {
        let counted = OpenStream::new();
        // For the head that it receives.
        counted.count_message(0);
        Self {
            side,
            incoming,
            held: Vec::new(),
            totals,
            bulk: BulkStream::default(),
            outgoing: None,
            unflushed: 0,
            needs_window: false,
            owes_grpc_status: false,
            error: None,
            counted,
        }
    }

    fn try_send_head(&mut self, head: &Head) -> Result<(), ProxyError> {
        match &mut self.side {
            Side::Server { respond, is_head } => {
                let response = convert::response(head).map_err(|error| Reason::BadResponse.because(error))?;
                if head.is_interim() {
                    return respond.send_informational(response).map_err(|_| Reason::CallerGone.into());
                }
                self.owes_grpc_status = head.length == Length::Unknown && head.is_grpc();
                let outgoing = respond.send_response(response, *is_head || head.is_whole_message());
                self.outgoing = Some(outgoing.map_err(|_| Reason::CallerGone)?);
            }
            Side::Client { connection, response, .. } => {
                let request = convert::request(head, connection.scheme.clone());
                let request = request.map_err(|error| Reason::BadRequest.because(error))?;
                // The sender is cloned, since h2 refuses a second request on a handle whose first is still queued.
                let opened = connection.sender.clone().send_request(request, head.is_whole_message());
                let (future, outgoing) = opened.map_err(|error| Reason::RefusedStream.because(error))?;
                *response = Some(future);
                self.outgoing = Some(outgoing);
            }
        }
        Ok(())
    }

    fn poll_response(&mut self, cx: &mut Context) -> Poll<Result<Head, ProxyError>> {
        let Side::Client { response: Some(future), .. } = &mut self.side else { return Poll::Pending };
        if let Some(interim) = ready!(future.poll_informational(cx)) {
            let interim = interim.map_err(|error| self.stream_error(&error))?;
            return Poll::Ready(convert::response_head(&interim.into_parts().0, false));
        }
        let (parts, body) = ready!(Pin::new(future).poll(cx)).map_err(|error| self.stream_error(&error))?.into_parts();
        if let Side::Client { response, .. } = &mut self.side {
            *response = None;
        }
        self.incoming = Some(body).filter(|body| !body.is_end_stream());
        Poll::Ready(convert::response_head(&parts, self.incoming.is_some()))
    }

    fn poll_body(body: &mut RecvStream, held: &mut Vec<u8>, cx: &mut Context) -> Poll<Result<Part, h2::Error>> {
        let data =
            if held.is_empty() { ready!(body.poll_data(cx)).transpose()? } else { Some(std::mem::take(held).into()) };
        if let Some(bytes) = data {
            body.flow_control().release_capacity(bytes.len())?;
            return Poll::Ready(Ok(Part::Data { bytes, last: body.is_end_stream() }));
        }
        Poll::Ready(match ready!(body.poll_trailers(cx))? {
            Some(trailers) => convert::trailers(&trailers).map(Part::Trailers).ok_or(h2::Reason::PROTOCOL_ERROR.into()),
            None => Ok(Part::END),
        })
    }

    fn stream_error(&self, error: &h2::Error) -> ProxyError {
        let Side::Client { response, is_reused, .. } = &self.side else { return Reason::CallerGone.into() };
        // h2 fails a stream with the peer's GOAWAY only if that names an earlier stream as the last one processed.
        let refused = error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM));
        match response {
            Some(_) if refused => Reason::RefusedStream.because(error),
            Some(_) if error.is_io() && *is_reused => Reason::StaleConnection.because(error),
            _ => Reason::UpstreamReset.because(error),
        }
    }

    /// Drops the buffered input and resets the stream, because the buffer budget is overrun.
    fn shed(&mut self) {
        if let Some(mut body) = self.incoming.take() {
            // The connection's window must not lose these bytes. This fails only if they were never counted.
            let _ = body.flow_control().release_capacity(self.held.len());
        }
        self.held = Vec::new();
        match (&mut self.outgoing, &mut self.side) {
            (Some(outgoing), _) => outgoing.send_reset(h2::Reason::ENHANCE_YOUR_CALM),
            (None, Side::Server { respond, .. }) => respond.send_reset(h2::Reason::ENHANCE_YOUR_CALM),
            (None, Side::Client { .. }) => {}
        }
        self.error = Some(flow::shed_error());
    }

    /// The error for a failed send. Only the receiving direction can tell whether the request was processed.
    fn closed(&self) -> ProxyError {
        self.stream_error(&h2::Reason::STREAM_CLOSED.into())
    }
}

impl Pipe for Stream {
    fn poll_recv(&mut self, cx: &mut Context) -> Poll<Result<Part, ProxyError>> {
        match (&mut self.incoming, &self.side, &self.error) {
            (Some(body), ..) => {
                self.totals.record_held(self.held.len(), 0);
                let part =
                    ready!(Self::poll_body(body, &mut self.held, cx)).map_err(|error| self.stream_error(&error))?;
                self.totals.record_data(&mut self.bulk, part.size());
                self.counted.count_message(part.size());
                if part.is_last() {
                    self.incoming = None;
                }
                Poll::Ready(Ok(part))
            }
            (_, Side::Client { response: Some(_), .. }, _) => self.poll_response(cx).map_ok(Part::Head),
            (.., Some(error)) => Poll::Ready(Err(error.clone())),
            _ => self.poll_cancelled(cx).map(Err),
        }
    }

    /// Copies data out of h2's queue. Each queued frame pins its whole read buffer, so the window alone does not bound
    /// memory.
    fn hold(&mut self, cx: &mut Context) {
        let Some(body) = &mut self.incoming else { return };
        let before = self.held.len();
        while let Poll::Ready(Some(Ok(bytes))) = body.poll_data(cx) {
            self.held.extend_from_slice(&bytes);
        }
        if self.held.len() > before && flow::usage().must_shed(self.held.len()) {
            self.shed();
        }
        self.totals.record_held(before, self.held.len());
    }

    fn send_head(&mut self, head: &Head) {
        self.counted.count_message(0);
        self.error = self.try_send_head(head).err().or(self.error.take());
    }

    fn send(&mut self, part: Part) {
        if matches!(self.side, Side::Server { is_head: true, .. }) && self.outgoing.is_some() {
            return;
        }
        self.needs_window = matches!(part, Part::Data { last: false, .. });
        let sent = match (part, &mut self.outgoing) {
            (Part::Head(head), _) => return self.send_head(&head),
            (Part::Hangup, _) | (_, None) => true,
            (Part::Data { bytes, last }, Some(outgoing)) => {
                self.totals.record_data(&mut self.bulk, bytes.len());
                self.counted.count_message(bytes.len());
                self.unflushed += bytes.len();
                let bytes = detached(bytes, last);
                // Queued data counts against the buffer budget until h2 drops it, which may be after the exchange is
                // over.
                let bytes = if self.unflushed > MIN_WINDOW { Reservation::attach_to(bytes) } else { bytes };
                (bytes.is_empty() && !last) || outgoing.send_data(bytes, last).is_ok()
            }
            (Part::Trailers(trailers), Some(outgoing)) => {
                convert::header_map(&trailers, false).is_ok_and(|trailers| outgoing.send_trailers(trailers).is_ok())
            }
        };
        if !sent && self.error.is_none() {
            self.error = Some(self.closed());
        }
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), ProxyError>> {
        if let Some(error) = &self.error {
            return Poll::Ready(Err(error.clone()));
        }
        if let (true, Some(outgoing)) = (self.needs_window, &mut self.outgoing) {
            // Room for one more byte shows that what was queued fits the peer's window and our buffer.
            outgoing.reserve_capacity(1);
            if outgoing.capacity() == 0 && !matches!(ready!(outgoing.poll_capacity(cx)), Some(Ok(_))) {
                return Poll::Ready(Err(self.closed()));
            }
            outgoing.reserve_capacity(0);
            self.needs_window = false;
            self.unflushed = 0;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_cancelled(&mut self, cx: &mut Context) -> Poll<ProxyError> {
        if let Some(shed) = self.error.as_ref().filter(|error| error.reason == Reason::Overloaded) {
            return Poll::Ready(shed.clone());
        }
        let reset = ready!(match (&mut self.outgoing, &mut self.side) {
            (Some(outgoing), _) => outgoing.poll_reset(cx),
            (None, Side::Server { respond, .. }) => respond.poll_reset(cx),
            (None, Side::Client { .. }) => Poll::Pending,
        });
        Poll::Ready(self.stream_error(&reset.map_or_else(|error| error, h2::Error::from)))
    }

    fn abort(&mut self, error: &ProxyError) {
        // A reset would reach a gRPC caller as "internal", with no cause.
        if self.owes_grpc_status && self.error.is_none() {
            self.send(Part::Trailers(error.grpc_fields()));
            if self.error.is_none() {
                return;
            }
        }
        let cancelled = error.delivery == Delivery::Rejected || error.status == 504;
        if let Side::Server { respond, .. } = &mut self.side {
            respond.send_reset(if cancelled { h2::Reason::CANCEL } else { h2::Reason::INTERNAL_ERROR });
        }
    }

    fn http_version(&self) -> Option<http::Version> {
        Some(http::Version::HTTP_2)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.totals.record_held(self.held.len(), 0);
        self.totals.end_stream(&self.bulk);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Fields;
    use crate::transport::http2::flow_control::FlowControl;

    #[tokio::test]
    async fn a_small_chunk_that_waits_in_the_queue_lets_go_of_its_read_buffer() {
        let (near, far) = tokio::io::duplex(4096);
        let (mut client, connection) = h2::client::handshake(near).await.unwrap();
        tokio::spawn(connection);
        let _call = client.send_request(http::Request::get("http://a/").body(()).unwrap(), true).unwrap();
        let mut server = h2::server::handshake(far).await.unwrap();
        let (request, respond) = server.accept().await.unwrap().unwrap();
        let totals = FlowControl::new().totals().clone();
        let mut stream = Stream::accepted(request.into_body(), respond, false, totals);
        let mut head = Head::response(200, b"", Fields::default());
        head.length = Length::Unknown;
        stream.send_head(&head);

        let read_buffer = Bytes::from(vec![0; 65536]);
        stream.send(Part::Data { bytes: read_buffer.slice(..1), last: false });
        assert!(stream.error.is_none() && stream.unflushed == 1);
        assert!(read_buffer.is_unique());
    }
}
