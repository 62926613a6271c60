//! What a source must know before some chains can be compiled, for those that fetch only that.

use super::Compiler;
use super::bind::Dialing;
use super::pass::Pass;
use super::plan::plan;
use crate::model::identity::ServiceName;
use crate::model::{Kind, Snapshot, UpstreamConfig};
use crate::routing::Protocol;

/// Where a chain begins.
pub struct Start {
    pub service: ServiceName,
    pub datacenter: String,
    /// The caller, and what its registration says of this upstream.
    pub caller: Option<(ServiceName, UpstreamConfig)>,
}

pub enum Need {
    /// The entry, or that there is none.
    Entry(Kind, ServiceName),
    Instances {
        service: ServiceName,
        datacenter: String,
        /// Whether a change that leads here should wait until they are known.
        is_vital: bool,
    },
}

impl Compiler {
    /// Some more than once. Each entry that is then added may lead to further needs.
    pub fn needs(&mut self, snapshot: &Snapshot, starts: &[Start]) -> Vec<Need> {
        self.entries.update(&snapshot.entries);
        let Self { options, entries, catalog, .. } = &*self;
        let mut pass = Pass::new(options, entries, catalog, &self.resources);
        let mut needs = Vec::new();
        for start in starts {
            let mut dialing = Dialing::default();
            if let Some((caller, registered)) = &start.caller {
                dialing.config = pass.upstream_config(caller, &start.service);
                dialing.config.overlay(registered);
            }
            let attempt = plan(entries, &start.service, &start.datacenter, dialing.protocol() == Some(Protocol::Tcp));
            needs.extend(attempt.inputs.into_keys().map(|(kind, name)| Need::Entry(kind, name)));
            for leg in attempt.plan.splits.iter().flat_map(|splits| &splits.legs).chain(&attempt.plan.mirrors) {
                let home = &leg.primary.place.datacenter;
                // Another datacenter is waited for only if a redirect leads there, and no failover leads on.
                let is_vital = *home == options.datacenter || *home != start.datacenter && leg.failover.is_empty();
                let places = [&leg.primary].into_iter().chain(&leg.failover).map(|resolved| resolved.place.clone());
                needs.extend(places.enumerate().map(|(rank, place)| Need::Instances {
                    service: place.service,
                    datacenter: place.datacenter,
                    is_vital: is_vital && rank == 0,
                }));
            }
        }
        needs
    }
}
