//! A narrow or long network between the caller's proxy and the callee's sidecar.

use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::task::JoinSet;

use crate::support::*;

/// Endless downloads that are read as fast as they come, until the result is dropped.
async fn start_downloads(proxy: &Proxy, count: usize) -> JoinSet<()> {
    let mut downloads = JoinSet::new();
    for _ in 0..count {
        let mut client = proxy.http1().await;
        downloads.spawn(async move {
            let mut body = client.open(get("/bytes/1000000000")).await.into_body();
            while let Some(Ok(_)) = body.frame().await {}
        });
    }
    downloads
}

#[tokio::test]
async fn uploads_that_fill_a_narrow_path_do_not_make_the_peer_look_silent() {
    let upload_via = async |via| {
        let mesh = Mesh::new("http").await;
        let narrow = Network { delay: ms(25), bytes_per_second: Some(125_000) };
        let (_api, _relay) = mesh.service("api").start_behind(narrow).await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        // They take 8 s together, and the application says nothing meanwhile.
        for reply in join_all((0..16).map(|_| proxy.send(post("/delay/6000", payload_bytes(60_000))))).await {
            reply.assert_ok();
        }
        assert!(!proxy.process.log().contains("leaves rotation"));
    };
    join_all(Via::MESH.map(upload_via)).await;
}

#[tokio::test]
async fn a_small_request_does_not_share_a_connection_with_downloads() {
    for via in Via::MESH {
        let mesh = Mesh::new("http").await;
        let narrow = Network { delay: ms(25), bytes_per_second: Some(1_250_000) };
        let (_api, relay) = mesh.service("api").start_behind(narrow).await;
        let proxy = mesh.proxy(via, "--workers 1").await;
        let _downloads = start_downloads(&proxy, 4).await;
        let downloaded = || relay.downloaded().iter().sum::<usize>();
        eventually("the downloads are under way", async || downloaded() > 3_000_000).await;

        // Its head is the only large upload, which shows the connection that it takes.
        let padding: String = std::iter::repeat_with(fastrand::alphanumeric).take(30_000).collect();
        proxy.send(get("/").header("x-padding", padding)).await.assert_ok();
        let (taken, _) = relay.uploaded().into_iter().enumerate().max_by_key(|(_, bytes)| *bytes).unwrap();
        let bulk = relay.downloaded()[taken];
        assert!(bulk < 50_000, "its connection has carried {bulk} bytes of {:?}", relay.downloaded());
    }
}

#[tokio::test]
async fn a_download_on_a_long_path_has_more_than_a_megabyte_in_flight() {
    for (via, protocol) in [(Via::Sidecar, "http"), (Via::Sidecar, "tcp"), (Via::Gateway, "http2")] {
        let mesh = Mesh::new(protocol).await;
        let (_api, relay) = mesh.service("api").start_behind(Network { delay: ms(250), ..Network::default() }).await;
        let proxy = mesh.proxy(via, "").await;
        let _download = start_downloads(&proxy, 1).await;
        // Framing alone takes a window of 1 MiB a little over that.
        eventually("1.25 MiB are in flight", async || relay.peak_download_in_flight() > 1280 << 10).await;
    }
}
