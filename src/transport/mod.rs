//! Sockets, TLS and the wire protocols: HTTP/1, HTTP/2 and the link, which multiplexes traffic between two Pointsman
//! proxies. Each protocol implements [`Pipe`], through which the proxy relays messages without knowing the protocol.
//! Nothing here knows of routing.

pub mod client;
mod connection;
mod descriptors;
mod fair_accept;
pub mod flow;
pub mod http1;
pub(crate) mod http2;
pub mod link;
mod listener;
pub mod liveness;
mod socket;
pub mod tls;
mod write_buffer;

use std::net::IpAddr;
use std::task::{Context, Poll};

pub(crate) use connection::Transport;
pub use descriptors::DescriptorPressure;
pub(crate) use descriptors::is_exhaustion;
pub(crate) use fair_accept::accept_fairly;
pub(crate) use listener::ListeningSocket;
use socket::InputEvent;
pub(crate) use socket::{DetachedSocket, Socket};
pub use write_buffer::WriteBuffer;

use crate::message::{Head, Part, ProxyError};

/// After reading this much, a multiplexed connection yields, so that its streams forward the data while it is in the
/// CPU cache.
const READ_PER_TURN: usize = 256 * 1024;

/// The downstream or the upstream side of one exchange, in any protocol. It sends and receives messages as [`Part`]s: a
/// head, pieces of the body, and trailers.
///
/// A 101 response reopens both directions as a tunnel. Dropping a pipe before its exchange is complete cancels the
/// exchange.
pub(crate) trait Pipe {
    /// Receives the next part. After the last part this yields only a [`Part::Hangup`] or an error.
    fn poll_recv(&mut self, cx: &mut Context) -> Poll<Result<Part, ProxyError>>;

    /// Called in place of [`Pipe::poll_recv`] under back-pressure, so that the pipe can count its buffered input
    /// against the buffer budget.
    fn hold(&mut self, _: &mut Context) {}

    /// Queues a head.
    fn send_head(&mut self, head: &Head);

    /// Queues a part. The sender must wait for [`Pipe::poll_flush`] before it queues much more. A pipe that queues
    /// body chunks outside a [`WriteBuffer`] must pass them through [`crate::message::detached`].
    fn send(&mut self, part: Part);

    /// Ready when all that was queued has been passed to the socket, or to the send buffer of a multiplexed connection.
    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), ProxyError>>;

    /// Ready when the other end has given up, in protocols that can tell without reading.
    fn poll_cancelled(&mut self, _: &mut Context) -> Poll<ProxyError> {
        Poll::Pending
    }

    /// Ends the exchange in a way that cannot be taken for success.
    fn abort(&mut self, error: &ProxyError);

    /// Whether [`Pipe::abort`] conveys the error to the other end, so that no error response is needed.
    fn conveys_errors(&self) -> bool {
        false
    }

    /// Whether the upstream has confirmed that its application is receiving the request.
    fn receipt(&self) -> Receipt {
        Receipt::Unknown
    }

    /// Whether the caller says that this request has already failed on a stale connection, so that it should be
    /// forwarded on a new connection and not a pooled one.
    fn is_resend(&self) -> bool {
        false
    }

    /// Asks the caller not to reuse its connection, in protocols that say so in a response.
    fn close_after_response(&mut self) {}

    /// The version of HTTP that a caller speaks, if it speaks HTTP itself.
    fn http_version(&self) -> Option<http::Version> {
        None
    }

    /// The IP address of this end, if the pipe has a socket to itself.
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }
}

/// Whether an upstream has confirmed that its application is reading the request. Until then the request may still fail
/// as unseen by any application, so this decides how long its body is kept for a resend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receipt {
    /// Not confirmed yet. Only a limited part of the body is sent until it is.
    Awaited,
    /// No confirmation is to be expected. The request may fail as unseen until the response begins.
    Unknown,
    /// The application is taking the body.
    Confirmed,
}
