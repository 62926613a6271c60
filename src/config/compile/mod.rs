//! Compiles config entries and service instances into the routing [`Table`] of one proxy.
//!
//! `lower` checks each entry alone, `plan` follows a chain through the entries, and `bind` adds the instances.
//! `pass` runs these for what a proxy uses and falls back on what was last good; `check` runs them for a whole set.
//! `loops` refuses addresses that would make proxies call themselves.

mod access;
mod bind;
mod catalog;
mod check;
mod entries;
mod gateway;
mod loops;
mod lower;
mod needs;
mod pass;
mod plan;
mod sidecar;
mod survey;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use access::{DELETION_DELAY, DeletedIntentions, IntentionUnit};
pub use check::check;
pub use gateway::{
    BackendPort, Backends, GatewayPurpose, MeshFacts, ResourceSubset, RouteAnalyser, gateways, grant_allows, onward,
    route_pattern_bytes, statuses,
};
pub use needs::{Need, Start};
pub use pass::unknown_service;
pub use survey::{ChainAnalyser, ChainInputs, EntryCost};

use crate::model::address::Address;
use crate::model::identity::{DEFAULT_DATACENTER, ServiceName};
use crate::model::{Declared, Diagnostic, DiagnosticSubject, Entry, Instance, Kind, Snapshot};
use crate::routing::{Action, Table};
use catalog::Catalog;
use entries::EntryIndex;
use gateway::Resources;
use pass::{Memory, Pass};

#[derive(Clone, Debug)]
pub struct Options {
    pub purpose: Purpose,
    /// The default datacenter, for the proxy and for every instance that names none.
    pub datacenter: String,
    pub default_intention: Action,
    /// For [`Purpose::Inspect`], the name or number of the Service port whose routes count. Empty for the first.
    pub port: String,
}

/// What kind of table to compile.
#[derive(Clone, Debug)]
pub enum Purpose {
    /// Only the chain for one upstream of `caller`.
    Upstream { caller: ServiceName, upstream: Box<crate::model::Upstream> },
    /// The sidecar of the instance with this id.
    Sidecar { id: String },
    /// One listener that forwards in plain text to application ports: of `service`, or else of the service that `Host`
    /// names.
    Local { listen: Address, service: Option<ServiceName> },
    /// Only the chain for one backend of a route.
    Backend { caller: ServiceName, to: BackendPort, plain: bool },
    /// The listeners of one Gateway.
    Gateway(GatewayPurpose),
    /// No listeners, only the chains that `caller` would use for `services`.
    Inspect { services: Vec<ServiceName>, caller: Option<ServiceName>, plain: bool },
}

/// An incremental compiler. Unchanged parts are not compiled again, and are returned as the same `Arc`.
pub struct Compiler {
    options: Options,
    entries: EntryIndex,
    catalog: Catalog,
    resources: Resources,
    memory: Memory,
    table: Option<Arc<Table>>,
}

pub struct Compiled {
    /// `None` for as long as the sidecar's instance has never been found.
    pub table: Option<Arc<Table>>,
    /// The diagnostics relevant to this proxy. Where there is an error, the table uses the last good version of that
    /// part.
    pub diagnostics: Vec<Diagnostic>,
}

impl Options {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, datacenter: DEFAULT_DATACENTER.into(), default_intention: Action::Allow, port: String::new() }
    }
}

impl Compiled {
    pub fn errors(&self) -> impl Iterator<Item = &Diagnostic> {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.is_error())
    }
}

impl Compiler {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            entries: EntryIndex::default(),
            catalog: Catalog::default(),
            resources: Resources::default(),
            memory: Memory::default(),
            table: None,
        }
    }

    /// For a source that learns the datacenter or the default intention only as it goes.
    pub fn options(&mut self) -> &mut Options {
        &mut self.options
    }

    fn update(&mut self, snapshot: &Snapshot) {
        self.entries.update(&snapshot.entries);
        self.entries.set_deleted_intentions(&snapshot.deleted_intentions);
        self.catalog.update(&snapshot.instances);
        self.resources.update(&snapshot.resources);
    }

    pub fn compile(&mut self, snapshot: &Snapshot) -> Compiled {
        self.update(snapshot);
        let (table, mut diagnostics) =
            Pass::run(&self.options, &self.entries, &self.catalog, &self.resources, &mut self.memory);
        diagnostics.extend_from_slice(&snapshot.diagnostics);
        diagnostics.sort();
        diagnostics.dedup();
        if let Some(table) = table {
            let version = self.version();
            let is_refused = diagnostics.iter().any(Diagnostic::is_error);
            // A rejected change that leaves the table's contents unchanged does not change its version either.
            let stays = |old: &Arc<Table>| (is_refused || old.version == version) && pass::is_same(old, &table);
            self.table = self.table.take().filter(stays).or_else(|| Some(Arc::new(Table { version, ..table })));
        }
        Compiled { table: self.table.clone(), diagnostics }
    }

    /// A hash of the configuration, independent of file names, formats and the order of entries.
    fn version(&self) -> String {
        let digests =
            self.entries.iter().map(|slot| slot.digest()).chain(self.resources.iter().map(|slot| slot.digest()));
        let sum = digests.chain(self.catalog.iter().map(|(_, group)| group.digest())).fold(0, u64::wrapping_add);
        format!("{:012x}", sum >> 16)
    }
}

/// The instances of one service, each joined with its sidecar, and what is wrong with their definitions.
pub fn instances(snapshot: &Snapshot, service: &ServiceName) -> (Vec<Arc<Declared<Instance>>>, Vec<Diagnostic>) {
    let mut catalog = Catalog::default();
    catalog.update(&snapshot.instances);
    let own = catalog.group(service).into_iter().flat_map(|group| &group.diagnostics);
    (catalog.members(service).to_vec(), own.chain(&snapshot.diagnostics).cloned().collect())
}

/// The instance that a sidecar stands in front of.
pub(crate) fn own_instance(snapshot: &Snapshot, options: &Options) -> Option<Arc<Declared<Instance>>> {
    let Purpose::Sidecar { id } = &options.purpose else { return None };
    let mut catalog = Catalog::default();
    catalog.update(&snapshot.instances);
    catalog.find(id, &options.datacenter).ok().cloned()
}

/// Every service that has an instance or an entry that shapes its chain.
pub fn services(snapshot: &Snapshot) -> BTreeSet<ServiceName> {
    let named = snapshot.entries.iter().filter_map(|entry| chain_owner(entry));
    named.chain(snapshot.instances.iter().map(|instance| instance.service_name())).collect()
}

fn chain_owner(entry: &Entry) -> Option<ServiceName> {
    entry.owner().filter(|_| entry.kind() != Kind::ServiceIntentions)
}

/// A hash of the contents that is the same in every process.
fn digest(value: &impl serde::Serialize) -> u64 {
    digest_and_length(value).0
}

fn digest_and_length(value: &impl serde::Serialize) -> (u64, usize) {
    let json = serde_json::to_vec(value).expect("the model has only text for keys");
    (xxhash_rust::xxh64::xxh64(&json, 0), json.len())
}
