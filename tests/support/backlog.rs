//! Many bodies that go nowhere, and what they cost the proxies on their way.

use std::net::SocketAddr;

use futures_util::future::join_all;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::net::shrink_buffers;
use super::*;

const LARGE_BYTES: u64 = 8 << 20;
const STREAMS_PER_CONNECTION: usize = 250;
const BATCH: usize = 25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stall {
    /// The application reads nothing of the body.
    UnreadUploads,
    /// The application reads the whole body and does not answer.
    UnansweredUploads,
    UnreadDownloads,
    /// The uploads succeed, and the mirror's application reads none of their copies.
    HungMirror,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callers {
    Http1,
    /// Many streams to a connection.
    Http2,
}

#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub stall: Stall,
    pub callers: Callers,
    pub via: Via,
    pub requests: usize,
    pub body_bytes: u64,
    /// For every proxy.
    pub flags: &'static str,
}

/// The resident memory of one process.
#[derive(Debug)]
pub struct Footprint {
    pub process: &'static str,
    pub before_kb: u64,
    pub peak_kb: u64,
}

impl Backlog {
    /// Builds the backlog in a mesh of its own, and checks that other requests pass it intact.
    pub async fn measure(self) -> Vec<Footprint> {
        println!("{self:?}");
        allow_many_descriptors();
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").flags(self.flags).start().await;
        api.app.shrink_buffers().await;
        let mut mirror = None;
        if self.stall == Stall::HungMirror {
            let annotation = "pointsman-mirror: service=shadow percent=100";
            mesh.annotated("ServiceRouter", "api", annotation, "routes: [{destination: {service: api}}]");
            let shadow = mesh.service("shadow").flags(self.flags).start().await;
            let never_accepts = shadow.app.take_over().await;
            shrink_buffers(&never_accepts.0);
            mirror = Some((shadow, never_accepts));
        }
        let proxy = mesh.proxy(self.via, self.flags).await;
        proxy.http2().await.tally(10, |_| get("/")).await;

        let mut processes = vec![("caller's proxy", &proxy.process), ("callee's sidecar", &api.sidecar)];
        processes.extend(mirror.iter().map(|(shadow, _)| ("mirror's sidecar", &shadow.sidecar)));
        let before: Vec<_> = processes.iter().map(|(_, process)| process.resident_kb()).collect();
        let _stalled = self.build(proxy.address, &api.app).await;
        let peak_kb = || processes.iter().map(|(_, process)| process.peak_resident_kb()).sum::<u64>();
        let has_settled = async || {
            let earlier = peak_kb();
            sleep(secs(1)).await;
            peak_kb() < earlier + 256
        };
        eventually("memory stops growing", has_settled).await;
        assert_others_pass(&proxy).await;

        let footprint = |((process, running), before_kb): (&(&'static str, &Process), u64)| Footprint {
            process,
            before_kb,
            peak_kb: running.peak_resident_kb(),
        };
        let footprints = processes.iter().zip(before).map(footprint).collect();
        println!("  {footprints:?}");
        footprints
    }

    /// The requests stay open until the result is dropped.
    async fn build(self, address: SocketAddr, app: &App) -> JoinSet<()> {
        let earlier = app.requests();
        let mut stalled = JoinSet::new();
        let mut completing = Vec::new();
        let mut shared = None;
        for index in 0..self.requests {
            if self.callers == Callers::Http2 && index % STREAMS_PER_CONNECTION == 0 {
                shared = Some(http2_with_small_windows(dial_with_small_buffers(address).await).await);
            }
            let mut client = match &shared {
                Some(shared) => shared.share(),
                None => Client::http1_over(dial_with_small_buffers(address).await).await,
            };
            let call = self.call(index);
            if self.stall == Stall::HungMirror {
                completing.push(async move { client.send(call).await.assert_ok() });
            } else {
                stalled.spawn(async move {
                    let _unread = client.open_patiently(call).await;
                    std::future::pending().await
                });
            }
            if (index + 1) % BATCH == 0 {
                join_all(completing.drain(..)).await;
                eventually("the application has the requests", async || app.requests() > earlier + index).await;
            }
        }
        join_all(completing).await;
        stalled
    }

    fn call(self, index: usize) -> Call {
        // Only a PUT may be sent again once an application has seen it.
        let upload = |path| request(["POST", "PUT"][index % 2], path).body(payload(self.body_bytes));
        match self.stall {
            Stall::UnreadUploads => upload("/unread"),
            Stall::UnansweredUploads => upload("/hang"),
            Stall::UnreadDownloads => get(&format!("/bytes/{}", self.body_bytes)),
            Stall::HungMirror => upload("/"),
        }
    }
}

async fn assert_others_pass(proxy: &Proxy) {
    for mut client in [proxy.http1().await, proxy.http2().await] {
        assert_eq!(client.tally(20, |_| get("/")).await.sources(), ["api-1"]);
        let download = client.open(get(&format!("/bytes/{LARGE_BYTES}"))).await;
        Checker::read(download.into_body()).await.assert_whole(LARGE_BYTES);
        let upload = client.send(request("POST", "/").body(payload(LARGE_BYTES))).await;
        assert_eq!([upload.header("x-received"), upload.header("x-intact")], [LARGE_BYTES.to_string(), "true".into()]);
    }
}

async fn dial_with_small_buffers(address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    shrink_buffers(&socket);
    let stream = soon("a connection", socket.connect(address)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// With the usual windows, the test itself would buffer megabytes for each unread stream.
async fn http2_with_small_windows(stream: TcpStream) -> Client {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(16 << 10).initial_connection_window_size(1 << 30);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    Client::Http2(sender)
}
