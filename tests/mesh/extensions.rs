//! What Consul lacks, each switched on by an annotation.

use std::sync::atomic::Ordering::SeqCst;

use crate::support::*;

/// Which of 300 users get the canary.
async fn canary_users(web: &Instance, call: fn(usize) -> Call) -> Vec<usize> {
    let (mut client, mut users) = (web.http1().await, Vec::new());
    for user in 0..300 {
        if client.send(call(user)).await.from() == "api-2" {
            users.push(user);
        }
    }
    users
}

async fn assert_sticky(by: &str, call: fn(usize) -> Call) {
    let mesh = Mesh::new("http").await;
    let _instances = mesh.two_versions().await;
    let (first, second) = (mesh.caller("api").await, mesh.caller("api").await);
    let mut before = Vec::new();
    for weight in [10, 20, 50] {
        let change =
            || mesh.annotated("ServiceSplitter", "api", &format!("pointsman-sticky: '{by}'"), &Mesh::splits(weight));
        first.admin.reloads(change).await;
        let users = canary_users(&first, call).await;
        eventually("both sidecars agree", async || canary_users(&second, call).await == users).await;
        assert!(users.len().abs_diff(3 * weight as usize) < 30 && users.len() > before.len(), "{}", users.len());
        assert!(before.iter().all(|user| users.contains(user)), "a user moved back at {weight}%");
        before = users;
    }
    first.tally(200).await.assert_share("api-2", 50.0);
}

#[tokio::test]
async fn a_split_sticks_by_header_on_every_sidecar_and_only_moves_users_to_the_canary() {
    assert_sticky("header:x-user-id", |user| get("/").header("X-User-Id", user)).await;
}

#[tokio::test]
async fn a_split_sticks_by_cookie() {
    let call = |user| get("/").header("cookie", format!("other={}; session=s{user}", fastrand::u32(..)));
    assert_sticky("cookie:session", call).await;
}

#[tokio::test]
async fn an_empty_legs_share_can_go_to_the_others() {
    let mesh = Mesh::new("http").await;
    mesh.subsets("api", "");
    mesh.annotated("ServiceSplitter", "api", "pointsman-redistribute: 'true'", &Mesh::splits(50));
    let _stable = mesh.service("api").version("v1").start().await;
    let web = mesh.caller("api").await;
    assert_eq!(web.tally(200).await.sources(), ["api-1"]);
    assert!(web.admin.counts("redistributions_total", 60).await < 140);

    let _canary = mesh.service("api").version("v2").start().await;
    web.settles_on(&["api-1", "api-2"]).await;
}

#[tokio::test]
async fn with_redistribution_a_retry_leaves_a_broken_leg() {
    let mesh = Mesh::new("http").await;
    let [_stable, canary] = &mesh.two_versions().await;
    canary.app.script(|_| Answer::status(503));
    mesh.annotated("ServiceSplitter", "api", "pointsman-redistribute: 'true'", &Mesh::splits(50));
    mesh.route("api", "retryOnStatusCodes: [503]");
    let web = mesh.caller("api").await;
    assert_eq!(web.tally(60).await.sources(), ["api-1"]);
    web.admin.counts("redistributions_total", 1).await;
}

const TWO_ROUTES: &str = "routes: [{match: {http: {pathPrefix: /first}}}, {match: {http: {pathPrefix: /second}}}]";

#[tokio::test]
async fn a_mirror_gets_marked_copies_of_its_share_of_one_route() {
    let mesh = Mesh::new("http").await;
    mesh.annotated("ServiceRouter", "api", "pointsman-mirror: service=shadow percent=50 route=1", TWO_ROUTES);
    let shadow = mesh.service("shadow").start().await;
    shadow.app.script(|_| Answer::status(500));
    let (web, api) = mesh.pair().await;

    let tally = web.http1().await.tally(400, |n| post(["/first", "/second"][n % 2], "order")).await;
    assert_eq!(tally.sources(), ["api-1"]);
    assert!(api.app.seen().iter().all(|seen| seen.header("pointsman-mirror").is_empty()));
    web.admin.counts("mirrors_total service=shadow", 60).await;
    eventually("copies arrive whole", async || shadow.app.seen().iter().all(|seen| seen.received.load(SeqCst) == 5))
        .await;
    assert!((60..140).contains(&shadow.app.requests()), "{}", shadow.app.requests());
    assert!(shadow.app.seen().iter().all(|seen| seen.target == "/second" && seen.header("pointsman-mirror") == "true"));
}

#[tokio::test]
async fn a_hanging_mirror_holds_up_nothing_and_its_copies_are_bounded() {
    let mesh = Mesh::new("http").await;
    mesh.annotated("ServiceRouter", "api", "pointsman-mirror: service=shadow percent=100", TWO_ROUTES);
    let shadow = mesh.service("shadow").start().await;
    shadow.app.script(|_| Answer::hang());
    let (web, _api) = mesh.pair().await;

    let upload = web.send(request("POST", "/").body(payload(20 << 20))).await;
    assert_eq!(upload.header("x-received"), (20 << 20).to_string());
    assert_eq!(web.tally(1200).await.sources(), ["api-1"]);
    assert!((1..1100).contains(&shadow.app.waiting()), "{}", shadow.app.waiting());
}

#[tokio::test]
async fn an_injected_failure_hits_its_share_of_one_route_and_is_labelled() {
    let mesh = Mesh::new("http").await;
    mesh.annotated("ServiceRouter", "api", "pointsman-fault: status=502 percent=25 route=1", TWO_ROUTES);
    let (web, api) = mesh.pair().await;
    let mut client = web.http1().await;
    assert_eq!(client.tally(100, |_| get("/first")).await.sources(), ["api-1"]);
    let tally = client.tally(400, |_| get("/second")).await;
    tally.assert_share("injected-fault", 25.0);
    assert_eq!(api.app.requests(), 100 + tally.of("api-1"));
    web.admin.counts("requests_total code=502", tally.of("injected-fault") as u64).await;
}

#[tokio::test]
async fn an_injected_delay_holds_the_request_and_then_lets_it_through() {
    let mesh = Mesh::new("http").await;
    mesh.annotated("ServiceRouter", "api", "pointsman-fault: delay=300ms percent=100", TWO_ROUTES);
    let (web, _api) = mesh.pair().await;
    let start = Instant::now();
    web.get("/first").await.assert_ok();
    assert!(start.elapsed() >= ms(300));
}
