//! TCP and Unix sockets that hold no buffer while they are idle.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use crate::address::Address;

pub(super) const READ_BYTES: usize = 128 * 1024;
const BACKLOG: u32 = 4096;

thread_local! {
    /// Every read lands here first. Small results are copied out and large ones take the buffer with them.
    static SCRATCH: RefCell<BytesMut> = RefCell::default();
}

pub struct Socket {
    stream: Stream,
    /// TLS asks for 4 KiB at a time, which must not mean a system call each.
    read_ahead: BytesMut,
    close_is_reset: Cell<bool>,
    send_flags: Cell<SendFlags>,
}

enum Stream {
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
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.reserve(READ_BYTES);
            let count = ready!(with_stream!(&mut self.stream, stream => pin!(stream.read_buf(scratch)).poll(cx)))?;
            if count >= READ_BYTES / 4 {
                return Poll::Ready(Ok(std::mem::take(scratch)));
            }
            let chunk = BytesMut::from(&scratch[..]);
            scratch.clear();
            Poll::Ready(Ok(chunk))
        })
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
                Err(Errno::AGAIN) => drop(stream.try_io(Interest::WRITABLE, || Err::<(), _>(Errno::AGAIN.into()))),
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
            self.read_ahead = ready!(self.poll_chunk(cx))?;
        }
        hand_out(&mut self.read_ahead, buffer);
        Poll::Ready(Ok(()))
    }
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

pub enum ListeningSocket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl ListeningSocket {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let local = match address {
            Address::Ip(address) => *address,
            Address::Host(host, port) => (&**host, *port).to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?,
            Address::Unix(path) => {
                let is_socket = path.metadata().is_ok_and(|file| file.file_type().is_socket());
                if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
                    std::fs::remove_file(path)?;
                }
                return UnixListener::bind(path).map(Self::Unix);
            }
        };
        // Accepted sockets inherit its options, which saves system calls on each.
        let socket = tuned_socket(&local)?;
        socket.set_reuseaddr(true)?;
        socket.bind(local)?;
        socket.listen(BACKLOG).map(Self::Tcp)
    }

    /// A Unix peer counts as loopback.
    pub async fn accept(&self) -> io::Result<(Socket, SocketAddr)> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                (Stream::Tcp(stream).into(), (peer.ip().to_canonical(), peer.port()).into())
            }
            Self::Unix(listener) => (Stream::Unix(listener.accept().await?.0).into(), (Ipv4Addr::LOCALHOST, 0).into()),
        })
    }
}

fn tuned_socket(address: &SocketAddr) -> io::Result<TcpSocket> {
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
