//! Recovers intentions from a broken file. Its other contents keep their last good version, but a new deny must apply
//! at once.

use std::sync::Arc;

use super::{Format, read};
use crate::model::identity::ServiceName;
use crate::model::{Code, Declared, Entry, Kind, Severity, Snapshot, Spec};

type Entries = Vec<Arc<Declared<Entry>>>;

/// The intentions that can be read from a broken file. `whole` is the result of reading the entire file, and `before`
/// its previous entries.
pub(crate) fn readable_intentions(
    name: &str,
    format: Format,
    bytes: &[u8],
    whole: &Snapshot,
    before: &Entries,
) -> Entries {
    let has_syntax_error = whole.diagnostics.iter().any(|problem| problem.code == Code::Syntax);
    let documents = match format {
        Format::Yaml if has_syntax_error && whole.entries.is_empty() => each_document(name, bytes),
        _ => Vec::new(),
    };
    let readings = || documents.iter().chain([whole]);
    let named = readings().flat_map(|found| &found.entries).filter(|entry| entry.kind() == Kind::ServiceIntentions);
    let unnamed = readings().flat_map(|found| &found.without_destination);
    let mut readable: Entries =
        named.cloned().chain(unnamed.filter_map(|entry| with_destination(entry, before))).collect();
    // A file with no text at all is probably being saved. One with only comments was meant that way.
    let is_blank = bytes.trim_ascii().is_empty();
    let is_all_read =
        !is_blank && !whole.diagnostics.iter().any(|problem| matches!(problem.code, Code::Syntax | Code::Limit));
    if is_all_read && whole.without_destination.is_empty() {
        let destinations: foldhash::HashSet<&ServiceName> = readable.iter().map(|entry| &entry.name).collect();
        let is_missing = |old: &&Arc<Declared<Entry>>| !destinations.contains(&old.name);
        let missing: Entries = before.iter().filter(is_missing).filter_map(|old| without_sources(old)).collect();
        readable.extend(missing);
    }
    readable
}

/// A placeholder with no sources, for intentions that were deleted or garbled. It is invalid, so the old denies stay in
/// force and the old allows are dropped.
pub(super) fn without_sources(old: &Declared<Entry>) -> Option<Arc<Declared<Entry>>> {
    let mut entry = Declared { diagnostics: Vec::new(), ..old.clone() };
    let Spec::ServiceIntentions(spec) = &mut entry.value.spec else { return None };
    spec.sources.clear();
    Some(Arc::new(entry))
}

/// Replaces the intentions in `entries` that have the same destinations as `new` ones, and adds the others.
pub(crate) fn overlay(entries: &mut Entries, new: Entries) {
    let destinations: foldhash::HashSet<&ServiceName> = new.iter().map(|entry| &entry.name).collect();
    entries.retain(|old| old.kind() != Kind::ServiceIntentions || !destinations.contains(&old.name));
    entries.extend(new);
}

/// Reads the documents of a YAML file one by one, so that a syntax error costs only its own.
fn each_document(name: &str, bytes: &[u8]) -> Vec<Snapshot> {
    let text = String::from_utf8_lossy(bytes);
    let read_alone = |document: &str| {
        let mut found = read(name, Format::Yaml, document.as_bytes(), Severity::Error);
        // Drop line numbers, which would be relative to the document. The file's syntax error has to be fixed first
        // anyway.
        for entry in found.entries.iter_mut().map(Arc::make_mut).chain(&mut found.without_destination) {
            entry.origin.fields = Default::default();
            entry.origin.line = None;
            entry.diagnostics.iter_mut().for_each(|problem| problem.line = None);
        }
        found
    };
    text.split("\n---").filter(|document| mentions_intentions(document.as_bytes())).map(read_alone).collect()
}

pub(super) fn mentions_intentions(text: &[u8]) -> bool {
    const WORD: &[u8] = b"intention";
    text.windows(WORD.len()).any(|window| window.eq_ignore_ascii_case(WORD))
}

/// Gives a destination to intentions whose name or namespace cannot be read: their previous destination, or else the
/// service with the name that they state, or else with their object's name.
fn with_destination(entry: &Declared<Entry>, before: &Entries) -> Option<Arc<Declared<Entry>>> {
    let object_name = entry.origin.object_name.as_ref();
    let stated_name = Some(&entry.name.name).filter(|name| !name.is_empty());
    let is_same = |old: &&Arc<Declared<Entry>>| {
        old.origin.object_name.as_ref() == object_name && stated_name.is_none_or(|name| *name == old.name.name)
    };
    let name = stated_name.or(object_name)?;
    let earlier = before.iter().filter(|old| old.kind() == Kind::ServiceIntentions).find(is_same);
    let mut entry = entry.clone();
    entry.value.name = match earlier {
        Some(earlier) => earlier.name.clone(),
        None => ServiceName::new(&entry.name.namespace, name),
    };
    Some(Arc::new(entry))
}
