//! Instances, from a Consul agent's service definitions and from health replies.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::decode::{File, Reading};
use super::document;
use super::tree::{Node, same_key};
use crate::model::identity::is_spiffe_segment;
use crate::model::{
    self, CheckDefinition, CheckState, Code, Declared, Diagnostic, Instance, PROXY_KIND, Proxy, Registration, Severity,
    Snapshot, Upstream, likely, or,
};

const AGENT_KEYS: [&str; 9] = [
    "service",
    "services",
    "check",
    "checks",
    "config_entries",
    "datacenter",
    "node_name",
    "node_meta",
    "advertise_addr",
];

/// Consul agent settings. They identify an agent's file even if it defines no service.
const AGENT_SETTINGS: [&str; 8] = ["data_dir", "server", "retry_join", "bind_addr", "ports", "acl", "tls", "encrypt"];

pub(crate) fn is_agent_file(node: &Node) -> bool {
    AGENT_KEYS.iter().chain(&AGENT_SETTINGS).any(|key| node.get(key).is_some())
}

pub(crate) fn health_reply(file: &File, node: &Node, found: &mut Snapshot) {
    let mut reading = Reading::new(file, Code::InvalidInstance);
    reading.unknown_fields = Severity::Warning;
    let instance: Instance = reading.decode("", Some(node));
    let unnamed = instance.bare_service_name().is_empty().then(|| invalid("Service", "the service's name is missing"));
    declare(reading, node, instance, unnamed.into_iter().collect(), found);
}

pub(crate) fn agent_file(file: &File, document: &Node, found: &mut Snapshot) {
    let all = |keys: &'static [&str]| {
        let pairs = document.pairs().iter().filter(|(key, _)| keys.iter().any(|known| same_key(key, known)));
        pairs.flat_map(|(_, node)| node.items())
    };
    let mut shared = Reading::new(file, Code::InvalidInstance);
    let node = Arc::new(model::Node {
        node: shared.decode("node_name", document.get("node_name")),
        address: shared.decode("advertise_addr", document.get("advertise_addr")),
        datacenter: shared.decode("datacenter", document.get("datacenter")),
        meta: shared.decode("node_meta", document.get("node_meta")),
        ..Default::default()
    });
    // Top-level checks, by service id. A check with no service id belongs to the node, and so applies to every service.
    let mut loose_checks: BTreeMap<String, Vec<(CheckDefinition, &Node)>> = BTreeMap::new();
    for at in all(&["check", "checks"]) {
        let check: CheckDefinition = shared.decode("checks", Some(at));
        loose_checks.entry(check.service_id.clone()).or_default().push((check, at));
    }
    let has_services = all(&["service", "services"]).next().is_some();
    let node_checks = has_services.then(|| loose_checks.remove("")).flatten().unwrap_or_default();
    for definition in all(&["service", "services"]) {
        let mut reading = Reading::new(file, Code::InvalidInstance);
        let mut service: Registration = reading.decode("", Some(definition));
        let own_checks = loose_checks.remove(or(&service.id, &service.name)).unwrap_or_default();
        service.checks.extend(own_checks.iter().chain(&node_checks).map(|(check, _)| check.clone()));
        let mut problems = Vec::new();
        validate(&service, "", &mut problems);
        declare(reading, definition, register(service, &node), problems, found);
    }
    for bootstrap in all(&["config_entries"]).flat_map(Node::pairs) {
        document::read(file, &bootstrap.1, found);
    }
    let unused = loose_checks.values().flatten().map(|(_, at)| {
        file.report(at, Diagnostic::warning(Code::NoEffect, "this check belongs to no service in its file"))
    });
    let others = document.pairs().iter().filter(|(key, _)| !AGENT_KEYS.iter().any(|known| same_key(key, known)));
    let others = others.map(|(key, at)| file.report(at, other_key(key)));
    let shared = shared.diagnostics.into_iter().map(|problem| Diagnostic { file: Some(file.name.clone()), ..problem });
    found.diagnostics.extend(shared.chain(unused).chain(others));
}

