//! Bodies: whole, fed piece by piece, or a pattern of any length whose receiver can tell that it is intact.

use std::io;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio::sync::mpsc;

use super::soon;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A prime length, so that a lost or repeated buffer always shows.
static PATTERN: LazyLock<Bytes> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..65_521).map(|_| random.u8(..)).collect()
});

/// The writing end of a body, which ends when this is dropped.
pub struct Feed(mpsc::Sender<io::Result<Frame<Bytes>>>);

/// Compares what arrives with [`payload`].
#[derive(Debug, Default)]
pub struct Checker {
    pub length: u64,
    pub damaged: bool,
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn channel() -> (Feed, Body) {
    let (sender, mut frames) = mpsc::channel(1);
    (Feed(sender), StreamBody::new(stream::poll_fn(move |context| frames.poll_recv(context))).boxed_unsync())
}

/// Streamed, with no length announced.
pub fn payload(length: u64) -> Body {
    StreamBody::new(stream::iter(pieces(length).map(|piece| Ok(Frame::data(piece))))).boxed_unsync()
}

pub fn payload_bytes(length: u64) -> Bytes {
    pieces(length).collect::<Vec<_>>().concat().into()
}

fn pieces(length: u64) -> impl Iterator<Item = Bytes> {
    (0..length).step_by(PATTERN.len()).map(move |at| PATTERN.slice(..PATTERN.len().min((length - at) as usize)))
}

pub async fn next_data(body: &mut Incoming) -> Bytes {
    let frame = soon("more of the body", body.frame()).await.expect("the body has ended").expect("the body broke");
    frame.into_data().expect("trailers came instead of data")
}

impl Feed {
    /// Returns whether anyone still reads.
    pub async fn data(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(bytes.into()))).await.is_ok()
    }

    pub async fn trailers(self, trailers: HeaderMap) {
        let _ = self.0.send(Ok(Frame::trailers(trailers))).await;
    }

    pub async fn abort(self) {
        let _ = self.0.send(Err(io::ErrorKind::ConnectionAborted.into())).await;
    }
}

impl Checker {
    pub async fn read(mut body: Incoming) -> Self {
        let mut checker = Self::default();
        while let Some(frame) = soon("more of the body", body.frame()).await {
            checker.take(&frame.expect("the body broke").into_data().unwrap_or_default());
        }
        checker
    }

    pub fn take(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let expected = &PATTERN[(self.length % PATTERN.len() as u64) as usize..];
            let length = expected.len().min(bytes.len());
            self.damaged |= bytes[..length] != expected[..length];
            self.length += length as u64;
            bytes = &bytes[length..];
        }
    }

    #[track_caller]
    pub fn assert_whole(&self, length: u64) {
        assert_eq!((self.length, self.damaged), (length, false));
    }
}
