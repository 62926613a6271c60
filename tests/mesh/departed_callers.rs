//! An HTTP/1 caller that leaves frees all that it held. One that only half-closes still gets its answer.

use crate::support::*;

/// Well past the 80 ms in which a FIN counts as a half-close.
const GIVES_UP_AFTER: Duration = ms(400);

#[derive(Clone, Copy, Debug)]
enum Leaving {
    Fin,
    Reset,
}

impl Leaving {
    async fn leave(self, caller: Raw) {
        println!("leaving by {self:?}");
        sleep(GIVES_UP_AFTER).await;
        match self {
            Self::Fin => drop(caller),
            Self::Reset => caller.abort(),
        }
    }
}

/// Each way to leave, with no body, a whole body, and a part of a larger one.
fn cases() -> Vec<(Leaving, String)> {
    let upload = |length, sent| {
        format!("POST /hang HTTP/1.1\r\nHost: api\r\nContent-Length: {length}\r\n\r\n{}", "x".repeat(sent))
    };
    let requests = ["GET /hang HTTP/1.1\r\nHost: api\r\n\r\n".to_owned(), upload(5, 5), upload(100_000, 30_000)];
    requests.into_iter().flat_map(|request| [(Leaving::Fin, request.clone()), (Leaving::Reset, request)]).collect()
}

#[tokio::test]
async fn a_caller_that_leaves_the_queue_gives_up_its_place_and_its_request_is_never_delivered() {
    for via in Via::MESH {
        let mesh = Mesh::new("http").await;
        mesh.hurried_route();
        mesh.proxy_defaults("limits: {maxConnections: 1, maxPendingRequests: 1}");
        let api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        let holder = proxy.start(get("/hang")).await;
        eventually("the only connection is taken", async || api.app.waiting() == 1).await;
        let is_queue_full = async || proxy.send(get("/hurried")).await.from() == "upstream-limit";
        for (leaving, request) in cases() {
            let mut caller = proxy.raw().await;
            caller.send(request).await;
            // A probe that came first would take the caller's place.
            sleep(ms(100)).await;
            eventually("the caller is in the queue", is_queue_full).await;
            leaving.leave(caller).await;
            eventually("its place is free", async || !is_queue_full().await).await;
        }
        drop(holder);
        proxy.send(get("/")).await.assert_ok();
        assert_eq!(api.app.requests(), 2);
    }
}

#[tokio::test]
async fn a_caller_that_leaves_frees_its_limits_and_the_application() {
    for (via, protocol) in [(Via::Sidecar, "http"), (Via::Gateway, "http2"), (Via::Local, "http")] {
        let mesh = Mesh::new(protocol).await;
        mesh.proxy_defaults("limits: {maxConcurrentRequests: 1}");
        let api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        for (leaving, request) in cases() {
            let mut caller = proxy.raw().await;
            caller.send(request).await;
            eventually("the application has the request", async || api.app.waiting() == 1).await;
            leaving.leave(caller).await;
            eventually("the application is told", async || api.app.waiting() == 0).await;
            proxy.send(get("/")).await.assert_ok();
        }
    }
}

#[tokio::test]
async fn a_caller_that_leaves_frees_its_limits_though_the_application_never_closes() {
    for via in Via::MESH {
        let mesh = Mesh::new("http").await;
        mesh.proxy_defaults("limits: {maxConcurrentRequests: 1}");
        let api = mesh.service("api").start().await;
        let app = api.app.take_over().await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        let mut never_closed = Vec::new();
        // Each request gets through only if the one before it has given up its place.
        for (leaving, request) in cases() {
            let mut caller = proxy.raw().await;
            caller.send(request).await;
            never_closed.push(app.accept().await);
            let held = api.sidecar.descriptors();
            leaving.leave(caller).await;
            eventually("the application's connection is closed", async || api.sidecar.descriptors() < held).await;
        }
    }
}

#[tokio::test]
async fn a_reset_is_noticed_behind_an_upload_that_the_application_does_not_read() {
    for via in Via::ALL {
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").start().await;
        let app = api.app.take_over().await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        let mut caller = proxy.raw().await;
        caller.send("POST / HTTP/1.1\r\nHost: api\r\nContent-Length: 1000000000\r\n\r\n").await;
        let _unread = app.accept().await;
        let piece = payload_bytes(64 << 10);
        while tokio::time::timeout(ms(500), caller.send(&piece)).await.is_ok() {}

        let dialler = if via == Via::Local { &proxy.process } else { &api.sidecar };
        let held = dialler.descriptors();
        caller.abort();
        eventually("the application's connection is closed", async || dialler.descriptors() < held).await;
    }
}

#[tokio::test]
async fn a_caller_that_half_closes_straight_after_its_request_gets_a_late_answer() {
    for via in Via::ALL {
        // An HTTP/1 application would be passed the half-close, and the mock takes that for leaving.
        let mesh = Mesh::new("http2").await;
        let _api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "").await;
        let mut caller = proxy.raw().await;
        // The time counts from the last byte, not from the first.
        caller.send("POST /delay/600 HTTP/1.1\r\nHost: api\r\nContent-Length: 5\r\n\r\n").await;
        sleep(GIVES_UP_AFTER).await;
        caller.send("order").await;
        caller.half_close().await;
        caller.reply().await.assert_ok();
    }
}
