//! gRPC, with tonic at both ends.

use rustix::process::Signal;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status, Streaming};

use crate::support::*;

async fn connected(mesh: &Mesh) -> (EchoClient, EchoServer, [Instance; 2]) {
    let (web, api) = mesh.pair().await;
    (EchoClient::connect(web.upstream()).await, EchoServer::replace(&api.app, &api.id).await, [web, api])
}

async fn next(notes: &mut Streaming<Note>) -> Result<Option<Note>, Status> {
    soon("a message", notes.message()).await
}

#[tokio::test]
async fn all_four_call_types_work_over_ipv4_and_ipv6() {
    for net in [Loopback::v4(), Loopback::v6()] {
        let mut mesh = Mesh::new("grpc").await;
        mesh.net = net;
        let (mut client, _server, _sidecars) = connected(&mesh).await;
        let large = "x".repeat(3_000_000);
        assert!(client.unary(note(&large)).await.unwrap() == format!("api-1: {large}"));
        assert_eq!(client.join(&["a", "b", "c"]).await, "a b c");

        let mut words = client.split("a b").await;
        for expected in [Some(note("a")), Some(note("b")), None] {
            assert_eq!(next(&mut words).await.unwrap(), expected);
        }

        let (say, mut heard) = client.chat().await;
        for text in ["one", "", "three"] {
            say.send(note(text)).unwrap();
            assert_eq!(next(&mut heard).await.unwrap(), Some(note(text)));
        }
        drop(say);
        assert_eq!(next(&mut heard).await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_status_keeps_its_message_and_metadata_with_or_without_data_before_it() {
    let mesh = Mesh::new("grpc").await;
    let (mut client, _server, _sidecars) = connected(&mesh).await;
    let mut words = client.split("first fail").await;
    assert_eq!(next(&mut words).await.unwrap(), Some(note("first")));
    for status in [next(&mut words).await.unwrap_err(), client.unary(note("fail")).await.unwrap_err()] {
        assert_eq!((status.code(), status.message()), (Code::NotFound, "no such café: 100%"));
        assert_eq!(status.metadata().get("x-hint").unwrap(), "ask again");
    }
}

#[tokio::test]
async fn metadata_a_deadline_and_a_cancellation_reach_the_server() {
    let mesh = Mesh::new("grpc").await;
    let (mut client, server, _sidecars) = connected(&mesh).await;
    let mut request = Request::new(note("hang"));
    request.set_timeout(secs(7));
    request.metadata_mut().insert_bin("trace-bin", MetadataValue::from_bytes(&[0, 255]));
    let sent = request.metadata().clone();
    tokio::select! {
        answer = client.unary(request) => panic!("{answer:?}"),
        () = eventually("the call has arrived", async || server.hanging() == 1) => {}
    }
    assert_eq!(server.metadata().get("grpc-timeout").unwrap(), sent.get("grpc-timeout").unwrap());
    assert_eq!(server.metadata().get_bin("trace-bin").unwrap().to_bytes().unwrap(), [0, 255][..]);
    eventually("the server has heard of the cancellation", async || server.hanging() == 0).await;
    client.unary(note("again")).await.unwrap();
}

#[tokio::test]
async fn the_calls_of_one_channel_are_balanced() {
    let mesh = Mesh::new("grpc").await;
    let instances: [_; 3] = mesh.instances("api").await;
    for instance in &instances {
        EchoServer::replace(&instance.app, &instance.id).await;
    }
    let web = mesh.caller("api").await;
    let mut client = EchoClient::connect(web.upstream()).await;
    let each_once = async || {
        let mut answers = Vec::new();
        for _ in 0..3 {
            answers.push(client.unary(note("hi")).await.unwrap());
        }
        answers.sort();
        answers == ["api-1: hi", "api-2: hi", "api-3: hi"]
    };
    eventually("three calls reach three instances", each_once).await;
}

#[tokio::test]
async fn a_stream_that_the_proxy_cuts_ends_with_a_status_that_says_why() {
    let mesh = Mesh::new("grpc").await;
    let (mut client, _server, [_web, api]) = connected(&mesh).await;
    let (_say, mut heard) = client.chat().await;
    mesh.intentions("api", "{name: web, action: deny}");
    let status = next(&mut heard).await.unwrap_err();
    assert!(status.code() == Code::PermissionDenied && status.message().starts_with("denied"), "{status:?}");

    api.admin.reloads(|| mesh.intentions("api", "{name: web, action: allow}")).await;
    let (_say, mut heard) = client.chat().await;
    api.sidecar.signal(Signal::KILL);
    assert_eq!(next(&mut heard).await.unwrap_err().code(), Code::Unavailable);
}
