//! Retries that a route asks for.

use futures_util::future::join_all;

use crate::support::*;

/// Fails each `x-id` once, in the way that its `x-fail` says.
fn fail_once(app: &App) {
    let mut failed = std::collections::HashSet::new();
    app.script(move |seen| match seen.header("x-fail").as_str() {
        _ if !failed.insert(seen.header("x-id")) => Answer::status(200),
        "drop" => Answer::drop_connection(),
        "ratelimited" => Answer::status(503).header("x-envoy-ratelimited", "true"),
        code => code
            .strip_prefix("grpc")
            .map_or_else(|| Answer::status(code.parse().unwrap()), |status| Answer::grpc(status.parse().unwrap())),
    });
}

#[tokio::test]
async fn each_condition_retries_its_own_failures_and_no_others() {
    let failures = ["500", "502", "503", "504", "409", "418", "drop", "ratelimited"];
    let failures = [&failures[..], &["grpc1", "grpc4", "grpc13", "grpc8", "grpc14", "grpc2"]].concat();
    let cases: [(_, &[_]); 13] = [
        ("numRetries: 3", &[]),
        ("retryOn: [5xx]", &["500", "502", "503", "504", "drop"]),
        ("retryOn: [gateway-error]", &["502", "503", "504", "drop"]),
        ("retryOn: [reset]", &["drop"]),
        ("retryOn: [connect-failure, refused-stream]", &[]),
        ("retryOn: [retriable-4xx]", &["409"]),
        ("retryOn: [envoy-ratelimited]", &["ratelimited"]),
        ("retryOn: [cancelled]", &["grpc1"]),
        ("retryOn: [deadline-exceeded]", &["grpc4"]),
        ("retryOn: [internal]", &["grpc13"]),
        ("retryOn: [resource-exhausted]", &["grpc8"]),
        // A dropped connection is answered as `unavailable` too.
        ("retryOn: [unavailable]", &["drop", "grpc14"]),
        ("retryOnStatusCodes: [418, 500]", &["500", "418"]),
    ];
    let mesh = Mesh::new("http").await;
    let route =
        |case: usize| format!("{{match: {{http: {{pathExact: /{case}}}}}, destination: {{{}}}}}", cases[case].0);
    let routes: Vec<_> = (0..cases.len()).map(route).collect();
    mesh.entry("ServiceRouter", "api", &format!("routes: [{}]", routes.join(",")));
    let (web, api) = mesh.pair().await;
    fail_once(&api.app);

    for (case, (policy, expected)) in cases.iter().enumerate() {
        let mut retried = Vec::new();
        for failure in &failures {
            let call = post(&format!("/{case}"), "order").header("x-id", format!("{case}-{failure}"));
            let reply = web.send(call.header("x-fail", failure)).await;
            if api.app.take_seen().len() == 2 {
                assert_eq!((reply.status, &*reply.header("x-received")), (200, "5"));
                retried.push(*failure);
            }
        }
        assert_eq!(retried, *expected, "{policy}");
    }
}

#[tokio::test]
async fn retries_stop_at_their_number_back_off_and_return_the_last_answer() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "numRetries: 8, retryOn: [5xx]");
    let (web, api) = mesh.pair().await;
    let start = Instant::now();
    let reply = web.get("/status/500").await;
    assert_eq!((reply.status, reply.from(), api.app.requests()), (500, "api-1", 9));
    assert!(start.elapsed() > ms(60), "no back-off");
    assert_eq!(web.admin.counts("retries_total service=api", 8).await, 8);
}

#[tokio::test]
async fn a_retry_prefers_another_instance() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "retryOn: [5xx]");
    mesh.entry("ServiceResolver", "api", "loadBalancer: {policy: random}");
    mesh.upstream_defaults("passiveHealthCheck: {enforcingConsecutive5xx: 0}");
    let [broken, _good] = &mesh.instances("api").await;
    broken.app.script(|_| Answer::status(500));
    assert_eq!(mesh.caller("api").await.tally(40).await.sources(), ["api-2"]);
    assert!(broken.app.requests() > 0);
}

#[tokio::test]
async fn a_retry_on_connect_failure_waits_for_an_application_that_is_starting() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "retryOnConnectFailure: true, numRetries: 200");
    let (web, api) = mesh.pair().await;
    api.app.stop().await;
    let start_late = async {
        web.admin.counts("retries_total", 3).await;
        api.app.resume();
    };
    tokio::join!(web.send(post("/", "order")), start_late).0.assert_ok();
}

#[tokio::test]
async fn at_most_three_retries_are_in_flight() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "retryOn: [5xx]");
    let (web, api) = mesh.pair().await;
    let mut failed = std::collections::HashSet::new();
    api.app.script(move |seen| if failed.insert(seen.header("x-id")) { Answer::status(500) } else { Answer::hang() });
    let calls = (0..20).map(|id| tokio::spawn(get("/").header("x-id", id).send_to(web.upstream()))).collect::<Vec<_>>();
    let settled = async || calls.iter().filter(|call| call.is_finished()).count() == 17 && api.app.waiting() == 3;
    eventually("17 have failed and 3 are retried", settled).await;
    let failed = join_all(calls.into_iter().filter(|call| call.is_finished())).await;
    assert!(failed.into_iter().all(|reply| reply.unwrap().status == 500));
}

#[tokio::test]
async fn a_small_body_is_replayed_and_a_large_one_streams_through_without_its_retry() {
    let mesh = Mesh::new("http").await;
    mesh.route("api", "retryOn: [5xx]");
    let (web, api) = mesh.pair().await;
    fail_once(&api.app);
    let upload = |length| request("POST", "/").header("x-id", length).header("x-fail", 500).body(payload(length));

    let small = web.send(upload(50_000)).await;
    assert_eq!((small.status, &*small.header("x-received"), &*small.header("x-intact")), (200, "50000", "true"));
    let before = web.sidecar.peak_resident_kb();
    let large = web.send(upload(50_000_000)).await;
    assert_eq!((large.status, &*large.header("x-received"), &*large.header("x-intact")), (500, "50000000", "true"));
    assert_eq!(api.app.requests(), 3);
    assert!(web.sidecar.peak_resident_kb() - before < 20_000, "the body was buffered");
}
