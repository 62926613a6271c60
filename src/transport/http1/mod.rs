//! HTTP/1.0 and 1.1, and the raw TCP that an upgrade turns them into.
//!
//! httparse reads heads. The framing around them is ours: strict, free of I/O, and always written afresh.

mod body;
mod codec;
mod departure;
pub(super) mod head;
mod pipe;

pub use codec::{Codec, Side};
pub use departure::{CallerClose, Departure};
pub use pipe::{Connection, PROXY_LINE};
