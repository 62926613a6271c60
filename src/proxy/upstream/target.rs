//! One worker's view of one target.

use std::cell::{OnceCell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use xxhash_rust::xxh64::xxh64;

use super::limits::TargetLimits;
use super::{Peer, TriedEndpoints};
use crate::proxy::worker::Worker;
use crate::routing::{Balancer, Candidate, Connectivity, EndpointState, Status, Target};
use crate::telemetry::{Direction, Meter};

/// A target with this worker's load balancer, peers and meters for it.
pub struct TargetState {
    pub target: Arc<Target>,
    /// One for each endpoint.
    pub(super) peers: Vec<Rc<Peer>>,
    pub limits: Arc<TargetLimits>,
    rotation: RefCell<Rotation>,
    meters: [OnceCell<Rc<Meter>>; 3],
}

/// Which instances are in rotation. Recomputed only when health has changed or an ejection has ended.
struct Rotation {
    balancer: Balancer,
    last_resorts: Vec<usize>,
    epoch: Option<u64>,
    valid_until: Option<Instant>,
}

impl TargetState {
    pub(super) fn new(worker: &Worker, target: Arc<Target>, peers: Vec<Rc<Peer>>) -> Self {
        let balancer = Balancer::new(target.balancing, Vec::new(), 0);
        let rotation = Rotation { balancer, last_resorts: Vec::new(), epoch: None, valid_until: None };
        let limits = worker.proxy.limits.of_target(&target);
        Self { target, peers, limits, rotation: rotation.into(), meters: Default::default() }
    }

    pub fn meter(&self, worker: &Worker, direction: Direction) -> Rc<Meter> {
        let create = || {
            worker.proxy.telemetry.metrics.meter(direction, self.target.service.to_string(), self.target.subset.clone())
        };
        self.meters[direction as usize].get_or_init(|| Rc::new(create())).clone()
    }

    pub(super) fn pick(
        &self,
        worker: &Worker,
        hash: Option<u64>,
        earlier: &TriedEndpoints,
        now: Instant,
    ) -> Option<usize> {
        let mut rotation = self.rotation(worker, now);
        let mut random = worker.random.borrow_mut();
        let load = |endpoint: usize| self.peers[endpoint].health.in_flight.get();
        let mut pick_excluding =
            |peers| rotation.balancer.pick(hash, &mut random, |endpoint| !self.is_among(endpoint, peers), load);
        pick_excluding(&earlier.tried).or_else(|| pick_excluding(&earlier.refused))
    }

    /// Picks an instance that is out of rotation. Prefers a draining or ejected one, which will at least answer.
    pub(super) fn pick_last_resort(&self, worker: &Worker, earlier: &TriedEndpoints) -> Option<usize> {
        let rotation = self.rotation.borrow();
        let left = rotation.last_resorts.iter().copied().filter(|endpoint| !self.is_among(*endpoint, &earlier.refused));
        left.min_by_key(|endpoint| match self.peers[*endpoint].health.reach() {
            Connectivity::Reachable | Connectivity::Draining => (0, worker.random()),
            Connectivity::Unreachable(_) => (1, worker.random()),
            Connectivity::Silent => (2, worker.random()),
        })
    }

    pub(super) fn has_instance(&self, worker: &Worker, refused: &[Rc<Peer>], now: Instant) -> bool {
        self.rotation(worker, now)
            .balancer
            .candidates()
            .iter()
            .any(|candidate| !self.is_among(candidate.endpoint, refused))
    }

    pub(super) fn worst_checks(&self) -> Status {
        self.peers.iter().map(|peer| peer.health.checks()).max().unwrap_or_default()
    }

    fn is_among(&self, endpoint: usize, peers: &[Rc<Peer>]) -> bool {
        peers.iter().any(|peer| Rc::ptr_eq(peer, &self.peers[endpoint]))
    }

    fn rotation(&self, worker: &Worker, now: Instant) -> RefMut<'_, Rotation> {
        let mut rotation = self.rotation.borrow_mut();
        let registry = &worker.proxy.live.health;
        let epoch = Some(registry.epoch());
        if rotation.epoch == epoch && rotation.valid_until.is_none_or(|until| now < until) {
            return rotation;
        }
        (rotation.epoch, rotation.valid_until, rotation.last_resorts) = (epoch, None, Vec::new());
        let mut candidates = Vec::new();
        for (endpoint, state) in registry.endpoint_states(&self.target, now).into_iter().enumerate() {
            match state {
                EndpointState::In { weight } => {
                    let seed = xxh64(self.target.endpoints[endpoint].address.to_string().as_bytes(), 0);
                    candidates.push(Candidate { endpoint, weight, seed });
                }
                EndpointState::LastResort { until, .. } => {
                    rotation.last_resorts.push(endpoint);
                    rotation.valid_until = rotation.valid_until.into_iter().chain(until).min();
                }
                EndpointState::Out { .. } => {}
            }
        }
        if candidates != rotation.balancer.candidates() {
            rotation.balancer = Balancer::new(self.target.balancing, candidates, worker.random());
        }
        rotation
    }
}
