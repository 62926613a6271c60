//! Which entries each chain is made of, for a controller that hands a proxy only what it uses.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::check::permissions_without_http;
use super::entries::Entries;
use super::plan::{Attempt, plan};
use crate::identity::ServiceName;
use crate::model::{Declared, Diagnostic, Entry, Kind};
use crate::routing::Protocol;

#[derive(Default)]
pub struct Survey(Entries);

/// All that one service's chain depends on.
pub struct Closure {
    /// In a fixed order.
    pub entries: Vec<Arc<Declared<Entry>>>,
    /// Those that it leads to, and its own.
    pub services: BTreeSet<ServiceName>,
    pub protocol: Protocol,
    /// Empty if the chain is valid.
    pub errors: Vec<Diagnostic>,
    attempt: Attempt,
}

impl Survey {
    pub fn of(entries: &[Arc<Declared<Entry>>]) -> Self {
        let mut survey = Self::default();
        survey.update(entries);
        survey
    }

    pub fn update(&mut self, entries: &[Arc<Declared<Entry>>]) {
        self.0.update(entries);
    }

    pub fn entry(&self, kind: Kind, name: &ServiceName) -> Option<&Arc<Declared<Entry>>> {
        self.0.slot(&(kind, name.clone())).map(|slot| &slot.entry)
    }

    /// What can be said of an entry on its own.
    pub fn diagnostics(&self, kind: Kind, name: &ServiceName) -> &[Diagnostic] {
        self.0.slot(&(kind, name.clone())).map_or(&[], |slot| slot.diagnostics())
    }

    /// The error, if the service's intentions need another protocol than this.
    pub fn unenforceable(&self, service: &ServiceName, protocol: Protocol) -> Option<Diagnostic> {
        permissions_without_http(&self.0.get(service)?, protocol)
    }

    pub fn closure(&self, service: &ServiceName, datacenter: &str) -> Closure {
        let attempt = plan(&self.0, service, datacenter, false);
        let mut slots: Vec<_> = attempt.inputs.values().flatten().collect();
        slots.sort_by_key(|slot| (slot.entry.kind(), &slot.entry.name));
        let own_errors = slots.iter().flat_map(|slot| slot.diagnostics()).filter(|problem| problem.is_error());
        Closure {
            entries: slots.iter().map(|slot| slot.entry.clone()).collect(),
            services: attempt.plan.places().map(|resolved| &resolved.place.service).chain([service]).cloned().collect(),
            protocol: attempt.plan.protocol,
            errors: own_errors.chain(&attempt.errors).cloned().collect(),
            attempt,
        }
    }

    /// Whether working it out again would give the same.
    pub fn is_current(&self, closure: &Closure) -> bool {
        closure.attempt.is_current(&self.0)
    }
}
