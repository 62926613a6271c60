//! Serves one accepted connection in the protocol that its listener and its caller call for.

mod captured;
mod downstream;
mod edge;
mod http;
mod mesh;

use std::rc::Rc;

use tokio::task::spawn_local;

pub use downstream::{Downstream, MeshCaller};
pub use edge::ExternalClient;
pub use http::{serve_http, serve_http_on};

use super::exchange;
use super::listen::AcceptInfo;
use super::worker::Worker;
use crate::message::Head;
use crate::routing::Role;
use crate::transport::{Socket, Transport, http1};

pub fn spawn(worker: &Rc<Worker>, socket: Socket, accept_info: AcceptInfo) {
    let Ok(table) = worker.table() else { return };
    let Some(role) = table.role(&accept_info.listener) else { return };
    if let Role::Captured { inbound } = role {
        return drop(spawn_local(captured::serve(worker.clone(), socket, accept_info, *inbound)));
    }
    let downstream = Downstream::new(worker.clone(), accept_info, role);
    match role {
        Role::Inbound(_) => drop(spawn_local(mesh::serve(downstream, socket))),
        Role::Edge(port) => drop(spawn_local(edge::serve(downstream, socket, port.listener_info.is_tls))),
        _ if speaks_plain_http(role) => drop(spawn_local(serve_http(Rc::new(downstream), Transport::Plain(socket)))),
        _ => drop(spawn_local(async move { serve_tcp(&Rc::new(downstream), Transport::Plain(socket)).await })),
    }
}

/// The protocol comes from configuration and never from a caller's bytes, so that a server can speak first.
pub(crate) fn speaks_plain_http(role: &Role) -> bool {
    match role {
        Role::Upstream(chain) => chain.protocol.is_http(),
        Role::Exposed(_) | Role::ByHost => true,
        Role::Edge(edge) => !edge.listener_info.is_tls,
        Role::Inbound(_) | Role::Captured { .. } => false,
    }
}

async fn serve_tcp(downstream: &Rc<Downstream>, transport: Transport) {
    exchange::run(downstream, &mut http1::Connection::raw(transport), Ok(Head::tcp()), 0).await;
}
