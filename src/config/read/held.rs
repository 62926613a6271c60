//! Keeps entries that disappear in the same reload that breaks a file. They may have been moved into that file.

use std::hash::Hash;
use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashSet;

use super::salvage::without_sources;
use crate::model::{Declared, Kind, Snapshot};

/// Entries, instances and resources that are retained until the broken files are fixed.
#[derive(Default)]
pub struct HeldContents {
    /// The snapshot from the previous load.
    last: Snapshot,
    /// The broken files that the missing items may have moved into.
    suspects: Vec<PathBuf>,
    missing: Snapshot,
}

impl HeldContents {
    /// Adds the retained items to a new snapshot. `broken` lists each file that does not parse, and whether it has just
    /// changed. Retained intentions keep only their denies, unless one of those files `may_hide_intentions`.
    pub(crate) fn add_to(&mut self, all: &mut Snapshot, broken: Vec<(PathBuf, bool)>, may_hide_intentions: bool) {
        let has_new_suspect = broken.iter().any(|(_, has_changed)| *has_changed);
        let suspects = broken.into_iter().filter(|(path, has_changed)| *has_changed || self.suspects.contains(path));
        self.suspects = suspects.map(|(path, _)| path).collect();
        let mut before = std::mem::take(if has_new_suspect { &mut self.last } else { &mut self.missing });
        if !self.suspects.is_empty() {
            for entry in before
                .entries
                .iter_mut()
                .filter(|entry| !may_hide_intentions && entry.kind() == Kind::ServiceIntentions)
            {
                *entry = without_sources(entry).unwrap_or_else(|| entry.clone());
            }
            self.missing = Snapshot {
                entries: restore(before.entries, &mut all.entries, |entry| (entry.kind(), entry.name.clone())),
                instances: restore(before.instances, &mut all.instances, |instance| {
                    instance.identity().map(String::from)
                }),
                resources: restore(before.resources, &mut all.resources, |object| (object.kind(), object.name.clone())),
                ..Snapshot::default()
            };
        }
        self.last = all.clone();
    }
}

/// Appends to `now` the items of `before` that it lacks, and returns those items.
fn restore<T, Key: Hash + Eq>(
    mut before: Vec<Arc<Declared<T>>>,
    now: &mut Vec<Arc<Declared<T>>>,
    key: impl Fn(&T) -> Key,
) -> Vec<Arc<Declared<T>>> {
    let present: HashSet<Key> = now.iter().map(|item| key(item)).collect();
    before.retain(|item| !present.contains(&key(item)));
    now.extend_from_slice(&before);
    before
}
