//! ServiceDefaults, ProxyDefaults and Mesh: limits, exposed paths and normalisation.

use tokio::task::JoinHandle;

use crate::support::*;

/// Returns once the application holds that many requests.
async fn occupy(web: &Instance, api: &Instance, count: usize) -> Vec<JoinHandle<Reply>> {
    let calls = (0..count).map(|_| tokio::spawn(get("/delay/1500").send_to(web.upstream()))).collect();
    eventually("the application holds them", async || api.app.waiting() == count).await;
    calls
}

#[tokio::test]
async fn the_limit_on_requests_holds_across_workers_and_blames_no_instance() {
    let mesh = Mesh::new("http").await;
    mesh.upstream_defaults("limits: {maxConcurrentRequests: 3}");
    let api = mesh.service("api").start().await;
    let web = mesh.service("web").upstream("api").flags("--workers 4").start().await;
    let held = occupy(&web, &api, 3).await;
    for _ in 0..12 {
        web.get("/").await.assert_error(503, "upstream-limit");
    }
    for call in held {
        call.await.unwrap().assert_ok();
    }
    web.get("/").await.assert_ok();
    web.admin.counts("errors_total reason=upstream-limit", 12).await;
    assert_eq!(web.admin.metrics().await.sum("ejections_total"), 0);
}

#[tokio::test]
async fn requests_wait_for_a_connection_up_to_the_pending_limit() {
    let mesh = Mesh::new("http").await;
    let limits = "limits: {maxConnections: 1, maxPendingRequests: 1}";
    let config = format!("defaults: {{limits: {{maxConcurrentRequests: 1}}}}, overrides: [{{name: api, {limits}}}]");
    mesh.entry("ServiceDefaults", "web", &format!("upstreamConfig: {{{config}}}"));
    let (web, api) = mesh.pair().await;
    let _held = occupy(&web, &api, 1).await;
    let (first, second) = tokio::join!(web.get("/"), web.get("/"));
    let mut sources = [first.from(), second.from()];
    sources.sort();
    assert_eq!(sources, ["api-1", "upstream-limit"]);
}

#[tokio::test]
async fn the_callee_caps_its_inbound_work() {
    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceDefaults", "api", "maxInboundConnections: 2");
    let (web, api) = mesh.pair().await;
    let held = occupy(&web, &api, 2).await;
    web.get("/").await.assert_error(503, "overloaded");
    for call in held {
        call.await.unwrap().assert_ok();
    }
    web.settles_on(&["api-1"]).await;
}

#[tokio::test]
async fn a_rate_limit_allows_its_burst_and_a_route_has_its_own() {
    let mesh = Mesh::new("http").await;
    let routes = "[{pathPrefix: /roomy, requestsPerSecond: 1000, requestsMaxBurst: 1000}]";
    let limits = format!("requestsPerSecond: 2, requestsMaxBurst: 5, routes: {routes}");
    mesh.entry("ServiceDefaults", "api", &format!("rateLimits: {{instanceLevel: {{{limits}}}}}"));
    let (web, _api) = mesh.pair().await;
    let start = Instant::now();
    let tally = web.tally(40).await;
    assert_eq!(tally.sources(), ["api-1", "rate-limited"]);
    assert!((5..=7 + 2 * start.elapsed().as_secs() as usize).contains(&tally.of("api-1")), "{tally:?}");
    assert_eq!(web.http1().await.tally(40, |_| get("/roomy")).await.sources(), ["api-1"]);
    eventually("the bucket refills", async || web.get("/").await.status == 200).await;
}

