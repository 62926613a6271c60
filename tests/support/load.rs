//! Steady traffic in the background, on connections that must all stay open.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use tokio::task::JoinSet;

use super::{Call, Client, eventually, get, ms, post};

pub struct Load {
    callers: JoinSet<Vec<Sample>>,
    sent: Arc<AtomicUsize>,
    stopping: Arc<AtomicBool>,
}

#[derive(Debug)]
pub struct Sample {
    pub started: Instant,
    pub ended: Instant,
    /// The instance that answered 200, or what went wrong.
    pub outcome: Result<String, String>,
}

pub struct Report(pub Vec<Sample>);

impl Load {
    /// GETs and POSTs in turn, each with its own `x-id`, on four connections.
    pub async fn mixed(address: SocketAddr) -> Self {
        let call = |id| if id % 2 == 0 { get("/") } else { post("/", "order") }.header("x-id", id);
        Self::start(address, 4, call).await
    }

    /// `call` gets a number that no other request has. Returns once traffic flows.
    pub async fn start(
        address: SocketAddr,
        connections: usize,
        call: impl Fn(usize) -> Call + Clone + Send + 'static,
    ) -> Self {
        let mut load = Self { callers: JoinSet::new(), sent: Arc::default(), stopping: Arc::default() };
        for _ in 0..connections {
            let (sent, stopping, call) = (load.sent.clone(), load.stopping.clone(), call.clone());
            let mut client = Client::http1(address).await;
            load.callers.spawn(async move {
                let mut samples = Vec::new();
                while !stopping.load(SeqCst) {
                    let started = Instant::now();
                    let outcome = match client.try_send(call(sent.fetch_add(1, SeqCst))).await {
                        Ok(reply) if reply.status == 200 => Ok(reply.from().to_owned()),
                        Ok(reply) => Err(format!("{reply:?}")),
                        Err(error) => {
                            client = Client::http1(address).await;
                            Err(format!("the connection failed: {error:?}"))
                        }
                    };
                    samples.push(Sample { started, ended: Instant::now(), outcome });
                    tokio::time::sleep(ms(5)).await;
                }
                samples
            });
        }
        load.advance(connections * 5).await;
        load
    }

    /// Waits until that many more requests have gone out.
    pub async fn advance(&self, requests: usize) {
        let goal = self.sent.load(SeqCst) + requests;
        eventually("the load advances", async || self.sent.load(SeqCst) >= goal).await;
    }

    pub async fn finish(self) -> Report {
        self.advance(20).await;
        self.stopping.store(true, SeqCst);
        Report(self.callers.join_all().await.into_iter().flatten().collect())
    }
}

impl Report {
    #[track_caller]
    pub fn assert_no_failure(&self) {
        let failures: Vec<_> = self.0.iter().filter_map(|sample| sample.outcome.as_ref().err()).collect();
        let first = &failures[..failures.len().min(5)];
        assert!(failures.is_empty(), "{} of {} requests failed: {first:#?}", failures.len(), self.0.len());
    }

    pub fn answered_by(&self, id: &str) -> usize {
        self.0.iter().filter(|sample| sample.outcome.as_deref() == Ok(id)).count()
    }
}
