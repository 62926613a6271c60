//! Gateway API objects, and a running `pointsman gateway`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde_json::{Value, json};

use super::mesh::mapping;
use super::{Admin, Call, Mesh, Process, Reply, get};

pub struct Gateway {
    pub admin: Admin,
    pub process: Process,
    /// Where each port of its listeners is bound.
    pub ports: BTreeMap<u16, SocketAddr>,
}

impl Mesh {
    /// Writes or replaces `config/KIND-NAME.yaml`. `name` may have a namespace.
    pub fn resource(&self, kind: &str, name: &str, spec: &str) {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let version = if kind == "Service" { "v1" } else { "gateway.networking.k8s.io/v1" };
        let metadata = json!({"namespace": namespace, "name": name});
        let document = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": mapping(spec)});
        self.write(&format!("config/{kind}-{name}.yaml"), &serde_yaml::to_string(&document).unwrap());
    }

    /// The Gateway `edge`.
    pub fn listeners(&self, listeners: &str) {
        self.resource("Gateway", "edge", &format!("gatewayClassName: pointsman, listeners: [{listeners}]"));
    }

    /// An HTTPRoute on `edge`.
    pub fn http_route(&self, name: &str, rules: &str) {
        self.resource("HTTPRoute", name, &format!("parentRefs: [{{name: edge}}], rules: [{rules}]"));
    }

    /// Runs `edge`, with HTTP on port 80 unless it has been written already, and with a certificate if there is a CA.
    pub async fn edge(&self, flags: &str) -> Gateway {
        if !self.path("config/Gateway-edge.yaml").exists() {
            self.listeners("{name: web, port: 80, protocol: HTTP}");
        }
        let has_ca = self.path("certs.ca").exists();
        if has_ca {
            self.run("ca issue edge").await.success();
        }
        self.gateway(&[80, 443], &format!("{} {flags}", if has_ca { "--certs certs" } else { "" })).await
    }

    pub async fn gateway(&self, ports: &[u16], flags: &str) -> Gateway {
        let ports: BTreeMap<_, _> = ports.iter().map(|port| (*port, self.net.address())).collect();
        let bound: String = ports.iter().map(|(port, address)| format!(" --port {port}={}", address.port())).collect();
        let (ip, admin) = (self.net.ip, Admin(self.net.address()));
        let arguments =
            format!("gateway --config config --bind {ip}{bound} --admin {} --exit-with-stdin {flags}", admin.0);
        let process = Process::spawn("gateway", self.command(&arguments));
        admin.wait_ready(&process).await;
        Gateway { admin, process, ports }
    }

    /// The `status` of `check --json`.
    pub async fn statuses(&self) -> Value {
        let report = self.run("check config --json").await;
        serde_json::from_str::<Value>(&report.stdout).unwrap_or_else(|_| panic!("{report:?}"))["status"].take()
    }
}

impl Gateway {
    pub fn http(&self) -> SocketAddr {
        self.ports[&80]
    }

    /// To port 80, on a connection of its own.
    pub async fn send(&self, call: Call) -> Reply {
        call.send_to(self.http()).await
    }

    pub async fn get(&self, target: &str) -> Reply {
        self.send(get(target)).await
    }
}
