//! Callers that come through mutual TLS: Pointsmans over the link, and any other proxy.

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
/// When descriptors are short, a caller's link that has been idle for this long is sent away.
const IDLE_LINK: Duration = Duration::from_secs(1);

pub async fn serve(mut origin: Downstream, socket: Socket) {
    let secured = match Box::pin(handshake(&origin, socket)).await {
        Ok(secured) => secured,
        // Port scans and TCP health checks connect and leave.
        Err(fault) if fault.reason == Reason::ConnectFailed => return,
        Err(fault) => return origin.refuse(&fault),
    };
    origin.mesh = Some(Box::new(MeshCaller::of(&secured)));
    let origin = Rc::new(origin);
    match LinkTrust::of(secured) {
        Ok((trust, transport)) => Box::pin(serve_link(origin, trust, transport)).await,
        Err(secured) => {
            drop(Box::pin(serve_other_proxy(&origin, *secured)).await.inspect_err(|fault| origin.refuse(fault)))
        }
    }
}

async fn handshake(origin: &Downstream, socket: Socket) -> Result<MutualTlsConnection, ProxyError> {
    let worker = &origin.worker;
    let credentials = worker.proxy.live.credentials.get().ok_or(Reason::NotReady)?;
    let offer = worker.table()?.tls.incoming;
    in_time(worker, tls::accept(socket, credentials, offer)).await
}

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

async fn serve_other_proxy(origin: &Rc<Downstream>, secured: MutualTlsConnection) -> Result<(), ProxyError> {
    let MutualTlsConnection { transport, peer, credentials, .. } = secured;
    let service = local_service(&*origin.worker.table()?, origin, 0)?.clone();
    let _counted = origin.worker.proxy.limits.admit_connection(&service)?;
    let serve = async {
        if service.protocol.is_http() {
            serve_http(origin.clone(), transport).await
        } else {
            Box::pin(serve_tcp(origin, transport)).await
        }
    };
    tokio::select! {
        biased;
        fault = trust::lost(&origin.worker, peer, credentials) => Err(fault),
        () = serve => Ok(()),
    }
}

async fn serve_link(origin: Rc<Downstream>, trust: LinkTrust, transport: Transport) {
    let max_streams = origin.worker.proxy.options.max_connections as usize;
    let link = Link::new(End::Callee { max_streams }, PeerActivity::default());
    // The first notice leaves with the link's first bytes, which tell the caller that it may send requests.
    let notice = notice_for(&origin, &origin.worker.table().unwrap_or_default());
    link.with(|session| session.announce(&notice));
    let herald = spawn_local(keep_caller_informed(origin.clone(), link.clone(), notice));
    let on_event = |event| {
        let Event::Opened { id, opening, request } = event else { return };
        let stream = link.accept(id, opening);
        origin.worker.link_tasks.start(Job { origin: origin.clone(), stream, request, port: opening.port });
    };
    trust.drive(&origin.worker, &link, transport, on_event).await;
    herald.abort();
}

async fn keep_caller_informed(origin: Rc<Downstream>, link: Link, mut announced: Notice) {
    let worker = &origin.worker;
    let (mut checks, mut tables) = (worker.proxy.live.checks_changed.subscribe(), worker.proxy.live.table.subscribe());
    while worker.phase.get() != Phase::Closing {
        let notice = notice_for(&origin, &worker.table().unwrap_or_default());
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

fn notice_for(origin: &Downstream, table: &Table) -> Notice {
    let worker = &origin.worker;
    let status = local_service(table, origin, 0).map_or(Status::Passing, |service| worker.own_status(service));
    Notice {
        warning: status == Status::Warning,
        critical: status == Status::Critical,
        draining: worker.phase.get() != Phase::Serving,
        unreachable_ports: unreachable_ports(table, origin),
    }
}
