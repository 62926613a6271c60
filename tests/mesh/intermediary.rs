//! The rarer things that RFC 9110, 9112 and 9113 ask of an intermediary.

use crate::http1::Ends;
use crate::support::*;

const WHOLE: u8 = Frames::END_HEADERS | Frames::END_STREAM;

#[tokio::test]
async fn unusual_requests_arrive_meaning_the_same() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    for (request, target, host, body) in [
        ("GET http://shop.test:81?q=1 HTTP/1.1\r\nHost: shop.test:81\r\n\r\n", "/?q=1", "shop.test:81", "0"),
        ("GET HTTP://[::1]:81/a HTTP/1.0\r\n\r\n", "/a", "[::1]:81", "0"),
        ("\r\n\r\nGET /a? HTTP/1.1\nHost:api \t\n\n", "/a?", "api", "0"),
        ("GET /a//b;c=d/%20%2B%25 HTTP/1.1\r\nHost:\r\n\r\n", "/a//b;c=d/%20%2B%25", "", "0"),
        ("GET / HTTP/1.1\r\nHost: api\r\nContent-Length: 002\r\n\r\nhi", "/", "api", "2"),
        ("DELETE / HTTP/1.1\r\nHost: api\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nhi", "/", "api", "2"),
        (
            "PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: Chunked\r\n\r\n02 ;a=\"b\"\r\nhi\r\n000\r\n\r\n",
            "/",
            "a",
            "2",
        ),
        ("PUT / HTTP/1.0\r\nHost: api\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\nhi", "/", "api", "2"),
    ] {
        let reply = Raw::exchange(web.upstream(), request).await;
        assert_eq!((reply.status, &*reply.header("x-received")), (200, body), "{request:?}: {reply:?}");
        assert_eq!((&*api.app.last().target, &*api.app.last().host), (target, host), "{request:?}");
    }
}

#[tokio::test]
async fn malformed_requests_get_the_status_that_fits() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: a\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\n Host: a\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nX: a\0b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\n: b\r\n\r\n", 400),
        ("GET http://user@a/ HTTP/1.0\r\n\r\n", 400),
        ("GET http:///a HTTP/1.0\r\n\r\n", 400),
        ("GET * HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("GET /a b HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("GET /\r\n\r\n", 400),
        ("PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip,chunked\r\n\r\n", 501),
        (&format!("GET /{} HTTP/1.1\r\nHost: a\r\n\r\n", "a".repeat(200_000)), 414),
    ] {
        let reply = Raw::exchange(web.upstream(), request).await;
        assert!(reply.status == status && !reply.header("pointsman-reason").is_empty(), "{request:.60}: {reply:?}");
    }
    assert_eq!(api.app.requests(), 0);
}

#[tokio::test]
async fn unusual_responses_reach_callers_of_either_version() {
    for (response, status, field, body) in [
        ("HTTP/1.1 200\r\nX: a\r\n\tb\r\nContent-Length: 2\r\n\r\nhi", 200, "a b", "hi"),
        ("HTTP/1.1 299 \r\nX : a\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nhi", 299, "a", "hi"),
        ("HTTP/1.1 200 OK\r\nX: a\r\nX:\r\nX: c\r\nContent-Length: 2\r\n\r\nhi", 200, "a||c", "hi"),
        ("HTTP/1.1 102 Processing\r\nX: a\r\n\r\nHTTP/1.1 799 Odd\nContent-Length: 2\n\nhi", 799, "", "hi"),
        ("HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n", 204, "", ""),
        ("HTTP/1.1 204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n", 204, "", ""),
        ("HTTP/1.1 304 Not Modified\r\nContent-Length: 2\r\n\r\n", 304, "", ""),
    ] {
        let ends = Ends::new("http").await;
        ends.app.serve(move |mut connection| async move {
            while connection.until("\r\n\r\n").await.is_some() {
                connection.send(response).await;
            }
        });
        for mut client in [ends.web.http1().await, ends.web.http2().await] {
            for _ in 0..2 {
                let reply = client.try_send(get("/")).await.unwrap_or_else(|error| panic!("{response:?}: {error:?}"));
                assert_eq!((reply.status, &*reply.header("x"), &*reply.text()), (status, field, body), "{response:?}");
                let is_strict = status == 204 && matches!(client, Client::Http2(_));
                assert!(!is_strict || reply.header("content-length").is_empty(), "{reply:?}");
            }
        }
    }
}

