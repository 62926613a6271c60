//! HTTP/2 and gRPC, and crossing between HTTP versions.

use http::{HeaderMap, Version};
use hyper::body::Body as _;

use crate::http1::Ends;
use crate::support::*;

fn trailer(name: &'static str, value: u32) -> HeaderMap {
    [(name.parse().unwrap(), value.into())].into_iter().collect()
}

#[tokio::test]
async fn any_caller_reaches_any_application_with_large_bodies_intact() {
    for (protocol, version) in [("http", Version::HTTP_11), ("http2", Version::HTTP_2), ("grpc", Version::HTTP_2)] {
        let mesh = Mesh::new(protocol).await;
        let (web, api) = mesh.pair().await;
        for mut client in [web.http1().await, web.http2().await] {
            for body in [payload(3_000_000), full(payload_bytes(3_000_000))] {
                let call = request("PUT", "/bytes/5000000").header("host", "shop.test:81").body(body);
                let response = client.open(call).await;
                assert!(response.headers()["x-received"] == "3000000" && response.headers()["x-intact"] == "true");
                Checker::read(response.into_body()).await.assert_whole(5_000_000);
                assert_eq!((api.app.last().version, &*api.app.last().host), (version, "shop.test:81"));
            }
        }
    }
}

#[tokio::test]
async fn split_cookies_are_joined_for_an_http_1_application() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    web.http2().await.send(get("/").header("cookie", "a=1").header("cookie", "b=2")).await.assert_ok();
    assert_eq!(api.app.last().header("cookie"), "a=1; b=2");
}

#[tokio::test]
async fn an_http_1_application_gets_the_length_of_an_empty_post_and_the_trailers_of_a_sized_one() {
    let ends = Ends::new("http").await;
    let mut caller = Frames::client(ends.web.raw().await).await;
    let whole = Frames::END_HEADERS | Frames::END_STREAM;
    caller.send(Frames::HEADERS, whole, 1, &Frames::request("POST", "/", &[])).await.unwrap();
    let mut first = ends.app.accept().await;
    assert!(first.head().await.contains("content-length: 0\r\n"));

    let head = Frames::request("POST", "/", &[("content-length", "4"), ("trailer", "x-sum")]);
    caller.send(Frames::HEADERS, Frames::END_HEADERS, 3, &head).await.unwrap();
    caller.send(Frames::DATA, 0, 3, b"body").await.unwrap();
    caller.send(Frames::HEADERS, whole, 3, &Frames::block(&[("x-sum", "7")])).await.unwrap();
    let (mut second, mut trailers) = (ends.app.accept().await, HeaderMap::new());
    second.head().await;
    assert_eq!(second.chunks(&mut trailers).await, b"body");
    assert_eq!(trailers, trailer("x-sum", 7));
}

#[tokio::test]
async fn a_call_streams_both_ways_and_keeps_its_trailers_and_deadline() {
    let mesh = Mesh::new("grpc").await;
    let (web, api) = mesh.pair().await;
    let (feed, body) = channel();
    let mut response = web.http2().await.open(grpc("/echo").header("grpc-timeout", "30S").body(body)).await;
    for message in ["one", "two"] {
        feed.data(message).await;
        assert_eq!(next_data(response.body_mut()).await, message);
    }
    feed.trailers(trailer("grpc-status", 9)).await;
    assert_eq!(Reply::read(response).await.unwrap().trailers, trailer("grpc-status", 9));
    assert_eq!((&*api.app.last().header("te"), &*api.app.last().header("grpc-timeout")), ("trailers", "30S"));
}

#[tokio::test]
async fn a_reply_of_headers_alone_stays_one_frame() {
    let mesh = Mesh::new("grpc").await;
    let (web, api) = mesh.pair().await;
    api.app.script(|_| Answer::grpc(5));
    let response = web.http2().await.open(grpc("/Find")).await;
    assert!(response.body().is_end_stream() && response.headers()["grpc-status"] == "5", "{response:?}");
}

