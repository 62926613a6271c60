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

/// Another proxy's idle connection is closed this long before its certificate ends, so that no request meets the end.
const BEFORE_EXPIRY: Duration = Duration::from_secs(2);

pub struct Downstream {
    pub worker: Rc<Worker>,
    arrival: AcceptInfo,
    pub direction: Direction,
    /// `Some` if a drain closes this connection.
    front: Option<Counted>,
    pub mesh: Option<Box<MeshCaller>>,
    pub outsider: Option<Box<ExternalClient>>,
}

/// A caller that has shown a certificate.
pub struct MeshCaller {
    pub id: SpiffeId,
    pub uri: String,
    /// The service whose certificate we showed.
    pub called: ServiceName,
    /// The value of `x-forwarded-client-cert`.
    pub description: String,
    /// `None` on a link, which watches over its own certificates.
    pub expires: Option<SystemTime>,
    /// When another proxy is asked to connect anew, and so to show its newest certificate.
    retires: Option<SystemTime>,
}

impl Downstream {
    pub fn new(worker: Rc<Worker>, arrival: AcceptInfo, role: &Role) -> Self {
        let direction =
            if matches!(role, Role::Inbound(_) | Role::Exposed(_)) { Direction::Inbound } else { Direction::Outbound };
        let front = listen::faces_callers(&worker, role).then(|| worker.front_connections.enter());
        let origin = Self { worker, arrival, direction, front, mesh: None, outsider: None };
        origin.connections().opened.inc();
        origin.connections().open.inc();
        origin
    }

    pub fn listener(&self) -> &Address {
        &self.arrival.listener
    }

    pub fn remote(&self) -> SocketAddr {
        self.arrival.remote
    }

    /// Whether the caller should be asked not to use the connection again.
    pub(crate) fn is_retiring(&self) -> bool {
        self.front.is_some() && self.worker.phase.get() != Phase::Serving
            || self.time_until(Phase::Draining) == Some(Duration::ZERO)
    }

    /// Completes when a drain or the caller's certificate reaches `phase`, or an outsider rests too long.
    pub async fn retired(&self, phase: Phase) {
        let drained = async {
            if self.front.is_none() {
                std::future::pending::<()>().await;
            }
            self.worker.reaches(phase).await;
        };
        match (self.time_until(phase), &self.outsider) {
            (Some(left), _) => drop(Box::pin(tokio::time::timeout(left, drained)).await),
            (_, Some(outsider)) => Box::pin(outsider.until_idle(Duration::ZERO, drained)).await,
            _ => drained.await,
        }
    }

    /// Counts and logs what ends a connection outside any exchange.
    pub fn refuse(&self, fault: &ProxyError) {
        self.worker.bare_meter(self.direction).count(MetricEvent::Error(fault.reason));
        self.worker.log(fault, &format_args!("{} calling {}", self.remote(), self.listener()));
    }

    /// Another proxy's connection drains and closes by its certificate, as all do when the process stops.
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
