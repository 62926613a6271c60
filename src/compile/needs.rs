//! What a source must know before some chains can be compiled, for those that fetch only that.

use super::Compiler;
use super::plan::plan;
use crate::identity::ServiceName;
use crate::model::{Kind, Snapshot};

/// Where a chain begins.
pub struct Start {
    pub service: ServiceName,
    pub datacenter: String,
    /// Whether its caller overrides the protocol with `tcp`.
    pub as_tcp: bool,
}

pub enum Need {
    /// The entry, or that there is none.
    Entry(Kind, ServiceName),
    Instances {
        service: ServiceName,
        datacenter: String,
        is_primary: bool,
        has_failover: bool,
    },
}

impl Compiler {
    /// Some more than once. Each entry that is then added may lead to further needs.
    pub fn needs(&mut self, snapshot: &Snapshot, starts: &[Start]) -> Vec<Need> {
        self.entries.update(&snapshot.entries);
        let mut needs = Vec::new();
        for Start { service, datacenter, as_tcp } in starts {
            let attempt = plan(&self.entries, service, datacenter, *as_tcp);
            needs.extend(attempt.inputs.into_keys().map(|(kind, name)| Need::Entry(kind, name)));
            for leg in attempt.plan.splits.iter().flat_map(|splits| &splits.legs).chain(&attempt.plan.mirrors) {
                let places = [&leg.primary].into_iter().chain(&leg.failover).map(|resolved| resolved.place.clone());
                needs.extend(places.enumerate().map(|(rank, place)| Need::Instances {
                    service: place.service,
                    datacenter: place.datacenter,
                    is_primary: rank == 0,
                    has_failover: !leg.failover.is_empty(),
                }));
            }
        }
        needs
    }
}
