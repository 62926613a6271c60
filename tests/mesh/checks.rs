//! Health checks run in the instance's own sidecar, which tells its callers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use crate::support::*;

const HTTP_CHECK: &str = "check: {http: 'http://$APP/health', interval: 50ms}";

/// Sets what `/health` answers.
fn health_of(app: &App) -> Arc<AtomicU16> {
    let status = Arc::new(AtomicU16::new(200));
    let shared = status.clone();
    app.script(move |seen| Answer::status(if seen.target == "/health" { shared.load(SeqCst) } else { 200 }));
    status
}

#[tokio::test]
async fn a_failing_http_check_takes_an_instance_out_until_it_passes_with_no_failed_request() {
    let mesh = Mesh::new("http").await;
    let checked = mesh.service("api").with(HTTP_CHECK).start().await;
    let health = health_of(&checked.app);
    let (web, _other) = mesh.pair().await;
    let load = Load::mixed(web.upstream()).await;
    health.store(500, SeqCst);
    web.settles_on(&["api-2"]).await;
    checked.sidecar.logs("500").await;
    health.store(204, SeqCst);
    web.settles_on(&["api-1", "api-2"]).await;
    load.finish().await.assert_no_failure();
}

#[tokio::test]
async fn a_warning_lowers_the_weight_and_only_passing_excludes_it() {
    let mesh = Mesh::new("http").await;
    let checked = mesh.service("api").with(HTTP_CHECK).with("weights: {passing: 9, warning: 1}").start().await;
    let (web, _other) = mesh.pair().await;
    health_of(&checked.app).store(429, SeqCst);
    eventually("both get the same", async || web.tally(20).await.of("api-1") == 10).await;
    mesh.entry("ServiceResolver", "api", "defaultSubset: well, subsets: {well: {onlyPassing: true}}");
    web.settles_on(&["api-2"]).await;
}

#[tokio::test]
async fn a_tcp_check_follows_its_port() {
    let mesh = Mesh::new("http").await;
    let port = App::start("port", mesh.net.address());
    let _api = mesh.service("api").with(&format!("check: {{tcp: '{}', interval: 50ms}}", port.address)).start().await;
    let web = mesh.caller("api").await;
    web.get("/").await.assert_ok();
    port.stop().await;
    eventually("the instance is out", async || web.get("/").await.status == 503).await;
    port.resume();
    web.settles_on(&["api-1"]).await;
}

#[tokio::test]
async fn a_grpc_check_passes_only_while_the_service_is_serving() {
    let mesh = Mesh::new("http").await;
    let health = App::start("health", mesh.net.address());
    let report = |status: u8| {
        health.script(move |_| {
            let (feed, body) = channel();
            tokio::spawn(async move {
                feed.data(vec![0, 0, 0, 0, 2, 8, status]).await;
                feed.trailers([("grpc-status".parse().unwrap(), 0.into())].into_iter().collect()).await;
            });
            Answer::status(200).header("content-type", "application/grpc").body(body)
        });
    };
    report(2);
    let check = format!("check: {{grpc: '{}/shop', interval: 50ms}}", health.address);
    let _checked = mesh.service("api").with(&check).start().await;
    let (web, _other) = mesh.pair().await;
    web.settles_on(&["api-2"]).await;
    report(1);
    web.settles_on(&["api-1", "api-2"]).await;
    assert_eq!(health.last().target, "/grpc.health.v1.Health/Check");
    health.script(|_| Answer::grpc(5));
    web.settles_on(&["api-2"]).await;
}

#[tokio::test]
async fn an_https_check_verifies_the_certificate_unless_told_not_to() {
    let mesh = Mesh::new("http").await;
    let (address, acceptor) = (mesh.net.address(), Root::foreign().sign(&[]).acceptor());
    RawListener::bind(address).serve(move |connection| {
        let accepting = acceptor.accept(connection.0);
        async move {
            let Ok(mut checker) = accepting.await.map(Raw::over) else { return };
            checker.head().await;
            checker.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        }
    });
    let check = |skip| format!("check: {{http: 'https://{address}', interval: 1h, tls_skip_verify: {skip}}}");
    mesh.service("api").with(&check(true)).start().await.sidecar.logs("is passing").await;
    mesh.service("api").with(&check(false)).start().await.sidecar.logs("invalid peer certificate").await;
}

#[tokio::test]
async fn an_http_check_sends_what_it_is_told_follows_redirects_and_times_out() {
    let mesh = Mesh::new("http").await;
    let target = App::start("target", mesh.net.address());
    target.script(|seen| match &*seen.target {
        "/old/ready?deep=1" => Answer::status(307).header("location", "moved"),
        _ => Answer::hang(),
    });
    let request = "method: POST, header: {x-token: [abc]}, body: ping, interval: 1h, timeout: 5s";
    let check = format!("check: {{http: 'http://{}/old/ready?deep=1', {request}}}", target.address);
    let api = mesh.service("api").with(&check).start().await;
    api.sidecar.logs("no answer in 5s").await;
    let last = target.last();
    assert_eq!((&*last.method, &*last.target, &*last.header("x-token")), ("POST", "/old/moved", "abc"));
    assert_eq!(last.received.load(SeqCst), 4);
}

#[tokio::test]
async fn a_check_keeps_its_state_across_a_reload_and_stops_when_removed() {
    let mesh = Mesh::new("http").await;
    let mut api = mesh.service("api").with("check: {http: 'http://$APP/status/500', interval: 1h}").start().await;
    api.sidecar.logs("is critical").await;
    let web = mesh.caller_of(&api).await;
    api.admin.reloads(|| mesh.entry("ServiceDefaults", "api", "localRequestTimeoutMs: 9000")).await;
    assert_eq!((web.get("/").await.status, api.app.requests()), (503, 1));

    api.definition.as_object_mut().unwrap().remove("check");
    api.register_in(&mesh, "config");
    web.settles_on(&["api-1"]).await;
}

#[tokio::test]
async fn a_script_check_never_runs_and_says_so() {
    let mesh = Mesh::new("http").await;
    let check = format!("check: {{args: [touch, '{}'], interval: 10ms}}", mesh.path("ran").display());
    let api = mesh.service("api").with(&check).start().await;
    mesh.caller("api").await.get("/").await.assert_ok();
    assert!(api.sidecar.log().to_lowercase().contains("script"));
    assert!(!mesh.path("ran").exists());
}
