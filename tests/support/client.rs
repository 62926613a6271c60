//! HTTP clients on hyper, one connection each.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::{Body, full, soon};

pub enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub struct Call(Request<Body>);

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

/// How many replies came [`Reply::from`] each source.
#[derive(Debug, Default)]
pub struct Tally(pub BTreeMap<String, usize>);

pub fn request(method: &str, target: &str) -> Call {
    Call(Request::builder().method(method).uri(target).body(full("")).unwrap())
}

pub fn get(target: &str) -> Call {
    request("GET", target)
}

pub fn post(target: &str, body: impl Into<Bytes>) -> Call {
    request("POST", target).body(full(body))
}

/// A gRPC call with one empty message.
pub fn grpc(path: &str) -> Call {
    post(path, &[0; 5][..]).header("content-type", "application/grpc").header("te", "trailers")
}

impl Call {
    pub fn header(mut self, name: &str, value: impl fmt::Display) -> Self {
        let value = http::HeaderValue::from_bytes(value.to_string().as_bytes()).unwrap();
        self.0.headers_mut().append(name.parse::<HeaderName>().unwrap(), value);
        self
    }

    pub fn body(self, body: Body) -> Self {
        Self(self.0.map(|_| body))
    }

    /// On an HTTP/1.1 connection of its own.
    pub async fn send_to(self, address: SocketAddr) -> Reply {
        Client::http1(address).await.send(self).await
    }
}

impl Client {
    pub async fn http1(address: SocketAddr) -> Self {
        Self::http1_over(dial(address).await).await
    }

    pub async fn http2(address: SocketAddr) -> Self {
        Self::http2_over(dial(address).await).await
    }

    pub async fn http1_over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let (sender, connection) =
            http1::Builder::new().max_headers(500).handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self::Http1(sender)
    }

    pub async fn http2_over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_header_list_size(1 << 20).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self::Http2(sender)
    }

    /// Another handle on the same HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Self::Http2(sender) = self else { panic!("only HTTP/2 shares a connection") };
        Self::Http2(sender.clone())
    }

    pub async fn send(&mut self, call: Call) -> Reply {
        self.try_send(call).await.expect("the exchange failed")
    }

    pub async fn try_send(&mut self, call: Call) -> hyper::Result<Reply> {
        Reply::read(self.try_open(call).await?).await
    }

    /// Returns once the response's head is there.
    pub async fn open(&mut self, call: Call) -> Response<Incoming> {
        self.try_open(call).await.expect("the exchange failed")
    }

    pub async fn try_open(&mut self, call: Call) -> hyper::Result<Response<Incoming>> {
        soon("a response", self.open_patiently(call)).await
    }

    /// With no deadline.
    pub async fn open_patiently(&mut self, Call(mut request): Call) -> hyper::Result<Response<Incoming>> {
        let host = request.headers_mut().remove("host").unwrap_or("example.test".parse().unwrap());
        match self {
            Self::Http1(sender) => {
                request.headers_mut().insert("host", host);
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2(sender) => {
                *request.uri_mut() = format!("http://{}{}", host.to_str().unwrap(), request.uri()).parse().unwrap();
                sender.send_request(request).await
            }
        }
    }

    pub async fn tally(&mut self, count: usize, call: impl Fn(usize) -> Call) -> Tally {
        let mut tally = Tally::default();
        for index in 0..count {
            *tally.0.entry(self.send(call(index)).await.from().into()).or_default() += 1;
        }
        tally
    }
}

pub(super) async fn dial(address: SocketAddr) -> TcpStream {
    let connect = async {
        loop {
            match TcpStream::connect(address).await {
                // A refusal can overtake the connect. The next try meets it where the test looks for it.
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => {}
                connected => return connected,
            }
        }
    };
    let stream = soon("a connection", connect).await.unwrap_or_else(|error| panic!("connect to {address}: {error}"));
    stream.set_nodelay(true).unwrap();
    stream
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> hyper::Result<Self> {
        let (head, body) = response.into_parts();
        let body = soon("the end of the body", body.collect()).await?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes(), trailers })
    }

    /// The id of the instance that answered, or the reason code if a proxy did.
    pub fn from(&self) -> &str {
        let source = self.headers.get("x-instance").or(self.headers.get("pointsman-reason"));
        source.unwrap_or_else(|| panic!("nobody owns up to {self:?}")).to_str().unwrap()
    }

    /// Its values joined with `|`, or empty.
    pub fn header(&self, name: &str) -> String {
        joined(&self.headers, name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn grpc_status(&self) -> String {
        joined(&self.headers, "grpc-status") + &joined(&self.trailers, "grpc-status")
    }

    #[track_caller]
    pub fn assert_ok(&self) {
        assert_eq!(self.status, 200, "{self:?}");
    }

    /// That a proxy made this reply.
    #[track_caller]
    pub fn assert_error(&self, status: u16, reason: &str) {
        assert_eq!((self.status, &*self.header("pointsman-reason")), (status, reason), "{self:?}");
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.400} {:.200}", self.status, format!("{:?}", self.headers), self.text().trim())
    }
}

pub(super) fn joined(headers: &HeaderMap, name: &str) -> String {
    headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect::<Vec<_>>().join("|")
}

impl Tally {
    pub fn of(&self, source: &str) -> usize {
        self.0.get(source).copied().unwrap_or_default()
    }

    /// In alphabetical order.
    pub fn sources(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }

    /// Allows five standard deviations of a fair draw, which chance exceeds once in two million times.
    #[track_caller]
    pub fn assert_share(&self, source: &str, percent: f64) {
        let (total, share) = (self.0.values().sum::<usize>() as f64, percent / 100.0);
        let allowed = 5.0 * (total * share * (1.0 - share)).sqrt();
        assert!((self.of(source) as f64 - total * share).abs() <= allowed, "{source} should have {percent}%: {self:?}");
    }
}
