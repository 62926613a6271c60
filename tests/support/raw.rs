//! Connections on which a test says and reads exact bytes.

use std::io;
use std::net::SocketAddr;

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::client::dial;
use super::net::listen;
use super::{Reply, ms, soon};

pub struct Raw<S = TcpStream>(pub BufReader<S>);

pub struct RawListener(pub TcpListener);

impl RawListener {
    pub fn bind(address: SocketAddr) -> Self {
        Self(listen(address))
    }

    pub async fn accept(&self) -> Raw {
        let (stream, _) = soon("the proxy to connect", self.0.accept()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Raw::over(stream)
    }

    /// Serves every connection until the test ends.
    pub fn serve<F: Future<Output = ()> + Send + 'static>(self, handle: impl Fn(Raw) -> F + Send + 'static) {
        tokio::spawn(async move {
            while let Ok((stream, _)) = self.0.accept().await {
                let _ = stream.set_nodelay(true);
                tokio::spawn(handle(Raw::over(stream)));
            }
        });
    }

    /// Sends back whatever it gets.
    pub fn echo(self) {
        self.serve(|connection| async move {
            let (mut from, mut to) = tokio::io::split(connection.0);
            let _ = tokio::io::copy(&mut from, &mut to).await;
        });
    }
}

impl Raw {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::over(dial(address).await)
    }

    /// Sends the bytes on a connection of their own, and reads one response.
    pub async fn exchange(address: SocketAddr, bytes: impl AsRef<[u8]>) -> Reply {
        let mut connection = Self::connect(address).await;
        let _ = connection.try_send(bytes).await;
        connection.reply().await
    }

    /// Closes with a reset.
    pub fn abort(self) {
        socket2::SockRef::from(self.0.get_ref()).set_linger(Some(ms(0))).unwrap();
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Raw<S> {
    pub fn over(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).await.expect("the write failed");
    }

    pub async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        soon("room to write", self.0.write_all(bytes.as_ref())).await?;
        self.0.flush().await
    }

    pub async fn half_close(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    pub async fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        soon("more bytes", self.0.read_exact(&mut bytes)).await.expect("the connection ended");
        bytes
    }

    pub async fn expect(&mut self, text: &str) {
        assert_eq!(String::from_utf8_lossy(&self.read(text.len()).await), text);
    }

    /// That an echo server is still at the other end.
    pub async fn assert_echoes(&mut self) {
        self.send("ping").await;
        self.expect("ping").await;
    }

    /// Up to and with `end`, which closes a line. `None` if the connection ends first.
    pub async fn until(&mut self, end: &str) -> Option<String> {
        let mut bytes = Vec::new();
        while !bytes.ends_with(end.as_bytes()) {
            soon(&format!("{end:?}"), self.0.read_until(b'\n', &mut bytes)).await.ok().filter(|read| *read > 0)?;
        }
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub async fn head(&mut self) -> String {
        self.until("\r\n\r\n").await.expect("the connection ended before a whole head")
    }

    /// Up to a clean end; a reset is an error.
    pub async fn rest(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        soon("the connection to end", self.0.read_to_end(&mut bytes)).await.map(|_| bytes)
    }

    /// That the connection ends, cleanly or not, with nothing more said.
    pub async fn assert_closed(&mut self) {
        let next = soon("the connection to end", self.0.fill_buf()).await.unwrap_or_default();
        assert_eq!(String::from_utf8_lossy(next), "");
    }

    /// One HTTP/1 response, interim or final.
    pub async fn reply(&mut self) -> Reply {
        let head = self.head().await;
        let status = head[9..12].parse().unwrap_or_else(|_| panic!("not a response: {head}"));
        let mut reply = Reply { status, headers: fields(&head), body: "".into(), trailers: HeaderMap::new() };
        reply.body = match (status, reply.header("content-length").parse()) {
            (100..200 | 204 | 304, _) => return reply,
            _ if reply.header("transfer-encoding") == "chunked" => self.chunks(&mut reply.trailers).await,
            (_, Ok(length)) => self.read(length).await,
            _ => self.rest().await.unwrap(),
        }
        .into();
        reply
    }

    pub async fn chunks(&mut self, trailers: &mut HeaderMap) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let size = self.until("\r\n").await.expect("the body was cut");
            match usize::from_str_radix(size.trim(), 16).unwrap() {
                0 => break,
                size => body.extend(self.read(size).await),
            }
            self.expect("\r\n").await;
        }
        while let Some(line) = self.until("\r\n").await.filter(|line| line != "\r\n") {
            trailers.extend(fields(&line));
        }
        body
    }
}

fn fields(lines: &str) -> HeaderMap {
    let field = |line: &str| {
        let (name, value) = line.split_once(':')?;
        Some((name.parse::<HeaderName>().ok()?, value.trim().parse::<HeaderValue>().ok()?))
    };
    lines.lines().filter_map(field).collect()
}
