//! The three kinds of proxy that a caller can meet first, for behaviour that they must share.

use std::net::SocketAddr;

use super::{Admin, Call, Client, Mesh, Process, Raw, Reply};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    Sidecar,
    Gateway,
    /// It dials the applications, not their sidecars.
    Local,
}

/// A running proxy that sends everything to `api`.
pub struct Proxy {
    pub address: SocketAddr,
    pub admin: Admin,
    pub process: Process,
}

impl Via {
    pub const ALL: [Self; 3] = [Self::Sidecar, Self::Gateway, Self::Local];
    /// Those that call sidecars, and have a name that limits can be set for.
    pub const MESH: [Self; 2] = [Self::Sidecar, Self::Gateway];
}

impl Mesh {
    /// Start it after the instances. It prints its kind, so that a failure shows the case.
    pub async fn proxy(&self, via: Via, flags: &str) -> Proxy {
        println!("via {via:?} {flags}");
        match via {
            Via::Sidecar => {
                let web = self.service("web").upstream("api").flags(flags).start().await;
                Proxy { address: web.upstream(), admin: web.admin, process: web.sidecar }
            }
            Via::Gateway => {
                self.http_route("api", "{backendRefs: [{name: api, port: 80}]}");
                let edge = self.edge(flags).await;
                Proxy { address: edge.http(), admin: edge.admin, process: edge.process }
            }
            Via::Local => {
                let local = self.local(&format!("--service api {flags}")).await;
                Proxy { address: local.address, admin: local.admin, process: local.process }
            }
        }
    }

    /// The `upstreamConfig.defaults` of both the sidecar and the gateway.
    pub fn proxy_defaults(&self, defaults: &str) {
        self.upstream_defaults(defaults);
        self.entry("ServiceDefaults", "edge", &format!("upstreamConfig: {{defaults: {{{defaults}}}}}"));
    }

    /// Gives `api` a request timeout of 200 ms under `/hurried`, and none elsewhere.
    pub fn hurried_route(&self) {
        let route = "{match: {http: {pathPrefix: /hurried}}, destination: {requestTimeout: 200ms}}";
        self.entry("ServiceRouter", "api", &format!("routes: [{route}]"));
    }
}

impl Proxy {
    /// On a connection of its own.
    pub async fn send(&self, call: Call) -> Reply {
        call.send_to(self.address).await
    }

    pub async fn http1(&self) -> Client {
        Client::http1(self.address).await
    }

    pub async fn http2(&self) -> Client {
        Client::http2(self.address).await
    }

    pub async fn raw(&self) -> Raw {
        Raw::connect(self.address).await
    }

    /// Sends the call over HTTP/2 in the background. Dropping the result cancels it.
    pub async fn start(&self, call: Call) -> tokio::task::JoinSet<()> {
        let mut client = self.http2().await;
        let mut task = tokio::task::JoinSet::new();
        task.spawn(async move { drop(client.open_patiently(call).await) });
        task
    }
}
