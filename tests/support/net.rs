//! Addresses that no other test uses, even in another process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tokio::net::TcpSocket;

const CLAIM_PORT: u16 = 9999;

/// A loopback address of one test's own.
pub struct Loopback {
    pub ip: IpAddr,
    _claim: Option<TcpListener>,
}

impl Loopback {
    pub fn v4() -> Self {
        let claim = |_| {
            let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255)).into();
            Some(Self { ip, _claim: Some(TcpListener::bind((ip, CLAIM_PORT)).ok()?) })
        };
        (0..100).find_map(claim).expect("these tests need all of 127.0.0.0/8 on loopback, as Linux has it")
    }

    /// IPv6 has only one, so here the ports alone keep tests apart.
    pub fn v6() -> Self {
        Self { ip: Ipv6Addr::LOCALHOST.into(), _claim: None }
    }

    /// A free port, below those that the kernel gives to outgoing connections.
    pub fn address(&self) -> SocketAddr {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let next = || 10_000 + (std::process::id() % 100 * 200 + NEXT.fetch_add(1, Relaxed)) % 20_000;
        let mut candidates = (0..1000).map(|_| SocketAddr::new(self.ip, next() as u16));
        candidates.find(|address| bind(*address).is_ok()).expect("no free port")
    }
}

pub(super) fn listen(address: SocketAddr) -> tokio::net::TcpListener {
    let start = std::time::Instant::now();
    loop {
        match bind(address).and_then(|socket| socket.listen(4096)) {
            Ok(listener) => return listener,
            // A child that another test is starting holds copies of our closed sockets until it executes.
            Err(error) => assert!(start.elapsed() < super::PATIENCE, "listen on {address}: {error}"),
        }
        std::thread::sleep(super::ms(10));
    }
}

/// Keeps thousands of stalled connections from filling the kernel's memory. Small segments also keep the send buffer
/// of the other end small. Accepted sockets inherit this from their listener.
pub(super) fn shrink_buffers(socket: &impl std::os::fd::AsFd) {
    let socket = socket2::SockRef::from(socket);
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.set_send_buffer_size(16 << 10).unwrap();
    socket.set_tcp_mss(1400).unwrap();
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).map(|()| socket)
}
