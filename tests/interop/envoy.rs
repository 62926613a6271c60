//! A real Envoy with a mesh certificate and its default TLS settings, as caller and as callee.

use std::net::SocketAddr;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const TYPES: &str = "type.googleapis.com/envoy.extensions";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Envoy {
    Calls,
    IsCalled,
}

/// `web` calls `api`, and one of the two has Envoy for its sidecar.
struct Mixed {
    /// Where the caller's application connects.
    entry: SocketAddr,
    app: App,
    _processes: [Process; 2],
    _mesh: Mesh,
}

impl Mixed {
    async fn start(protocol: &str, role: Envoy) -> Self {
        let mesh = Mesh::new(protocol).await;
        mesh.run("ca issue web api").await.success();
        let (entry, app, envoy, sidecar) = if role == Envoy::Calls {
            mesh.intentions("api", "{name: web, action: allow}");
            let (api, entry) =
                (mesh.service("api").flags("--default-intention deny").start().await, mesh.net.address());
            (entry, api.app, start_envoy(&mesh, protocol, role, entry, api.inbound).await, api.sidecar)
        } else {
            let ((envoy, app), web) = (callee(&mesh, protocol).await, mesh.caller("api").await);
            (web.upstream(), app, envoy, web.sidecar)
        };
        Self { entry, app, _processes: [envoy, sidecar], _mesh: mesh }
    }
}

async fn callee(mesh: &Mesh, protocol: &str) -> (Process, App) {
    let service = mesh.service("api");
    (start_envoy(mesh, protocol, Envoy::IsCalled, service.inbound, service.app).await, service.start_app())
}

async fn start_envoy(mesh: &Mesh, protocol: &str, role: Envoy, listen: SocketAddr, dial: SocketAddr) -> Process {
    let address = |at: SocketAddr| json!({"socket_address": {"address": at.ip(), "port_value": at.port()}});
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(dial)}}]}]);
    let mut cluster = json!({"name": "next", "load_assignment": {"cluster_name": "next", "endpoints": endpoints}});
    if matches!(protocol, "http2" | "grpc") {
        cluster["typed_extension_protocol_options"]["envoy.extensions.upstreams.http.v3.HttpProtocolOptions"] = json!({
            "@type": format!("{TYPES}.upstreams.http.v3.HttpProtocolOptions"),
            "explicit_http_config": {"http2_protocol_options": {}},
        });
    }
    let mut chain = json!({"filters": [{"name": "proxy", "typed_config": filter(protocol)}]});
    if role == Envoy::Calls {
        cluster["transport_socket"] = tls(mesh, "UpstreamTlsContext", "web", "api");
    } else {
        chain["transport_socket"] = tls(mesh, "DownstreamTlsContext", "api", "web");
        chain["transport_socket"]["typed_config"]["require_client_certificate"] = true.into();
    }
    let listener = json!({"address": address(listen), "filter_chains": [chain]});
    let file = format!("envoy-{}.json", listen.port());
    mesh.write(&file, &json!({"static_resources": {"listeners": [listener], "clusters": [cluster]}}).to_string());
    let mut command = Command::new("envoy");
    command.args(["--concurrency", "1", "--disable-hot-restart", "-c"]).arg(mesh.path(&file));
    let envoy = Process::spawn("envoy", command);
    envoy.logs("starting main dispatch loop").await;
    crate::wait_listening(listen).await;
    envoy
}

fn filter(protocol: &str) -> Value {
    if protocol == "tcp" {
        let kind = format!("{TYPES}.filters.network.tcp_proxy.v3.TcpProxy");
        return json!({"@type": kind, "stat_prefix": "mesh", "cluster": "next"});
    }
    let routes = json!([{"match": {"prefix": "/"}, "route": {"cluster": "next", "timeout": "0s"}}]);
    json!({
        "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "mesh",
        "upgrade_configs": [{"upgrade_type": "websocket"}],
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": format!("{TYPES}.filters.http.router.v3.Router")}}],
    })
}

/// No version, cipher suite, server name or ALPN is set.
fn tls(mesh: &Mesh, context: &str, own: &str, peer: &str) -> Value {
    let file = |name: String| json!({"filename": mesh.path(&format!("certs/{name}"))});
    let names = json!([{"san_type": "URI", "matcher": {"exact": Mesh::spiffe_id(peer)}}]);
    let common = json!({
        "tls_certificates": [{"certificate_chain": file(format!("{own}.pem")), "private_key": file(format!("{own}.key"))}],
        "validation_context": {"trusted_ca": file("ca.pem".into()), "match_typed_subject_alt_names": names},
    });
    let kind = format!("{TYPES}.transport_sockets.tls.v3.{context}");
    json!({"name": "tls", "typed_config": {"@type": kind, "common_tls_context": common}})
}

