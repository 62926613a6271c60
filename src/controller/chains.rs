//! The chain that is in force for each service: the newest if that is valid, else the last good one.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::limits::MAX_NAMESPACE_CHAINS_MIB;
use crate::compile::{Closure, Survey};
use crate::feed::Entries;
use crate::identity::ServiceName;
use crate::model::{Code, Declared, Diagnostic, Entry, Kind, Subject, WILDCARD, in_force};

/// How many destinations are worked out for one namespace at a time. The rest waits, so that other changes get through.
const DESTINATIONS_PER_TURN: usize = 20_000;

#[derive(Default)]
pub struct Chains {
    pub survey: Survey,
    datacenter: String,
    /// The services that have entries, or had when they were last valid. [`any_service`] stands for all others.
    tracked: HashMap<ServiceName, Tracked>,
    /// The last good entries as the API server has them.
    stored: HashMap<ServiceName, Entries>,
    /// The services whose chains are out of date.
    backlog: HashSet<ServiceName>,
}

struct Tracked {
    newest: Arc<Closure>,
    in_force: Arc<Closure>,
    /// False if `in_force` is only what could be made of a chain that never was valid.
    was_good: bool,
    /// Whether `newest` was already there at the last call of `defer_to_stored`.
    is_old: bool,
    /// Whether `in_force` is known to be what the API server has.
    is_stored: bool,
    /// Whether `newest` was refused for the sake of its namespace's limit, and how large it would be.
    refused_bytes: Option<usize>,
}

pub fn any_service() -> ServiceName {
    WILDCARD.into()
}

impl Chains {
    pub fn new(datacenter: &str) -> Self {
        Self { datacenter: datacenter.into(), ..Self::default() }
    }

    /// Returns the services whose chain has changed, for better or worse, and those that got or lost the blame.
    pub fn update(&mut self, entries: &[Arc<Declared<Entry>>]) -> HashSet<ServiceName> {
        self.survey.update(entries);
        let owners = entries.iter().filter(|entry| entry.kind() != Kind::ServiceIntentions);
        let wanted: HashSet<_> = owners.filter_map(|entry| entry.owner()).chain([any_service()]).collect();
        let former = self.tracked.keys().filter(|service| !wanted.contains(*service));
        let mut services: Vec<ServiceName> = wanted.iter().chain(former).cloned().collect();
        // In a fixed order, so that replicas agree on which chains are past a limit.
        services.sort();
        let mut changed = HashSet::default();
        self.backlog.clear();
        for namespace in services.chunk_by(|one, next| one.namespace == next.namespace) {
            let mut bytes: usize =
                namespace.iter().filter_map(|service| self.tracked.get(service)).map(Tracked::bytes).sum();
            let mut work = 0;
            for service in namespace {
                let old_bytes = self.tracked.get(service).map_or(0, Tracked::bytes);
                let room = (MAX_NAMESPACE_CHAINS_MIB << 20).saturating_sub(bytes - old_bytes);
                if self.is_current(service, room) {
                    continue;
                } else if work >= DESTINATIONS_PER_TURN {
                    self.backlog.insert(service.clone());
                    continue;
                }
                work += self.recompute(service, wanted.contains(service), room, &mut changed);
                bytes = bytes - old_bytes + self.tracked.get(service).map_or(0, Tracked::bytes);
            }
        }
        changed
    }

