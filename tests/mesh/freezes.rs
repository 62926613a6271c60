//! A callee's sidecar that freezes under work which is already old.

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

async fn freeze(process: &Process) {
    process.signal(Signal::STOP);
    sleep(secs(6)).await;
    process.signal(Signal::CONT);
}

#[tokio::test]
async fn a_request_that_has_waited_over_ten_seconds_is_still_given_up() {
    let wait_via = async |via| {
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "").await;
        let freeze_later = async {
            eventually("the application has the request", async || api.app.waiting() == 1).await;
            sleep(secs(12)).await;
            api.sidecar.signal(Signal::STOP);
        };
        tokio::join!(proxy.send(post("/hang", "order")), freeze_later).0.assert_error(503, "peer-silent");
    };
    join_all(Via::MESH.map(wait_via)).await;
}

#[tokio::test]
async fn an_established_stream_survives_a_freeze_of_six_seconds() {
    let stream_via = async |(via, protocol)| {
        let mesh = Mesh::new(protocol).await;
        let api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "").await;
        let (feed, body) = channel();
        feed.data("before").await;
        let mut echo = proxy.http2().await.open(request("POST", "/echo").body(body)).await.into_body();
        assert_eq!(next_data(&mut echo).await, "before");
        tokio::join!(freeze(&api.sidecar), feed.data("during"));
        assert_eq!(next_data(&mut echo).await, "during");
    };
    join_all([(Via::Sidecar, "http"), (Via::Sidecar, "grpc"), (Via::Gateway, "http2")].map(stream_via)).await;
}

#[tokio::test]
async fn an_established_tunnel_survives_a_freeze_of_six_seconds() {
    let tunnel_via = async |(via, protocol)| {
        let mesh = Mesh::new(protocol).await;
        let api = mesh.service("api").start().await;
        let app = api.app.take_over().await;
        let proxy = mesh.proxy(via, "").await;
        let mut client = proxy.raw().await;
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        // To a TCP service these are only bytes.
        client.send(format!("GET / HTTP/1.1\r\nHost: api\r\n{upgrade}")).await;
        let mut server = app.accept().await;
        server.head().await;
        server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}")).await;
        client.head().await;

        tokio::join!(freeze(&api.sidecar), client.send("during"));
        server.expect("during").await;
        server.send("after").await;
        client.expect("after").await;
    };
    join_all([(Via::Sidecar, "tcp"), (Via::Sidecar, "http"), (Via::Gateway, "http")].map(tunnel_via)).await;
}
