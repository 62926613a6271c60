//! A compiler for each chain, since each has entries of its own: one may be on its last good ones, and another not.

use std::sync::Arc;

use foldhash::HashMap;

use crate::config::compile::{Backends, Compiled, Compiler, Options, Purpose};
use crate::discovery::feed::{PodConfig, Port, View, destination};
use crate::model::identity::ServiceName;
use crate::model::{Diagnostic, Kind, Snapshot, Upstream};
use crate::routing::{Action, Chain, Table};

/// Compilers cached by their options. `before` holds those of the last table, and `after` those used for the next.
#[derive(Default)]
pub struct Compilers {
    before: HashMap<String, Compiler>,
    after: HashMap<String, Compiler>,
    diagnostics: Vec<Diagnostic>,
}

impl Compilers {
    /// The chain for calls to one port of a service.
    pub fn chain(&mut self, view: &View, upstream: &Upstream, port: &Port) -> Option<Arc<Chain>> {
        let own = view.own()?;
        let service = destination(upstream);
        if let Some(routed) = self.routed(view, &service, port) {
            return Some(routed);
        }
        let caller = own.services.first()?.instance.service_name();
        let mut upstream = Box::new(upstream.clone());
        upstream.destination_port = port.number.to_string();
        upstream.config.protocol.clone_from(&port.protocol);
        self.compile(own, Purpose::Upstream { caller, upstream }, &snapshot(view, &service, port)?)?
            .chains
            .get(&service)
            .cloned()
    }

    pub(super) fn compile(&mut self, own: &PodConfig, purpose: Purpose, from: &Snapshot) -> Option<Arc<Table>> {
        self.compile_with(own, purpose, "", from, Backends::default())
    }

    /// For routes: `port` is that of their Service, and `backends` are the chains that they lead to.
    pub(super) fn compile_with(
        &mut self,
        own: &PodConfig,
        purpose: Purpose,
        port: &str,
        from: &Snapshot,
        backends: Backends,
    ) -> Option<Arc<Table>> {
        let default_intention = if own.denies_by_default { Action::Deny } else { Action::Allow };
        let options = Options {
            datacenter: own.datacenter.clone(),
            default_intention,
            port: port.into(),
            ..Options::new(purpose)
        };
        let key = format!("{options:?}");
        let kept = self.before.remove(&key);
        let compiler = self.after.entry(key).or_insert_with(|| kept.unwrap_or_else(|| Compiler::new(options)));
        compiler.supply(backends);
        let compiled = compiler.compile(from);
        self.diagnostics.extend(compiled.diagnostics.into_iter().filter(|problem| !problem.is_moot_in_pods()));
        compiled.table
    }

    /// Forgets the compilers that were not used for this table.
    pub fn finish(&mut self, table: Option<Table>) -> Compiled {
        self.before = std::mem::take(&mut self.after);
        let mut diagnostics = std::mem::take(&mut self.diagnostics);
        diagnostics.sort();
        diagnostics.dedup();
        Compiled { table: table.map(Arc::new), diagnostics }
    }
}

/// What the chain for calls to one port of a service is made of.
pub(super) fn snapshot(view: &View, service: &ServiceName, port: &Port) -> Option<Snapshot> {
    let (chain, served) = (view.chain(service)?, view.own()?.services.first()?);
    let caller = served.instance.service_name();
    let mut entries = chain.entries.clone();
    // The caller's ServiceDefaults has settings for its upstreams.
    let own_defaults = served.entries.iter().filter(|entry| entry.kind() == Kind::ServiceDefaults);
    let is_missing = !entries.iter().any(|entry| entry.kind() == Kind::ServiceDefaults && entry.name == caller);
    entries.extend(own_defaults.filter(|_| is_missing).cloned());
    let members = chain.services.iter().filter_map(|service| view.members(service));
    Some(Snapshot {
        entries,
        instances: members.flat_map(|members| members.instances(port)).collect(),
        ..Snapshot::default()
    })
}
