//! No framing trick shows the application a request that was not authorised.

use crate::http1::Ends;
use crate::support::*;

const HIDDEN: &str = "GET /admin HTTP/1.1\r\nHost: api\r\n\r\n";

async fn guarded(mesh: &Mesh) -> (Instance, Instance) {
    mesh.intentions("api", "{name: web, permissions: [{action: deny, http: {pathPrefix: /admin}}]}");
    mesh.pair().await
}

#[tokio::test]
async fn ambiguous_framing_is_refused_and_the_connection_closed_on_both_listeners() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh).await;
    let direct = Identity::of(&mesh, "web").await.connector(&mesh);
    let tricks = [
        "1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "1.1\r\nContent-Length: 0\r\nContent-Length: 34\r\n\r\n",
        "1.1\r\nContent-Length: 0, 34\r\n\r\n",
        "1.1\r\nContent-Length: +0\r\n\r\n",
        "1.1\r\nContent-Length: -1\r\n\r\n",
        "1.1\r\nContent-Length: 18446744073709551616\r\n\r\n",
        "1.1\r\nContent-Length : 34\r\n\r\n",
        "1.1\r\nX: a\r\n Content-Length: 34\r\n\r\n",
        "1.1\r\nX: a\rContent-Length: 34\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n",
        "1.1\r\nTransfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked\r\n\r\n10000000000000000\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked\r\n\r\n0x0\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;\nx\r\n0\r\n\r\n",
        "1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nxyz0\r\n\r\n",
        "1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ];
    for trick in tricks {
        let bytes = format!("POST / HTTP/{}\r\nHost: api{}{HIDDEN}", &trick[..3], &trick[3..]);
        let (mut outbound, mut inbound) = (web.raw().await, Raw::over(api.dial_inbound(&direct).await.unwrap()));
        outbound.send(&bytes).await;
        inbound.send(&bytes).await;
        for reply in [outbound.reply().await, inbound.reply().await] {
            assert!(matches!(reply.from(), "bad-request" | "unsupported"), "{trick:?}: {reply:?}");
        }
        outbound.assert_closed().await;
        inbound.assert_closed().await;
    }
    assert!(api.app.seen().iter().all(|seen| seen.target == "/"));
}

#[tokio::test]
async fn a_request_behind_a_declined_upgrade_is_authorised_like_any_other() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh).await;
    let mut caller = web.raw().await;
    caller
        .send(format!("GET / HTTP/1.1\r\nHost: api\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n{HIDDEN}"))
        .await;
    caller.reply().await.assert_ok();
    let next = caller.until("\r\n\r\n").await;
    assert!(next.as_ref().is_none_or(|head| head.starts_with("HTTP/1.1 403")), "{next:?}");
    assert_eq!(api.app.requests(), 1);
}

#[tokio::test]
async fn no_tunnel_opens_when_the_application_switches_to_http() {
    let ends = Ends::new("http").await;
    let (mut caller, mut app, _) =
        ends.send("GET / HTTP/1.1\r\nHost: api\r\nConnection: upgrade\r\nUpgrade: \"h2c\"\r\n\r\n").await;
    app.send("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n").await;
    caller.reply().await.assert_error(502, "bad-response");
    app.assert_closed().await;
}

#[tokio::test]
async fn naming_the_length_in_connection_does_not_free_the_body() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh).await;
    let head = format!("GET / HTTP/1.1\r\nHost: api\r\nConnection: content-length\r\nContent-Length: {}", HIDDEN.len());
    let reply = Raw::exchange(web.upstream(), format!("{head}\r\n\r\n{HIDDEN}")).await;
    assert!(reply.status == 400 || reply.header("x-received") == HIDDEN.len().to_string(), "{reply:?}");
    assert!(api.app.seen().iter().all(|seen| seen.target == "/"));
}

#[tokio::test]
async fn an_http_2_caller_cannot_write_http_1_of_its_own() {
    let mesh = Mesh::new("http").await;
    let (web, api) = guarded(&mesh).await;
    let heads = [
        Frames::request("POST", "/", &[("content-length", "0")]),
        Frames::request("POST", "/", &[("transfer-encoding", "chunked")]),
        Frames::request("POST", "/", &[("x", "a\r\nContent-Length: 0\r\n\r\n")]),
        Frames::request("POST", "/ HTTP/1.1\r\n\r\nGET /admin", &[]),
        Frames::request("GET /admin HTTP/1.1\r\nX:", "/", &[]),
        Frames::request("GET", "/", &[]),
    ];
    for head in heads {
        let mut frames = Frames::client(web.raw().await).await;
        frames.send(Frames::HEADERS, Frames::END_HEADERS, 1, &head).await.unwrap();
        let _ = frames.send(Frames::DATA, Frames::END_STREAM, 1, HIDDEN.as_bytes()).await;
        frames.next().await;
    }
    web.get("/").await.assert_ok();
    assert!(api.app.seen().iter().all(|seen| seen.target == "/"), "{:?}", api.app.seen());
}

#[tokio::test]
async fn bytes_after_a_response_never_answer_the_next_caller() {
    let ends = Ends::new("http").await;
    let request = "GET / HTTP/1.1\r\nHost: api\r\n\r\n";
    let response = |body| format!("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n{body}");
    let (mut caller, mut app, _) = ends.send(request).await;
    app.send(response("first") + &response("extra")).await;
    assert_eq!(caller.reply().await.text(), "first");

    caller.send(request).await;
    let mut fresh = ends.app.accept().await;
    fresh.head().await;
    fresh.send(response("right")).await;
    assert_eq!(caller.reply().await.text(), "right");
}
