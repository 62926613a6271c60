//! One run of the compiler. Cached state that the run does not use is dropped, so a proxy keeps only its own part of
//! the mesh.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::access::IntentionHistory;
use super::bind::{Dialing, bind};
use super::catalog::Catalog;
use super::entries::{EntryIndex, Found, Key, Slot, mesh_wide};
use super::gateway::Resources;
use super::lower::{Lower, ProxySettings};
use super::plan::{Attempt, plan};
use super::sidecar::OwnSide;
use super::{Options, Purpose, chain_owner, digest};
use crate::model::address::Address;
use crate::model::identity::ServiceName;
use crate::model::*;
use crate::routing::{self, Access, Chain, Listener, Protocol, Role, Table, TargetSpec};

/// State carried from one pass to the next: cached results, and last good versions to fall back on.
#[derive(Default)]
pub struct Memory {
    /// By service, datacenter, and whether the caller asks for plain TCP.
    plans: HashMap<(ServiceName, String, bool), Arc<Attempt>>,
    /// Keyed by the digest of all of a chain's inputs.
    chains: HashMap<u64, Arc<Chain>>,
    entries: HashMap<Key, Arc<Slot>>,
    /// By destination.
    pub intentions: HashMap<ServiceName, IntentionHistory>,
    pub access: HashMap<ServiceName, Arc<Access>>,
    pub own_side: Option<OwnSide>,
}

/// One compiler run. It reads the previous run's state from `before`, and records what it uses in `after`.
pub struct Pass<'a> {
    pub options: &'a Options,
    pub entries: &'a EntryIndex,
    pub catalog: &'a Catalog,
    pub resources: &'a Resources,
    pub before: Memory,
    pub after: Memory,
    pub diagnostics: Vec<Diagnostic>,
    /// Instance addresses that lead back to this proxy's own listeners. Chains leave them out.
    pub own_addresses: BTreeSet<Address>,
    /// The upstreams whose current chains close a loop. They keep their last good plans.
    pub looping_chains: BTreeSet<ServiceName>,
}

impl<'a> Pass<'a> {
    /// A pass with no state from earlier runs.
    pub fn new(options: &'a Options, entries: &'a EntryIndex, catalog: &'a Catalog, resources: &'a Resources) -> Self {
        Self {
            options,
            entries,
            catalog,
            resources,
            before: Memory::default(),
            after: Memory::default(),
            diagnostics: Vec::new(),
            own_addresses: BTreeSet::new(),
            looping_chains: BTreeSet::new(),
        }
    }

    /// A pass with the same inputs and last good entries, whose work leaves no trace in this one.
    pub(crate) fn scratch(&self) -> Self {
        let before = Memory { entries: self.before.entries.clone(), ..Memory::default() };
        Self { before, ..Self::new(self.options, self.entries, self.catalog, self.resources) }
    }

    pub fn run(
        options: &Options,
        entries: &EntryIndex,
        catalog: &Catalog,
        resources: &Resources,
        memory: &mut Memory,
    ) -> (Option<Table>, Vec<Diagnostic>) {
        let before = std::mem::take(memory);
        let mut pass = Pass { before, ..Pass::new(options, entries, catalog, resources) };
        let table = match &options.purpose {
            Purpose::Upstream { caller, upstream } => Some(pass.lone_upstream(caller, upstream)),
            Purpose::Sidecar { id } => pass.sidecar(id),
            Purpose::Local { listen, service } => {
                Some(pass.without_self_calls(|pass| pass.local(listen, service.as_ref())))
            }
            Purpose::Backend { caller, to, plain } => Some(pass.lone_backend(caller, to, *plain)),
            Purpose::Gateway(purpose) => Some(pass.without_self_calls(|pass| pass.gateway(purpose))),
            Purpose::Inspect { services, caller, plain } => Some(pass.inspect(services, caller.as_ref(), *plain)),
        };
        let table = table.map(|table| Table { access_logs: pass.access_logs(), ..table });
        *memory = pass.after;
        (table, pass.diagnostics)
    }

