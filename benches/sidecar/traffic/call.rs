//! The callers. Each sends a message, waits for its echo, compares the two, and sends the next.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::uri::PathAndQuery;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::Message;

use crate::{Codec, Options, STREAMING, Talk, UNARY, websocket_config};

const CHANNELS: usize = 4;
const WARM_UP: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);

type Channel = tonic::client::Grpc<Client<HttpConnector, tonic::body::Body>>;

pub async fn run(options: &'static Options) -> anyhow::Result<()> {
    let channels = (0..CHANNELS).map(|_| channel(options)).collect::<anyhow::Result<Vec<_>>>()?;
    let start = Instant::now() + WARM_UP;
    let end = start + Duration::from_secs(options.seconds);
    let mut callers = JoinSet::new();
    for channel in channels.into_iter().cycle().take(options.callers) {
        let mut caller = Caller { payload: options.payload(), start, end, latencies: Vec::new() };
        callers.spawn(tokio::time::timeout_at((end + PATIENCE).into(), async move {
            match options.talk {
                Talk::Grpc => caller.unary(channel).await?,
                Talk::GrpcStream => caller.streaming(channel).await?,
                Talk::Websocket => caller.websocket(options).await?,
                Talk::Tcp => caller.tcp(options).await?,
                Talk::Http | Talk::Http2 => bail!("wrk and h2load make that load"),
            }
            Ok(caller.latencies)
        }));
    }
    tokio::time::sleep_until(start.into()).await;
    println!("warm");
    let mut latencies = Vec::new();
    while let Some(outcome) = callers.join_next().await {
        latencies.extend(outcome?.context("an echo never came")??);
    }
    ensure!(!latencies.is_empty(), "no message was sent");
    latencies.sort_unstable();
    let percentile = |share: usize| latencies[latencies.len() * share / 100].as_secs_f64() * 1e6;
    println!("{}", serde_json::json!({"count": latencies.len(), "p50_us": percentile(50), "p99_us": percentile(99)}));
    Ok(())
}

fn channel(options: &Options) -> anyhow::Result<Channel> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build(connector);
    Ok(Channel::with_origin(client, format!("http://{}", options.address()).parse()?))
}

struct Caller {
    payload: Bytes,
    start: Instant,
    end: Instant,
    latencies: Vec<Duration>,
}

impl Caller {
    async fn unary(&mut self, mut channel: Channel) -> anyhow::Result<()> {
        while let Some((message, sent)) = self.next() {
            channel.ready().await?;
            let path = PathAndQuery::from_static(UNARY);
            let echo = channel.unary(tonic::Request::new(message), path, Codec::default()).await?;
            self.record(echo.get_ref(), sent)?;
        }
        Ok(())
    }

    async fn streaming(&mut self, mut channel: Channel) -> anyhow::Result<()> {
        let (feed, mut fed) = tokio::sync::mpsc::channel(1);
        // A proxy may hold back the answer's head until a message follows it.
        feed.send(self.payload.clone()).await?;
        channel.ready().await?;
        let request = tonic::Request::new(stream::poll_fn(move |cx| fed.poll_recv(cx)));
        let path = PathAndQuery::from_static(STREAMING);
        let mut echoes = channel.streaming(request, path, Codec::default()).await?.into_inner();
        echoes.message().await?;
        while let Some((message, sent)) = self.next() {
            feed.send(message).await?;
            self.record(&echoes.message().await?.context("the stream ended early")?, sent)?;
        }
        drop(feed);
        ensure!(echoes.message().await?.is_none(), "an echo too many");
        Ok(())
    }

    async fn websocket(&mut self, options: &Options) -> anyhow::Result<()> {
        let (socket, url) = (TcpStream::connect(options.address()).await?, format!("ws://{}/", options.address()));
        socket.set_nodelay(true)?;
        let (mut socket, _) = tokio_tungstenite::client_async_with_config(url, socket, websocket_config()).await?;
        while let Some((message, sent)) = self.next() {
            socket.send(Message::Binary(message)).await?;
            self.record(&socket.next().await.context("the socket closed early")??.into_data(), sent)?;
        }
        Ok(socket.close(None).await?)
    }

    async fn tcp(&mut self, options: &Options) -> anyhow::Result<()> {
        let (mut socket, mut echo) = (TcpStream::connect(options.address()).await?, vec![0; options.body]);
        socket.set_nodelay(true)?;
        let (mut reader, mut writer) = socket.split();
        while let Some((message, sent)) = self.next() {
            tokio::try_join!(writer.write_all(&message), reader.read_exact(&mut echo))?;
            self.record(&echo, sent)?;
        }
        Ok(())
    }

    fn next(&self) -> Option<(Bytes, Instant)> {
        let now = Instant::now();
        (now < self.end).then(|| (self.payload.clone(), now))
    }

    fn record(&mut self, echo: &[u8], sent: Instant) -> anyhow::Result<()> {
        let now = Instant::now();
        if now >= self.start {
            self.latencies.push(now - sent.max(self.start));
        }
        ensure!(echo == self.payload, "a wrong echo, of {} bytes", echo.len());
        Ok(())
    }
}
