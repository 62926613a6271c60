//! Everyday clients and servers, with two sidecars between them.

use std::process::Command;

use crate::support::*;
use crate::{shell, wait_listening};

#[tokio::test]
async fn curl_uploads_and_downloads_in_every_http_version() {
    for (protocol, net) in [("http", Loopback::v4()), ("http2", Loopback::v4()), ("http", Loopback::v6())] {
        let mut mesh = Mesh::new(protocol).await;
        mesh.net = net;
        let (web, _api) = mesh.pair().await;
        std::fs::write(mesh.path("sent"), payload_bytes(3_000_000)).unwrap();
        let url = format!("http://{}/bytes/3000000", web.upstream());
        let ways = [
            ("--http1.0 -T sent", "1.1"),
            ("--http1.1 -T sent", "1.1"),
            ("--http1.1 -T - <sent", "1.1"),
            ("--http2 -T sent", "1.1"),
            ("--http2-prior-knowledge -T sent", "2"),
        ];
        for (flags, version) in ways {
            let report = "'%{http_version} %header{x-received} %header{x-intact}'";
            let said = shell(&mesh, &format!("curl -fsS {flags} -o got -w {report} {url} && cmp sent got")).await;
            assert_eq!(said.success(), format!("{version} 3000000 true"), "{flags} to {protocol}");
        }
    }
}

#[tokio::test]
async fn curl_reuses_its_connection_and_notices_a_cut_download() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let url = format!("http://{}", web.upstream());
    let connects = format!("curl -sS -o /dev/null -w '%{{num_connects}}' '{url}/status/{{200,204,304,404,500}}'");
    assert_eq!(shell(&mesh, &connects).await.success(), "10000");

    api.app.take_over().await.serve(|mut connection| async move {
        connection.head().await;
        connection.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n").await;
    });
    for version in ["--http1.0", "--http1.1", "--http2-prior-knowledge"] {
        let cut = shell(&mesh, &format!("curl -fsS {version} {url}")).await;
        assert!(cut.code != Some(0) && cut.stderr.starts_with("curl: ("), "{version}: {cut:?}");
    }
}

#[tokio::test]
async fn nghttp_gets_its_continue_its_trailers_and_a_body_through_a_tiny_window() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let (web, api) = mesh.pair().await;
        let url = format!("http://{}", web.upstream());
        std::fs::write(mesh.path("sent"), payload_bytes(200_000)).unwrap();
        shell(&mesh, &format!("nghttp -w 8 -b 200 --continuation {url}/bytes/200000 | cmp - sent")).await.success();

        let upload = format!("nghttp -nv -d sent -H 'te: trailers' --trailer 'x-sum: 42' {url}/echo");
        let frames = shell(&mesh, &upload).await.success();
        let received = |field: &str| frames.lines().any(|line| line.contains("recv (") && line.ends_with(field));
        assert!(received(":status: 200") && api.app.last().header("trailer") == "x-sum", "{frames}");
        // hyper's HTTP/1 server sends only the trailers that its response announces.
        assert!(protocol == "http" || received("x-sum: 42"), "{frames}");

        let frames = shell(&mesh, &format!("nghttp -nv -d sent --expect-continue {url}/")).await.success();
        assert!(frames.contains("x-received: 200000") && (protocol != "http" || frames.contains(":status: 100")));
    }
}

#[tokio::test]
async fn h2load_loses_no_request_with_many_streams_or_pipelining() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let (web, api) = mesh.pair().await;
        mesh.write("body", "order");
        for flags in ["-m 50", "-m 50 -d body", "--h1 -m 8"] {
            let load = format!("h2load -n 1000 -c 4 {flags} http://{}/", web.upstream());
            let report = shell(&mesh, &load).await.success();
            assert!(report.contains("1000 succeeded") && report.contains("1000 2xx"), "{flags}: {report}");
            assert_eq!(api.app.take_seen().len(), 1000);
        }
    }
}

#[tokio::test]
async fn grpcurl_makes_every_kind_of_call() {
    let mesh = Mesh::new("grpc").await;
    let (web, api) = mesh.pair().await;
    let server = EchoServer::replace(&api.app, &api.id).await;
    mesh.write("echo.proto", include_str!("../support/echo.proto"));
    let call = async |method: &str, texts: &[&str], flags: &str| {
        let data: String = texts.iter().map(|text| format!(r#"{{"text": "{text}"}}"#)).collect();
        let to = web.upstream();
        shell(&mesh, &format!("grpcurl -plaintext -proto echo.proto {flags} -d '{data}' {to} test.Echo/{method}")).await
    };
    let calls: [(_, &[&str], &[&str]); 4] = [
        ("Unary", &["hi"], &["api-1: hi"]),
        ("Split", &["a b"], &["a", "b"]),
        ("Join", &["a", "b"], &["a b"]),
        ("Chat", &["a", "b"], &["a", "b"]),
    ];
    for (method, said, expected) in calls {
        let printed = call(method, said, "").await.success();
        assert_eq!(printed.lines().filter_map(|line| line.split('"').nth(3)).collect::<Vec<_>>(), expected);
    }

    let failed = call("Split", &["a fail"], "-v").await;
    assert!(failed.stdout.contains("x-hint: ask again") && failed.stderr.contains("no such café: 100%"), "{failed:?}");

    let late = call("Unary", &["hang"], "-max-time 5").await;
    assert!(late.stderr.contains("DeadlineExceeded") && server.metadata().contains_key("grpc-timeout"), "{late:?}");
    eventually("the server has heard of it", async || server.hanging() == 0).await;

    api.admin.reloads(|| mesh.intentions("api", "{name: web, action: deny}")).await;
    assert!(call("Unary", &["hi"], "").await.stderr.contains("PermissionDenied"));
}

#[tokio::test]
async fn redis_serves_large_values_pipelines_and_a_blocked_client_across_a_reload() {
    let mesh = Mesh::new("tcp").await;
    let (web, api) = mesh.pair().await;
    api.app.stop().await;
    let (mut command, address) = (Command::new("redis-server"), api.app.address);
    command.args(["--save", "", "--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
    command.current_dir(mesh.path(""));
    let _redis = Process::spawn("redis", command);
    wait_listening(address).await;
    let to = format!("-h {} -p {}", web.upstream().ip(), web.upstream().port());
    let redis = async |arguments: &str| shell(&mesh, &format!("redis-cli {to} {arguments}")).await.success();

    std::fs::write(mesh.path("value"), payload_bytes(5_000_000)).unwrap();
    assert_eq!(redis("-x set large <value").await, "OK\n");
    redis("-D '' get large | cmp - value").await;
    shell(&mesh, &format!("redis-benchmark {to} -q -c 20 -P 10 -n 5000 incr counter")).await.success();
    assert!(redis("get counter").await.trim().parse::<u32>().unwrap() >= 5000);

    let release = async {
        eventually("a client blocks", async || redis("info clients").await.contains("\nblocked_clients:1")).await;
        web.admin.reloads(|| mesh.entry("ServiceResolver", "api", "connectTimeout: 9s")).await;
        redis("rpush jobs first").await;
    };
    assert_eq!(tokio::join!(redis("blpop jobs 0"), release).0, "jobs\nfirst\n");
}
