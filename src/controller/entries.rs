//! The config entries in the cluster: what each governs, and which one counts where several claim the same.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::verdict::{Condition, GOVERNS};
use super::{Name, Settings, cluster, crds};
use crate::identity::ServiceName;
use crate::model::{Code, Declared, Diagnostic, Entry, Kind, Origin, Severity, Spec, WILDCARD};
use crate::read::{Format, read};

/// Changes to one service count together if they come this close, as the two writes of Argo's plugin do.
const QUIET: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_millis(400);

pub type Key = (Kind, Name);

pub struct Object {
    pub uid: String,
    pub generation: i64,
    /// The lowest counts, among those that govern the same.
    rank: (bool, i64),
    /// Under the name of what it governs.
    pub entry: Result<Arc<Declared<Entry>>, Refusal>,
    /// Why this generation cannot be used, if `entry` is an earlier one or a stand-in.
    pub unreadable: Option<Refusal>,
}

/// Why an object has no effect at all.
#[derive(Clone, PartialEq)]
pub struct Refusal {
    pub reason: &'static str,
    pub message: String,
}

#[derive(Default)]
pub struct Entries {
    pub objects: HashMap<Key, Object>,
    /// Which object governs each thing.
    governing: HashMap<(Kind, ServiceName), Key>,
    waiting: HashMap<Key, Option<Object>>,
    /// For each service with changes that wait, when the first came and when the last.
    busy: HashMap<ServiceName, (Instant, Instant)>,
    /// As the API server has them.
    pub conditions: HashMap<Key, Vec<Condition>>,
    /// Those whose status may be out of date.
    pub unsettled: BTreeSet<Key>,
}

impl Object {
    pub fn of(kind: Kind, object: &DynamicObject, settings: &Settings) -> Self {
        let namespace = object.namespace().unwrap_or_default();
        Self {
            uid: object.uid().unwrap_or_default(),
            generation: object.metadata.generation.unwrap_or_default(),
            rank: (*namespace != *settings.pod.namespace, cluster::created(object)),
            entry: entry(kind, object, &namespace, settings).map(Arc::new),
            unreadable: None,
        }
    }

