//! The callee's side: normalise, authorise, limit, and pass to the application.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use super::{Exchange, supply_host};
use crate::message::{Head, Known, ProxyError, Reason};
use crate::model::address::Address;
use crate::proxy::serve::{Downstream, MeshCaller, serve_http_on};
use crate::proxy::trust;
use crate::routing::{LocalService, Normalized, Role, Status, Table};
use crate::transport::http1::{self, PROXY_LINE, Side};
use crate::transport::{Pipe, Socket, Transport};

/// The application that a caller means, by the certificate that it asked for and the port that it names.
pub fn local_service<'a>(
    table: &'a Table,
    downstream: &Downstream,
    port: u16,
) -> Result<&'a Arc<LocalService>, ProxyError> {
    let (Some(Role::Inbound(services)), Some(caller)) = (table.role(downstream.listener()), &downstream.mesh) else {
        return Err(Reason::Draining.because("this listener has been removed"));
    };
    let on_port = |service: &&Arc<LocalService>| port == 0 || service.port() == Some(port);
    let named = services.iter().filter(|service| service.name == caller.called).find(on_port);
    named.ok_or_else(|| Reason::NotReady.because(format_args!("this sidecar serves no such port of {}", caller.called)))
}

/// The ports, as a caller names them, of the applications that are down.
pub fn unreachable_ports(table: &Table, downstream: &Downstream) -> Vec<u16> {
    let own_ports = table.local_services().filter_map(|service| service.port());
    let is_down = |port: &u16| {
        local_service(table, downstream, *port).is_ok_and(|service| downstream.worker.is_application_down(service))
    };
    std::iter::once(0).chain(own_ports).filter(is_down).collect()
}

impl Exchange<'_> {
    pub(super) async fn admit(
        &mut self,
        request: &mut Head,
        service: &LocalService,
        port: u16,
    ) -> Result<(), ProxyError> {
        let downstream = self.downstream;
        let worker = &self.downstream.worker;
        let caller = downstream.mesh.as_deref().ok_or(Reason::Denied)?;
        if let Some(split) = service.route.legs.first() {
            self.relay.meter = Some(worker.upstreams.of(worker, &split.primary).meter(worker, self.direction));
        }
        if caller.expires.is_some_and(|end| end < SystemTime::now()) {
            return Err(trust::expired());
        }
        if request.is_tcp() && service.protocol.is_http() {
            return Box::pin(self.serve_http_in_tunnel(request, port)).await;
        }
        if service.protocol.is_http() && service.normalization.apply(request)? == Normalized::Redirect {
            return Box::pin(self.redirect_to_normal_form(request)).await;
        }
        // Set the caller headers before authorisation, so that a forged value cannot satisfy a rule.
        describe_caller(request, service, caller, downstream.remote());
        supply_host(request, &service.name.name);
        authorise(service, caller, request)?;
        if service.max_head_bytes.is_some_and(|limit| request.size() > limit + caller.description.len()) {
            return Err(Reason::HeadTooLarge.because("it is over the service's maxRequestHeadersKB"));
        }
        if worker.own_status(service) == Status::Critical {
            return Err(Reason::Unhealthy.into());
        }
        let _counted = worker.proxy.limits.admit_request(service, request, worker.proxy.started)?;
        tokio::select! {
            biased;
            outcome = self.forward(request, &service.route) => outcome,
            error = revoked(downstream, caller, request, port) => Err(error),
        }
    }

    /// Serves a TCP tunnel to an HTTP service. Its bytes are parsed as HTTP, so that HTTP intentions still apply.
    async fn serve_http_in_tunnel(&mut self, request: &Head, port: u16) -> Result<(), ProxyError> {
        let (ours, theirs) = Socket::pair().map_err(|error| Reason::Overloaded.because(error))?;
        spawn_local(serve_http_on(port, self.downstream.clone(), Transport::Plain(theirs)));
        let mut inner = http1::Connection::new(Transport::Plain(ours), Side::Client);
        inner.send_head(request);
        self.relay.begin(request, &Default::default());
        let grant = self.relay.response_head(&mut inner).await?;
        self.relay.finish(&mut inner, &grant).await
    }
}

fn authorise(service: &LocalService, caller: &MeshCaller, request: &Head) -> Result<(), ProxyError> {
    let admitted = service.access.admit(&caller.id.service, service.protocol.is_http().then_some(request));
    admitted.map_err(|error| error.reason.because(format_args!("{}; the caller is {}", error.detail, caller.uri)))
}

/// Completes when a new table no longer allows an exchange that is under way.
async fn revoked(downstream: &Downstream, caller: &MeshCaller, request: &Head, port: u16) -> ProxyError {
    // Set while this sidecar no longer serves the service, and so would not receive a new deny intention for it.
    let mut deadline = None;
    loop {
        let changed = downstream.worker.access_changed.notified();
        match deadline {
            None => changed.await,
            Some(deadline) if Box::pin(timeout_at(deadline, changed)).await.is_ok() => {}
            Some(_) => {
                return Reason::Denied.because(format_args!("this instance is no longer one of {}", caller.called));
            }
        }
        let table = downstream.worker.table().unwrap_or_default();
        // A pod that has left a Service no longer serves its ports, and may still have its name and its intentions.
        let by_name = || table.local_services().find(|service| service.name == caller.called);
        let Some(service) = local_service(&table, downstream, port).ok().or_else(by_name) else {
            deadline.get_or_insert(Instant::now() + trust::FORMER_IDENTITY_TIMEOUT);
            continue;
        };
        deadline = None;
        if let Err(error) = authorise(service, caller, request) {
            return error;
        }
    }
}

fn describe_caller(request: &mut Head, service: &LocalService, caller: &MeshCaller, remote: SocketAddr) {
    if request.is_tcp() {
        if service.forward_address {
            request.fields.append(PROXY_LINE, proxy_line(remote, service.address()));
        }
        return;
    }
    request.fields.remove_known(Known::ClientCert);
    if service.forward_identity {
        request.fields.append("x-forwarded-client-cert", &caller.description);
    }
    if service.forward_address {
        let earlier = request.fields.joined("x-forwarded-for", b", ").map(|chain| [&chain, &b", "[..]].concat());
        request.fields.set("x-forwarded-for", [earlier.unwrap_or_default(), remote.ip().to_string().into()].concat());
    }
}

/// Version 1 of the PROXY protocol, in which both addresses are of one family.
fn proxy_line(remote: SocketAddr, app: Option<&Address>) -> String {
    let (family, loopback): (_, IpAddr) = match remote {
        SocketAddr::V4(_) => ("TCP4", std::net::Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => ("TCP6", std::net::Ipv6Addr::LOCALHOST.into()),
    };
    let local = match app {
        Some(Address::Ip(app)) if app.is_ipv4() == remote.is_ipv4() => app.ip(),
        _ => loopback,
    };
    format!("PROXY {family} {} {local} {} {}", remote.ip(), remote.port(), app.and_then(Address::port).unwrap_or(0))
}
