//! A mock application that speaks HTTP/1 and HTTP/2 on one port and records what it sees.
//!
//! | Path | Answer |
//! |---|---|
//! | `/status/CODE` | That status |
//! | `/delay/MS` | 200, that much later |
//! | `/bytes/N` | A `payload` of that length |
//! | `/drip/N/MS` | N dots, that far apart |
//! | `/echo` | The request's body and trailers, as they arrive |
//! | `/hang` | None, ever |
//! | `/drop` | None: it reads the request and drops the connection |
//! | `/unread` | None, ever, and it does not read the body |
//! | `/crash` | None: it closes its listener and then every connection, until it is resumed |
//! | any other | 200 and its id |
//!
//! Every answer has `x-instance`. All but `/echo` have `x-received`, and `x-intact` if the body was a `payload`.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

use super::client::joined;
use super::net::{listen, shrink_buffers};
use super::{Body, Checker, RawListener, channel, full, ms, payload, secs};

pub struct App {
    pub address: SocketAddr,
    state: Arc<State>,
    server: Mutex<Option<JoinHandle<()>>>,
}

type Script = Box<dyn FnMut(&Seen) -> Answer + Send>;

#[derive(Default)]
struct State {
    id: String,
    seen: Mutex<Vec<Seen>>,
    script: Mutex<Option<Script>>,
    connections: AtomicUsize,
    /// Cloned by each request that has no answer yet.
    waiting: Arc<()>,
    crash: Notify,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub host: String,
    pub version: Version,
    pub headers: HeaderMap,
    /// How much of its body has arrived.
    pub received: Arc<AtomicUsize>,
}

pub struct Answer {
    /// `None` drops the connection.
    response: Option<Response<Body>>,
    delay: Duration,
}

impl App {
    pub fn start(id: &str, address: SocketAddr) -> Self {
        let app = Self { address, state: Arc::new(State { id: id.into(), ..State::default() }), server: None.into() };
        app.resume();
        app
    }

    /// Closes its listener and its HTTP/1 connections.
    pub async fn stop(&self) {
        let server = self.server.lock().unwrap().take().expect("it is stopped already");
        server.abort();
        let _ = server.await;
    }

    pub fn resume(&self) {
        self.serve_on(listen(self.address));
    }

    /// Restarts it with small socket buffers.
    pub async fn shrink_buffers(&self) {
        self.stop().await;
        let listener = listen(self.address);
        shrink_buffers(&listener);
        self.serve_on(listener);
    }

    fn serve_on(&self, listener: TcpListener) {
        let state = self.state.clone();
        *self.server.lock().unwrap() = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            let accept_all = async {
                while let Ok((stream, _)) = listener.accept().await {
                    state.connections.fetch_add(1, SeqCst);
                    connections.spawn(serve(stream, state.clone()));
                    while connections.try_join_next().is_some() {}
                }
            };
            tokio::select! {
                () = accept_all => {}
                () = state.crash.notified() => {}
            }
            drop(listener);
        }));
    }

    pub fn has_crashed(&self) -> bool {
        self.server.lock().unwrap().as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Lets the test play the application itself, byte by byte.
    pub async fn take_over(&self) -> RawListener {
        self.stop().await;
        RawListener::bind(self.address)
    }

    /// Replaces the answers by path.
    pub fn script(&self, script: impl FnMut(&Seen) -> Answer + Send + 'static) {
        *self.state.script.lock().unwrap() = Some(Box::new(script));
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().clone()
    }

    /// Also forgets them.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.seen.lock().unwrap())
    }

    pub fn last(&self) -> Seen {
        self.state.seen.lock().unwrap().last().expect("the application has seen no request").clone()
    }

    pub fn requests(&self) -> usize {
        self.state.seen.lock().unwrap().len()
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }

    /// Requests that are neither answered nor cancelled.
    pub fn waiting(&self) -> usize {
        Arc::strong_count(&self.state.waiting) - 1
    }
}

impl Drop for App {
    fn drop(&mut self) {
        if let Some(server) = self.server.get_mut().unwrap() {
            server.abort();
        }
    }
}

