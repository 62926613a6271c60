//! How often one request may reach applications, counted across both sidecars.

use std::collections::HashMap;

use futures_util::future::join_all;

use crate::support::*;

/// The reason codes which promise that no application has seen the request.
const UNSEEN: [&str; 3] = ["app-unreachable", "connect-failed", "connect-timeout"];
const RETRIES: usize = 2;

/// With one worker each, so that a request finds the pooled connection that the last one left.
async fn start_instances(mesh: &Mesh, service: &str, count: usize) -> Vec<Instance> {
    let mut instances = Vec::new();
    for _ in 0..count {
        instances.push(mesh.service(service).flags("--workers 1").start().await);
    }
    instances
}

/// Requests with `x-retry` get [`RETRIES`] more attempts. `more` is for both routes.
fn retry_on_request(mesh: &Mesh, service: &str, more: &str) {
    let retries = format!("numRetries: {RETRIES}, retryOn: [reset, 5xx, unavailable], {more}");
    let retried =
        format!("{{match: {{http: {{header: [{{name: x-retry, present: true}}]}}}}, destination: {{{retries}}}}}");
    mesh.entry(
        "ServiceRouter",
        service,
        &format!("routes: [{retried}, {{destination: {{service: {service}, {more}}}}}]"),
    );
}

fn deliveries(instances: &[Instance], target: &str) -> usize {
    instances.iter().flat_map(|instance| instance.app.take_seen()).filter(|seen| seen.target == target).count()
}