fn other_key(key: &str) -> Diagnostic {
    let is_setting = AGENT_SETTINGS.contains(&key) || key.contains('_');
    match likely(key, AGENT_KEYS).filter(|_| !is_setting) {
        Some(_) => invalid(key, format!("unknown field `{key}`")).suggest(key, AGENT_KEYS),
        None => {
            Diagnostic::warning(Code::NoEffect, format!("`{key}` is no part of a service and has no effect")).at(key)
        }
    }
}

/// Builds an instance, filling in the ids and check states as a Consul agent would.
fn register(mut service: Registration, node: &Arc<model::Node>) -> Instance {
    service.id = or(&service.id, &service.name).into();
    if let Some(sidecar) = &mut service.connect.sidecar_service {
        sidecar.id = format!("{}-sidecar-proxy", service.id);
    }
    let mut instance = Instance { node: node.clone(), service, checks: Vec::new() };
    let state = |(position, check): (usize, &CheckDefinition)| {
        let id = format!("service:{}:{}", instance.service.id, position + 1);
        CheckState {
            node: node.node.clone(),
            check_id: or(&check.id, &id).into(),
            name: or(&check.name, or(&check.id, &id)).into(),
            status: if check.runs() { "passing" } else { or(&check.status, "passing") }.into(),
            notes: check.notes.clone(),
            output: String::new(),
            service_id: instance.service.id.clone(),
            service_name: instance.service.name.clone(),
            service_tags: instance.service.tags.clone(),
            r#type: check.types().next().unwrap_or_default().into(),
        }
    };
    instance.checks = instance.check_definitions().enumerate().map(state).collect();
    instance
}

fn declare(reading: Reading, node: &Node, value: Instance, problems: Vec<Diagnostic>, found: &mut Snapshot) {
    let origin = reading.origin(node, !problems.is_empty());
    let mut instance = Declared { value, origin, diagnostics: Vec::new() };
    let misread = reading.diagnostics.into_iter().map(|diagnostic| instance.claim(diagnostic));
    let mut diagnostics: Vec<_> = misread.collect();
    let misread_fields: Vec<_> = diagnostics.iter().map(|diagnostic| diagnostic.field.clone()).collect();
    // A value that could not be read would also be reported as missing.
    diagnostics.extend(problems.into_iter().filter(|p| !misread_fields.contains(&p.field)).map(|p| instance.locate(p)));
    if instance.bare_service_name().is_empty() {
        found.diagnostics.extend(diagnostics.into_iter().map(|diagnostic| Diagnostic { service: None, ..diagnostic }));
    } else {
        instance.diagnostics = diagnostics;
        found.instances.push(Arc::new(instance));
    }
}

fn invalid(field: impl Into<String>, cause: impl Into<String>) -> Diagnostic {
    Diagnostic::error(Code::InvalidInstance, cause).at(field)
}

