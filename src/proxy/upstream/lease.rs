//! Gives one attempt a connection or stream to the chosen instance, within the target's limits.

use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::liveness::{LivenessWatch, Subject};
use super::pool::{Channel, Need};
use super::{Peer, TargetState};
use crate::message::{Head, ProxyError, Reason};
use crate::proxy::worker::Worker;
use crate::routing::{Balancing, ConcurrencyPermit, Endpoint};
use crate::transport::Pipe;

/// Consul's default, which applies here only once `maxConnections` makes requests wait.
const MAX_PENDING: u32 = 1024;

/// The instance that load balancing picked: a target and the index of one of its endpoints.
#[derive(Clone)]
pub struct Choice {
    pub state: Rc<TargetState>,
    endpoint: usize,
}

/// A connection or stream on loan to one attempt. Dropping it cancels the attempt.
pub struct Lease {
    channel: Channel,
    peer: Rc<Peer>,
    _turn: Permit,
    /// Held from the dial of a plain-text connection until its first response.
    unanswered: Option<ConcurrencyPermit>,
}

/// An attempt's share of the target's request and connection limits, released on drop.
pub struct Permit {
    _request: Option<ConcurrencyPermit>,
    _load: Option<ConcurrencyPermit>,
    connection: Option<OwnedSemaphorePermit>,
}

impl Choice {
    pub(super) fn new(state: Rc<TargetState>, endpoint: usize) -> Self {
        Self { state, endpoint }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.state.target.endpoints[self.endpoint]
    }

    pub fn peer(&self) -> &Rc<Peer> {
        &self.state.peers[self.endpoint]
    }

    /// Leases a pooled connection without waiting. `None` if the attempt must wait for a permit or a connection.
    pub(crate) fn lease_at_once(
        &self,
        worker: &Rc<Worker>,
        request: &Head,
        fresh: bool,
        now: Instant,
    ) -> Result<Option<Lease>, ProxyError> {
        let mut permit = self.permit()?;
        if let Some(connections) = self.connections(request) {
            let Ok(connection) = connections.clone().try_acquire_owned() else { return Ok(None) };
            permit.connection = Some(connection);
        }
        self.peer().keep_spare_connection(worker, &self.state.target, now);
        Ok(self.peer().pool.take(self.need(request, fresh), now).map(|channel| self.lend(channel, permit)))
    }

    pub(crate) async fn wait_for_turn(&self, request: &Head) -> Result<Permit, ProxyError> {
        let mut permit = self.permit()?;
        let Some(connections) = self.connections(request) else { return Ok(permit) };
        permit.connection = connections.clone().try_acquire_owned().ok();
        if permit.connection.is_none() {
            let limits = self.state.target.limits;
            let may_wait = !request.is_tcp() && limits.max_connections != Some(0);
            let pending = self.state.limits.pending.hold(limits.max_pending_requests.unwrap_or(MAX_PENDING));
            let name = if may_wait { "maxPendingRequests" } else { "maxConnections" };
            let _pending = pending.filter(|_| may_wait).ok_or_else(|| self.limit_error(name))?;
            permit.connection = connections.clone().acquire_owned().await.ok();
        }
        Ok(permit)
    }

    pub async fn lease(
        &self,
        worker: &Rc<Worker>,
        permit: Permit,
        request: &Head,
        fresh: bool,
    ) -> Result<Lease, ProxyError> {
        let need = self.need(request, fresh);
        let is_plain_http1 = !self.state.target.mesh && !need.http2;
        let unanswered = is_plain_http1.then(|| self.peer().health.unanswered_connections.hold(u32::MAX)).flatten();
        let channel = self.peer().connect(worker, &self.state.target, need).await?;
        Ok(Lease { unanswered, ..self.lend(channel, permit) })
    }

    /// Starts a liveness watch if the peer is a third-party proxy. A link monitors its own peer, and an application may
    /// be arbitrarily slow.
    pub fn liveness(&self, worker: &Rc<Worker>, lease: &Lease) -> Option<Box<LivenessWatch>> {
        let validity = lease.channel.tls_validity()?.clone();
        Some(LivenessWatch::over(
            Subject { worker: worker.clone(), peer: lease.peer.clone(), target: self.state.target.clone() },
            validity,
        ))
    }

    /// Whether the application gets the request in HTTP/2.
    pub(crate) fn speaks_http2(&self, request: &Head) -> bool {
        // A route can send gRPC to an application that has declared no protocol.
        let protocol = self.state.target.protocol;
        (protocol.is_http2() || (!protocol.is_http() && request.is_grpc())) && !request.asks_for_tunnel()
    }

    fn permit(&self) -> Result<Permit, ProxyError> {
        let hold =
            |limit| self.state.limits.requests.hold(limit).ok_or_else(|| self.limit_error("maxConcurrentRequests"));
        let counts_load = matches!(self.state.target.balancing, Balancing::LeastRequest { .. });
        Ok(Permit {
            _request: self.state.target.limits.max_concurrent_requests.map(hold).transpose()?,
            _load: counts_load.then(|| self.peer().health.in_flight.hold(u32::MAX)).flatten(),
            connection: None,
        })
    }

    fn connections(&self, request: &Head) -> Option<&std::sync::Arc<tokio::sync::Semaphore>> {
        self.state.limits.connections.as_ref().filter(|_| !self.speaks_http2(request))
    }

    fn need(&self, request: &Head, fresh: bool) -> Need {
        Need {
            http2: self.speaks_http2(request),
            fresh: fresh || request.is_tcp(),
            is_resend: fresh,
            can_resend: request.is_idempotent(),
            app_port: self.endpoint().app_port,
        }
    }

    fn lend(&self, channel: Channel, permit: Permit) -> Lease {
        Lease { channel, peer: self.peer().clone(), _turn: permit, unanswered: None }
    }

    fn limit_error(&self, limit: &str) -> ProxyError {
        Reason::UpstreamLimit.because(format_args!("{limit} is reached for {}", **self.state.target))
    }
}

impl Lease {
    pub fn pipe(&mut self) -> &mut dyn Pipe {
        match &mut self.channel {
            Channel::Link(stream) => stream,
            Channel::Http1(pooled) => &mut pooled.connection,
            Channel::Http2(stream, _) => &mut **stream,
        }
    }

    /// Records that the head of a response has come.
    pub(crate) fn record_response(&mut self) {
        self.unanswered = None;
        if !matches!(self.channel, Channel::Link(_)) && !self.peer.is_own_application {
            self.peer.peer_liveness.hear();
        }
    }

    /// Closes the idle connections to the local application after one proves stale, since they are probably stale too.
    pub(crate) fn record_fault(&self, error: &ProxyError) {
        if error.reason == Reason::StaleConnection && self.peer.is_own_application {
            self.peer.pool.close_idle_http1(Duration::ZERO, Instant::now());
        }
    }

    /// Gives a connection back to its pool after a complete exchange.
    pub fn release(self) {
        if let Channel::Http1(pooled) = self.channel {
            self.peer.keep(pooled);
        }
    }
}
