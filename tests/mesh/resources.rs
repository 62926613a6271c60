//! Memory, threads, descriptors and metrics stay bounded.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn idle_connections_are_cheap_and_their_memory_returns() {
    let count = (allow_many_descriptors() / 2).min(10_000);
    let mesh = Mesh::new("http").await;
    let (web, _api) = mesh.pair().await;
    web.tally(100).await;
    let (memory, descriptors) = (web.sidecar.resident_kb(), web.sidecar.descriptors());

    let open = async |_| {
        let mut connection = web.raw().await;
        connection.send("GET / HTTP/1.1\r\nHost: api\r\n\r\n").await;
        connection.reply().await.assert_ok();
        connection.0.into_inner()
    };
    let mut connections = Vec::new();
    while (connections.len() as u64) < count {
        connections.extend(join_all((0..20).map(open)).await);
    }
    let grown = web.sidecar.resident_kb() - memory;
    assert!(grown < 8 * count, "{grown} kB for {count} idle connections");

    drop(connections);
    eventually("the descriptors are back", async || web.sidecar.descriptors() < descriptors + 10).await;
    eventually("the memory is back", async || web.sidecar.resident_kb() < memory + (grown / 4).max(5000)).await;
}

#[tokio::test]
async fn slow_readers_hold_up_nobody_and_fill_no_memory() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").flags("--workers 1").start().await;
    web.tally(20).await;
    let before = [&web, &api].map(|instance| instance.sidecar.resident_kb());

    let mut shared = web.http2().await;
    let mut stalled = Vec::new();
    for _ in 0..5 {
        stalled.push(web.http1().await.open(get("/bytes/40000000")).await);
        stalled.push(shared.open(get("/bytes/40000000")).await);
    }
    sleep(ms(500)).await;
    assert_eq!(shared.tally(100, |_| get("/")).await.sources(), ["api-1"]);
    assert_eq!(web.tally(100).await.sources(), ["api-1"]);
    for (instance, before) in [&web, &api].into_iter().zip(before) {
        let grown = instance.sidecar.peak_resident_kb() - before;
        assert!(grown < 30_000, "{} grew by {grown} kB", instance.id);
    }
    for download in stalled.drain(..2) {
        Checker::read(download.into_body()).await.assert_whole(40_000_000);
    }
}

#[tokio::test]
async fn an_application_that_does_not_read_pushes_back_on_the_upload() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let (_deaf, mut caller) = (api.app.take_over().await, web.raw().await);
    caller.send("POST / HTTP/1.1\r\nHost: api\r\nContent-Length: 1000000000\r\n\r\n").await;
    let (megabyte, mut sent) = (payload_bytes(1 << 20), 0);
    while tokio::time::timeout(ms(500), caller.send(&megabyte)).await.is_ok() {
        sent += 1;
        assert!(sent < 64, "nothing pushes back");
    }
}

#[tokio::test]
async fn a_sidecar_has_few_threads_unless_asked_and_rests_when_idle() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let one = mesh.service("other").flags("--workers 1").start().await.sidecar.threads();
    assert!(mesh.service("other").flags("--workers 6").start().await.sidecar.threads() >= one + 4);
    assert!(web.sidecar.threads() <= one + 2, "{} threads, and {one} with one worker", web.sidecar.threads());

    web.tally(10).await;
    sleep(ms(500)).await;
    let ticks = || web.sidecar.cpu_ticks() + api.sidecar.cpu_ticks();
    let before = ticks();
    sleep(secs(1)).await;
    assert!(ticks() - before <= 5, "two idle sidecars used {}% of a core", ticks() - before);
}

#[tokio::test]
async fn metrics_take_no_label_from_traffic() {
    let mesh = Mesh::new("http").await;
    let _instances = mesh.two_versions().await;
    mesh.split("api", 50);
    let web = mesh.caller("api").await;
    let odd = |n| request(&format!("ODD{n}"), &format!("/odd{n}")).header("host", format!("odd{n}.test"));
    web.http1().await.tally(500, odd).await;
    web.admin.counts("requests_total", 500).await;
    let metrics = web.admin.metrics().await;
    assert!(!metrics.0.to_lowercase().contains("odd") && metrics.series().count() < 200, "{}", metrics.0);
}

#[tokio::test]
async fn two_thousand_streams_reach_an_application_that_allows_a_hundred_a_connection() {
    allow_many_descriptors();
    let mesh = Mesh::new("http2").await;
    let (web, api) = mesh.pair().await;
    let mut streams = Vec::new();
    for _ in 0..20 {
        let client = web.http2().await;
        streams.extend(join_all((0..100).map(async |_| client.share().open(get("/drip/2/600000")).await)).await);
    }
    assert!(streams.iter().all(|stream| stream.status() == 200));
    assert!(api.app.connections() >= 20);
    web.get("/").await.assert_ok();
    assert!(api.admin.is_ready().await);
}

#[tokio::test]
async fn past_the_connection_limit_callers_get_a_named_refusal() {
    let mesh = Mesh::new("http").await;
    let _api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").flags("--max-connections 4").start().await;
    let mut held = Vec::new();
    for _ in 0..4 {
        held.push(web.http1().await);
        held.last_mut().unwrap().send(get("/")).await.assert_ok();
    }
    Raw::exchange(web.upstream(), "GET / HTTP/1.1\r\nHost: api\r\n\r\n").await.assert_error(503, "overloaded");
    held[0].send(get("/")).await.assert_ok();
    drop(held);
    let served = async || web.http1().await.try_send(get("/")).await.is_ok_and(|reply| reply.status == 200);
    eventually("there is room again", served).await;
}

#[tokio::test]
async fn running_out_of_descriptors_is_named_and_passes() {
    let mesh = Mesh::new("http").await;
    let (web, _api) = mesh.pair().await;
    let mut earlier = web.http1().await;
    earlier.send(get("/")).await.assert_ok();
    web.sidecar.limit_descriptors(web.sidecar.descriptors() + 20);

    let crowd = join_all((0..100).map(|_| web.raw())).await;
    web.sidecar.logs("overloaded").await;
    let before = web.sidecar.cpu_ticks();
    sleep(ms(500)).await;
    assert!(web.sidecar.cpu_ticks() - before < 15, "it spins");
    earlier.send(get("/")).await.assert_ok();

    drop(crowd);
    let served = async || web.http1().await.try_send(get("/")).await.is_ok_and(|reply| reply.status == 200);
    eventually("new connections are served", served).await;
}
