//! Requests that come back to a proxy which they have already passed.

use serde_json::json;

use crate::support::*;

/// Bounds a loop that goes unnoticed.
const FEW_CONNECTIONS: &str = "--max-connections 100";

async fn assert_refused(mesh: &Mesh, arguments: &str) {
    let command =
        mesh.command(&format!("{arguments} --config config --admin {} --exit-with-stdin", mesh.net.address()));
    let proxy = Process::spawn(arguments, command);
    assert_eq!(proxy.exited().await.code(), Some(1));
    assert!(proxy.log().contains("api-1.json:2: instance api-1: port: requests would loop"));
}

#[tokio::test]
async fn a_proxy_does_not_start_on_a_configuration_that_loops() {
    let mesh = Mesh::new("http").await;
    mesh.run("ca issue api").await.success();
    let api = mesh.service("api").upstream("api");
    let clash = api.upstreams[0];
    api.with(&format!("port: {}", clash.port())).register();
    assert_refused(&mesh, "sidecar --for api-1").await;
    assert_refused(&mesh, &format!("local --listen {clash}")).await;

    let plain = json!({"name": "api", "id": "api-1", "address": clash.ip(), "port": clash.port()});
    mesh.write("config/api-1.json", &format!("{:#}", json!({"service": plain})));
    mesh.listeners(&format!("{{name: web, port: {}, protocol: HTTP}}", clash.port()));
    mesh.http_route("api", "{backendRefs: [{name: api, port: 80}]}");
    assert_refused(&mesh, &format!("gateway --bind {}", clash.ip())).await;
}

/// `api`'s application port is `web`'s listener for `api`, which neither can tell from its own folder.
async fn clashing_pair(mesh: &Mesh) -> (Instance, Instance) {
    let api = mesh.service("api").flags(FEW_CONNECTIONS);
    let web = mesh.service("web").upstream("api").config("other").flags(FEW_CONNECTIONS);
    mesh.write("other/defaults.yaml", &mesh.read("config/ProxyDefaults-global.yaml"));
    mesh.write("other/api-1.json", &json!({"service": api.definition}).to_string());
    let api = api.with(&format!("port: {}", web.upstreams[0].port())).start().await;
    (web.start().await, api)
}

async fn assert_few_connections(web: &Instance) {
    let accepted = web.admin.counts("connections_opened_total kind=caller", 1).await;
    assert!(accepted < 10, "the loop made {accepted} connections");
}

#[tokio::test]
async fn a_request_that_a_port_clash_brings_back_is_ended_at_once() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let (web, _api) = clashing_pair(&mesh).await;
        web.get("/").await.assert_error(508, "loop-detected");
        assert_eq!(web.http2().await.send(grpc("/test.Echo/Unary")).await.from(), "loop-detected");
        assert_few_connections(&web).await;
    }
}

#[tokio::test]
async fn a_tcp_connection_that_a_port_clash_brings_back_is_closed_at_once() {
    let mesh = Mesh::new("tcp").await;
    let (web, api) = clashing_pair(&mesh).await;
    web.raw().await.assert_closed().await;
    assert_few_connections(&web).await;
    eventually("the loop is logged", async || (web.sidecar.log() + &api.sidecar.log()).contains("loop-detected")).await;
}

#[tokio::test]
async fn a_request_that_an_application_keeps_passing_back_is_ended_after_twelve_hops() {
    for (via, protocol) in [(Via::Sidecar, "http"), (Via::Sidecar, "http2"), (Via::Gateway, "http")] {
        let mesh = Mesh::new(protocol).await;
        let api = mesh.service("api").flags(FEW_CONNECTIONS).start().await;
        let proxy = mesh.proxy(via, FEW_CONNECTIONS).await;
        api.app.stop().await;
        let relay = Relay::start(api.app.address, proxy.address, Network::default());
        proxy.send(post("/", "order")).await.assert_error(508, "loop-detected");
        assert!(relay.connections() <= 12, "{} connections", relay.connections());
    }
}

#[tokio::test]
async fn a_request_that_an_application_keeps_passing_back_to_local_is_ended_once_128_are_in_flight() {
    let mesh = Mesh::new("http").await;
    let api = mesh.service("api").start().await;
    let proxy = mesh.proxy(Via::Local, "--max-connections 200 --workers 1").await;
    api.app.stop().await;
    let relay = Relay::start(api.app.address, proxy.address, Network::default());
    proxy.send(post("/", "order")).await.assert_error(508, "loop-detected");
    assert!(relay.connections() <= 128 + 12, "{} connections", relay.connections());
}

#[tokio::test]
async fn a_request_may_pass_through_several_services_with_all_its_headers() {
    let mesh = Mesh::new("http").await;
    let mut instances = vec![mesh.service("hop0").start().await];
    let mut relays = Vec::new();
    for hop in 1..=5 {
        let instance = mesh.service(&format!("hop{hop}")).upstream(&format!("hop{}", hop - 1)).start().await;
        instance.app.stop().await;
        relays.push(Relay::start(instance.app.address, instance.upstream(), Network::default()));
        instances.push(instance);
    }
    assert_eq!(instances[5].get("/").await.from(), "hop0-1");
}