#[tokio::test]
async fn an_exposed_path_is_open_in_plain_text_and_nothing_else_is() {
    let mesh = Mesh::new("http").await;
    mesh.intentions("api", "{name: '*', action: deny}");
    let (service, exposed) = (mesh.service("api"), mesh.net.address());
    let path = format!("path: /metrics, listenerPort: {}, localPathPort: {}", exposed.port(), service.app.port());
    mesh.entry("ServiceDefaults", "api", &format!("expose: {{paths: [{{{path}}}]}}"));
    let api = service.start().await;
    get("/metrics?a=1").send_to(exposed).await.assert_ok();
    for path in ["/", "/metrics/", "/metrics/../admin"] {
        get(path).send_to(exposed).await.assert_error(404, "no-route");
    }
    assert_eq!(api.app.requests(), 1);
}

#[tokio::test]
async fn the_mesh_entry_decides_how_the_callee_normalises() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let slashes = |action| format!("pathWithEscapedSlashesAction: {action}");
    let cases = [
        (String::new(), "/a/./b/../%63//d%2Fe?x=/../%63", 200, "/a/c//d%2Fe?x=/../%63"),
        ("mergeSlashes: true".into(), "//a///b?//", 200, "/a/b?//"),
        ("insecureDisablePathNormalization: true".into(), "/a/../%63", 200, "/a/../%63"),
        (slashes("UNESCAPE_AND_FORWARD"), "/a%2fb", 200, "/a/b"),
        (slashes("UNESCAPE_AND_REDIRECT"), "/a%2fb?c", 307, "/a/b?c"),
        (slashes("REJECT_REQUEST"), "/a%2fb", 400, ""),
        ("headersWithUnderscoresAction: REJECT_REQUEST".into(), "/", 400, ""),
        ("headersWithUnderscoresAction: DROP_HEADER".into(), "/", 200, "/"),
    ];
    for (setting, sent, status, expected) in cases {
        if !setting.is_empty() {
            let spec = format!("http: {{incoming: {{requestNormalization: {{{setting}}}}}}}");
            api.admin.reloads(|| mesh.entry("Mesh", "mesh", &spec)).await;
        }
        let reply = web.send(get(sent).header("x_under", "1")).await;
        let seen = api.app.take_seen().pop();
        let outcome = seen.as_ref().map_or(reply.header("location"), |seen| seen.target.clone());
        assert_eq!((reply.status, &*outcome), (status, expected), "{setting}");
        assert!(seen.is_none_or(|seen| seen.header("x_under").is_empty() == setting.contains("DROP")), "{setting}");
    }
}

#[tokio::test]
async fn large_heads_pass_on_every_hop_and_one_over_the_limit_harms_nobody() {
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let (web, api) = mesh.pair().await;
        let cookie = format!("c={}", "x".repeat(60_000));
        let set_cookie = cookie.clone();
        api.app.script(move |_| Answer::status(200).header("set-cookie", &set_cookie));
        let (mut http1, mut http2) = (web.http1().await, web.http2().await);
        for client in [&mut http1, &mut http2] {
            assert_eq!(client.send(get("/").header("cookie", &cookie)).await.header("set-cookie"), cookie);
            assert_eq!(api.app.last().header("cookie"), cookie);
            client.send((0..150).fold(get("/"), |call, n| call.header(&format!("x-{n}"), n))).await.assert_ok();
            assert_eq!(api.app.last().header("x-149"), "149");
        }
        let too_large = || get("/").header("cookie", "x".repeat(100_000));
        http1.send(too_large()).await.assert_error(431, "head-too-large");
        web.sidecar.logs("head-too-large").await;
        assert_eq!(http2.send(too_large()).await.status, 431);
        http2.send(get("/")).await.assert_ok();
    }
}

#[tokio::test]
async fn a_service_can_lower_its_head_limit() {
    let mesh = Mesh::new("http").await;
    mesh.write("config/api.hcl", "Kind = \"service-defaults\"\nName = \"api\"\nMaxRequestHeadersKB = 4\n");
    let (web, _api) = mesh.pair().await;
    web.send(get("/").header("x", "x".repeat(3000))).await.assert_ok();
    web.send(get("/").header("x", "x".repeat(5000))).await.assert_error(431, "head-too-large");
}