async fn serve(stream: TcpStream, state: Arc<State>) {
    let _ = stream.set_nodelay(true);
    let mut first = [0; 3];
    let _ = stream.peek(&mut first).await;
    let (stream, service) = (TokioIo::new(stream), service_fn(|request| handle(request, state.clone())));
    let _ = if first == *b"PRI" {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_concurrent_streams(100).max_header_list_size(1 << 20).serve_connection(stream, service).await
    } else {
        http1::Builder::new().max_headers(500).serve_connection(stream, service).await
    };
}

async fn handle(request: Request<Incoming>, state: Arc<State>) -> io::Result<Response<Body>> {
    let _waiting = state.waiting.clone();
    let (head, mut body) = request.into_parts();
    let seen = Seen {
        method: head.method.to_string(),
        target: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
        host: head.uri.authority().map_or(joined(&head.headers, "host"), ToString::to_string),
        version: head.version,
        headers: head.headers,
        received: Arc::default(),
    };
    state.seen.lock().unwrap().push(seen.clone());
    let response = Response::builder().header("x-instance", &state.id);
    if seen.target == "/echo" {
        return Ok(response.body(body.map_err(io::Error::other).boxed_unsync()).unwrap());
    }
    if seen.target == "/crash" {
        state.crash.notify_waiters();
    }
    if matches!(&*seen.target, "/crash" | "/unread") {
        return std::future::pending().await;
    }
    let mut checker = Checker::default();
    while let Some(frame) = body.frame().await {
        checker.take(&frame.map_err(io::Error::other)?.into_data().unwrap_or_default());
        seen.received.store(checker.length as usize, SeqCst);
    }
    let scripted = state.script.lock().unwrap().as_mut().map(|script| script(&seen));
    let answer = scripted.unwrap_or_else(|| Answer::by_path(&seen.target, &state.id));
    if !answer.delay.is_zero() {
        sleep(answer.delay).await;
    }
    let answer = answer.header("x-instance", &state.id).header("x-received", &checker.length.to_string());
    answer.header("x-intact", &(!checker.damaged).to_string()).response.ok_or(io::ErrorKind::ConnectionAborted.into())
}

impl Seen {
    /// Its values joined with `|`, or empty.
    pub fn header(&self, name: &str) -> String {
        joined(&self.headers, name)
    }
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self { response: Some(Response::builder().status(status).body(full("")).unwrap()), delay: Duration::ZERO }
    }

    /// A reply of headers alone.
    pub fn grpc(status: u8) -> Self {
        Self::status(200).header("content-type", "application/grpc").header("grpc-status", &status.to_string())
    }

    /// One empty message, and then the status.
    pub fn grpc_in_trailers(status: u8) -> Self {
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), u16::from(status).into())]);
        let (feed, body) = channel();
        tokio::spawn(async move {
            feed.data(&[0; 5][..]).await;
            feed.trailers(trailers).await;
        });
        Self::status(200).header("content-type", "application/grpc").body(body)
    }

    pub fn hang() -> Self {
        Self::status(200).after(secs(3600))
    }

    pub fn drop_connection() -> Self {
        Self { response: None, delay: Duration::ZERO }
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        if let Some(response) = &mut self.response {
            response.headers_mut().append(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        }
        self
    }

    pub fn body(self, body: Body) -> Self {
        Self { response: self.response.map(|response| response.map(|_| body)), ..self }
    }

    fn by_path(target: &str, id: &str) -> Self {
        let number = |text: &str| text.parse::<u64>().unwrap();
        let ok = Self::status(200).body(full(id.to_owned()));
        match target.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["status", code] => Self::status(number(code) as u16),
            ["delay", delay] => ok.after(ms(number(delay))),
            ["bytes", length] => ok.body(payload(number(length))),
            ["drip", count, pause] => ok.body(drip(number(count), ms(number(pause)))),
            ["hang"] => Self::hang(),
            ["drop"] => Self::drop_connection(),
            _ => ok,
        }
    }
}

fn drip(count: u64, pause: Duration) -> Body {
    let (feed, body) = channel();
    tokio::spawn(async move {
        for _ in 0..count {
            if !feed.data(".").await {
                return;
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    });
    body
}
