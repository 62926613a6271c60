//! A proxy's admin listener.

use std::net::SocketAddr;

use serde_json::Value;
use tokio::net::TcpStream;

use super::{Client, Process, Reply, eventually, get};

#[derive(Clone, Copy)]
pub struct Admin(pub SocketAddr);

/// One scrape.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Admin {
    pub async fn get(self, path: &str) -> Reply {
        get(path).header("host", self.0).send_to(self.0).await
    }

    pub async fn is_ready(self) -> bool {
        let Ok(stream) = TcpStream::connect(self.0).await else { return false };
        let reply = Client::http1_over(stream).await.try_send(get("/ready").header("host", self.0)).await;
        reply.is_ok_and(|reply| reply.status == 200)
    }

    pub async fn wait_ready(self, process: &Process) {
        let ready = async || {
            assert!(process.status().is_none(), "the proxy exited before it was ready");
            self.is_ready().await
        };
        eventually("the proxy is ready", ready).await;
    }

    pub async fn status(self) -> Value {
        serde_json::from_slice(&self.get("/status").await.body).unwrap()
    }

    /// The chain that the dashboard opens with.
    pub async fn view(self) -> Value {
        serde_json::from_slice::<Value>(&self.get("/dashboard.json").await.body).unwrap()["view"].take()
    }

    pub async fn version(self) -> String {
        self.status().await["version"].as_str().unwrap().to_owned()
    }

    /// Why the newest configuration is not wholly in force, or empty.
    pub async fn problems(self) -> String {
        self.status().await["problems"].as_array().unwrap().iter().map(ToString::to_string).collect()
    }

    /// Makes a change, and waits until the proxy has a new table.
    pub async fn reloads(self, change: impl FnOnce()) {
        let before = self.version().await;
        change();
        eventually("the proxy has a new table", async || self.version().await != before).await;
    }

    pub async fn metrics(self) -> Metrics {
        Metrics(self.get("/metrics").await.text())
    }

    /// Waits until [`Metrics::sum`] reaches `least`, since workers may report late. Returns the sum.
    pub async fn counts(self, selector: &str, least: u64) -> u64 {
        eventually(&format!("{selector} reaches {least}"), async || self.metrics().await.sum(selector) >= least).await;
        self.metrics().await.sum(selector)
    }
}

impl Metrics {
    /// For `requests_total code=200`, the sum of all `pointsman_requests_total` series with that label.
    pub fn sum(&self, selector: &str) -> u64 {
        let mut words = selector.split(' ');
        let name = format!("pointsman_{}", words.next().unwrap());
        let labels: Vec<_> = words.map(|label| label.replacen('=', "=\"", 1) + "\"").collect();
        let selected = |line: &&str| {
            let parts: Vec<_> = line.split(['{', ',', '}', ' ']).collect();
            parts[0] == name && labels.iter().all(|label| parts.contains(&label.as_str()))
        };
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
        self.series().filter(selected).map(value).sum()
    }

    pub fn series(&self) -> impl Iterator<Item = &str> {
        self.0.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
    }
}
