//! Serves a gateway's connections: from untrusted clients outside the mesh, or at a mesh gateway from other proxies.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustls::sign::CertifiedKey;

use super::handshake::with_handshake_timeout;
use super::http::serve_http;
use super::server::Server;
use super::tcp::serve_tcp;
use crate::message::{ProxyError, Reason};
use crate::proxy::downstream::Downstream;
use crate::proxy::external_client::ExternalClient;
use crate::proxy::worker::Worker;
use crate::routing::{Edge, EdgeProtocol, InstanceKey, PortCertificate};
use crate::transport::tls::{self, Opening, PublicTls};
use crate::transport::{Socket, Transport};

/// A connection that is ready for its first request, or to be relayed.
struct Opened {
    transport: Transport,
    server_name: Option<Box<str>>,
    asked_instance: Option<InstanceKey>,
}

/// Terminates TLS or reads its SNI, as the port requires, and then serves HTTP or relays the connection.
pub async fn serve(server: Rc<Server>, mut downstream: Downstream, socket: Socket, edge: Arc<Edge>) {
    let worker = &server.worker;
    let opened = match edge.protocol {
        EdgeProtocol::TlsPassthrough | EdgeProtocol::MeshPassthrough => {
            Box::pin(with_handshake_timeout(worker, peek(socket, &edge))).await
        }
        _ if edge.listener_info.is_tls => {
            Box::pin(with_handshake_timeout(worker, terminate(worker, socket, &edge))).await
        }
        _ => Ok(Opened { transport: Transport::Plain(socket), server_name: None, asked_instance: None }),
    };
    let Opened { transport, server_name, asked_instance } = match opened {
        Ok(opened) => opened,
        // Port scans and TCP health checks connect and leave.
        Err(error) if error.reason == Reason::ConnectFailed => return,
        Err(error) => return downstream.refuse(&error),
    };
    let Some(options) = &worker.proxy.options.edge else { return };
    let mut client = ExternalClient::new(downstream.remote().ip(), server_name, options);
    client.verified_by = edge.tls.client_roots.clone().into();
    client.asked_instance = asked_instance;
    downstream.external_client = Some(Box::new(client));
    let is_http = edge.is_http();
    // A connection must not keep the chains of an old table alive.
    drop(edge);
    if is_http {
        serve_http(server, Rc::new(downstream), transport).await;
    } else {
        // The relay gets its own task. Awaited here, its large future would enlarge every HTTP connection's task.
        tokio::task::spawn_local(serve_tcp(Rc::new(downstream), transport));
    }
}

/// Reads the ClientHello, and leaves it on the socket for the instance.
async fn peek(socket: Socket, edge: &Edge) -> Result<Opened, ProxyError> {
    let Opening::Tls { server_name, instance } = tls::peek_opening(&socket, Duration::MAX).await else {
        return Err(Reason::ConnectFailed.into());
    };
    Ok(Opened {
        transport: Transport::Plain(socket),
        server_name: Some(server_name.unwrap_or_default().trim_end_matches('.').into()),
        asked_instance: instance.map(InstanceKey).filter(|_| edge.protocol == EdgeProtocol::MeshPassthrough),
    })
}

async fn terminate(worker: &Worker, socket: Socket, edge: &Edge) -> Result<Opened, ProxyError> {
    let of_port = port_certificates(worker, &edge.tls.certificate).await?;
    let certificates_for = |name: &str| {
        of_port.or_else(|| Some(edge.virtual_host(name.as_bytes())?.certificates.clone())).unwrap_or_default()
    };
    let settings =
        PublicTls { offer: edge.tls.offer, is_http: edge.is_http(), client_roots: edge.tls.client_roots.clone() };
    let (transport, name) = tls::accept_public(socket, settings, certificates_for).await?;
    Ok(Opened { transport, server_name: Some(name), asked_instance: None })
}

/// `None` if the certificates depend on the virtual host. Files that cannot be loaded are left out.
async fn port_certificates(
    worker: &Worker,
    certificate: &PortCertificate,
) -> Result<Option<Vec<Arc<CertifiedKey>>>, ProxyError> {
    let live = &worker.proxy.live;
    Ok(match certificate {
        PortCertificate::OfVirtualHost => None,
        PortCertificate::Mesh => Some(vec![live.credentials.get().ok_or(Reason::NotReady)?.own().key.clone()]),
        PortCertificate::Files(all) => {
            let mut loaded = Vec::new();
            for files in all {
                loaded.extend(live.secrets.listener_certificates.get(files).await.ok());
            }
            Some(loaded)
        }
    })
}
