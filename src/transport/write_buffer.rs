//! The output queue of a connection, which gathers heads, frames and body data so that they leave in one system call.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use smallvec::SmallVec;
use tokio::io::AsyncWrite;

use crate::message::SMALL_CHUNK;

const MAX_SLICES: usize = 64;

/// The default capacity of the buffer for small pieces. It is enough for most heads with a small body.
const USUAL_TAIL: usize = 2048;

thread_local! {
    /// The emptied buffer of this thread's last small write. It is reused, since it is still in the CPU cache.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A queue of bytes for one vectored write. Small pieces are copied together, and large ones are kept as they are. It
/// holds no memory while it is empty.
#[derive(Default)]
pub struct WriteBuffer {
    /// Finished pieces, which are written before `tail`.
    sealed: VecDeque<Bytes>,
    sealed_bytes: usize,
    /// The end of the queue, into which small pieces are copied.
    tail: Vec<u8>,
    /// The capacity for the next `tail`, which is probably about as large as the last.
    tail_hint: usize,
    written: u64,
}

impl WriteBuffer {
    /// The end of the queue, to append to.
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        if self.tail.capacity() == 0 {
            let wanted = if self.sealed.is_empty() { self.tail_hint.max(USUAL_TAIL) } else { 64 };
            if wanted == USUAL_TAIL {
                self.tail = SPARE.take();
            }
            self.tail.reserve(wanted);
        }
        &mut self.tail
    }

    /// Queues body data. A small chunk is copied, which frees its read buffer and is cheaper than another slice in a
    /// vectored write.
    pub(crate) fn push(&mut self, bytes: Bytes) {
        if bytes.len() >= SMALL_CHUNK {
            self.seal_tail();
            self.sealed_bytes += bytes.len();
            self.sealed.push_back(bytes);
        } else if !bytes.is_empty() {
            self.tail().extend_from_slice(&bytes);
        }
    }

    pub fn len(&self) -> usize {
        self.sealed_bytes + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The total bytes that have been written from this queue.
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    /// Ready when everything has been written and flushed.
    pub(super) fn poll_write(&mut self, io: &mut (impl AsyncWrite + Unpin), cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            let count = if self.sealed.is_empty() {
                ready!(Pin::new(&mut *io).poll_write(cx, &self.tail))?
            } else {
                let pieces = self.sealed.iter().map(|bytes| &bytes[..]).chain([&self.tail[..]]);
                let slices: SmallVec<[IoSlice; MAX_SLICES]> = pieces.take(MAX_SLICES).map(IoSlice::new).collect();
                ready!(Pin::new(&mut *io).poll_write_vectored(cx, &slices))?
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.advance(count);
        }
        Pin::new(io).poll_flush(cx)
    }

    /// Empties the queue into one buffer, for those who drive a protocol without a socket.
    pub fn take(&mut self) -> Vec<u8> {
        let all = self.sealed.iter().flatten().chain(&self.tail).copied().collect();
        self.advance(self.len());
        all
    }

    /// Removes the first `count` bytes, which have been written.
    fn advance(&mut self, mut count: usize) {
        self.written += count as u64;
        if count == self.len() {
            let mut tail = std::mem::take(&mut self.tail);
            self.tail_hint = (tail.len() + tail.len() / 4).min(128 * 1024);
            self.sealed = VecDeque::new();
            self.sealed_bytes = 0;
            if tail.capacity() == USUAL_TAIL {
                tail.clear();
                SPARE.set(tail);
            }
            return;
        }
        self.seal_tail();
        self.sealed_bytes -= count;
        while let Some(first) = self.sealed.front_mut() {
            if count < first.len() {
                return first.advance(count);
            }
            count -= first.len();
            self.sealed.pop_front();
        }
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.sealed_bytes += self.tail.len();
            self.sealed.push_back(std::mem::take(&mut self.tail).into());
        }
    }
}
