//! Leaves and roots change under running sidecars.

use std::os::unix::fs::symlink;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::*;

const EXPIRY: &str = "certificate_expiry_timestamp_seconds";

async fn seconds_left(instance: &Instance) -> i64 {
    instance.admin.metrics().await.sum(EXPIRY) as i64
        - SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

#[tokio::test]
async fn renewed_leaves_are_served_and_streams_outlive_the_old_ones() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue web api --ttl 15s").await.success();
    let expired = Instant::now() + secs(16);
    let (web, api) = mesh.pair().await;
    let load = Load::mixed(web.upstream()).await;
    let (feed, body) = channel();
    let mut stream = web.http2().await.open(request("POST", "/echo").body(body)).await.into_body();
    assert!((0..=15).contains(&seconds_left(&api).await));

    mesh.run("ca issue web api --ttl 1h").await.success();
    eventually("both serve the new leaf", async || seconds_left(&api).await.min(seconds_left(&web).await) > 3000).await;
    let handshake = api.dial_inbound(&Identity::of(&mesh, "web").await.connector(&mesh)).await.unwrap();
    assert_eq!(handshake.get_ref().1.peer_certificates().unwrap(), Identity::of(&mesh, "api").await.chain());

    tokio::time::sleep_until((expired + secs(1)).into()).await;
    feed.data("still here").await;
    assert_eq!(next_data(&mut stream).await, "still here");
    load.finish().await.assert_no_failure();
}

#[tokio::test]
async fn a_link_ends_with_either_peers_certificate_and_a_new_one_mends_it() {
    let expire = async |service: &str| {
        let mesh = Mesh::new("http").await;
        mesh.run(&format!("ca issue {service} --ttl 12s")).await.success();
        let (web, api) = mesh.pair().await;
        let endless = web.http1().await.open(get("/drip/100000/50")).await;
        assert_eq!(endless.status(), 200);
        assert!(Reply::read(endless).await.is_err());
        eventually("calls are refused", async || web.get("/").await.from() == "tls-failed").await;
        let checker = if service == "api" { &web } else { &api };
        checker.sidecar.logs("expired").await;

        mesh.run(&format!("ca issue {service}")).await.success();
        web.settles_on(&["api-1"]).await;
    };
    tokio::join!(expire("web"), expire("api"));
}

#[tokio::test]
async fn a_link_ends_with_an_intermediate_or_a_root_that_expires_before_the_leaf() {
    let expire = async |service: &str, is_root: bool| {
        let mesh = Mesh::new("http").await;
        let (issuer, certificate) = Root::until(12, (!is_root).then(|| Root::of(&mesh)).as_ref());
        let mut identity = issuer.sign(&[&Mesh::spiffe_id(service)]);
        match is_root {
            true => mesh.write("certs/ca.pem", &(mesh.read("certs/ca.pem") + &certificate)),
            false => identity.certificate += &certificate,
        }
        identity.install(&mesh, service);
        let (web, api) = mesh.pair().await;
        let endless = web.http1().await.open(get("/drip/100000/50")).await;
        assert_eq!(endless.status(), 200);
        assert!(soon("the stream ends", Reply::read(endless)).await.is_err());
        eventually("calls are refused", async || web.get("/").await.from() == "tls-failed").await;
        let holder = if service == "api" { &api } else { &web };
        assert!(seconds_left(holder).await <= 0 && !holder.admin.is_ready().await);
    };
    tokio::join!(expire("web", false), expire("api", false), expire("web", true), expire("api", true));
}

#[tokio::test]
async fn another_proxy_is_sent_away_in_good_time_and_its_streams_end_with_its_certificate() {
    let mesh = Mesh::new("http2").await;
    let api = mesh.service("api").start().await;
    let web = Root::of(&mesh).sign_valid(&[&Mesh::spiffe_id("web")], -60, 16);
    let last_seconds = Instant::now() + secs(13);
    let dial = async |alpn| api.dial_inbound(&web.connector_for(&mesh, rustls::ALL_VERSIONS, &[alpn])).await.unwrap();
    let (mut http1, mut http2) =
        (Client::http1_over(dial("http/1.1").await).await, Client::http2_over(dial("h2").await).await);
    let endless = Client::http1_over(dial("http/1.1").await).await.open(get("/drip/100000/50")).await;
    let (feed, body) = channel();
    let mut stream = http2.open(request("POST", "/echo").body(body)).await.into_body();

    eventually("HTTP/1 is told to close", async || http1.send(get("/")).await.header("connection") == "close").await;
    eventually("HTTP/2 takes no new stream", async || http2.try_send(get("/")).await.is_err()).await;
    assert!(Instant::now() < last_seconds, "a slow request would have met the end");
    feed.data("still here").await;
    assert_eq!(next_data(&mut stream).await, "still here");

    assert!(soon("the HTTP/1 stream ends", Reply::read(endless)).await.is_err());
    assert!(soon("the HTTP/2 stream ends", http_body_util::BodyExt::collect(stream)).await.is_err());
    api.sidecar.logs("expired").await;
}

