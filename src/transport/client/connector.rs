//! Opens the client's connections.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use anyhow::{Context, Result, bail};
use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::Tls;

#[derive(Clone)]
pub enum Connector {
    Tcp { tls: TlsConnector, server_name: Option<String> },
    Unix(PathBuf),
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Connector {
    pub fn tcp(tls: Tls, alpn: &[u8]) -> Result<Self> {
        Ok(Self::Tcp { tls: Arc::new(tls.config(alpn)?).into(), server_name: tls.server_name })
    }

    async fn connect(self, url: Uri) -> Result<Box<dyn Stream>> {
        let (tls, server_name) = match self {
            Self::Tcp { tls, server_name } => (tls, server_name),
            Self::Unix(path) => {
                let socket = UnixStream::connect(&path).await;
                return Ok(Box::new(socket.with_context(|| format!("cannot connect to {}", path.display()))?));
            }
        };
        let (secure, default_port) = match url.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            _ => bail!("only http and https URLs are supported"),
        };
        let host = url.host().context("the URL has no host")?;
        let address = format!("{host}:{}", url.port_u16().unwrap_or(default_port));
        let socket = dial(&address).await.with_context(|| format!("cannot connect to {address}"))?;
        if !secure {
            return Ok(Box::new(socket));
        }
        let name = ServerName::try_from(server_name.unwrap_or_else(|| host.trim_matches(['[', ']']).into()))?;
        Ok(Box::new(tls.connect(name, socket).await.with_context(|| format!("TLS with {address} failed"))?))
    }
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true).map(|()| socket)
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = anyhow::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect(url).await.map(TokioIo::new) })
    }
}
