//! Idle connections make way: for a request that needs the application's thread, and when descriptors run short.

use futures_util::future::join_all;

use crate::support::*;

const OPEN_FILES: u64 = 160;

/// Serves one connection at a time, until its caller closes it.
fn serve_with_one_thread(listener: RawListener) {
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.0.accept().await {
            let mut connection = Raw::over(stream);
            while connection.until("\r\n\r\n").await.is_some() {
                connection.read("order".len()).await;
                sleep(ms(50)).await;
                connection.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
            }
        }
    });
}

async fn assert_posts_do_not_wait(flags: &str, concurrent: usize, pause: Duration) {
    for via in [Via::Sidecar, Via::Local] {
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").flags(flags).start().await;
        serve_with_one_thread(api.app.take_over().await);
        let proxy = mesh.proxy(via, flags).await;
        for _ in 0..4 {
            let stalls = Stalls::watch();
            let start = Instant::now();
            join_all((0..concurrent).map(|_| proxy.send(post("/", "order")))).await.iter().for_each(Reply::assert_ok);
            // Left alone, an idle connection closes after 4 s.
            assert!(start.elapsed() < ms(2500) + stalls.total(), "a POST took {:?}", start.elapsed());
            sleep(pause).await;
        }
    }
}

#[tokio::test]
async fn a_post_does_not_wait_behind_a_connection_that_is_too_old_for_it() {
    assert_posts_do_not_wait("--workers 1", 1, ms(600)).await;
}

#[tokio::test]
async fn a_post_does_not_wait_behind_another_workers_idle_connection() {
    assert_posts_do_not_wait("--workers 2", 1, ms(0)).await;
}

#[tokio::test]
async fn a_post_does_not_wait_behind_the_connection_of_a_concurrent_request() {
    assert_posts_do_not_wait("--workers 1", 2, ms(0)).await;
    assert_posts_do_not_wait("--workers 2", 2, ms(0)).await;
}

#[derive(Clone, Copy, Debug)]
enum Limited {
    FromTheStart,
    WhileRunning,
}

impl Limited {
    const ALL: [Self; 2] = [Self::FromTheStart, Self::WhileRunning];

    async fn start(self, service: Service<'_>) -> Instance {
        println!("limited {self:?}");
        let service = service.flags("--workers 1");
        match self {
            Self::FromTheStart => service.open_files(OPEN_FILES).start().await,
            Self::WhileRunning => {
                let instance = service.start().await;
                instance.sidecar.limit_descriptors(OPEN_FILES);
                instance
            }
        }
    }
}

#[tokio::test]
async fn ready_answers_while_requests_want_more_descriptors_than_there_are() {
    for limited in Limited::ALL {
        let mesh = Mesh::new("http").await;
        let api = limited.start(mesh.service("api")).await;
        let proxy = mesh.proxy(Via::Sidecar, "--workers 4").await;
        let _hanging = join_all((0..2 * OPEN_FILES).map(|_| proxy.start(get("/hang")))).await;
        proxy.admin.counts("errors_total reason=overloaded", 1).await;
        for _ in 0..5 {
            assert!(api.admin.is_ready().await);
            sleep(ms(100)).await;
        }
    }
}

#[tokio::test]
async fn pooled_connections_that_a_burst_left_behind_make_way_for_posts() {
    for limited in Limited::ALL {
        let mesh = Mesh::new("http").await;
        let api = limited.start(mesh.service("api")).await;
        let proxy = mesh.proxy(Via::Sidecar, "--workers 4").await;
        join_all((0..2 * OPEN_FILES).map(|_| proxy.send(post("/delay/1000", "order")))).await;
        // Too old for a POST, and too young to close by themselves.
        sleep(ms(600)).await;
        join_all((0..20).map(|_| proxy.send(post("/delay/100", "order")))).await.iter().for_each(Reply::assert_ok);
        assert!(api.admin.is_ready().await);
    }
}

#[tokio::test]
async fn idle_links_make_way_for_callers() {
    for limited in Limited::ALL {
        let mesh = Mesh::new("http").await;
        let api = mesh.service("api").start().await;
        // Each is another instance to the caller, and all lead to the one sidecar.
        let alias = |_| Relay::start(mesh.service("api").register().inbound, api.inbound, Network::default());
        let _aliases: Vec<_> = (0..OPEN_FILES - 30).map(alias).collect();
        let web = limited.start(mesh.service("web").upstream("api")).await;
        assert_eq!(web.tally(OPEN_FILES as usize).await.sources(), ["api-1"]);

        let call = async |_| web.http1().await.send(get("/delay/1000")).await.assert_ok();
        join_all((0..30).map(call)).await;
        assert!(web.admin.is_ready().await);
    }
}
