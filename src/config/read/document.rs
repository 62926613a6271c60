//! Classifies each document, and decodes those that are config entries.

use std::sync::Arc;

use super::decode::{File, Reading};
use super::tree::{Node, Value, same_key};
use super::{definition, resource};
use crate::model::gateway::ResourceKind;
use crate::model::identity::{DEFAULT_NAMESPACE, ServiceName};
use crate::model::{Code, Declared, Diagnostic, Entry, Kind, Labels, Origin, Snapshot, Spec, likely, or};

const API_VERSION: &str = "consul.hashicorp.com/v1alpha1";

/// The Consul kinds that are not supported. Without hyphens, these are also their Kubernetes names.
const OTHER_CONSUL_KINDS: &str = "ingress-gateway terminating-gateway exported-services sameness-group jwt-provider \
    api-gateway bound-api-gateway http-route tcp-route inline-certificate file-system-certificate rate-limit \
    control-plane-request-limit peering-acceptor peering-dialer registration gateway-class-config gateway-policy \
    mesh-service route-auth-filter route-retry-filter route-timeout-filter";

pub(crate) fn read_all(file: &File, documents: &[Node]) -> Snapshot {
    let mut found = Snapshot::default();
    documents.iter().for_each(|document| read(file, document, &mut found));
    found
}

pub(super) fn read(file: &File, node: &Node, found: &mut Snapshot) {
    let outcome = match &node.value {
        Value::Null => Ok(()),
        Value::List(items) => return items.iter().for_each(|item| read(file, item, found)),
        Value::Map(_) if ["apiVersion", "metadata", "spec"].iter().any(|key| node.get(key).is_some()) => {
            kubernetes_object(file, node, found)
        }
        Value::Map(_) if node.get("kind").is_some() => native_entry(file, node, found),
        Value::Map(_) if node.get("node").is_some() => return definition::health_reply(file, node, found),
        Value::Map(_) if definition::is_agent_file(node) => return definition::agent_file(file, node, found),
        _ => Err(unknown_document(node)),
    };
    if let Err(diagnostic) = outcome {
        let offending_node = node.get(&diagnostic.field).or(node.get("kind")).unwrap_or(node);
        found.diagnostics.push(file.report(offending_node, *diagnostic));
    }
}

type Outcome = Result<(), Box<Diagnostic>>;

fn unknown_document(node: &Node) -> Box<Diagnostic> {
    let error = Diagnostic::error(Code::UnknownDocument, "this is neither a config entry nor a service definition");
    let misspelt = node.pairs().iter().find_map(|(key, _)| Some((key, likely(key, ["Kind", "service", "services"])?)));
    Box::new(match misspelt {
        Some((key, meant)) => error.at(&**key).hint(format!("did you mean `{meant}`?")),
        None => error.hint("an entry has a `kind`, and definitions stand under `service` or `services`"),
    })
}

