//! A real Prometheus from PATH, for suites that are run on request.

use std::net::SocketAddr;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{Admin, Mesh, Process, eventually, get};

pub struct Prometheus {
    pub address: SocketAddr,
    _process: Process,
}

impl Prometheus {
    /// Scrapes each proxy five times a second, with its name as the label `pod`. Returns once all have been scraped.
    pub async fn start(mesh: &Mesh, pods: &[(&str, Admin)]) -> Self {
        let targets = pods.iter().map(|(pod, admin)| json!({"targets": [admin.0], "labels": {"pod": pod}}));
        let job =
            json!({"job_name": "pointsman", "scrape_interval": "200ms", "static_configs": targets.collect::<Value>()});
        mesh.write("prometheus.json", &json!({"scrape_configs": [job]}).to_string());
        let (address, mut command) = (mesh.net.address(), Command::new("prometheus"));
        command.args(["--config.file=prometheus.json", "--storage.tsdb.path=prometheus"]);
        command.arg(format!("--web.listen-address={address}")).current_dir(mesh.path("."));
        let process = Process::spawn("prometheus", command);
        process.logs("Server is ready to receive web requests").await;
        let prometheus = Self { address, _process: process };
        eventually("every proxy is scraped", async || prometheus.query("up == 1").await.len() == pods.len()).await;
        prometheus
    }

    /// The labels and value of each series of an instant vector.
    pub async fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let target = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let reply = get(&target).send_to(self.address).await;
        reply.assert_ok();
        let sample = |sample: &Value| (sample["metric"].clone(), sample["value"][1].as_str().unwrap().parse().unwrap());
        serde_json::from_slice::<Value>(&reply.body).unwrap()["data"]["result"]
            .as_array()
            .unwrap()
            .iter()
            .map(sample)
            .collect()
    }
}
