//! Raw TCP.

use crate::http1::Ends;
use crate::support::*;

async fn connected(ends: &Ends) -> (Raw, Raw) {
    tokio::join!(ends.web.raw(), ends.app.accept())
}

#[tokio::test]
async fn a_server_greets_a_silent_client() {
    let ends = Ends::new("tcp").await;
    let (mut client, mut server) = connected(&ends).await;
    server.send("220 ready\r\n").await;
    client.expect("220 ready\r\n").await;
    client.send("GET /../not-http HTTP/1.1\r\n\r\n").await;
    server.expect("GET /../not-http HTTP/1.1\r\n\r\n").await;
}

#[tokio::test]
async fn either_side_may_half_close_and_still_hear_ten_megabytes() {
    let ends = Ends::new("tcp").await;
    let reply = payload_bytes(10_000_000);
    for client_first in [true, false] {
        let (client, server) = connected(&ends).await;
        let (mut first, mut second) = if client_first { (client, server) } else { (server, client) };
        first.send("last words").await;
        first.half_close().await;
        assert_eq!(second.rest().await.unwrap(), b"last words");
        let answer = async {
            second.send(&reply).await;
            second.half_close().await;
        };
        assert!(tokio::join!(first.rest(), answer).0.unwrap() == reply);
    }
}

#[tokio::test]
async fn an_abort_is_not_shown_as_a_clean_end() {
    let ends = Ends::new("tcp").await;
    for client_aborts in [true, false] {
        let (client, server) = connected(&ends).await;
        let (mut aborting, mut other) = if client_aborts { (client, server) } else { (server, client) };
        aborting.send("part").await;
        other.expect("part").await;
        aborting.abort();
        assert!(other.rest().await.is_err());
    }
}

#[tokio::test]
async fn half_open_pairs_whose_other_end_is_gone_are_reclaimed() {
    let ends = Ends::new("tcp").await;
    let descriptors = || ends.web.sidecar.descriptors() + ends.api.sidecar.descriptors();
    // These have every worker start and open its link.
    let _open = [connected(&ends).await, connected(&ends).await, connected(&ends).await, connected(&ends).await];
    let before = descriptors();
    let mut servers = Vec::new();
    for _ in 0..30 {
        let (mut client, mut server) = connected(&ends).await;
        client.half_close().await;
        server.assert_closed().await;
        client.abort();
        servers.push(server);
    }
    eventually("the pairs are closed", async || descriptors() <= before).await;
}

#[tokio::test]
async fn connections_are_balanced_and_move_on_from_a_dead_application_with_their_first_bytes() {
    let mesh = Mesh::new("tcp").await;
    let [down, ..] = &mesh.instances::<3>("api").await;
    down.app.stop().await;
    let web = mesh.caller("api").await;
    let mut sources = std::collections::BTreeSet::new();
    for _ in 0..12 {
        sources.insert(web.get("/").await.from().to_owned());
    }
    assert!(sources.iter().eq(["api-2", "api-3"]), "{sources:?}");
}

#[tokio::test]
async fn with_no_instance_the_connection_is_closed() {
    let mesh = Mesh::new("tcp").await;
    let web = mesh.caller("nobody").await;
    web.raw().await.assert_closed().await;
    web.admin.counts("errors_total reason=no-healthy-instance", 1).await;
}

#[tokio::test]
async fn a_proxy_line_tells_the_server_its_callers_address_on_request() {
    let mesh = Mesh::new("tcp").await;
    mesh.annotated("ServiceDefaults", "api", "pointsman-forward-address: 'true'", "");
    let (web, api) = mesh.pair().await;
    let (app, mut client) = (api.app.take_over().await, web.raw().await);
    client.send("hello").await;
    let mut server = app.accept().await;
    let line = server.until("\r\n").await.unwrap();
    assert!(line.starts_with("PROXY TCP4 127.0.0.1 ") && line.split(' ').count() == 6, "{line}");
    server.expect("hello").await;
}

#[tokio::test]
async fn another_proxy_gets_plain_tcp_inside_tls_with_half_close() {
    let mesh = Mesh::new("tcp").await;
    let api = mesh.service("api").start().await;
    let app = api.app.take_over().await;
    let mut client = Raw::over(api.dial_inbound(&Identity::of(&mesh, "web").await.connector(&mesh)).await.unwrap());
    let mut server = app.accept().await;
    client.half_close().await;
    server.assert_closed().await;
    server.send("goodbye").await;
    drop(server);
    assert_eq!(client.rest().await.unwrap(), b"goodbye");
}
