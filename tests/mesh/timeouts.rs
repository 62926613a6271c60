//! Only the timeouts that were asked for apply.

use crate::support::*;

#[tokio::test]
async fn a_request_timeout_answers_504_and_cancels_the_applications_work() {
    let mesh = Mesh::new("http2").await;
    mesh.route("api", "requestTimeout: 2s");
    let (web, api) = mesh.pair().await;
    web.settles_on(&["api-1"]).await;
    let (mut client, start) = (web.http1().await, Instant::now());
    client.send(get("/hang")).await.assert_error(504, "request-timeout");
    assert!(start.elapsed() >= secs(2));
    eventually("the application is told", async || api.app.waiting() == 0).await;
    assert!(client.try_send(get("/drip/1000/20")).await.is_err(), "a cut response must not look whole");
}

#[tokio::test]
async fn a_request_timeout_spans_all_retries() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "requestTimeout: 500ms, retryOn: [5xx], numRetries: 50");
    let (web, api) = mesh.pair().await;
    api.app.script(|_| Answer::status(500).after(ms(200)));
    web.get("/").await.assert_error(504, "request-timeout");
    assert!(api.app.requests() <= 3);
}

#[tokio::test]
async fn a_request_timeout_starts_when_the_upload_ends() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "requestTimeout: 3s");
    let (web, _api) = mesh.pair().await;
    let (feed, body) = channel();
    let upload = async move {
        feed.data("slow").await;
        sleep(secs(4)).await;
    };
    tokio::join!(web.send(request("POST", "/").body(body)), upload).0.assert_ok();
}

#[tokio::test]
async fn an_idle_timeout_spares_a_stream_that_keeps_moving() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "idleTimeout: 4s");
    let (web, _api) = mesh.pair().await;
    let (silent, moving) = tokio::join!(web.get("/hang"), web.get("/drip/30/200"));
    silent.assert_error(504, "idle-timeout");
    assert_eq!(moving.body.len(), 30);
}

#[tokio::test]
async fn a_resolver_and_the_callee_have_request_timeouts_too() {
    for (kind, spec) in
        [("ServiceResolver", "requestTimeout: 200ms"), ("ServiceDefaults", "localRequestTimeoutMs: 200")]
    {
        let mesh = Mesh::new("http").await;
        mesh.entry(kind, "api", spec);
        let (web, _api) = mesh.pair().await;
        web.get("/hang").await.assert_error(504, "request-timeout");
    }
}

#[tokio::test]
async fn a_connect_timeout_covers_a_handshake_that_never_ends() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceResolver", "api", "connectTimeout: 200ms");
    let _mute = RawListener::bind(mesh.service("api").register().inbound);
    mesh.caller("api").await.get("/").await.assert_error(503, "connect-timeout");
}

#[tokio::test]
async fn with_no_timeout_set_nothing_is_cut_at_fifteen_seconds() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceDefaults", "db", "protocol: tcp");
    let routes =
        "routes: [{match: {http: {header: [{name: x-long, present: true}]}}, destination: {requestTimeout: 2m}}]";
    mesh.entry("ServiceRouter", "api", routes);
    let (_api, db) = (mesh.service("api").start().await, mesh.service("db").start().await);
    db.app.take_over().await.echo();
    let web = mesh.service("web").upstream("api").upstream("db").start().await;
    let mut idle = Raw::connect(web.upstreams[1]).await;

    let (plain, routed) = tokio::join!(web.get("/delay/15500"), web.send(get("/delay/15500").header("x-long", 1)));
    plain.assert_ok();
    routed.assert_ok();
    idle.assert_echoes().await;
}

#[tokio::test]
async fn a_head_that_trickles_in_is_cut_off() {
    let mesh = Mesh::new("http").await;
    let web = mesh.service("web").upstream("api").flags("--head-timeout 300ms").start().await;
    let (mut slow, mut mute) = (web.raw().await, Raw::connect(web.inbound).await);
    slow.send("GET / HTTP/1.1\r\nHost: a").await;
    slow.reply().await.assert_error(408, "head-timeout");
    slow.assert_closed().await;
    mute.assert_closed().await;
}
