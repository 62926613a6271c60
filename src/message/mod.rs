//! The protocol-independent form of requests, responses and errors inside the proxy.

mod error;
mod fields;
pub(crate) mod forwarding;
mod head;

use bytes::Bytes;

pub use error::{Delivery, ProxyError, REASON_HEADER, Reason};
pub use fields::{Fields, Known, list_items};
pub use head::{Head, Length};

/// The largest head or trailer section on any hop and in any protocol.
pub(crate) const MAX_HEAD_BYTES: usize = 96 * 1024;
/// The most fields in one head or trailer section.
pub const MAX_FIELDS: usize = 1024;
/// A body chunk below this size is copied before it is queued. [`detached`] says why.
pub(crate) const SMALL_CHUNK: usize = 4096;

/// A piece of a request or a response, in the order in which it travels.
#[derive(Clone, Debug)]
pub enum Part {
    Head(Head),
    Data {
        bytes: Bytes,
        last: bool,
    },
    Trailers(Fields),
    /// The sender half-closed after its message. It may have disconnected, or may still be waiting for the response.
    Hangup,
}

impl Part {
    /// Ends a body without adding data to it.
    pub(crate) const END: Self = Self::Data { bytes: Bytes::new(), last: true };

    /// Roughly the memory that the part holds. Never zero.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Head(head) => head.size(),
                Self::Data { bytes, .. } => bytes.len(),
                Self::Trailers(trailers) => trailers.size(),
                Self::Hangup => 0,
            }
    }

    /// Whether the message is complete with this part.
    pub fn is_last(&self) -> bool {
        match self {
            Self::Head(head) => head.is_whole_message(),
            Self::Data { last, .. } => *last,
            Self::Trailers(_) | Self::Hangup => true,
        }
    }
}

/// Copies a small body chunk out of its read buffer, unless it is the body's last. A small slice of a read that was
/// mostly padding would keep the whole buffer alive.
pub(crate) fn detached(bytes: Bytes, last: bool) -> Bytes {
    if last || bytes.len() >= SMALL_CHUNK { bytes } else { Bytes::copy_from_slice(&bytes) }
}