    /// Whether [`Chains::update`] has work left.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_pending(&self, service: &ServiceName) -> bool {
        self.backlog.contains(service)
    }

    fn is_current(&self, service: &ServiceName, room: usize) -> bool {
        let Some(tracked) = self.tracked.get(service) else { return false };
        self.survey.is_current(&tracked.newest) && tracked.refused_bytes.is_none_or(|bytes| bytes > room)
    }

    /// Returns the work that it took. `room` is what the namespace's limit leaves for this chain.
    fn recompute(
        &mut self,
        service: &ServiceName,
        is_wanted: bool,
        room: usize,
        changed: &mut HashSet<ServiceName>,
    ) -> usize {
        let old = self.tracked.remove(service);
        let mut newest = self.survey.closure(service, &self.datacenter);
        let work = newest.destinations + newest.entries.len();
        let refused_bytes = (newest.bytes > room && *service != any_service()).then_some(newest.bytes);
        if refused_bytes.is_some() {
            let cause =
                format!("the chains of its namespace pass the limit of {MAX_NAMESPACE_CHAINS_MIB} MiB of entries");
            newest = newest.refused(service, Diagnostic::error(Code::Limit, cause));
        }
        let newest = Arc::new(newest);
        let errors = old.iter().flat_map(|old| &old.newest.errors).chain(&newest.errors);
        changed.extend(errors.filter_map(|error| error.service.clone()).chain([service.clone()]));
        let is_valid = newest.errors.is_empty();
        if is_valid && !is_wanted {
            return work;
        }
        let last_good = match old.filter(|old| old.was_good) {
            Some(old) => Some(old.in_force),
            None if is_valid => None,
            None => self.restored(service),
        };
        let good = in_force(newest.clone(), is_valid, last_good);
        let was_good = good.is_some();
        let in_force = good.unwrap_or_else(|| self.salvaged(service, &newest));
        let tracked = Tracked { newest, in_force, was_good, is_old: false, is_stored: false, refused_bytes };
        self.tracked.insert(service.clone(), tracked);
        work
    }

    /// The chain, and the name under which its changes are reported.
    pub fn in_force(&self, service: &ServiceName) -> Option<(&ServiceName, &Closure)> {
        let found = self.tracked.get_key_value(service).or_else(|| self.tracked.get_key_value(&any_service()));
        found.map(|(name, tracked)| (name, &*tracked.in_force))
    }

    /// Why the service is not on its newest chain. Empty if it is.
    pub fn errors_of(&self, service: &ServiceName) -> &[Diagnostic] {
        self.tracked.get(service).map_or(&[], |tracked| &tracked.newest.errors)
    }

    /// A chain can blame only entries of its own namespace, or anyone could spoil another's status by leading to it.
    pub fn errors(&self) -> impl Iterator<Item = &Diagnostic> {
        self.tracked.iter().flat_map(|(service, tracked)| {
            let errors = tracked.newest.errors.iter();
            errors.filter(move |error| error.service.as_ref().is_none_or(|it| it.namespace == service.namespace))
        })
    }

    pub fn set_stored(&mut self, service: ServiceName, entries: Option<Entries>) {
        self.tracked.entry(service.clone()).and_modify(|tracked| tracked.is_stored = false);
        match entries {
            Some(entries) => drop(self.stored.insert(service, entries)),
            None => drop(self.stored.remove(&service)),
        }
    }

    /// What the API server should hold and does not. `None` is a record to delete.
    pub fn unstored(&mut self) -> impl Iterator<Item = (ServiceName, Option<Entries>)> {
        for (service, tracked) in self.tracked.iter_mut().filter(|(_, tracked)| !tracked.is_stored) {
            tracked.is_stored =
                self.stored.get(service).is_some_and(|stored| are_same(stored, &tracked.in_force.entries));
        }
        let stale = self.tracked.iter().filter(|(_, tracked)| tracked.was_good && !tracked.is_stored);
        let stale = stale.map(|(service, tracked)| (service.clone(), Some(tracked.in_force.entries.clone())));
        let is_gone = |service: &&ServiceName| !self.tracked.contains_key(*service) && !self.backlog.contains(*service);
        stale.chain(self.stored.keys().filter(is_gone).map(|service| (service.clone(), None)))
    }

    /// Replicas may differ on which state was the last good one. Once the leader has had time to write, its view holds.
    pub fn defer_to_stored(&mut self) -> Vec<ServiceName> {
        let broken = self.tracked.iter_mut().filter(|(_, tracked)| !tracked.newest.errors.is_empty());
        let old = broken.filter_map(|(service, it)| std::mem::replace(&mut it.is_old, true).then(|| service.clone()));
        let mut services: Vec<_> = old.collect();
        services.retain(|service| {
            let differs = !self.is_stored(service, &self.tracked[service].in_force);
            let found = differs.then(|| self.restored(service)).flatten().zip(self.tracked.get_mut(service));
            found.map(|(stored, tracked)| (tracked.in_force, tracked.was_good) = (stored, true)).is_some()
        });
        services
    }

    fn is_stored(&self, service: &ServiceName, closure: &Closure) -> bool {
        self.stored.get(service).is_some_and(|stored| are_same(stored, &closure.entries))
    }

    fn restored(&self, service: &ServiceName) -> Option<Arc<Closure>> {
        let closure = Survey::of(self.stored.get(service)?).closure(service, &self.datacenter);
        closure.errors.is_empty().then(|| Arc::new(closure))
    }

    /// The chain without the entries that are to blame, which is what Consul has after refusing them.
    fn salvaged(&self, service: &ServiceName, broken: &Closure) -> Arc<Closure> {
        let is_blamed = |entry: &Arc<Declared<Entry>>| broken.errors.iter().any(|error| error.subject == entry.title());
        let mut rest: Entries = broken.entries.iter().filter(|entry| !is_blamed(entry)).cloned().collect();
        if rest.len() == broken.entries.len() {
            rest.clear();
        }
        let closure = Survey::of(&rest).closure(service, &self.datacenter);
        if closure.errors.is_empty() { Arc::new(closure) } else { self.salvaged(service, &closure) }
    }
}

impl Tracked {
    fn bytes(&self) -> usize {
        self.in_force.bytes.max(self.newest.bytes)
    }
}

fn are_same(some: &Entries, others: &Entries) -> bool {
    some.len() == others.len()
        && some.iter().zip(others).all(|(one, other)| Arc::ptr_eq(one, other) || one.value == other.value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Severity;
    use crate::read::{Format, read};

    #[test]
    fn a_chain_blames_no_entry_of_another_namespace() {
        let blames = |namespace: &str| {
            let entries = format!(
                "[{{Kind: service-resolver, Namespace: shop, Name: db, Failover: {{'*': {{Service: spare}}}}}},
                  {{Kind: service-defaults, Namespace: {namespace}, Name: web, Protocol: http}},
                  {{Kind: service-resolver, Namespace: {namespace}, Name: web,
                    Redirect: {{Namespace: shop, Service: db}}}}]"
            );
            let mut chains = Chains::new("dc1");
            chains.update(&read("", Format::Yaml, entries.as_bytes(), Severity::Error).entries);
            assert!(!chains.errors_of(&ServiceName::new(namespace, "web")).is_empty());
            chains.errors().any(|error| error.service == Some("shop/db".into()))
        };
        assert!(blames("shop") && !blames("other"));
    }
}