#[tokio::test]
async fn a_request_that_crashes_applications_reaches_three_at_most_and_a_post_one() {
    for protocol in ["http", "http2"] {
        for via in Via::ALL {
            let mesh = Mesh::new(protocol).await;
            let instances = start_instances(&mesh, "api", 5).await;
            let proxy = mesh.proxy(via, "--workers 1").await;
            for (call, allowed) in [(post("/crash", "order"), 1), (get("/crash"), 3)] {
                proxy.http1().await.tally(10, |_| get("/")).await;
                let reply = proxy.send(call).await;
                let crashed = deliveries(&instances, "/crash");
                assert!((1..=allowed).contains(&crashed), "{protocol}: {crashed} crashed");
                assert!(!UNSEEN.contains(&reply.from()), "{protocol}: {reply:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_request_that_crashed_the_only_instance_is_not_reported_as_unseen() {
    for via in Via::ALL {
        for call in [get("/crash"), post("/crash", "order").header("x-retry", 1)] {
            let mesh = Mesh::new("http").await;
            retry_on_request(&mesh, "api", "");
            let _api = start_instances(&mesh, "api", 1).await;
            let proxy = mesh.proxy(via, "--workers 1").await;
            proxy.send(get("/")).await.assert_ok();
            let reply = proxy.send(call).await;
            assert!(reply.status == 503 && !UNSEEN.contains(&reply.from()), "{reply:?}");
        }
    }
}

#[tokio::test]
async fn resends_on_stale_connections_do_not_multiply_with_a_routes_retries() {
    for via in Via::ALL {
        let mesh = Mesh::new("http").await;
        retry_on_request(&mesh, "api", "");
        let instances = start_instances(&mesh, "api", 3).await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        let retried = |call: Call| call.header("x-retry", 1);
        let cases =
            [(get("/drop"), 3), (retried(get("/drop")), 3 + RETRIES), (retried(post("/drop", "order")), 1 + RETRIES)];
        for (call, allowed) in cases {
            // Fills the pools with connections for the request to break.
            join_all((0..24).map(|_| proxy.send(get("/delay/100")))).await;
            assert_eq!(proxy.send(call).await.status, 503);
            let delivered = deliveries(&instances, "/drop");
            assert!(delivered <= allowed, "{delivered} deliveries, of {allowed} allowed");
        }
    }
}

/// One request of the seeded mix.
#[derive(Debug)]
struct Planned {
    id: String,
    kind: Kind,
    path: &'static str,
    is_retried: bool,
    over_http2: bool,
    cancel_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Get,
    Post,
    Grpc,
}

impl Planned {
    fn draw(id: usize, random: &mut fastrand::Rng) -> Self {
        let kind = random.choice([Kind::Get, Kind::Post, Kind::Grpc]).unwrap();
        let path = match random.u8(..100) {
            0..6 => "/crash",
            6..16 => "/drop",
            16..22 => "/hang",
            22..30 => "/status/503",
            30..55 => "/delay/30",
            _ => "/",
        };
        Self {
            id: id.to_string(),
            kind,
            path,
            is_retried: random.u8(..4) == 0,
            over_http2: kind == Kind::Grpc || random.bool(),
            cancel_after: (random.u8(..8) == 0).then(|| ms(random.u64(..40))),
        }
    }

    fn allowed_deliveries(&self) -> usize {
        (if self.kind == Kind::Get { 3 } else { 1 }) + if self.is_retried { RETRIES } else { 0 }
    }

    /// `None` if it was cancelled.
    async fn send(&self, web: &Instance) -> Option<Reply> {
        let (call, address) = match self.kind {
            Kind::Get => (get(self.path), web.upstreams[0]),
            Kind::Post => (post(self.path, "order"), web.upstreams[0]),
            Kind::Grpc => (grpc(self.path), web.upstreams[1]),
        };
        let call = if self.is_retried { call.header("x-retry", 1) } else { call }.header("x-id", &self.id);
        let mut client = if self.over_http2 { Client::http2(address).await } else { Client::http1(address).await };
        tokio::time::timeout(self.cancel_after.unwrap_or(Duration::MAX), client.try_send(call)).await.ok()?.ok()
    }
}

/// `SEED` in the environment picks another mix.
#[tokio::test]
async fn no_request_in_a_mix_of_crashes_cancellations_and_timeouts_is_delivered_too_often() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let plan: Vec<_> = (0..600).map(|id| Planned::draw(id, &mut random)).collect();

    let mesh = Mesh::new("http").await;
    mesh.entry("ServiceDefaults", "rpc", "protocol: grpc");
    mesh.upstream_defaults("passiveHealthCheck: {enforcingConsecutive5xx: 0}");
    let mut instances = Vec::new();
    for (service, count) in [("api", 5), ("rpc", 3)] {
        retry_on_request(&mesh, service, "requestTimeout: 500ms");
        instances.extend(start_instances(&mesh, service, count).await);
    }
    let web = mesh.service("web").upstream("api").upstream("rpc").start().await;

    let caller = async |share: &[Planned]| {
        let mut replies = Vec::new();
        for planned in share {
            replies.push(planned.send(&web).await);
            sleep(ms(20)).await;
        }
        replies
    };
    let restart_crashed = async {
        loop {
            sleep(ms(50)).await;
            instances.iter().filter(|instance| instance.app.has_crashed()).for_each(|instance| instance.app.resume());
        }
    };
    let replies = tokio::select! {
        replies = join_all(plan.chunks(100).map(caller)) => replies,
        never = restart_crashed => never,
    };

    let mut delivered: HashMap<String, usize> = HashMap::new();
    for seen in instances.iter().flat_map(|instance| instance.app.seen()) {
        *delivered.entry(seen.header("x-id")).or_default() += 1;
    }
    assert!(delivered.len() > plan.len() / 10, "seed {seed}: only {} requests reached an application", delivered.len());
    for (planned, reply) in plan.iter().zip(replies.into_iter().flatten()) {
        let count = delivered.get(&planned.id).copied().unwrap_or_default();
        let story = format!("seed {seed}: {planned:?} was delivered {count} times, and got {reply:?}");
        assert!(count <= planned.allowed_deliveries(), "{story}");
        assert!(count == 0 || reply.is_none_or(|reply| !UNSEEN.contains(&reply.from())), "{story}");
    }
}
