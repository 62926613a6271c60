//! Entries, health and datacenters.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::*;

const HEALTH_CHECK: &str = "check: {http: 'http://$APP/health', interval: 1s}";

async fn config_write(agent: &Agent, hcl: &str) {
    agent.file("entry.hcl", hcl);
    run(agent.consul("config write entry.hcl")).await.success();
}

fn splitter(canary: u32) -> String {
    let split = |subset, weight| format!("{{ Weight = {weight}, ServiceSubset = \"{subset}\" }}");
    let (v1, v2) = (split("v1", 100 - canary), split("v2", canary));
    format!("Kind = \"service-splitter\"\nName = \"my-app\"\nSplits = [{v1}, {v2}]")
}

/// The README's example, in the form that `consul config write` takes.
async fn write_example(agent: &Agent) {
    for name in ["defaults", "resolver", "splitter", "router"] {
        let path = format!("{}/config/canary/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        let mut object: Value = serde_yaml::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
        let mut entry = object["spec"].take();
        (entry["Kind"], entry["Name"]) = (json!(format!("service-{name}")), object["metadata"]["name"].take());
        config_write(agent, &entry.to_string()).await;
    }
}

#[tokio::test]
async fn the_example_routes_and_follows_config_write_with_no_failed_request() {
    let (mesh, agent) = (Mesh::without_ca("http"), Agent::dev("").await);
    write_example(&agent).await;
    let _instances = join_all(["v1", "v1", "v1", "v2"].map(|v| agent.start(mesh.service("my-app").version(v)))).await;
    let web = agent.start(mesh.service("web").upstream("my-app")).await;

    let tally = web.tally(600).await;
    assert_eq!(tally.sources(), ["my-app-1", "my-app-2", "my-app-3", "my-app-4"]);
    tally.assert_share("my-app-4", 10.0);
    let beta = web.http1().await.tally(50, |_| get("/").header("x-user-group", "beta")).await;
    assert_eq!(beta.sources(), ["my-app-4"]);

    let (load, mut delays) = (Load::mixed(web.upstream()).await, Vec::new());
    for canary in [100, 0, 100, 0, 100, 0] {
        let before = web.admin.version().await;
        config_write(&agent, &splitter(canary)).await;
        let written = Instant::now();
        eventually("there is a new table", async || web.admin.version().await != before).await;
        delays.push(written.elapsed());
        web.settles_on(if canary == 0 { &["my-app-1", "my-app-2", "my-app-3"] } else { &["my-app-4"] }).await;
    }
    run(agent.consul("config delete -kind service-router -name my-app")).await.success();
    let beta = async || web.send(get("/").header("x-user-group", "beta")).await.from() != "my-app-4";
    eventually("the router is gone", beta).await;
    let report = load.finish().await;
    report.assert_no_failure();
    println!("{} requests; changes were seen in force after {delays:.0?}", report.0.len());
}

#[tokio::test]
async fn instances_come_and_go_with_their_health_and_registration() {
    let (mesh, agent) = http_mesh("").await;
    let web = agent.start(mesh.service("web").upstream("api")).await;
    assert_eq!(web.get("/").await.status, 503);
    let [first, _second] = [(); 2].map(|()| agent.start(mesh.service("api").with(HEALTH_CHECK)));
    let (first, _second) = tokio::join!(first, _second);
    web.settles_on(&["api-1", "api-2"]).await;

    let load = Load::mixed(web.upstream()).await;
    first.app.script(|seen| Answer::status(if seen.target == "/health" { 500 } else { 200 }));
    web.settles_on(&["api-2"]).await;
    first.app.script(|_| Answer::status(200));
    web.settles_on(&["api-1", "api-2"]).await;
    agent.call("PUT", "agent/service/deregister/api-2", Value::Null).await;
    web.settles_on(&["api-1"]).await;
    load.finish().await.assert_no_failure();
}

#[tokio::test]
async fn a_ttl_that_is_failed_without_a_note_counts() {
    let (mesh, agent) = http_mesh("").await;
    let _api = agent.start(mesh.service("api").with("check: {CheckID: beat, ttl: 1h, status: passing}")).await;
    let web = agent.start(mesh.service("web").upstream("api")).await;
    web.get("/").await.assert_ok();
    agent.call("PUT", "agent/check/fail/beat", Value::Null).await;
    web.settles_on(&["no-healthy-instance"]).await;
}

#[tokio::test]
async fn a_redirect_to_a_service_that_was_not_watched_fails_no_request() {
    let (mesh, agent) = http_mesh("enable_central_service_config: true").await;
    let ((web, _api), _next) = tokio::join!(pair(&mesh, &agent), agent.start(mesh.service("next")));
    let load = Load::mixed(web.upstream()).await;
    agent.write("service-resolver", "api", "Redirect: {Service: next}").await;
    web.settles_on(&["next-1"]).await;

    agent.write("service-resolver", "api", "Redirect: {Service: api, Datacenter: unknown}").await;
    complains(&web, "the instances of api in unknown").await;
    web.settles_on(&["next-1"]).await;
    agent.call("DELETE", "config/service-resolver/api", Value::Null).await;
    web.settles_on(&["api-1"]).await;
    load.finish().await.assert_no_failure();
    in_step(&web).await;
}

#[tokio::test]
async fn a_new_upstream_in_the_registration_gets_a_listener() {
    let (mesh, agent) = http_mesh("").await;
    let _api = agent.start(mesh.service("api")).await;
    let web = agent.start(mesh.service("web")).await;
    let (mut definition, address) = (web.definition.clone(), mesh.net.address());
    let upstream = |datacenter, at: std::net::SocketAddr| json!({"destination_name": "api", "datacenter": datacenter, "local_bind_address": at.ip(), "local_bind_port": at.port()});
    // A datacenter that does not answer must not cost the service its local upstream.
    let sidecar = &mut definition["connect"]["sidecar_service"];
    sidecar["proxy"]["upstreams"] = json!([upstream("", address), upstream("unknown", mesh.net.address())]);
    sidecar["check"] = json!({"ttl": "1h"});
    agent.call("PUT", "agent/service/register", definition).await;
    eventually("the listener is there", async || tokio::net::TcpStream::connect(address).await.is_ok()).await;
    eventually("it leads to api", async || get("/").send_to(address).await.from() == "api-1").await;
}

#[tokio::test]
async fn a_sidecar_with_many_upstreams_stays_within_the_agents_limit_on_connections() {
    let (mesh, agent) = http_mesh("").await;
    let _api = agent.start(mesh.service("api")).await;
    let web = (0..60).fold(mesh.service("web"), |web, number| web.upstream(&format!("service-{number}")));
    let web = agent.start(web).await;
    in_step(&web).await;
    agent.write("service-resolver", "service-0", "Redirect: {Service: api}").await;
    web.settles_on(&["api-1"]).await;
    agent.call("DELETE", "config/service-resolver/service-0", Value::Null).await;
    web.settles_on(&["no-healthy-instance"]).await;
    assert!(!web.sidecar.log().contains("cannot read"), "{}", web.sidecar.log());
}

#[tokio::test]
async fn traffic_fails_over_to_another_datacenter_and_comes_back() {
    let (mesh, dc1) = http_mesh("primary_datacenter: dc1").await;
    let joined = format!("datacenter: dc2, primary_datacenter: dc1, retry_join_wan: ['{}']", dc1.address.ip());
    let mut dc2 = Agent::dev(&joined).await;
    dc2.shows("config/proxy-defaults/global", "http").await;
    dc1.write("service-resolver", "api", "Failover: {'*': {Datacenters: [dc2]}}").await;
    let (near, far) = (mesh.service("api").with(HEALTH_CHECK), mesh.service("api"));
    let (near, far) = tokio::join!(dc1.start(near), dc2.start(far));
    let web = dc1.start(mesh.service("web").upstream("api")).await;
    web.settles_on(&["api-1"]).await;

    let load = Load::mixed(web.upstream()).await;
    near.app.script(|seen| Answer::status(if seen.target == "/health" { 500 } else { 200 }));
    web.settles_on(&["api-2"]).await;
    assert!(far.app.last().header("x-forwarded-client-cert").contains("/dc/dc1/svc/web"));
    near.app.script(|_| Answer::status(200));
    web.settles_on(&["api-1"]).await;

    dc2.kill();
    complains(&web, "the instances of api in dc2").await;
    load.finish().await.assert_no_failure();
    let late = dc1.start(mesh.service("web").upstream("api")).await;
    late.settles_on(&["api-1"]).await;
}
