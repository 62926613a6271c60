//! Connections that the pod's rules have turned aside to us.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Downstream, serve_http};
use crate::message::{ProxyError, Reason};
use crate::model::address::Address;
use crate::proxy::listen::AcceptInfo;
use crate::proxy::worker::Worker;
use crate::routing::{CaptureAction, Role, Table};
use crate::telemetry::{Direction, MetricEvent};
use crate::transport::{Socket, Transport};

/// How long a connection waits to learn what is at an address of the cluster.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// For one outside its known ranges, which must stay within reach while the controller is away.
const EXTERNAL_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

enum Next {
    /// As if it had come to a listener at the address that it was meant for.
    Serve,
    /// The same for plain HTTP to a permissive port, for as long as it is one.
    ServeWhilePermitted(Role),
    Relay(SocketAddr),
}

pub async fn serve(worker: Rc<Worker>, socket: Socket, mut arrival: AcceptInfo, inbound: bool) {
    let options = socket.options();
    let meant = if arrival.remote.is_ipv4() { options.original_dst_v4() } else { options.original_dst_v6() };
    // Whoever dials the listener itself would be sent round in a circle.
    let meant = meant.ok().and_then(|meant| meant.as_socket()).filter(|to| Address::Ip(*to) != arrival.listener);
    let Some(meant) = meant else { return socket.set_close_is_reset(true) };
    let next = if inbound { way_in(&worker, meant) } else { Box::pin(way_out(&worker, meant)).await };
    let direction = if inbound { Direction::Inbound } else { Direction::Outbound };
    arrival.listener = meant.into();
    match next {
        Ok(Next::Serve) => super::spawn(&worker, socket, arrival),
        Ok(Next::ServeWhilePermitted(role)) => {
            let origin = Rc::new(Downstream::new(worker.clone(), arrival, &role));
            tokio::select! {
                () = Box::pin(serve_http(origin, Transport::Plain(socket))) => {}
                () = Box::pin(forbidden(&worker, meant, inbound)) => {}
            }
        }
        Ok(Next::Relay(to)) => Box::pin(relay(socket, to, forbidden(&worker, meant, inbound))).await,
        Err(fault) => {
            socket.set_close_is_reset(true);
            worker.bare_meter(direction).count(MetricEvent::Error(fault.reason));
            worker.log(&fault, &format_args!("{} calling {meant}", arrival.remote));
        }
    }
}

fn way_in(worker: &Worker, meant: SocketAddr) -> Result<Next, ProxyError> {
    let table = worker.table()?;
    match table.role(&meant.into()) {
        _ if let Some(role) = table.capture.permissive_http.get(&meant) => Ok(Next::ServeWhilePermitted(role.clone())),
        Some(Role::Exposed(_)) => Ok(Next::Serve),
        _ if table.capture.permissive.contains(&meant.port()) => {
            Ok(Next::Relay((Ipv4Addr::LOCALHOST, meant.port()).into()))
        }
        _ => Err(Reason::Denied.because("this pod takes only mutual TLS")),
    }
}

async fn way_out(worker: &Worker, meant: SocketAddr) -> Result<Next, ProxyError> {
    let (live, began) = (&worker.proxy.live, Instant::now());
    let mut tables = live.table.subscribe();
    loop {
        let table = worker.table()?;
        let presumed = table.capture.way_without_asking(meant);
        match table.capture.way(meant).or_else(|| presumed.filter(|_| live.dialled.was_given_up(meant.ip()))) {
            Some(CaptureAction::Mesh(_)) => return Ok(Next::Serve),
            Some(CaptureAction::Outside) => return Ok(Next::Relay(meant)),
            Some(CaptureAction::Refused(why)) => return Err(Reason::NoRoute.because(why)),
            None => live.dialled.ask(meant.ip()),
        }
        let patience = if presumed.is_some() { EXTERNAL_LOOKUP_TIMEOUT } else { LOOKUP_TIMEOUT };
        if timeout_at(began + patience, tables.changed()).await.is_err() {
            let why = "the address may be the cluster's, and the controller has named nothing there";
            presumed.ok_or_else(|| Reason::NoRoute.because(why))?;
            live.dialled.give_up_on(meant.ip());
        }
    }
}

/// Completes when a new table no longer lets this plain text through.
async fn forbidden(worker: &Worker, meant: SocketAddr, inbound: bool) {
    let mut tables = worker.proxy.live.table.subscribe();
    let mut was_http = None;
    let mut is_allowed = |table: Arc<Table>| match inbound {
        true => {
            let is_http = table.capture.permissive_http.contains_key(&meant);
            // A connection that is relayed unread must not go on once its port speaks HTTP.
            table.capture.permissive.contains(&meant.port()) && *was_http.get_or_insert(is_http) == is_http
        }
        false => !matches!(table.capture.way_without_asking(meant), Some(CaptureAction::Refused(_))),
    };
    while worker.table().is_ok_and(&mut is_allowed) {
        drop(tables.changed().await);
    }
}

async fn relay(mut caller: Socket, to: SocketAddr, forbidden: impl Future<Output = ()>) {
    let Ok(mut callee) = Socket::connect(&to.into()).await else { return caller.set_close_is_reset(true) };
    let is_complete = tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut caller, &mut callee) => copied.is_ok(),
        () = forbidden => false,
    };
    if !is_complete {
        caller.set_close_is_reset(true);
        callee.set_close_is_reset(true);
    }
}