#[tokio::test]
async fn an_http_2_application_may_hint_and_end_a_bodiless_response_with_a_frame_of_its_own() {
    let ends = Ends::new("http2").await;
    ends.app.serve(|connection| async {
        let mut server = Frames::server(connection).await;
        let mut heads = [
            &[(":status", "200"), ("content-length", "9")][..],
            &[(":status", "204")],
            &[(":status", "200"), ("content-length", "0")],
        ]
        .into_iter();
        while let Some(frame) = server.next().await.filter(|frame| frame.kind == Frames::HEADERS) {
            let head =
                |fields| Frames::encode(Frames::HEADERS, Frames::END_HEADERS, frame.stream, &Frames::block(fields));
            let end = Frames::encode(Frames::DATA, Frames::END_STREAM, frame.stream, &[]);
            server.0.send([head(&[(":status", "103")]), head(heads.next().unwrap()), end].concat()).await;
        }
    });
    let mut caller = ends.web.raw().await;
    for (method, expected) in [("HEAD", "200 OK\r\ncontent-length: 9"), ("GET", "204 No Content"), ("GET", "length: 0")]
    {
        caller.send(format!("{method} / HTTP/1.1\r\nHost: api\r\n\r\n")).await;
        assert_eq!(caller.reply().await.status, 103);
        let head = caller.head().await;
        assert!(head.ends_with(&format!("{expected}\r\n\r\n")), "{head}");
    }
}

#[tokio::test]
async fn a_malformed_stream_fails_alone() {
    let mesh = Mesh::new("http").await;
    let (web, api) = mesh.pair().await;
    let mut caller = Frames::client(web.raw().await).await;
    let heads = [
        Frames::request("GET", "/", &[("connection", "close")]),
        Frames::request("GET", "/", &[("te", "gzip")]),
        Frames::request("GET", "/", &[("host", "other.test")]),
        Frames::request("GET", "/", &[("content-length", "5")]),
        Frames::request("GET", "*", &[]),
        Frames::block(&[(":method", "GET"), (":scheme", "http"), (":authority", "user@api"), (":path", "/")]),
        Frames::block(&[(":method", "CONNECT"), (":authority", "api:80")]),
        Frames::request("GET", "/honest", &[]),
    ];
    for (head, stream) in heads.iter().zip((1..).step_by(2)) {
        caller.send(Frames::HEADERS, WHOLE, stream, head).await.unwrap();
        while caller.next().await.expect("the connection ended").stream != stream {}
    }
    assert_eq!(api.app.seen().iter().map(|seen| &*seen.target).collect::<Vec<_>>(), ["/honest"]);
}

#[tokio::test]
async fn an_http_2_application_that_says_goaway_loses_no_post() {
    let ends = Ends::new("http2").await;
    // Each connection answers its first stream, and disowns the second.
    ends.app.serve(|connection| async {
        let mut server = Frames::server(connection).await;
        let answer = Frames::block(&[(":status", "200"), ("x-instance", "api-1")]);
        while let Some(frame) = server.next().await {
            let _ = match (frame.kind, frame.stream) {
                (Frames::DATA, 1) => server.send(Frames::HEADERS, WHOLE, 1, &answer).await,
                (Frames::HEADERS, 3) => server.send(Frames::GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]).await,
                _ => Ok(()),
            };
        }
    });
    assert_eq!(ends.web.http1().await.tally(10, |_| post("/", "order")).await.sources(), ["api-1"]);
}

#[tokio::test]
async fn a_callers_close_is_honoured_and_the_applications_stays_its_own() {
    let ends = Ends::new("http").await;
    let request = "GET / HTTP/1.1\r\nHost: api\r\n";
    let (mut caller, mut app, _) = ends.send(format!("{request}\r\n")).await;
    app.send("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").await;
    assert_eq!(caller.reply().await.header("connection"), "");
    app.assert_closed().await;

    caller.send(format!("{request}Connection: close\r\n\r\n{request}\r\n")).await;
    let mut app = ends.app.accept().await;
    app.head().await;
    app.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
    assert_eq!(caller.reply().await.header("connection"), "close");
    caller.assert_closed().await;
}
