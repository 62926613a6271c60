//! The chain that is in force for each service: the newest if that is valid, else the last good one.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::compile::{Closure, Survey};
use crate::feed::Entries;
use crate::identity::ServiceName;
use crate::model::{Declared, Diagnostic, Entry, Kind, Subject, WILDCARD};

#[derive(Default)]
pub struct Chains {
    pub survey: Survey,
    datacenter: String,
    /// The services that have entries, or had when they were last valid. [`any_service`] stands for all others.
    tracked: HashMap<ServiceName, Tracked>,
    /// The last good entries as the API server has them.
    stored: HashMap<ServiceName, Vec<Entry>>,
}

struct Tracked {
    newest: Arc<Closure>,
    in_force: Arc<Closure>,
    /// False if `in_force` is only what could be made of a chain that never was valid.
    was_good: bool,
    /// Whether `newest` was already there at the last call of `defer_to_stored`.
    is_old: bool,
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
        let mut changed = HashSet::default();
        let former: Vec<_> = self.tracked.keys().filter(|service| !wanted.contains(*service)).cloned().collect();
        for service in wanted.iter().chain(&former) {
            if self.tracked.get(service).is_some_and(|tracked| self.survey.is_current(&tracked.newest)) {
                continue;
            }
            let (old, newest) =
                (self.tracked.remove(service), Arc::new(self.survey.closure(service, &self.datacenter)));
            let errors = old.iter().flat_map(|old| &old.newest.errors).chain(&newest.errors);
            changed.extend(errors.filter_map(|error| error.service.clone()).chain([service.clone()]));
            let good = match old.filter(|old| old.was_good) {
                _ if newest.errors.is_empty() && !wanted.contains(service) => continue,
                _ if newest.errors.is_empty() => Some(newest.clone()),
                Some(old) => Some(old.in_force),
                None => self.restored(service),
            };
            let (was_good, in_force) = (good.is_some(), good.unwrap_or_else(|| self.salvaged(service, &newest)));
            self.tracked.insert(service.clone(), Tracked { newest, in_force, was_good, is_old: false });
        }
        changed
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

    pub fn set_stored(&mut self, service: ServiceName, entries: Option<Vec<Entry>>) {
        match entries {
            Some(entries) => drop(self.stored.insert(service, entries)),
            None => drop(self.stored.remove(&service)),
        }
    }

    /// What the API server should hold and does not. `None` is a record to delete.
    pub fn unstored(&self) -> impl Iterator<Item = (ServiceName, Option<Vec<Entry>>)> {
        let stale = self.tracked.iter().filter(|(service, it)| it.was_good && !self.is_stored(service, &it.in_force));
        let values = |closure: &Closure| closure.entries.iter().map(|entry| entry.value.clone()).collect();
        let gone = self.stored.keys().filter(|service| !self.tracked.contains_key(*service));
        let stale = stale.map(move |(service, tracked)| (service.clone(), Some(values(&tracked.in_force))));
        stale.chain(gone.map(|service| (service.clone(), None)))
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
        let entries = closure.entries.iter().map(|entry| &entry.value);
        self.stored.get(service).is_some_and(|stored| entries.eq(stored))
    }

    fn restored(&self, service: &ServiceName) -> Option<Arc<Closure>> {
        let entries: Entries = self.stored.get(service)?.iter().cloned().map(Declared::new).map(Arc::new).collect();
        let closure = Survey::of(&entries).closure(service, &self.datacenter);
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