fn kubernetes_object(file: &File, node: &Node, found: &mut Snapshot) -> Outcome {
    let api_version = node.text_of("apiVersion");
    let kind = node.text_of("kind");
    let mut reading = Reading::new(file, Code::InvalidEntry);
    // Two objects with no `---` between them: skipping the first would drop the second.
    if node.pairs().iter().filter(|(key, _)| key == "kind").count() > 1 {
        return Err(kind_twice().into());
    }
    if let Some(items) = node.get("items").filter(|_| kind.ends_with("List")) {
        read(file, items, found);
        return Ok(());
    }
    if let Some(kind) = resource::kind_of(node) {
        resource::read(file, node, kind, found);
        return Ok(());
    }
    let group = api_version.split('/').next().unwrap_or_default();
    let is_ours = Kind::ALL.iter().any(|known| known.name() == kind && *known != Kind::Mesh);
    if !is_ours && !group.is_empty() && !kind.is_empty() && !group.starts_with("consul.") {
        return other_group(group, kind);
    }
    let kind = kind_or_intentions(&mut reading, file, node, Kind::name)?;
    reading.kubernetes = true;
    reading.allow_only(node, &["apiVersion", "kind", "metadata", "spec", "status"]);
    if api_version != API_VERSION {
        let error = Diagnostic::error(Code::InvalidEntry, format!("expected {API_VERSION}, found {api_version:?}"));
        reading.diagnostics.push(file.report(node.get("apiVersion").unwrap_or(node), error.at("apiVersion")));
    }
    let metadata = |key| node.get("metadata").and_then(|metadata| metadata.get(key));
    let name: String = reading.decode("metadata.name", metadata("name"));
    let mut meta: Labels = reading.decode("metadata.annotations", metadata("annotations"));
    meta.retain(|key, _| key.to_ascii_lowercase().starts_with("pointsman"));
    let spec = reading.decode_with("spec", node.get("spec"), &[], |spec| kind.deserialize_spec(spec));
    let object_name =
        Some(&name).filter(|name| kind == Kind::ServiceIntentions && !name.is_empty()).map(|name| name.as_str().into());
    let name = match &spec {
        Some(Spec::ServiceIntentions(spec)) => {
            ServiceName::new(or(&spec.destination.namespace, DEFAULT_NAMESPACE), &spec.destination.name)
        }
        _ => ServiceName::new(DEFAULT_NAMESPACE, &name),
    };
    declare(reading, node, spec.map(|spec| Entry { name, meta, spec }), object_name, found)
}

pub(super) fn kind_twice() -> Diagnostic {
    let error = Diagnostic::error(Code::Syntax, "`kind` is set twice in one document");
    error.at("kind").hint("is a `---` between two objects missing?")
}

/// Objects of other API groups, such as Deployments, share folders with entries and are skipped.
fn other_group(group: &str, kind: &str) -> Outcome {
    let gateway_group = ResourceKind::Gateway.group();
    let is_gateway_kind = ResourceKind::ALL.iter().any(|known| known.name() == kind && known.group() == gateway_group);
    match group {
        _ if group == gateway_group => Err(unsupported_kind(kind)),
        _ if group.starts_with("gateway.") && is_gateway_kind => {
            let error =
                Diagnostic::error(Code::InvalidEntry, format!("expected the group {gateway_group}, found {group:?}"));
            Err(error.at("apiVersion").into())
        }
        _ => Ok(()),
    }
}

fn native_entry(file: &File, node: &Node, found: &mut Snapshot) -> Outcome {
    const ENVELOPE: &[&str] = &["kind", "name", "namespace", "partition", "meta", "createIndex", "modifyIndex", "hash"];
    let twice = |key: &&&str| node.pairs().iter().filter(|pair| same_key(&pair.0, key)).count() > 1;
    if let Some(key) = ENVELOPE.iter().find(twice) {
        let error = Diagnostic::error(Code::InvalidEntry, format!("`{key}` is set twice in one document"));
        return Err(error.at(*key).hint("each entry needs a file or a document of its own").into());
    }
    let mut reading = Reading::new(file, Code::InvalidEntry);
    let kind = kind_or_intentions(&mut reading, file, node, Kind::native_name)?;
    let [name, namespace, partition] =
        ["name", "namespace", "partition"].map(|key| reading.decode::<String>(key, node.get(key)));
    if let Some(at) = node.get("partition").filter(|_| or(&partition, "default") != "default") {
        let warning = Diagnostic::warning(Code::Unsupported, "partitions are not supported: the entry applies here");
        reading.diagnostics.push(file.report(at, warning.at("partition")));
    }
    let meta = reading.decode("meta", node.get("meta"));
    let mut spec = reading.decode_with("", Some(node), ENVELOPE, |spec| kind.deserialize_spec(spec));
    if let Some(Spec::ServiceIntentions(spec)) = &mut spec {
        (spec.destination.name, spec.destination.namespace) = (name.clone(), namespace.clone());
    }
    let name = ServiceName::new(or(&namespace, DEFAULT_NAMESPACE), or(&name, kind.fixed_name().unwrap_or_default()));
    declare(reading, node, spec.map(|spec| Entry { name, meta, spec }), None, found)
}

