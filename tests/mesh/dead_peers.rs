//! Instances that stop answering and stay listed.

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_frozen_instance_leaves_rotation_in_two_seconds_and_returns_by_itself() {
    let mesh = Mesh::new("http").await;
    let [frozen, ..] = &mesh.instances::<3>("api").await;
    let web = mesh.caller("api").await;
    web.settles_on(&["api-1", "api-2", "api-3"]).await;
    let client = web.http2().await;

    // Requests go out at a steady pace, whether or not earlier ones have an answer.
    frozen.sidecar.signal(Signal::STOP);
    let stalls = Stalls::watch();
    let (freeze, mut calls) = (Instant::now(), tokio::task::JoinSet::new());
    while freeze.elapsed() < secs(3) + stalls.total().min(secs(10)) {
        let (mut client, idempotent) = (client.share(), calls.len() % 2 == 0);
        calls.spawn(async move {
            let started = freeze.elapsed();
            let reply = client.send(if idempotent { get("/") } else { post("/", "order") }).await;
            (idempotent, started, freeze.elapsed(), reply)
        });
        sleep(ms(20)).await;
    }
    let (calls, lost) = (calls.join_all().await, stalls.total());
    let suffered = calls.iter().filter(|(_, started, ended, _)| *ended - *started > secs(1));
    let last = suffered.map(|(_, started, ended, _)| (started, ended)).max();
    println!("the last request to suffer was sent and answered at {last:?}; stalls took {lost:?}");
    for (idempotent, started, ended, reply) in calls {
        let story = format!("sent at {started:?}, answered at {ended:?}: {reply:?}");
        assert!(ended < secs(5) + lost, "{story}");
        assert!(started < secs(2) + lost || reply.status == 200 && ended - started < secs(1) + lost, "{story}");
        assert!(reply.status == 200 || !idempotent && reply.from() == "peer-silent", "{story}");
    }

    frozen.sidecar.signal(Signal::CONT);
    web.settles_on(&["api-1", "api-2", "api-3"]).await;
}

#[tokio::test]
async fn a_sidecar_that_stalls_for_three_seconds_loses_nothing_in_flight() {
    for stall_caller in [false, true] {
        let mesh = Mesh::new("http").await;
        let (web, api) = mesh.pair().await;
        let load = Load::mixed(web.upstream()).await;
        let stream = web.http1().await.open(get("/drip/20/20")).await;
        let stalled = if stall_caller { &web } else { &api };
        stalled.sidecar.signal(Signal::STOP);
        sleep(secs(3)).await;
        stalled.sidecar.signal(Signal::CONT);
        assert_eq!(Reply::read(stream).await.unwrap().body.len(), 20);
        load.finish().await.assert_no_failure();
    }
}

#[tokio::test]
async fn a_request_goes_back_to_a_slow_instance_when_the_others_refuse_it() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceResolver", "api", "connectTimeout: 1m, failover: {'*': {service: backup}}");
    let _refusing = mesh.service("backup").register();
    let (web, api) = mesh.pair().await;
    api.sidecar.signal(Signal::STOP);
    let thaw = async {
        web.sidecar.logs("backup leaves rotation").await;
        api.sidecar.signal(Signal::CONT);
    };
    assert_eq!(tokio::join!(web.send(post("/", "order")), thaw).0.from(), "api-1");
}

#[tokio::test]
async fn a_removed_address_is_dialled_no_more() {
    let mesh = Mesh::new("http").await;
    let ghost = mesh.service("api").register();
    let (web, _api) = mesh.pair().await;
    assert_eq!(web.tally(10).await.sources(), ["api-2"]);
    web.admin.reloads(|| std::fs::remove_file(mesh.path("config/api-1.json")).unwrap()).await;
    assert_eq!(web.tally(10).await.sources(), ["api-2"]);
    sleep(ms(500)).await;

    let stranger = App::start("stranger", ghost.inbound);
    let load = Load::mixed(web.upstream()).await;
    sleep(secs(2)).await;
    load.finish().await.assert_no_failure();
    assert_eq!(stranger.connections(), 0);
}

#[tokio::test]
async fn a_killed_sidecar_fails_its_streams_at_once_and_visibly() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let stream = web.http1().await.open(get("/drip/100000/20")).await;
    let kill = async {
        eventually("the POST has arrived", async || api.app.waiting() == 1).await;
        api.sidecar.signal(Signal::KILL);
    };
    assert_eq!(tokio::join!(web.send(post("/hang", "order")), kill).0.status, 503);
    assert!(Reply::read(stream).await.is_err());
}
