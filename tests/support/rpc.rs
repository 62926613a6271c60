//! A real gRPC server and client, on tonic. `echo.proto` describes the service.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, TryStreamExt, stream};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower_service::Service;

use super::client::dial;
use super::{App, soon};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Note {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Clone)]
pub struct EchoServer {
    id: String,
    last_metadata: Arc<Mutex<MetadataMap>>,
    /// Each call that hangs holds a receiver.
    hanging: tokio::sync::watch::Sender<()>,
}

#[derive(Clone)]
pub struct EchoClient(tonic::client::Grpc<Connection>);

#[derive(Clone)]
struct Connection(SendRequest<tonic::body::Body>);

/// Makes a tonic method of a closure.
struct Method<F>(F);

pub fn note(text: &str) -> Note {
    Note { text: text.into() }
}

fn codec() -> ProstCodec<Note, Note> {
    ProstCodec::default()
}

fn failure() -> Status {
    let mut status = Status::not_found("no such café: 100%");
    status.metadata_mut().insert("x-hint", "ask again".parse().unwrap());
    status
}

impl EchoServer {
    pub async fn replace(app: &App, id: &str) -> Self {
        let server = Self { id: id.into(), last_metadata: Arc::default(), hanging: Default::default() };
        let serving = server.clone();
        app.take_over().await.serve(move |connection| {
            let server = serving.clone();
            let service = service_fn(move |request| server.clone().route(request).map(Ok::<_, Infallible>));
            Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(connection.0), service).map(drop)
        });
        server
    }

    /// Of the last unary call.
    pub fn metadata(&self) -> MetadataMap {
        self.last_metadata.lock().unwrap().clone()
    }

    /// Calls that hang and have not been cancelled.
    pub fn hanging(&self) -> usize {
        self.hanging.receiver_count()
    }

    async fn route(self, request: http::Request<Incoming>) -> http::Response<tonic::body::Body> {
        let mut grpc = tonic::server::Grpc::new(codec());
        match request.uri().path() {
            "/test.Echo/Unary" => grpc.unary(Method(|request| self.clone().unary(request)), request).await,
            "/test.Echo/Split" => grpc.server_streaming(Method(split), request).await,
            "/test.Echo/Join" => grpc.client_streaming(Method(join), request).await,
            "/test.Echo/Chat" => grpc.streaming(Method(chat), request).await,
            _ => Status::unimplemented("").into_http(),
        }
    }

    async fn unary(self, request: Request<Note>) -> Result<Note, Status> {
        *self.last_metadata.lock().unwrap() = request.metadata().clone();
        match &*request.into_inner().text {
            "fail" => Err(failure()),
            "hang" => {
                let _hanging = self.hanging.subscribe();
                std::future::pending().await
            }
            text => Ok(note(&format!("{}: {text}", self.id))),
        }
    }
}

async fn split(request: Request<Note>) -> Result<impl Stream<Item = Result<Note, Status>>, Status> {
    let answer = |word| if word == "fail" { Err(failure()) } else { Ok(note(word)) };
    Ok(stream::iter(request.get_ref().text.split(' ').map(answer).collect::<Vec<_>>()))
}

async fn join(request: Request<Streaming<Note>>) -> Result<Note, Status> {
    Ok(note(&request.into_inner().map_ok(|note| note.text).try_collect::<Vec<_>>().await?.join(" ")))
}

async fn chat(request: Request<Streaming<Note>>) -> Result<Streaming<Note>, Status> {
    Ok(request.into_inner())
}

impl<F, In, Out, Answer> Service<Request<In>> for Method<F>
where
    F: FnMut(Request<In>) -> Answer,
    Answer: Future<Output = Result<Out, Status>> + Send + 'static,
{
    type Response = Response<Out>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Out>, Status>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let answer = self.0(request);
        Box::pin(async move { answer.await.map(Response::new) })
    }
}

impl EchoClient {
    pub async fn connect(address: std::net::SocketAddr) -> Self {
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(dial(address).await)).await.unwrap();
        tokio::spawn(connection);
        Self(tonic::client::Grpc::with_origin(Connection(sender), "http://api".parse().unwrap()))
    }

    pub async fn unary(&mut self, request: impl tonic::IntoRequest<Note>) -> Result<String, Status> {
        let call = self.0.unary(request.into_request(), "/test.Echo/Unary".parse().unwrap(), codec());
        Ok(soon("an answer", call).await?.into_inner().text)
    }

    pub async fn split(&mut self, text: &str) -> Streaming<Note> {
        let call = self.0.server_streaming(Request::new(note(text)), "/test.Echo/Split".parse().unwrap(), codec());
        soon("an answer", call).await.unwrap().into_inner()
    }

    pub async fn join(&mut self, words: &[&str]) -> String {
        let notes = stream::iter(words.iter().map(|word| note(word)).collect::<Vec<_>>());
        let call = self.0.client_streaming(Request::new(notes), "/test.Echo/Join".parse().unwrap(), codec());
        soon("an answer", call).await.unwrap().into_inner().text
    }

    /// The request ends when the sender is dropped.
    pub async fn chat(&mut self) -> (tokio::sync::mpsc::UnboundedSender<Note>, Streaming<Note>) {
        let (sender, mut notes) = tokio::sync::mpsc::unbounded_channel();
        let notes = stream::poll_fn(move |context| notes.poll_recv(context));
        let call = self.0.streaming(Request::new(notes), "/test.Echo/Chat".parse().unwrap(), codec());
        (sender, soon("an answer", call).await.unwrap().into_inner())
    }
}

impl Service<http::Request<tonic::body::Body>> for Connection {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        self.0.send_request(request).boxed()
    }
}
