//! TCP and Unix sockets that hold no buffer while they are idle.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use crate::address::Address;

pub(super) const READ_BYTES: usize = 128 * 1024;

thread_local! {
    /// Every read lands here first. Small results are copied out and large ones take the buffer with them.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Socket {
    stream: Stream,
    /// TLS asks for 4 KiB at a time, which must not mean a system call each.
    read_ahead: BytesMut,
    close_is_reset: Cell<bool>,
    send_flags: Cell<SendFlags>,
}

pub(super) enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! with_stream {
    ($stream:expr, $name:ident => $body:expr) => {
        match $stream {
            Stream::Tcp($name) => $body,
            Stream::Unix($name) => $body,
        }
    };
}

impl Socket {
    pub async fn connect(address: &Address) -> io::Result<Self> {
        let stream = match address {
            Address::Ip(address) => tuned_socket(address)?.connect(*address).await?,
            Address::Host(host, port) => {
                let stream = TcpStream::connect((&**host, *port)).await?;
                tune(&SockRef::from(&stream))?;
                stream
            }
            Address::Unix(path) => return Ok(Stream::Unix(UnixStream::connect(path).await?).into()),
        };
        Ok(Stream::Tcp(stream).into())
    }

    pub fn detach(self) -> io::Result<DetachedSocket> {
        match self.stream {
            Stream::Tcp(stream) => stream.into_std().map(DetachedSocket::Tcp),
            Stream::Unix(stream) => stream.into_std().map(DetachedSocket::Unix),
        }
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Stream::Unix(one).into(), Stream::Unix(other).into()))
    }

    /// Whatever has arrived. Empty at the end of input.
    pub fn poll_chunk(&mut self, cx: &mut Context) -> Poll<io::Result<BytesMut>> {
        self.poll_receive(cx, |arrived| keep(arrived, 0))
    }

    /// Lends what has arrived to `consume`.
    pub fn poll_receive<T>(&self, cx: &mut Context, consume: impl FnOnce(&mut Vec<u8>) -> T) -> Poll<io::Result<T>> {
        with_stream!(&self.stream, stream => {
            ready!(stream.poll_read_ready(cx))?;
            SCRATCH.with_borrow_mut(|scratch| {
                scratch.clear();
                scratch.reserve(READ_BYTES);
                loop {
                    let received = rustix::net::recv(stream, spare_capacity(scratch), RecvFlags::empty());
                    // A short read has emptied the socket, so another would be a system call for nothing.
                    if matches!(received, Ok((1..READ_BYTES, _)) | Err(Errno::AGAIN)) {
                        drop(stream.try_io(Interest::READABLE, would_block));
                    }
                    match received {
                        Err(Errno::AGAIN) => ready!(stream.poll_read_ready(cx))?,
                        Err(error) => return Poll::Ready(Err(error.into())),
                        Ok(_) => return Poll::Ready(Ok(consume(scratch))),
                    }
                }
            })
        })
    }

    /// Acknowledges what has arrived now, and not with our next write.
    pub fn acknowledge(&self) {
        // A Unix socket refuses, and has no need.
        #[cfg(target_os = "linux")]
        let _ = self.options().set_tcp_quickack(true);
    }

    /// Asks the kernel itself, which may know of a close that the event loop has not heard of yet.
    pub fn is_quiet(&self) -> bool {
        self.options().peek(&mut [MaybeUninit::uninit()]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// A reset is a close that the peer cannot take for the end of a message.
    pub fn set_close_is_reset(&self, is_reset: bool) {
        // This fails only on a socket that is broken already.
        if self.close_is_reset.replace(is_reset) != is_reset {
            let _ = self.options().set_linger(is_reset.then_some(Duration::ZERO));
        }
    }

    /// Promises a close right after what is written next, so that the kernel sends both in one packet.
    pub fn expect_close(&self) {
        #[cfg(target_os = "linux")]
        self.send_flags.set(SendFlags::MORE);
    }

    /// Tries before it asks the event loop, since a socket nearly always has room.
    fn poll_send(
        &self,
        cx: &mut Context,
        send: impl Fn(BorrowedFd, SendFlags) -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        with_stream!(&self.stream, stream => loop {
            match send(stream.as_fd(), self.send_flags.get()) {
                // The event loop runs on this thread, so no event can have come since.
                Err(Errno::AGAIN) => drop(stream.try_io(Interest::WRITABLE, would_block)),
                sent => return Poll::Ready(Ok(sent?)),
            }
            ready!(stream.poll_write_ready(cx))?;
        })
    }

    pub fn options(&self) -> SockRef<'_> {
        with_stream!(&self.stream, stream => SockRef::from(stream))
    }
}

impl From<Stream> for Socket {
    fn from(stream: Stream) -> Self {
        Self {
            stream,
            read_ahead: BytesMut::new(),
            close_is_reset: Cell::new(false),
            send_flags: SendFlags::empty().into(),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.read_ahead.is_empty() {
            self.read_ahead = ready!(self.poll_receive(cx, |arrived| {
                let count = arrived.len().min(buffer.remaining());
                buffer.put_slice(&arrived[..count]);
                keep(arrived, count)
            }))?;
        } else {
            hand_out(&mut self.read_ahead, buffer);
        }
        Poll::Ready(Ok(()))
    }
}

/// All of the scratch buffer after its first `skipped` bytes.
fn keep(scratch: &mut Vec<u8>, skipped: usize) -> BytesMut {
    if scratch.len() < READ_BYTES / 4 {
        return BytesMut::from(&scratch[skipped..]);
    }
    let mut taken = BytesMut::from(Bytes::from(std::mem::take(scratch)));
    taken.advance(skipped);
    taken
}

/// Tells the event loop to wait for the next event.
fn would_block() -> io::Result<()> {
    Err(io::ErrorKind::WouldBlock.into())
}

/// Moves as much as fits, and frees the source once it is empty.
pub(super) fn hand_out(source: &mut BytesMut, buffer: &mut ReadBuf) {
    let count = source.len().min(buffer.remaining());
    buffer.put_slice(&source[..count]);
    if count == source.len() { *source = BytesMut::new() } else { source.advance(count) }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send(cx, |socket, flags| rustix::net::send(socket, bytes, flags))
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        match slices {
            [only] => self.poll_write(cx, only),
            _ => self.poll_send(cx, |socket, flags| {
                rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags)
            }),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        with_stream!(&mut self.stream, stream => Pin::new(stream).poll_shutdown(cx))
    }
}

/// A socket on its way to another thread's runtime.
pub enum DetachedSocket {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl DetachedSocket {
    pub fn attach(self) -> io::Result<Socket> {
        Ok(match self {
            Self::Tcp(stream) => Stream::Tcp(TcpStream::from_std(stream)?).into(),
            Self::Unix(stream) => Stream::Unix(UnixStream::from_std(stream)?).into(),
        })
    }
}

pub(super) fn tuned_socket(address: &SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    tune(&SockRef::from(&socket))?;
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        // Loopback has no congestion for BBR to model and pace. Where this is refused, the host's choice serves.
        let _ = SockRef::from(&socket).set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

fn tune(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Reclaims connections whose other end vanished, without cutting those that are merely idle.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));
    socket.set_tcp_keepalive(&probes.with_retries(4))
}
