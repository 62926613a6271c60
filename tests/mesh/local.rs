//! `pointsman local`: the same chain, in plain text to the applications' own ports.

use crate::support::*;

#[tokio::test]
async fn the_host_picks_the_service_and_its_chain_applies() {
    let mesh = Mesh::without_ca("http");
    mesh.subsets("api", "");
    mesh.split("api", 25);
    let _apps = [mesh.service("api").version("v1"), mesh.service("api").version("v2"), mesh.service("cart")]
        .map(|service| service.with("connect: null").start_app());
    let local = mesh.local("").await;
    let mut client = Client::http1(local.address).await;

    client.tally(400, |_| get("/").header("host", "api")).await.assert_share("api-2", 25.0);
    for host in ["cart", "CART:8080", "cart.service.consul", "cart.default.svc.cluster.local"] {
        assert_eq!(client.send(get("/").header("host", host)).await.from(), "cart-1");
    }
    client.send(get("/").header("host", "nobody")).await.assert_error(404, "no-route");
    local.admin.reloads(|| mesh.split("api", 100)).await;
    assert_eq!(client.tally(20, |_| get("/").header("host", "api")).await.sources(), ["api-2"]);
}

#[tokio::test]
async fn one_named_service_takes_every_host_and_local_runs_its_checks() {
    let mesh = Mesh::without_ca("http");
    let apps =
        [(); 2].map(|()| mesh.service("api").with("check: {http: 'http://$APP/health', interval: 50ms}").start_app());
    let local = mesh.local("--service api").await;
    let sources = async || Client::http1(local.address).await.tally(10, |_| get("/")).await.sources().join(" ");
    assert_eq!(sources().await, "api-1 api-2");
    apps[0].script(|seen| Answer::status(if seen.target == "/health" { 500 } else { 200 }));
    eventually("the sick one is out", async || sources().await == "api-2").await;
}

#[tokio::test]
async fn a_named_service_may_speak_tcp() {
    let mesh = Mesh::without_ca("tcp");
    RawListener::bind(mesh.service("db").register().app).echo();
    let local = mesh.local("--service db").await;
    Raw::connect(local.address).await.assert_echoes().await;
}
