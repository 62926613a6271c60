//! Reads Argo Rollouts and AnalysisTemplates from manifest files, skipping other objects.

use std::path::PathBuf;

use serde::de::DeserializeOwned;

use super::decode::{File, Reading};
use super::folder::{read_bytes, unreadable};
use super::tree::{Node, Value};
use super::{Format, read_documents, walk};
use crate::model::argo::{ArgoObject, Manifests};
use crate::model::{Code, Declared, Diagnostic, Labels, Severity};

const KINDS: [&str; 3] = ["Rollout", "AnalysisTemplate", "ClusterAnalysisTemplate"];

/// Reads files and folders.
pub fn manifests(paths: &[PathBuf]) -> Manifests {
    let mut found = Manifests::default();
    for (root, entry) in paths.iter().flat_map(|root| walk(root).map(move |entry| (root, entry))) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() || (entry.depth() > 0 && Format::of(entry.path()).is_none()) => {}
            Ok(entry) => match read_bytes(entry.path()) {
                Ok(bytes) => {
                    let format = Format::of(entry.path()).unwrap_or(Format::Yaml);
                    add_manifests(&entry.path().to_string_lossy(), format, &bytes, &mut found);
                }
                Err(diagnostic) => found.diagnostics.push(*diagnostic),
            },
            Err(error) => {
                let path = error.path().unwrap_or(root);
                found.diagnostics.extend(error.io_error().map(|cause| unreadable(path, cause)));
            }
        }
    }
    found
}

pub fn add_manifests(name: &str, format: Format, bytes: &[u8], found: &mut Manifests) {
    let outcome = read_documents(name, format, bytes, Severity::Error, |file, documents| {
        documents.iter().for_each(|document| add(file, document, found));
    });
    found.diagnostics.extend(outcome.err().map(|diagnostic| *diagnostic));
}

fn add(file: &File, node: &Node, found: &mut Manifests) {
    let kind = node.text_of("kind");
    let mut refuse = |error| found.diagnostics.push(file.report(node.get("kind").unwrap_or(node), error));
    if let Value::List(items) = &node.value {
        items.iter().for_each(|item| add(file, item, found));
    } else if node.pairs().iter().filter(|(key, _)| key == "kind").count() > 1 {
        refuse(super::document::kind_twice());
    } else if let Some(items) = node.get("items").filter(|_| kind.ends_with("List")) {
        add(file, items, found);
    } else if let Some(kind) = KINDS.iter().find(|known| known.eq_ignore_ascii_case(kind)) {
        match *kind {
            "Rollout" => found.rollouts.push(object(file, kind, node)),
            _ => found.templates.push(object(file, kind, node)),
        }
    } else if node.text_of("apiVersion").starts_with("argoproj.io/") {
        let warning = Diagnostic::warning(Code::Unsupported, format!("{kind} is not supported and has no effect"));
        refuse(warning.at("kind").suggest(kind, KINDS));
    }
}

fn object<T: DeserializeOwned + Default>(file: &File, kind: &str, node: &Node) -> Declared<ArgoObject<T>> {
    let mut reading = Reading::new(file, Code::InvalidRollout);
    reading.kubernetes = true;
    reading.allow_only(node, &["apiVersion", "kind", "metadata", "spec", "status"]);
    let name = reading.decode("metadata.name", node.get("metadata").and_then(|metadata| metadata.get("name")));
    let spec = reading.decode("spec", node.get("spec"));
    let mut scalars = Labels::new();
    flatten("", node, &mut scalars);
    let value = ArgoObject { kind: kind.into(), name, spec, scalars };
    let mut object = Declared { value, origin: reading.origin(node, true), diagnostics: Vec::new() };
    object.diagnostics = reading.diagnostics.into_iter().map(|diagnostic| object.claim(diagnostic)).collect();
    object
}

fn flatten(path: &str, node: &Node, scalars: &mut Labels) {
    let below = |step: &str| [path, if path.is_empty() { "" } else { "." }, step].concat();
    match &node.value {
        Value::Map(pairs) => pairs.iter().for_each(|(key, node)| flatten(&below(key), node, scalars)),
        Value::List(items) => (0..).zip(items).for_each(|(at, item)| flatten(&below(&format!("{at}")), item, scalars)),
        _ => scalars.extend(node.text().map(|text| (path.into(), text.into()))),
    }
}