    fn local(&mut self, listen: &Address, only: Option<&ServiceName>) -> Table {
        let named = self.entries.iter().filter_map(|slot| chain_owner(&slot.entry));
        let mut services: BTreeSet<_> = named.chain(self.catalog.iter().map(|(name, _)| name.clone())).collect();
        if let Some(only) = only {
            self.diagnostics.extend(unknown_service(only, &services));
            services = [only.clone()].into();
        }
        let dialing = Dialing { plain: true, at_least_http: only.is_none(), ..Dialing::default() };
        let mut table = Table::default();
        for service in services {
            let routed = self.mesh_chain(None, &service, "", &dialing);
            let chain = routed.unwrap_or_else(|| self.chain(&service, &self.options.datacenter, &dialing));
            table.chains.insert(service, chain);
        }
        let role = only.map_or(Role::ByHost, |only| Role::Upstream(table.chains[only].clone()));
        Table { listeners: vec![Listener { address: listen.clone(), role }], ..table }
    }

    fn inspect(&mut self, services: &[ServiceName], caller: Option<&ServiceName>, plain: bool) -> Table {
        let mut table = Table { caller: caller.cloned(), ..Table::default() };
        for service in services {
            let config = caller.map(|caller| self.upstream_config(caller, service)).unwrap_or_default();
            let dialing = Dialing { config, plain, at_least_http: plain };
            let routed = self.mesh_chain(caller, service, &self.options.port, &dialing);
            let chain = routed.unwrap_or_else(|| self.chain(service, &self.options.datacenter, &dialing));
            table.chains.insert(service.clone(), chain);
        }
        if !plain {
            self.add_callee_access(&mut table);
        }
        table
    }

    /// The current chain if it is valid, else the last good plan bound to the current instances, else a chain with no
    /// endpoints.
    pub fn chain(&mut self, service: &ServiceName, datacenter: &str, dialing: &Dialing) -> Arc<Chain> {
        let attempt = self.plan(service, datacenter, dialing.protocol() == Some(Protocol::Tcp));
        let services: BTreeSet<_> = attempt.plan.places().map(|resolved| &resolved.place.service).collect();
        let groups: Vec<_> = services.into_iter().filter_map(|service| self.catalog.group(service)).collect();
        self.diagnostics.extend(groups.iter().flat_map(|group| &group.diagnostics).cloned());
        let inputs = attempt.inputs.values().flatten().map(|slot| slot.digest());
        let inputs = inputs.chain(groups.iter().map(|group| group.digest())).fold(0, u64::wrapping_add);
        let own_addresses = self.own_addresses.clone();
        let left_out: Vec<_> = own_addresses.iter().map(Address::to_string).collect();
        let key = digest(&(service, datacenter, dialing, inputs, attempt.is_valid(), left_out));
        let catalog = self.catalog;
        let options = self.options;
        let build = || {
            if attempt.is_valid() {
                return bind(&attempt.plan, dialing, catalog, &options.datacenter, &own_addresses);
            }
            let protocol = dialing.protocol_over(attempt.plan.protocol);
            let nowhere = TargetSpec { protocol, datacenter: datacenter.into(), ..TargetSpec::new(service.clone()) };
            Chain::new(service.clone(), protocol, vec![routing::Route::to(nowhere.build())])
        };
        self.remembered(key, build)
    }

    /// Returns the cached chain for `key`, the digest of all its inputs, or builds it.
    pub(crate) fn remembered(&mut self, key: u64, build: impl FnOnce() -> Chain) -> Arc<Chain> {
        let kept = self.before.chains.remove(&key);
        self.after.chains.entry(key).or_insert_with(|| kept.unwrap_or_else(|| Arc::new(build()))).clone()
    }

    /// The service's current plan, or the last good one. The result is invalid only if there never was a good plan.
    pub fn plan(&mut self, service: &ServiceName, datacenter: &str, as_tcp: bool) -> Arc<Attempt> {
        let key = (service.clone(), datacenter.to_owned(), as_tcp);
        let last_good = self.before.plans.get(&key).cloned();
        let is_held = self.looping_chains.contains(service);
        let current = last_good.clone().filter(|attempt| is_held || attempt.is_current(self.entries));
        let attempt = current.unwrap_or_else(|| Arc::new(plan(self.entries, service, datacenter, as_tcp)));
        let slots = attempt.inputs.keys().filter_map(|key| self.entries.slot(key));
        self.diagnostics.extend(slots.flat_map(|slot| slot.diagnostics()).chain(&attempt.errors).cloned());
        let Some(good) = in_force(attempt.clone(), attempt.is_valid(), last_good) else { return attempt };
        self.after.plans.insert(key, good.clone());
        good
    }