/// Validates a registration. `at` prefixes field paths: empty for an application, or the path to its sidecar block.
fn validate(service: &Registration, at: &str, problems: &mut Vec<Diagnostic>) {
    let mut refuse = |field: &str, cause: &str| problems.push(invalid(format!("{at}{field}"), cause));
    if at.is_empty() && service.name.is_empty() {
        refuse("name", "the name is missing");
    } else if service.connect.sidecar_service.is_some() && !is_spiffe_segment(&service.name) {
        refuse("name", "the name of a mesh service may hold only letters, digits, `.`, `_` and `-`");
    }
    if service.address.contains(['/', ' ']) || service.address.matches(':').count() == 1 {
        refuse("address", "expected a host name or an IP address, with no port");
    }
    if service.weights.as_ref().is_some_and(|weights| weights.passing == Some(0)) {
        refuse("weights.passing", "it must be at least 1");
    }
    let has_destination = service.proxy.as_ref().is_some_and(|proxy| !proxy.destination_service_name.is_empty());
    if at.is_empty() && service.kind == PROXY_KIND && (!has_destination || service.port == 0) {
        refuse("proxy", "a connect-proxy needs a port and proxy.destination_service_name");
    } else if at.is_empty() && service.kind.is_empty() && service.proxy.is_some() {
        refuse("proxy", "it belongs under connect.sidecar_service, or needs kind = \"connect-proxy\"");
    }
    if service.meta.len() > 64 {
        refuse("meta", "it has more than the limit of 64 pairs");
    }
    for (key, value) in &service.meta {
        let is_plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !is_plain || !(1..=128).contains(&key.len()) || key.starts_with("consul-") || value.len() > 512 {
            let cause =
                "a key is up to 128 letters, digits, `_` and `-`, not starting `consul-`; a value up to 512 bytes";
            refuse(&format!("meta.{key}"), cause);
        }
    }
    if let Some(check) = &service.check {
        validate_check(check, &format!("{at}check"), problems);
    }
    for (index, check) in service.checks.iter().enumerate() {
        validate_check(check, &format!("{at}checks[{index}]"), problems);
    }
    if let Some(proxy) = &service.proxy {
        validate_proxy(proxy, at, problems);
    }
    if let Some(sidecar) = &service.connect.sidecar_service {
        validate(sidecar, &format!("{at}connect.sidecar_service."), problems);
    }
}

fn validate_proxy(proxy: &Proxy, at: &str, problems: &mut Vec<Diagnostic>) {
    let mut bound = foldhash::HashSet::default();
    for (index, upstream) in proxy.upstreams.iter().enumerate() {
        let field = |name| format!("{at}proxy.upstreams[{index}].{name}");
        let Upstream { local_bind_address, local_bind_port, local_bind_socket_path, .. } = upstream;
        if upstream.destination_name.is_empty() {
            problems.push(invalid(field("destination_name"), "the upstream's name is missing"));
        }
        if !matches!(&*upstream.destination_type, "" | "service" | "prepared_query") {
            problems.push(invalid(field("destination_type"), "expected service or prepared_query"));
        }
        if upstream.centrally_configured {
            continue;
        }
        if (*local_bind_port == 0) == local_bind_socket_path.is_empty() {
            problems.push(invalid(field("local_bind_port"), "set either local_bind_port or local_bind_socket_path"));
        } else if !bound.insert((or(local_bind_address, model::LOOPBACK), local_bind_port, local_bind_socket_path)) {
            problems.push(invalid(field("local_bind_port"), "an earlier upstream listens there already"));
        }
    }
}

fn validate_check(check: &CheckDefinition, at: &str, problems: &mut Vec<Diagnostic>) {
    if !matches!(&*check.status, "" | "passing" | "warning" | "critical") {
        problems.push(invalid(format!("{at}.status"), "expected passing, warning or critical"));
    }
    let is_url =
        |url: &str| url.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let problem = match check.types().collect::<Vec<_>>()[..] {
        [] if !check.status.is_empty() => return,
        [] => invalid(at, "a check needs one of http, tcp, grpc, udp, h2ping, args, ttl and alias_service"),
        [one, other, ..] => invalid(at, format!("a check cannot be both {one} and {other}")),
        ["http"] if !is_url(&check.http) => invalid(format!("{at}.http"), "expected an http:// or https:// URL"),
        [_] if check.runs() && check.interval.0 <= 0 => invalid(format!("{at}.interval"), "an interval is needed"),
        [_] if check.runs() => return,
        [kind] => {
            let cause = format!("{kind} checks never run: this one counts as {}", or(&check.status, "passing"));
            Diagnostic::warning(Code::Unsupported, cause).at(at).hint("http, tcp and grpc checks do run")
        }
    };
    problems.push(problem);
}
