//! One side finishes before the other expects it.

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_success_in_place_of_100_continue_closes_the_connection() {
    for via in Via::ALL {
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").start().await;
        let app = api.app.take_over().await;
        let proxy = mesh.proxy(via, "").await;
        for header in ["Connection: close\r\n", ""] {
            let mut caller = proxy.raw().await;
            caller.send("PUT / HTTP/1.1\r\nHost: api\r\nExpect: 100-continue\r\nContent-Length: 5000\r\n\r\n").await;
            let mut server = app.accept().await;
            server.head().await;
            server.send(format!("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n{header}\r\n")).await;
            let reply = caller.reply().await;
            assert_eq!((reply.status, &*reply.header("connection")), (200, "close"));
        }
    }
}

#[tokio::test]
async fn bytes_written_before_a_reset_reach_the_other_end_of_a_tunnel() {
    for via in [Via::Sidecar, Via::Local] {
        let mesh = Mesh::new("tcp").await;
        let api = mesh.service("api").start().await;
        let app = api.app.take_over().await;
        let proxy = mesh.proxy(via, "").await;
        let beside_server = if via == Via::Local { &proxy.process } else { &api.sidecar };
        for (client_resets, length) in [(true, 10), (false, 10), (true, 20_000), (false, 20_000)] {
            let (mut client, mut server) = tokio::join!(proxy.raw(), app.accept());
            server.send("hello").await;
            client.expect("hello").await;
            let (mut resetting, mut other, nearest) =
                if client_resets { (client, server, &proxy.process) } else { (server, client, beside_server) };

            // The proxy then finds the bytes and the reset together.
            nearest.signal(Signal::STOP);
            resetting.send(payload_bytes(length)).await;
            resetting.abort();
            nearest.signal(Signal::CONT);
            assert!(other.read(length as usize).await == payload_bytes(length));
            assert!(other.rest().await.is_err(), "the reset became a clean end");
        }
    }
}
