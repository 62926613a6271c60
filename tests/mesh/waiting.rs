//! Requests that wait for a connection, or for their turn on one.

use crate::support::*;

async fn assert_requests_with_bodies_time_out(proxy: &Proxy) {
    proxy.send(post("/hurried", "order")).await.assert_error(504, "request-timeout");
    let mut client = proxy.http2().await;
    client.send(post("/hurried", "order")).await.assert_error(504, "request-timeout");
    let reply = client.send(grpc("/hurried")).await;
    assert_eq!((&*reply.grpc_status(), reply.from()), ("4", "request-timeout"));
}

#[tokio::test]
async fn a_request_with_a_body_times_out_while_its_connection_is_being_made() {
    for via in Via::MESH {
        let mesh = Mesh::new("http2").await;
        mesh.hurried_route();
        mesh.entry("ServiceResolver", "api", "connectTimeout: 20s");
        let _mute = RawListener::bind(mesh.service("api").register().inbound);
        assert_requests_with_bodies_time_out(&mesh.proxy(via, "").await).await;
    }
}

#[tokio::test]
async fn a_request_with_a_body_times_out_in_the_queue_and_is_never_delivered() {
    for via in Via::MESH {
        let mesh = Mesh::new("http").await;
        mesh.hurried_route();
        mesh.proxy_defaults("limits: {maxConnections: 1}");
        let api = mesh.service("api").start().await;
        let proxy = mesh.proxy(via, "").await;
        let holder = proxy.start(get("/hang")).await;
        eventually("the only connection is taken", async || api.app.waiting() == 1).await;
        assert_requests_with_bodies_time_out(&proxy).await;
        drop(holder);
        proxy.send(get("/")).await.assert_ok();
        assert_eq!(api.app.requests(), 2);
    }
}

#[tokio::test]
async fn a_connection_outlives_the_request_that_asked_for_it() {
    for via in Via::MESH {
        for is_cancelled in [false, true] {
            let mesh = Mesh::new("http").await;
            mesh.hurried_route();
            let (_api, relay) =
                mesh.service("api").start_behind(Network { delay: ms(250), ..Network::default() }).await;
            let proxy = mesh.proxy(via, "--workers 1").await;
            if is_cancelled {
                let _call = proxy.start(get("/")).await;
                eventually("the proxy dials", async || relay.connections() == 1).await;
            } else {
                proxy.send(get("/hurried")).await.assert_error(504, "request-timeout");
            }
            proxy.send(get("/")).await.assert_ok();
            assert_eq!(relay.connections(), 1);
        }
    }
}