    /// The entry if it is valid, else its last good version.
    pub fn settled<T: Lower>(&mut self, name: &ServiceName) -> Option<Found<T>> {
        let key = (T::KIND, name.clone());
        let slot = self.entries.slot(&key)?;
        let good = in_force(slot, slot.is_valid(), self.before.entries.get(&key));
        self.diagnostics.extend_from_slice(slot.diagnostics());
        self.after.entries.insert(key, good?.clone());
        Found::new(good?)
    }

    /// The service's ServiceDefaults layered over the ProxyDefaults, and the digests of those two entries.
    pub(crate) fn central_settings(&mut self, service: &ServiceName) -> (ProxySettings, [Option<u64>; 2]) {
        let own = self.settled::<ServiceDefaults>(service).map(|found| (found.lowered, found.slot.digest()));
        let global = self.settled::<ProxyDefaults>(&mesh_wide(Kind::ProxyDefaults));
        let layers = [own, global.map(|found| (found.lowered, found.slot.digest()))];
        let settings = layers.iter().flatten().map(|(layer, _)| (**layer).clone()).reduce(ProxySettings::over);
        (settings.unwrap_or_default(), layers.map(|layer| Some(layer?.1)))
    }

    fn access_logs(&mut self) -> Option<AccessLogs> {
        let global = self.settled::<ProxyDefaults>(&mesh_wide(Kind::ProxyDefaults))?;
        global.access_logs.enabled.then(|| global.access_logs.clone())
    }

    /// What the caller's ServiceDefaults says of one upstream.
    pub(crate) fn upstream_config(&mut self, caller: &ServiceName, upstream: &ServiceName) -> UpstreamConfig {
        let mut config = UpstreamConfig::default();
        if let Some(defaults) = self.settled::<ServiceDefaults>(caller) {
            let UpstreamConfigs { defaults, overrides } = &defaults.upstream_config;
            let applies =
                |o: &&UpstreamConfig| o.peer.is_empty() && referenced(caller, &o.namespace, &o.name) == *upstream;
            [defaults].into_iter().chain(overrides.iter().find(applies)).for_each(|layer| config.overlay(layer));
        }
        config
    }

    /// Adds each callee's access rules to the table. Their diagnostics are discarded, since the callees' sidecars
    /// report them.
    pub(crate) fn add_callee_access(&mut self, table: &mut Table) {
        let reported = self.diagnostics.len();
        let targets = table.chains.values().flat_map(|chain| chain.targets());
        for service in targets.map(|target| &target.service).collect::<BTreeSet<_>>() {
            let (settings, _) = self.central_settings(service);
            table.callee_access.insert(service.clone(), self.access(service, &settings));
        }
        self.diagnostics.truncate(reported);
    }
}

pub fn unknown_service(service: &ServiceName, known: &BTreeSet<ServiceName>) -> Option<Diagnostic> {
    (!known.contains(service)).then(|| {
        let names: Vec<String> = known.iter().map(ServiceName::to_string).collect();
        let warning =
            Diagnostic::warning(Code::NoInstances, format!("no entry or instance names the service {service}"));
        warning.suggest(&service.to_string(), names.iter().map(String::as_str))
    })
}

/// Whether two tables share all their parts.
pub(crate) fn is_same(old: &Table, new: &Table) -> bool {
    fn parts(table: &Table) -> impl Iterator<Item = *const ()> {
        let listened = table.listeners.iter().flat_map(|listener| match &listener.role {
            Role::Upstream(chain) | Role::Exposed(chain) => vec![Arc::as_ptr(chain).cast()],
            Role::Inbound(services) => services.iter().map(|service| Arc::as_ptr(service).cast()).collect(),
            Role::Edge(edge) => {
                let certificates = edge
                    .virtual_hosts
                    .iter()
                    .flat_map(|virtual_host| &virtual_host.certificates)
                    .map(|key| Arc::as_ptr(key).cast());
                certificates.chain(listener.role.chains().map(|chain| Arc::as_ptr(chain).cast())).collect()
            }
            Role::ByHost | Role::Captured { .. } => Vec::new(),
        });
        let chains = table.chains.values().map(|chain| Arc::as_ptr(chain).cast());
        listened.chain(chains).chain(table.callee_access.values().map(|access| Arc::as_ptr(access).cast()))
    }
    let [old_addresses, new_addresses] =
        [old, new].map(|table| table.listeners.iter().map(|listener| &listener.address));
    old.tls == new.tls
        && old.access_logs == new.access_logs
        && old_addresses.eq(new_addresses)
        && parts(old).eq(parts(new))
}
