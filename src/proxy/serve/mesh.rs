//! Serves mutual-TLS callers: other Pointsmans over a link, and third-party proxies over HTTP or TCP.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;

use super::{Downstream, MeshCaller, serve_http, serve_tcp};
use crate::message::{ProxyError, Reason};
use crate::proxy::Phase;
use crate::proxy::exchange::{Job, local_service, unreachable_ports};
use crate::proxy::trust::{self, LinkTrust};
use crate::proxy::worker::Worker;
use crate::routing::{Status, Table};
use crate::transport::link::{End, Event, Link, Notice, PeerActivity};
use crate::transport::tls::{self, MutualTlsConnection};
use crate::transport::{Socket, Transport};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// When descriptors are short, an inbound link that has been idle for this long is closed gracefully.
const IDLE_LINK: Duration = Duration::from_secs(1);

pub async fn serve(mut downstream: Downstream, socket: Socket) {
    let secured = match Box::pin(handshake(&downstream, socket)).await {
        Ok(secured) => secured,
        // Port scans and TCP health checks connect and leave.
        Err(error) if error.reason == Reason::ConnectFailed => return,
        Err(error) => return downstream.refuse(&error),
    };
    downstream.mesh = Some(Box::new(MeshCaller::of(&secured)));
    let downstream = Rc::new(downstream);
    match LinkTrust::of(secured) {
        Ok((trust, transport)) => Box::pin(serve_link(downstream, trust, transport)).await,
        Err(secured) => {
            drop(Box::pin(serve_other_proxy(&downstream, *secured)).await.inspect_err(|error| downstream.refuse(error)))
        }
    }
}

async fn handshake(downstream: &Downstream, socket: Socket) -> Result<MutualTlsConnection, ProxyError> {
    let worker = &downstream.worker;
    let credentials = worker.proxy.live.credentials.get().ok_or(Reason::NotReady)?;
    let offer = worker.table()?.tls.incoming;
    in_time(worker, tls::accept(socket, credentials, offer)).await
}

/// Runs a TLS handshake, and fails if it times out or the proxy starts closing.
pub(super) async fn in_time<T>(
    worker: &Worker,
    handshake: impl Future<Output = Result<T, ProxyError>>,
) -> Result<T, ProxyError> {
    tokio::select! {
        secured = handshake => secured,
        () = worker.reaches(Phase::Closing) => Err(Reason::Draining.into()),
        () = tokio::time::sleep(HANDSHAKE_TIMEOUT.min(worker.proxy.options.head_timeout)) => {
            Err(Reason::HeadTimeout.because("the TLS handshake did not finish in time"))
        }
    }
}

async fn serve_other_proxy(downstream: &Rc<Downstream>, secured: MutualTlsConnection) -> Result<(), ProxyError> {
    let MutualTlsConnection { transport, peer, credentials, .. } = secured;
    let service = local_service(&*downstream.worker.table()?, downstream, 0)?.clone();
    let _counted = downstream.worker.proxy.limits.admit_connection(&service)?;
    let serve = async {
        if service.protocol.is_http() {
            serve_http(downstream.clone(), transport).await
        } else {
            Box::pin(serve_tcp(downstream, transport)).await
        }
    };
    tokio::select! {
        biased;
        error = trust::lost(&downstream.worker, peer, credentials) => Err(error),
        () = serve => Ok(()),
    }
}

async fn serve_link(downstream: Rc<Downstream>, trust: LinkTrust, transport: Transport) {
    let max_streams = downstream.worker.proxy.options.max_connections as usize;
    let link = Link::new(End::Callee { max_streams }, PeerActivity::default());
    // The first notice leaves with the link's first bytes, which tell the caller that it may send requests.
    let notice = notice_for(&downstream, &downstream.worker.table().unwrap_or_default());
    link.with(|session| session.announce(&notice));
    let notifier = spawn_local(keep_caller_informed(downstream.clone(), link.clone(), notice));
    let on_event = |event| {
        let Event::Opened { id, opening, request } = event else { return };
        let stream = link.accept(id, opening);
        downstream.worker.link_tasks.start(Job { downstream: downstream.clone(), stream, request, port: opening.port });
    };
    trust.drive(&downstream.worker, &link, transport, on_event).await;
    notifier.abort();
}

/// Sends the caller a notice whenever the local health or drain state changes, and finally asks it to close the link.
async fn keep_caller_informed(downstream: Rc<Downstream>, link: Link, mut announced: Notice) {
    let worker = &downstream.worker;
    let mut checks = worker.proxy.live.checks_changed.subscribe();
    let mut tables = worker.proxy.live.table.subscribe();
    while worker.phase.get() != Phase::Closing {
        let notice = notice_for(&downstream, &worker.table().unwrap_or_default());
        let draining = notice.draining;
        if announced != notice {
            link.with(|session| session.announce(&notice));
            announced = notice;
        }
        tokio::select! {
            _ = checks.changed() => {}
            _ = tables.changed() => {}
            () = worker.close_idle_links.notified() => if link.is_idle_for(IDLE_LINK) { break },
            () = worker.reaches(if draining { Phase::Closing } else { Phase::Draining }) => {}
        }
    }
    link.with(|session| session.go_away());
}

fn notice_for(downstream: &Downstream, table: &Table) -> Notice {
    let worker = &downstream.worker;
    let status = local_service(table, downstream, 0).map_or(Status::Passing, |service| worker.own_status(service));
    Notice {
        warning: status == Status::Warning,
        critical: status == Status::Critical,
        draining: worker.phase.get() != Phase::Serving,
        unreachable_ports: unreachable_ports(table, downstream),
    }
}
