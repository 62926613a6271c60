//! Who is calling, and on which listener. All exchanges of a connection share it.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use super::ExternalClient;
use crate::message::ProxyError;
use crate::model::address::Address;
use crate::model::identity::{ServiceName, SpiffeId};
use crate::proxy::Phase;
use crate::proxy::listen::{self, AcceptInfo};
use crate::proxy::worker::{ConnectionMeter, Counted, Worker};
use crate::routing::Role;
use crate::telemetry::{Direction, MetricEvent};
use crate::transport::tls::MutualTlsConnection;

/// A third-party proxy's idle connection is closed this long before its certificate expires, so that no request is cut
/// off.
const BEFORE_EXPIRY: Duration = Duration::from_secs(2);

/// An accepted connection: its listener, its remote address and the caller's identity.
pub struct Downstream {
    pub worker: Rc<Worker>,
    accept_info: AcceptInfo,
    pub direction: Direction,
    /// `Some` if a drain closes this connection.
    listener_info: Option<Counted>,
    pub mesh: Option<Box<MeshCaller>>,
    pub external_client: Option<Box<ExternalClient>>,
}

/// A caller that has shown a certificate.
pub struct MeshCaller {
    pub id: SpiffeId,
    pub uri: String,
    /// The service whose certificate we showed.
    pub called: ServiceName,
    /// The value of `x-forwarded-client-cert`.
    pub description: String,
    /// When the caller's certificate expires. `None` on a link, which tracks its own certificates.
    pub expires: Option<SystemTime>,
    /// When a third-party proxy is asked to reconnect, so that it presents its newest certificate.
    retires: Option<SystemTime>,
}

impl Downstream {
    pub fn new(worker: Rc<Worker>, accept_info: AcceptInfo, role: &Role) -> Self {
        let direction =
            if matches!(role, Role::Inbound(_) | Role::Exposed(_)) { Direction::Inbound } else { Direction::Outbound };
        let listener_info = listen::faces_callers(&worker, role).then(|| worker.front_connections.enter());
        let downstream = Self { worker, accept_info, direction, listener_info, mesh: None, external_client: None };
        downstream.connections().opened.inc();
        downstream.connections().open.inc();
        downstream
    }

    pub fn listener(&self) -> &Address {
        &self.accept_info.listener
    }

    pub fn remote(&self) -> SocketAddr {
        self.accept_info.remote
    }

    /// Whether the caller should be asked not to use the connection again.
    pub(crate) fn is_retiring(&self) -> bool {
        (self.listener_info.is_some() && self.worker.phase.get() != Phase::Serving)
            || self.time_until(Phase::Draining) == Some(Duration::ZERO)
    }

    /// Completes when a drain or the caller's certificate reaches `phase`, or an external client is idle for too long.
    pub async fn retired(&self, phase: Phase) {
        let drained = async {
            if self.listener_info.is_none() {
                std::future::pending::<()>().await;
            }
            self.worker.reaches(phase).await;
        };
        match (self.time_until(phase), &self.external_client) {
            (Some(left), _) => drop(Box::pin(tokio::time::timeout(left, drained)).await),
            (_, Some(client)) => Box::pin(client.until_idle(Duration::ZERO, drained)).await,
            _ => drained.await,
        }
    }

    /// Counts and logs an error that ends the connection outside any exchange.
    pub fn refuse(&self, error: &ProxyError) {
        self.worker.bare_meter(self.direction).count(MetricEvent::Error(error.reason));
        self.worker.log(error, &format_args!("{} calling {}", self.remote(), self.listener()));
    }

    /// The time until certificate expiry puts a third-party proxy's connection into `phase`, as a shutdown would.
    fn time_until(&self, phase: Phase) -> Option<Duration> {
        let caller = self.mesh.as_ref()?;
        let closes = caller.expires? - BEFORE_EXPIRY;
        let at = if phase == Phase::Closing { closes } else { closes.min(caller.retires?) };
        Some(at.duration_since(SystemTime::now()).unwrap_or_default())
    }

    fn connections(&self) -> &ConnectionMeter {
        if self.direction == Direction::Inbound { &self.worker.peers } else { &self.worker.callers }
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        self.connections().open.dec();
        self.worker.note_freed_memory();
    }
}

impl MeshCaller {
    pub fn of(MutualTlsConnection { peer, own, link, .. }: &MutualTlsConnection) -> Self {
        Self {
            description: format!("By={};Hash={};URI={}", own.id, peer.fingerprint(), peer.id),
            id: peer.id.clone(),
            uri: peer.id.to_string(),
            called: own.id.service.clone(),
            expires: link.is_none().then_some(peer.not_after),
            retires: link.is_none().then(|| peer.halfway_to_expiry()),
        }
    }
}
