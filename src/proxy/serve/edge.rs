//! Serves a gateway's connections from untrusted clients outside the mesh.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::mesh::in_time;
use super::{Downstream, serve_http};
use crate::message::Reason;
use crate::routing::Role;
use crate::transport::{Socket, Transport, tls};

/// A caller whose connection began at a gateway's listener.
pub struct ExternalClient {
    /// `Some` over TLS, and empty if the handshake named no server.
    pub server_name: Option<Box<str>>,
    /// Its address, as `x-forwarded-for` has it.
    pub address: Box<str>,
    /// Whether it is a proxy whose forwarding headers are believed.
    pub is_trusted: bool,
    pub idle_timeout: Duration,
    exchanges: Cell<u32>,
    idle_since: Cell<Instant>,
}

/// Keeps a connection from counting as idle.
pub struct Activity<'a>(&'a ExternalClient);

pub async fn serve(mut downstream: Downstream, socket: Socket, is_tls: bool) {
    let offers = |name: &str| match downstream.worker.table().unwrap_or_default().role(downstream.listener()) {
        Some(Role::Edge(edge)) => {
            edge.virtual_host(name.as_bytes()).map(|site| site.certificates.clone()).unwrap_or_default()
        }
        _ => Vec::new(),
    };
    let (transport, server_name) = if is_tls {
        match Box::pin(in_time(&downstream.worker, tls::accept_public(socket, offers))).await {
            Ok((transport, name)) => (transport, Some(name)),
            // Port scans and TCP health checks connect and leave.
            Err(error) if error.reason == Reason::ConnectFailed => return,
            Err(error) => return downstream.refuse(&error),
        }
    } else {
        (Transport::Plain(socket), None)
    };
    let (ip, Some(options)) = (downstream.remote().ip(), &downstream.worker.proxy.options.edge) else { return };
    downstream.external_client = Some(Box::new(ExternalClient {
        server_name,
        address: ip.to_string().into(),
        is_trusted: options.trusts(ip),
        idle_timeout: options.idle_timeout,
        exchanges: Cell::new(0),
        idle_since: Cell::new(Instant::now()),
    }));
    serve_http(Rc::new(downstream), transport).await;
}

impl ExternalClient {
    pub(crate) fn activity(&self) -> Activity<'_> {
        self.exchanges.update(|count| count + 1);
        Activity(self)
    }

    /// Runs `work` until the connection has had no exchange for the idle timeout and `grace`.
    pub(crate) async fn until_idle(&self, grace: Duration, work: impl Future<Output = ()>) {
        let limit = self.idle_timeout + grace;
        let idle = || if self.exchanges.get() == 0 { self.idle_since.get().elapsed() } else { Duration::ZERO };
        // One timer for the connection, so that requests touch none.
        let idle_expired = async {
            while let Some(left) = limit.checked_sub(idle()) {
                tokio::time::sleep(left).await;
            }
        };
        tokio::select! {
            biased;
            () = work => {}
            () = idle_expired => {}
        }
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.0.exchanges.update(|count| count - 1);
        self.0.idle_since.set(Instant::now());
    }
}
