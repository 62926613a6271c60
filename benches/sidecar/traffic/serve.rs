//! The applications.

use std::convert::Infallible;
use std::future::{Ready, ready};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tonic::body::Body;
use tonic::server::{Grpc, StreamingService, UnaryService};
use tonic::{Status, Streaming};

use crate::{Codec, Options, STREAMING, Talk, websocket_config};

pub async fn run(options: &'static Options) -> anyhow::Result<()> {
    let (listener, payload) = (TcpListener::bind(options.address()).await?, options.payload());
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        // A connection that breaks is for its caller to report.
        tokio::spawn(serve(socket, options, payload.clone()));
    }
}

async fn serve(mut socket: TcpStream, options: &'static Options, payload: Bytes) -> anyhow::Result<()> {
    let plain = service_fn(|request| answer(request, options, payload.clone()));
    let h2 = http2::Builder::new(TokioExecutor::new());
    match options.talk {
        Talk::Http => http1::Builder::new().serve_connection(TokioIo::new(socket), plain).await?,
        Talk::Http2 => h2.serve_connection(TokioIo::new(socket), plain).await?,
        Talk::Grpc | Talk::GrpcStream => h2.serve_connection(TokioIo::new(socket), service_fn(echo_call)).await?,
        Talk::Tcp => {
            let (reader, mut writer) = socket.split();
            tokio::io::copy_buf(&mut BufReader::with_capacity(256 * 1024, reader), &mut writer).await?;
        }
        Talk::Websocket => {
            let mut socket = tokio_tungstenite::accept_async_with_config(socket, websocket_config()).await?;
            while let Some(message) = socket.next().await.transpose()?.filter(|message| message.is_binary()) {
                socket.send(message).await?;
            }
        }
    }
    Ok(())
}

async fn answer(request: Request<Incoming>, options: &Options, payload: Bytes) -> anyhow::Result<Response<Body>> {
    let (mut upload, mut received) = (request.into_body(), 0);
    while let Some(frame) = upload.frame().await {
        received += frame?.data_ref().map_or(0, Bytes::len);
    }
    ensure!(received == options.upload, "an upload of {received} bytes");
    let count = options.chunks;
    if count == 0 {
        return Ok(Response::new(Body::new(Full::new(payload))));
    }
    let piece = move |n| payload.slice(n * payload.len() / count..(n + 1) * payload.len() / count);
    let frames = stream::iter(0..count).map(move |n| Ok::<_, Infallible>(Frame::data(piece(n))));
    Ok(Response::new(Body::new(StreamBody::new(frames))))
}

async fn echo_call(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let mut grpc = Grpc::new(Codec::default());
    Ok(match request.uri().path() {
        STREAMING => grpc.streaming(Echo, request).await,
        _ => grpc.unary(Echo, request).await,
    })
}

struct Echo;

impl UnaryService<Bytes> for Echo {
    type Response = Bytes;
    type Future = Ready<Result<tonic::Response<Bytes>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        ready(Ok(request.into_inner().into()))
    }
}

impl StreamingService<Bytes> for Echo {
    type Response = Bytes;
    type ResponseStream = Streaming<Bytes>;
    type Future = Ready<Result<tonic::Response<Streaming<Bytes>>, Status>>;

    fn call(&mut self, request: tonic::Request<Streaming<Bytes>>) -> Self::Future {
        ready(Ok(request.into_inner().into()))
    }
}