/// Intentions with a misspelt kind are read all the same, as an invalid entry, so that their denies are not lost.
fn kind_or_intentions(
    reading: &mut Reading,
    file: &File,
    node: &Node,
    spelling: fn(Kind) -> &'static str,
) -> Result<Kind, Box<Diagnostic>> {
    let written = node.text_of("kind");
    let is_misspelt = |error: &Diagnostic| {
        error.is_error()
            && likely(written, Kind::ALL.iter().copied().map(spelling)) == Some(spelling(Kind::ServiceIntentions))
    };
    match known_kind(written, spelling) {
        Err(error) if is_misspelt(&error) => {
            reading.diagnostics.push(file.report(node.get("kind").unwrap_or(node), *error));
            Ok(Kind::ServiceIntentions)
        }
        known => known,
    }
}

fn known_kind(written: &str, spelling: fn(Kind) -> &'static str) -> Result<Kind, Box<Diagnostic>> {
    if let Some(kind) = Kind::ALL.iter().find(|kind| spelling(**kind).eq_ignore_ascii_case(written)) {
        return Ok(*kind);
    }
    let is_other = |kind: &str| kind == written || kind.replace('-', "").eq_ignore_ascii_case(written);
    if OTHER_CONSUL_KINDS.split(' ').any(is_other) {
        return Err(unsupported_kind(written));
    }
    let cause = if written.is_empty() { "the kind is missing".into() } else { format!("unknown kind `{written}`") };
    let names = Kind::ALL.iter().map(|kind| spelling(*kind));
    Err(Diagnostic::error(Code::InvalidEntry, cause).at("kind").suggest(written, names).into())
}

fn unsupported_kind(kind: &str) -> Box<Diagnostic> {
    Diagnostic::warning(Code::Unsupported, format!("{kind} is not supported and has no effect")).at("kind").into()
}

fn makes_namespace_unknown(problem: &Diagnostic) -> bool {
    let key = problem.field.trim_start_matches("spec.").trim_start_matches("destination.");
    problem.is_error() && !key.contains(['.', '[']) && likely(key, ["name", "namespace"]) == Some("namespace")
}

fn declare(
    reading: Reading,
    node: &Node,
    entry: Option<Entry>,
    object_name: Option<Arc<str>>,
    found: &mut Snapshot,
) -> Outcome {
    let Some(value) = entry else {
        return reading.diagnostics.into_iter().last().map_or(Ok(()), |diagnostic| Err(diagnostic.into()));
    };
    let mut entry =
        Declared { value, origin: Origin { object_name, ..reading.origin(node, true) }, diagnostics: Vec::new() };
    entry.diagnostics = reading.diagnostics.into_iter().map(|diagnostic| entry.claim(diagnostic)).collect();
    let is_named = !entry.name.name.is_empty();
    if is_named && !entry.diagnostics.iter().any(makes_namespace_unknown) {
        found.entries.push(Arc::new(entry));
        return Ok(());
    }
    // With no name or an unreadable namespace, the entry could concern any service, so report its errors for the whole
    // file.
    let field = if entry.kind() == Kind::ServiceIntentions && reading.kubernetes { "destination.name" } else { "name" };
    let missing = entry.locate(Diagnostic::error(Code::InvalidEntry, "the name is missing").at(field));
    entry.diagnostics.extend((!is_named).then_some(missing));
    found
        .diagnostics
        .extend(entry.diagnostics.iter().map(|diagnostic| Diagnostic { service: None, ..diagnostic.clone() }));
    if entry.kind() == Kind::ServiceIntentions {
        entry.diagnostics.iter_mut().for_each(|diagnostic| diagnostic.service = None);
        found.without_destination.push(entry);
    }
    Ok(())
}