#[tokio::test]
async fn data_and_status_arrive_though_the_server_resets_a_caller_that_is_still_sending() {
    let ends = Ends::new("grpc").await;
    let (feed, body) = channel();
    feed.data("more to come").await;
    let serve = async {
        let mut server = Frames::server(ends.app.accept().await).await;
        let stream = server.next().await.unwrap().stream;
        let status = Frames::block(&[("grpc-status", "3")]);
        let frames = [
            Frames::encode(Frames::HEADERS, Frames::END_HEADERS, stream, &Frames::block(&[(":status", "200")])),
            Frames::encode(Frames::DATA, 0, stream, b"result"),
            Frames::encode(Frames::HEADERS, Frames::END_HEADERS | Frames::END_STREAM, stream, &status),
            Frames::encode(Frames::RST_STREAM, 0, stream, &[0; 4]),
        ];
        server.0.send(frames.concat()).await;
        server
    };
    let mut client = ends.web.http2().await;
    let (reply, _server) = tokio::join!(client.send(grpc("/Upload").body(body)), serve);
    assert_eq!((&*reply.text(), &*reply.grpc_status()), ("result", "3"));
}

#[tokio::test]
async fn a_stream_that_the_application_refuses_moves_on_whatever_its_method() {
    let mesh = Mesh::new("grpc").await;
    let [refusing, _serving] = &mesh.instances("api").await;
    refusing.app.take_over().await.serve(|connection| async {
        let mut server = Frames::server(connection).await;
        while let Some(frame) = server.next().await {
            if frame.kind == Frames::HEADERS {
                let _ = server.send(Frames::RST_STREAM, 0, frame.stream, &7u32.to_be_bytes()).await;
            }
        }
    });
    let web = mesh.caller("api").await;
    assert_eq!(web.http2().await.tally(10, |_| grpc("/Order")).await.sources(), ["api-2"]);
    web.admin.counts("retries_total reason=refused-stream", 1).await;
}

#[tokio::test]
async fn the_proxys_own_errors_carry_a_grpc_status() {
    let mesh = Mesh::new("grpc").await;
    mesh.route("api", "requestTimeout: 200ms");
    let _api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").upstream("nobody").start().await;
    for (upstream, reason, status) in [(0, "request-timeout", "4"), (1, "no-healthy-instance", "14")] {
        let reply = Client::http2(web.upstreams[upstream]).await.send(grpc("/hang")).await;
        assert_eq!((reply.status, reply.from(), &*reply.grpc_status()), (200, reason, status));
        assert_eq!(reply.header("content-type"), "application/grpc");
    }
}

#[tokio::test]
async fn one_channel_reaches_new_instances_without_reconnecting() {
    let mesh = Mesh::new("grpc").await;
    let (web, _first) = mesh.pair().await;
    let mut channel = web.http2().await;
    assert_eq!(channel.tally(10, |_| grpc("/Call")).await.sources(), ["api-1"]);
    let _more: [_; 4] = mesh.instances("api").await;
    let even = async || channel.tally(50, |_| grpc("/Call")).await.0.values().eq(&[10; 5]);
    eventually("calls spread over all five", even).await;
}

#[tokio::test]
async fn five_thousand_cancelled_calls_leave_the_connection_and_its_other_calls_alone() {
    let mesh = Mesh::new("grpc").await;
    let (web, api) = mesh.pair().await;
    let mut client = web.http2().await;
    let (feed, body) = channel();
    let mut bystander = client.open(grpc("/echo").body(body)).await.into_body();

    for round in 1..=100 {
        let mut calls = tokio::task::JoinSet::new();
        for mut client in (0..50).map(|_| client.share()) {
            calls.spawn(async move { client.send(grpc("/hang")).await });
        }
        eventually("the calls have arrived", async || api.app.requests() == 1 + round * 50).await;
        calls.shutdown().await;
    }
    eventually("the application has heard of each", async || api.app.waiting() == 0).await;
    feed.data("still here").await;
    assert_eq!(next_data(&mut bystander).await, "still here");
}

#[tokio::test]
async fn a_hundred_thousand_tiny_messages_reach_a_slow_reader() {
    let mesh = Mesh::new("grpc").await;
    let (web, api) = mesh.pair().await;
    api.app.script(|_| {
        let message = || Ok(hyper::body::Frame::data(bytes::Bytes::from_static(&[0, 0, 0, 0, 2, 8, 1])));
        let messages = futures_util::stream::iter(std::iter::repeat_with(message).take(100_000));
        Answer::status(200).body(Body::new(http_body_util::StreamBody::new(messages)))
    });
    let mut client = web.http1().await;
    let response = client.open(get("/")).await;
    sleep(secs(1)).await;
    assert_eq!(Checker::read(response.into_body()).await.length, 700_000);
    assert_eq!(api.app.connections(), 1);
}
