//! A worker's state for the targets of the table: which instance is next, and the connections to each.

mod dial;
mod lease;
mod limits;
mod links;
mod liveness;
mod peer;
mod pool;
mod target;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};

pub use lease::{Choice, Lease};
pub use limits::SharedLimits;
pub use liveness::LivenessWatch;
pub use peer::Peer;
pub use pool::BRIEFLY_IDLE;
use target::TargetState;

use super::worker::Worker;
use crate::routing::{Connectivity, EndpointKey, LocalService, Status, Table, Target, WeightedTarget};

/// One worker's load-balancing state and connection pools.
#[derive(Default)]
pub struct Upstreams {
    by_fingerprint: RefCell<HashMap<u64, Rc<TargetState>>>,
    /// These outlive targets, so that pools stay warm when a table changes.
    peers: RefCell<HashMap<EndpointKey, Rc<Peer>>>,
}

/// The instances that a request has already tried.
#[derive(Default)]
pub struct TriedEndpoints {
    /// Chosen again only if their target has no other.
    pub tried: Vec<Rc<Peer>>,
    /// Not chosen again, so that failover comes next.
    pub refused: Vec<Rc<Peer>>,
}

impl Upstreams {
    pub fn of(&self, worker: &Worker, target: &Arc<Target>) -> Rc<TargetState> {
        if let Some(state) = self.by_fingerprint.borrow().get(&target.fingerprint()) {
            return state.clone();
        }
        let mut peers = self.peers.borrow_mut();
        let peer = |key: EndpointKey| {
            peers.entry(key).or_insert_with_key(|key| Peer::new(worker, target, key.clone())).clone()
        };
        let peers = target.endpoints.iter().map(|endpoint| target.key_of(endpoint)).map(peer).collect();
        let state = Rc::new(TargetState::new(worker, target.clone(), peers));
        self.by_fingerprint.borrow_mut().insert(target.fingerprint(), state.clone());
        state
    }

    /// Picks an instance from the split's first target (primary, then failovers) that has one in rotation, or else a
    /// last-resort instance.
    pub(crate) fn choose(
        &self,
        worker: &Worker,
        split: &WeightedTarget,
        hash: Option<u64>,
        tried: &TriedEndpoints,
        now: Instant,
    ) -> Option<Choice> {
        let first = |pick: &dyn Fn(&TargetState) -> Option<usize>| {
            split.targets().find_map(|target| {
                let state = self.of(worker, target);
                pick(&state).map(|endpoint| Choice::new(state, endpoint))
            })
        };
        first(&|state| state.pick(worker, hash, tried, now))
            .or_else(|| first(&|state| state.pick_last_resort(worker, tried)))
    }

    /// Whether any instance of the split is in rotation and has not refused this request.
    pub(crate) fn has_instance(
        &self,
        worker: &Worker,
        split: &WeightedTarget,
        tried: Option<&TriedEndpoints>,
        now: Instant,
    ) -> bool {
        let refused = tried.map_or(&[][..], |tried| &tried.refused);
        split.targets().any(|target| self.of(worker, target).has_instance(worker, refused, now))
    }

    pub(crate) fn close_idle_connections(&self, now: Instant) {
        self.peers.borrow().values().for_each(|peer| peer.pool.close_all_idle(now));
    }

    /// Drops the targets and peers that are no longer in the table. Exchanges in progress keep their references.
    pub(crate) fn keep_only(&self, table: &Table) {
        let mut fingerprints = HashSet::default();
        let targets: Vec<_> = table.targets().filter(|target| fingerprints.insert(target.fingerprint())).collect();
        self.by_fingerprint.borrow_mut().retain(|fingerprint, _| fingerprints.contains(fingerprint));
        let mut peers = self.peers.borrow_mut();
        let addresses: HashSet<_> =
            targets.iter().flat_map(|target| &target.endpoints).map(|endpoint| &endpoint.address).collect();
        peers.retain(|key, _| {
            addresses.contains(&key.address) && targets.iter().any(|target| target.service == key.service)
        });
    }
}

impl Worker {
    /// Whether the last connection to the service's application failed.
    pub(crate) fn is_application_down(&self, service: &LocalService) -> bool {
        let is_down = |peer: &Rc<Peer>| peer.health.reach() != Connectivity::Reachable;
        service.route.targets().any(|target| self.upstreams.of(self, target).peers.iter().any(is_down))
    }

    /// The result of the checks that this sidecar runs on its own application.
    pub(crate) fn own_status(&self, service: &LocalService) -> Status {
        let checked =
            service.route.targets().filter(|target| target.endpoints.iter().any(|app| !app.checks.is_empty()));
        checked.map(|target| self.upstreams.of(self, target).worst_checks()).max().unwrap_or_default()
    }
}