    /// Intentions that govern nothing would let in whom they denied. With no earlier generation to keep, invalid ones
    /// stand in, for the destination that their status records or else for the service of their own name.
    fn close_if_astray(&mut self, object: &DynamicObject, conditions: &[Condition], settings: &Settings) {
        let Err(refusal) = self.entry.clone() else { return };
        let namespace = object.namespace().unwrap_or_default();
        let recorded = conditions.iter().find(|it| it.r#type == GOVERNS).map(|it| ServiceName::from(&*it.message));
        let namesake = (refusal.reason == "Invalid").then(|| ServiceName::new("", &object.name_any()));
        // It is read like any other, so a status can lead it no further than a spec could.
        let stand_in = |to: ServiceName| {
            let spec = json!({"spec": {"destination": {"name": to.name, "namespace": to.namespace}}});
            entry(Kind::ServiceIntentions, &object.clone().data(spec), &namespace, settings).ok()
        };
        if let Some(mut entry) = recorded.into_iter().chain(namesake).find_map(stand_in) {
            entry.diagnostics.push(entry.claim(Diagnostic::error(Code::InvalidEntry, &refusal.message)));
            (self.entry, self.unreadable) = (Ok(Arc::new(entry)), Some(refusal));
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        let said = |object: &Self| object.entry.as_ref().map(|entry| entry.meta.clone()).map_err(Refusal::clone);
        (&self.uid, self.generation, said(self)) == (&other.uid, other.generation, said(other))
    }
}

fn entry(kind: Kind, object: &DynamicObject, namespace: &str, settings: &Settings) -> Result<Declared<Entry>, Refusal> {
    let metadata = json!({"name": object.name_any(), "annotations": object.annotations()});
    let mut spec = object.data["spec"].clone();
    name_homes(&mut spec, settings);
    let api_version = crds::resource(kind).api_version;
    let document = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    let mut found = read("", Format::Json, document.to_string().as_bytes(), Severity::Error);
    let unplaced = |problem| Diagnostic { file: None, line: None, ..problem };
    let Some(Declared { mut value, diagnostics, .. }) = found.entries.pop().map(Arc::unwrap_or_clone) else {
        let problems: Vec<_> = found.diagnostics.into_iter().map(unplaced).collect();
        return Err(Refusal { reason: "Invalid", message: super::verdict::sentences(&problems) });
    };
    if let Some(fixed) = kind.fixed_name().filter(|fixed| **fixed != *value.name.name) {
        return Err(Refusal { reason: "Invalid", message: format!("a {kind} must be named `{fixed}`") });
    }
    value.name = governed(&value, namespace, settings).map_err(|message| Refusal { reason: "Ignored", message })?;
    // Intentions for the whole mesh are in no namespace, yet a bare name in them means the one they were written in.
    if let Spec::ServiceIntentions(spec) = &mut value.spec
        && &*value.name.namespace == WILDCARD
    {
        let bare = spec.sources.iter_mut().filter(|source| source.namespace.is_empty() && source.action != "deny");
        bare.for_each(|source| source.namespace = settings.home(namespace).into());
    }
    let origin = Origin { kubernetes: true, ..Origin::default() };
    let mut entry = Declared { value, origin, diagnostics: Vec::new() };
    entry.diagnostics = diagnostics.into_iter().map(|problem| entry.claim(unplaced(problem))).collect();
    Ok(entry)
}

/// Replaces each namespace that a spec refers to by its name in the mesh. Otherwise a deny might match nobody.
fn name_homes(value: &mut Value, settings: &Settings) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| name_homes(item, settings)),
        Value::Object(fields) => {
            for (key, value) in fields {
                match (&**key, value) {
                    ("namespace", Value::String(namespace)) => *namespace = settings.home(namespace).into(),
                    ("requestHeaders" | "responseHeaders" | "config" | "arguments", _) => {}
                    (_, value) => name_homes(value, settings),
                }
            }
        }
        _ => {}
    }
}

/// An entry governs only its own namespace, whatever it says, unless that is one of the two for the whole mesh.
fn governed(entry: &Entry, namespace: &str, settings: &Settings) -> Result<ServiceName, String> {
    let (home, name, is_mesh_wide) = (settings.home(namespace), &*entry.name.name, settings.is_mesh_wide(namespace));
    let places = || format!("the namespace {} or {}", settings.pod.namespace, settings.mesh_namespace);
    match &entry.spec {
        Spec::ProxyDefaults(_) | Spec::Mesh(_) if is_mesh_wide => Ok(name.into()),
        Spec::ProxyDefaults(_) | Spec::Mesh(_) => {
            Err(format!("a {} counts only in {}: move it", entry.kind(), places()))
        }
        Spec::ServiceIntentions(spec) => match &*spec.destination.namespace {
            "" | WILDCARD if is_mesh_wide && name == WILDCARD => Ok(ServiceName::new(WILDCARD, WILDCARD)),
            WILDCARD => Err(format!("intentions for every namespace count only in {}: move them", places())),
            other if !other.is_empty() && other != home => {
                Err(format!("an entry governs only its own namespace: move it to {other}"))
            }
            _ => Ok(ServiceName::new(home, name)),
        },
        _ => Ok(ServiceName::new(home, name)),
    }
}

