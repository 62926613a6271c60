//! Instances come and go, and their callers do not notice.

use std::collections::{HashSet, VecDeque};

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn four_instances_replaced_ten_times_with_a_late_catalog_lose_and_repeat_nothing() {
    let mesh = Mesh::new("http").await;
    // Instances know themselves at once, from `truth`. The caller hears of each change 2 s later, from `config`.
    mesh.write("truth/defaults.yaml", &Mesh::document("ServiceDefaults", "api", "", "protocol: http"));
    let start = || mesh.service("api").config("truth").flags("--drain-lead 100ms --workers 1").start();
    let mut running = VecDeque::new();
    for _ in 0..4 {
        running.push_back(start().await);
        running.back().unwrap().register_in(&mesh, "config");
    }
    let web = mesh.caller("api").await;
    let load = Load::mixed(web.upstream()).await;
    let (mut delivered, mut news) = (Vec::new(), VecDeque::<(Instant, Instance)>::new());

    for _ in 0..40 {
        running.push_back(start().await);
        let old = running.pop_front().unwrap();
        old.sidecar.signal(Signal::TERM);
        assert!(old.sidecar.exited().await.success());
        delivered.extend(old.app.take_seen());
        news.push_back((Instant::now() + secs(2), old));
        // No more than three at a time, or the catalog would list no instance that runs.
        if news.len() == 3 {
            let newcomers = running.iter().skip(1);
            for ((due, old), new) in news.drain(..).zip(newcomers) {
                tokio::time::sleep_until(due.into()).await;
                let hear = || {
                    new.register_in(&mesh, "config");
                    old.deregister_from(&mesh, "config");
                };
                web.admin.reloads(hear).await;
            }
        }
    }

    let report = load.finish().await;
    report.assert_no_failure();
    delivered.extend(running.iter().flat_map(|instance| instance.app.seen()));
    let posts: Vec<_> = delivered.iter().filter(|seen| seen.method == "POST").map(|seen| seen.header("x-id")).collect();
    assert_eq!(posts.len(), report.0.len() / 2);
    assert_eq!(posts.iter().collect::<HashSet<_>>().len(), posts.len(), "a POST was delivered twice");
}

#[tokio::test]
async fn any_method_moves_on_from_a_dead_sidecar_or_a_dead_application() {
    let mesh = Mesh::new("http").await;
    mesh.service("api").register();
    let [down, up] = &mesh.instances("api").await;
    down.app.stop().await;
    let web = mesh.caller("api").await;
    let mut client = web.http1().await;
    for _ in 0..12 {
        let reply = client.send(post("/", payload_bytes(200_000))).await;
        assert_eq!(
            (reply.from(), &*reply.header("x-received"), &*reply.header("x-intact")),
            (&*up.id, "200000", "true")
        );
    }
    assert_eq!(up.app.requests(), 12);
    web.admin.counts("retries_total reason=connect-failed", 1).await;
    web.admin.counts("retries_total reason=app-unreachable", 1).await;

    down.app.resume();
    web.settles_on(&[&down.id, &up.id]).await;
}

#[tokio::test]
async fn a_draining_instance_fails_readiness_finishes_its_work_and_gets_no_more() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let leaving = mesh.service("api").flags("--drain-lead 200ms").start().await;
        let web = mesh.caller("api").await;
        let (feed, body) = channel();
        let mut client = web.http2().await;
        let slow = client.open(request("POST", "/echo").body(body)).await;
        let _staying = mesh.service("api").start().await;
        web.settles_on(&["api-1", "api-2"]).await;

        leaving.sidecar.signal(Signal::TERM);
        eventually("readiness fails", async || leaving.admin.get("/ready").await.status == 503).await;
        web.settles_on(&["api-2"]).await;
        sleep(ms(400)).await;
        feed.data("finished").await;
        drop(feed);
        assert_eq!(Reply::read(slow).await.unwrap().text(), "finished");
        assert!(leaving.sidecar.exited().await.success());
    }
}

#[tokio::test]
async fn the_last_instance_keeps_serving_while_it_drains() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    web.get("/").await.assert_ok();
    api.sidecar.signal(Signal::TERM);
    eventually("readiness fails", async || !api.admin.is_ready().await).await;
    assert_eq!(web.tally(10).await.sources(), ["api-1"]);
}

#[tokio::test]
async fn other_proxies_are_told_to_leave_by_connection_close_and_goaway() {
    let mesh = Mesh::new("http2").await;
    let api = mesh.service("api").start().await;
    let web = Identity::of(&mesh, "web").await;
    let dial = async |alpn| api.dial_inbound(&web.connector_for(&mesh, rustls::ALL_VERSIONS, &[alpn])).await.unwrap();
    let (mut http1, mut http2) =
        (Client::http1_over(dial("http/1.1").await).await, Client::http2_over(dial("h2").await).await);
    http1.send(get("/")).await.assert_ok();
    let (feed, body) = channel();
    let slow = http2.open(request("POST", "/echo").body(body)).await;

    api.sidecar.signal(Signal::TERM);
    eventually("readiness fails", async || !api.admin.is_ready().await).await;
    let closing = async || {
        let reply = http1.send(get("/")).await;
        reply.assert_ok();
        reply.header("connection") == "close"
    };
    eventually("HTTP/1 is told to close", closing).await;
    eventually("HTTP/2 takes no new stream", async || http2.try_send(get("/")).await.is_err()).await;
    feed.data("finished").await;
    drop(feed);
    assert_eq!(Reply::read(slow).await.unwrap().text(), "finished");
}

#[tokio::test]
async fn outbound_stays_usable_while_the_application_finishes() {
    let mesh = Mesh::new("http").await;
    let _api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").flags("--drain-lead 100ms --drain-deadline 12s").start().await;
    web.sidecar.signal(Signal::TERM);
    // It closes its port, and works for a while before each of its last calls.
    web.app.stop().await;
    for _ in 0..2 {
        sleep(secs(2)).await;
        web.get("/").await.assert_ok();
    }
    assert!(web.sidecar.exited().await.success() && !web.sidecar.log().contains("work left"));
}

#[tokio::test]
async fn a_sidecar_that_no_application_can_need_exits_before_the_deadline() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").flags("--drain-deadline 1h").start().await;
    let web = mesh.service("web").upstream("api").flags("--drain-deadline 1h --drain-outbound 0s").start().await;
    web.get("/").await.assert_ok();
    for instance in [&web, &api] {
        instance.sidecar.signal(Signal::TERM);
        assert!(instance.sidecar.exited().await.success());
    }
}

#[tokio::test]
async fn the_deadline_ends_a_drain_that_would_never_finish() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").flags("--drain-lead 100ms --drain-deadline 500ms").start().await;
    let web = mesh.caller("api").await;
    let endless = web.http1().await.open(get("/drip/100000/20")).await;
    let start = Instant::now();
    api.sidecar.signal(Signal::TERM);
    assert!(Reply::read(endless).await.is_err());
    assert!(start.elapsed() >= ms(500));
    api.sidecar.exited().await;
}