#[tokio::test]
async fn http_1_and_http_2_pass_in_both_directions() {
    for role in [Envoy::Calls, Envoy::IsCalled] {
        for (protocol, version) in [("http", http::Version::HTTP_11), ("http2", http::Version::HTTP_2)] {
            let mixed = Mixed::start(protocol, role).await;
            for mut client in [Client::http1(mixed.entry).await, Client::http2(mixed.entry).await] {
                let response = client.open(request("PUT", "/bytes/3000000").body(payload(2_000_000))).await;
                assert_eq!(response.status(), 200, "{role:?} over {protocol}: {response:?}");
                assert!(response.headers()["x-received"] == "2000000" && response.headers()["x-intact"] == "true");
                Checker::read(response.into_body()).await.assert_whole(3_000_000);
                assert_eq!(client.tally(20, |_| post("/", "order")).await.sources(), ["api-1"]);
            }
            let seen = mixed.app.last();
            assert_eq!(seen.version, version);
            assert!(role == Envoy::IsCalled || seen.header("x-forwarded-client-cert").ends_with("/svc/web"));
        }
    }
}

#[tokio::test]
async fn grpc_and_websocket_pass_in_both_directions() {
    for role in [Envoy::Calls, Envoy::IsCalled] {
        let mixed = Mixed::start("grpc", role).await;
        EchoServer::replace(&mixed.app, "api-1").await;
        let mut client = EchoClient::connect(mixed.entry).await;
        assert_eq!(client.join(&["a", "b"]).await, "a b");
        assert_eq!(client.unary(note("fail")).await.unwrap_err().code(), tonic::Code::NotFound);

        let mixed = Mixed::start("http", role).await;
        let (app, mut caller) = (mixed.app.take_over().await, Raw::connect(mixed.entry).await);
        let (called, accepted) =
            tokio::join!(soon("101", tokio_tungstenite::client_async("ws://api/", &mut caller.0)), async {
                tokio_tungstenite::accept_async(app.accept().await.0).await
            },);
        let (mut called, mut accepted) = (called.unwrap().0, accepted.unwrap());
        futures_util::SinkExt::send(&mut accepted, "hello".into()).await.unwrap();
        assert_eq!(
            soon("a message", futures_util::StreamExt::next(&mut called)).await.unwrap().unwrap(),
            "hello".into()
        );
    }
}

#[tokio::test]
async fn tcp_passes_in_both_directions_with_a_greeting_and_a_half_close() {
    for role in [Envoy::Calls, Envoy::IsCalled] {
        let mixed = Mixed::start("tcp", role).await;
        mixed.app.take_over().await.serve(|mut connection| async move {
            let _ = connection.try_send("hello").await;
            if let Ok(heard) = connection.rest().await {
                let _ = connection.try_send(heard).await;
            }
        });
        let mut caller = Raw::connect(mixed.entry).await;
        caller.expect("hello").await;
        caller.send(payload_bytes(2_000_000)).await;
        caller.half_close().await;
        assert!(caller.rest().await.unwrap() == payload_bytes(2_000_000), "{role:?}");
    }
}

#[tokio::test]
async fn a_frozen_envoy_leaves_rotation_and_returns_and_a_slow_application_behind_one_is_waited_for() {
    let freeze = async |protocol| {
        let mesh = Mesh::new(protocol).await;
        mesh.run("ca issue api").await.success();
        let ((frozen, _app), _other) = (callee(&mesh, protocol).await, mesh.service("api").start().await);
        let web = mesh.caller("api").await;
        web.settles_on(&["api-1", "api-2"]).await;
        let client = web.http2().await;
        let slow =
            futures_util::future::join_all([(); 2].map(async |()| client.share().send(post("/delay/6000", "")).await));
        slow.await.iter().for_each(Reply::assert_ok);

        let mut stream = None;
        let reaches_envoy = async || {
            stream.insert(client.share().open(get("/drip/100000/50")).await).headers()["x-instance"] == "api-1"
        };
        eventually("a stream runs through Envoy", reaches_envoy).await;
        web.settles_on(&["api-1", "api-2"]).await;

        frozen.signal(Signal::STOP);
        assert_eq!(client.share().tally(20, |_| get("/")).await.sources(), ["api-2"]);
        // A stream that has begun rides out 30 s of silence, which is as long as a read may take here.
        tokio::time::sleep(ms(15_000)).await;
        assert!(Reply::read(stream.unwrap()).await.is_err());
        web.admin.counts("errors_total reason=peer-silent", 1).await;
        assert_eq!(client.share().tally(20, |_| post("/", "order")).await.sources(), ["api-2"]);
        frozen.signal(Signal::CONT);
        web.settles_on(&["api-1", "api-2"]).await;
    };
    tokio::join!(freeze("http"), freeze("http2"));
}