#[tokio::test]
async fn another_proxys_tcp_connection_ends_with_its_certificate() {
    let mesh = Mesh::new("tcp").await;
    let db = mesh.service("db").start().await;
    db.app.take_over().await.echo();
    let web = Root::of(&mesh).sign_valid(&[&Mesh::spiffe_id("web")], -60, 10);
    let mut connection = Raw::over(db.dial_inbound(&web.connector(&mesh)).await.unwrap());
    connection.assert_echoes().await;
    connection.assert_closed().await;
    db.sidecar.logs("expired").await;
}

#[tokio::test]
async fn a_connection_to_another_proxy_ends_with_its_certificate() {
    let mesh = Mesh::new("tcp").await;
    let listener = RawListener::bind(mesh.service("db").register().inbound);
    let web = mesh.caller("db").await;
    let acceptor = Root::of(&mesh).sign_valid(&[&Mesh::spiffe_id("db")], -60, 10).acceptor();
    let mut caller = web.raw().await;
    caller.send("hello").await;
    let mut callee = Raw::over(acceptor.accept(listener.accept().await.0).await.unwrap());
    callee.expect("hello").await;
    caller.assert_closed().await;
    web.sidecar.logs("trust-lost").await;
}

#[tokio::test]
async fn a_root_rotation_fails_no_request_and_then_old_leaves_are_refused() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let load = Load::mixed(web.upstream()).await;
    let (feed, body) = channel();
    let mut stream = web.http2().await.open(request("POST", "/echo").body(body)).await.into_body();
    let old_root = mesh.read("certs/ca.pem");
    let old_leaf = Root::of(&mesh).sign(&[&Mesh::spiffe_id("straggler")]);

    // The straggler trusts both roots, so that only the sidecar can refuse. It keeps a connection and a session.
    mesh.run("ca rotate --stage add").await.success();
    let straggler = old_leaf.connector(&mesh);
    let mut kept = Client::http1_over(api.dial_inbound(&straggler).await.unwrap()).await;
    kept.send(get("/")).await.assert_ok();
    mesh.run("ca rotate").await.success();

    assert!(!mesh.read("certs/ca.pem").contains(&old_root));
    eventually("the old leaf is refused", async || api.call_inbound(&straggler, get("/")).await.is_none()).await;
    eventually("its connection ends", async || kept.try_send(get("/")).await.is_err()).await;
    mesh.caller("api").await.get("/").await.assert_ok();
    feed.data("still here").await;
    assert_eq!(next_data(&mut stream).await, "still here");
    load.finish().await.assert_no_failure();
}

#[tokio::test]
async fn a_link_does_not_outlast_its_peers_root() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").certs("forgotten").start().await;
    let endless = web.http1().await.open(get("/drip/100000/50")).await;
    assert_eq!(endless.status(), 200);
    mesh.run("ca rotate --wait 0s").await.success();
    assert!(Reply::read(endless).await.is_err());
    let seen = api.app.requests();
    web.get("/").await.assert_error(503, "tls-failed");
    assert_eq!(api.app.requests(), seen);
}

#[tokio::test]
async fn certificates_behind_a_swapped_symlink_reload_and_broken_ones_are_not_taken() {
    let mesh = Mesh::new("http").await;
    let publish = async |folder: &str, ttl: &str| {
        mesh.run(&format!("ca issue api --certs {folder} --ca certs.ca --ttl {ttl}")).await.success();
        symlink(folder, mesh.path("next")).unwrap();
        std::fs::rename(mesh.path("next"), mesh.path("mounted")).unwrap();
    };
    publish("first", "1h").await;
    let api = mesh.service("api").certs("mounted").start().await;
    publish("second", "3h").await;
    eventually("the new leaf is served", async || seconds_left(&api).await > 7200).await;

    mesh.write("second/api.pem", &mesh.read("first/api.pem"));
    api.sidecar.logs("api.key").await;
    mesh.write("second/ca.pem", "");
    mesh.caller("api").await.get("/").await.assert_ok();
    assert!(seconds_left(&api).await > 7200);
}

#[tokio::test]
async fn a_certificate_near_its_end_is_warned_of() {
    let mesh = Mesh::new("http").await;
    let aging = Root::of(&mesh).sign_valid(&[&Mesh::spiffe_id("api")], -72 * 3600, 600);
    aging.install(&mesh, "api");
    let api = mesh.service("api").start().await;
    let warned = async || api.sidecar.log().lines().any(|line| line.contains("WARN") && line.contains("expires"));
    eventually("it warns", warned).await;
}