impl Entries {
    /// Takes effect with a later `commit`. Consul's finalizer may keep an object that has been deleted.
    pub fn set(&mut self, key: Key, object: Option<&DynamicObject>, settings: &Settings, now: Instant) {
        let object = object.filter(|object| object.metadata.deletion_timestamp.is_none());
        match object {
            Some(object) => {
                let conditions = serde_json::from_value(object.data["status"]["conditions"].clone());
                self.conditions.insert(key.clone(), conditions.unwrap_or_default());
                self.unsettled.insert(key.clone());
            }
            None => drop(self.conditions.remove(&key)),
        }
        let mut new = object.map(|object| Object::of(key.0, object, settings));
        let newest = self.waiting.get(&key).map_or(self.objects.get(&key), Option::as_ref);
        // Otherwise a slip in an edit would take its denies away.
        if let (Some(old), Some(new)) = (newest, &mut new)
            && old.uid == new.uid
            && old.entry.is_ok()
            && new.entry.as_ref().is_err_and(|refusal| refusal.reason == "Invalid" || key.0 == Kind::ServiceIntentions)
        {
            new.unreadable = std::mem::replace(&mut new.entry, old.entry.clone()).err();
        }
        if let (Kind::ServiceIntentions, Some(new), Some(object)) = (key.0, &mut new, object) {
            new.close_if_astray(object, &self.conditions[&key], settings);
        }
        if newest.zip(new.as_ref()).is_some_and(|(old, new)| old.is_same(new)) {
            return;
        }
        self.busy.entry(key.1.clone()).or_insert((now, now)).1 = now;
        self.waiting.insert(key, new);
    }

    pub fn is_waiting(&self, key: &Key) -> bool {
        self.waiting.contains_key(key)
    }

    pub fn next_commit(&self) -> Option<Instant> {
        self.busy.values().map(due).min()
    }

    /// Takes in the changes that are due, and returns what they govern or governed.
    pub fn commit(&mut self, now: Instant) -> HashSet<(Kind, ServiceName)> {
        self.busy.retain(|_, times| due(times) > now);
        let mut changed = HashSet::default();
        for (key, new) in self.waiting.extract_if(|(_, name), _| !self.busy.contains_key(name)) {
            let old = self.objects.remove(&key);
            let entries = old.iter().chain(&new).filter_map(|object| object.entry.as_ref().ok());
            changed.extend(entries.map(|entry| (key.0, entry.name.clone())));
            self.unsettled.insert(key.clone());
            self.objects.extend(new.map(|new| (key, new)));
        }
        if changed.is_empty() {
            return changed;
        }
        let claims = self.objects.iter().filter_map(|(key, object)| {
            let governed = (key.0, object.entry.as_ref().ok()?.name.clone());
            changed.contains(&governed).then_some((object.rank, key, governed))
        });
        let mut claims: Vec<_> = claims.collect();
        claims.sort();
        changed.iter().for_each(|governed| drop(self.governing.remove(governed)));
        for (_, key, governed) in claims {
            self.governing.entry(governed).or_insert_with(|| key.clone());
            self.unsettled.insert(key.clone());
        }
        changed
    }

    pub fn in_force(&self) -> Vec<Arc<Declared<Entry>>> {
        self.governing.values().filter_map(|key| self.objects.get(key)?.entry.clone().ok()).collect()
    }

    pub fn unsettle(&mut self, service: &ServiceName) {
        let keys = Kind::ALL.iter().filter_map(|kind| self.governing.get(&(*kind, service.clone())));
        self.unsettled.extend(keys.cloned());
    }

    /// The destination of intentions that count.
    pub fn destination(&self, key: &Key) -> Option<&ServiceName> {
        let entry = self.objects.get(key)?.entry.as_ref().ok()?;
        (key.0 == Kind::ServiceIntentions && self.rival(key, entry).is_none()).then_some(&entry.name)
    }

    /// Why the object does not count, if another governs the same.
    pub fn rival(&self, key: &Key, entry: &Entry) -> Option<Refusal> {
        let (kind, other) = self.governing.get(&(key.0, entry.name.clone())).filter(|other| *other != key)?;
        let Name { namespace, name } = other;
        let message = format!("the {kind} {name} in {namespace} already governs {}: merge the two", entry.name);
        Some(Refusal { reason: "Duplicate", message })
    }
}

fn due((first, last): &(Instant, Instant)) -> Instant {
    (*first + LONGEST_WAIT).min(*last + QUIET)
}
