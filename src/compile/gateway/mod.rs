//! Gateway API objects into the same chains that Consul's entries make.
//!
//! `listeners` and `parents` decide where each route is attached, and `backends` what its references mean. From those
//! decisions `status` makes the conditions and `bind` the chains, so the two cannot disagree.

mod backends;
mod bind;
mod listeners;
mod parents;
mod resources;
mod status;
mod table;

pub use resources::Resources;
pub use table::GatewayPurpose;

use super::catalog::Catalog;
use super::entries::Entries;
use crate::identity::ServiceName;
use crate::model::Snapshot;
use crate::model::gateway::Statuses;

/// All that a decision may look at.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub resources: &'a Resources,
    pub entries: &'a Entries,
    pub catalog: &'a Catalog,
    pub datacenter: &'a str,
}

/// The conditions of every Gateway of ours and of every route.
pub fn statuses(snapshot: &Snapshot, datacenter: &str) -> Statuses {
    let (mut resources, mut entries, mut catalog) = (Resources::default(), Entries::default(), Catalog::default());
    resources.update(&snapshot.resources);
    entries.update(&snapshot.entries);
    catalog.update(&snapshot.instances);
    Scene { resources: &resources, entries: &entries, catalog: &catalog, datacenter }.statuses()
}

/// The Gateways that are not another controller's.
pub fn gateways(snapshot: &Snapshot) -> Vec<ServiceName> {
    let mut resources = Resources::default();
    resources.update(&snapshot.resources);
    resources.gateways().map(|(slot, _)| slot.name.clone()).collect()
}
