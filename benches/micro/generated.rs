//! A mesh of any size, in each format.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

pub const SIZES: [usize; 2] = [500, 5_000];
pub const INSTANCES_EACH: usize = 10;

pub fn entries(name: &str, canary: u32) -> [Value; 4] {
    let subset = |version| json!({"Filter": format!("Service.Meta.version == {version}")});
    let beta = json!({"PathPrefix": format!("/{name}"), "Header": [{"Name": "x-user-group", "Exact": "beta"}]});
    let splits = json!([{"Weight": 100 - canary, "ServiceSubset": "v1"}, {"Weight": canary, "ServiceSubset": "v2"}]);
    let routes = json!([{"Match": {"HTTP": beta}, "Destination": {"ServiceSubset": "v2"}}]);
    [
        json!({"Kind": "service-defaults", "Name": name, "Protocol": "http"}),
        json!({"Kind": "service-resolver", "Name": name, "Subsets": {"v1": subset("v1"), "v2": subset("v2")}}),
        json!({"Kind": "service-router", "Name": name, "Routes": routes}),
        json!({"Kind": "service-splitter", "Name": name, "Splits": splits}),
    ]
}

fn instance(service: usize, number: usize) -> Value {
    let upstream = json!({"destination_name": format!("s{}", service + 1), "local_bind_port": 9191});
    json!({
        "name": format!("s{service}"),
        "id": format!("s{service}-{number}"),
        "address": format!("10.{}.{}.{number}", service / 256, service % 256),
        "port": 8080,
        "meta": {"version": if number == 0 { "v2" } else { "v1" }},
        "connect": {"sidecar_service": {"port": 21000, "proxy": {"upstreams": [upstream]}}},
    })
}

fn hcl(value: &Value) -> String {
    let body = |(key, value): (&String, &Value)| format!("{key} = {}\n", hcl(value));
    match value {
        Value::Object(fields) => format!("{{\n{}}}", fields.iter().map(body).collect::<String>()),
        Value::Array(items) => format!("[{}]", items.iter().map(hcl).collect::<Vec<_>>().join(", ")),
        scalar => scalar.to_string(),
    }
}

pub fn write(folder: &Path, stem: &str, format: &str, documents: &[Value]) {
    let text = match (format, documents) {
        ("json", _) => serde_json::to_string_pretty(documents).unwrap(),
        ("yaml", _) => documents.iter().fold(String::new(), |mut text, document| {
            write!(text, "---\n{}", serde_yaml::to_string(document).unwrap()).unwrap();
            text
        }),
        (_, [document]) => hcl(document).trim_matches(['{', '}']).into(),
        _ => format!("config_entries {{ bootstrap = {} }}", hcl(&documents.into())),
    };
    fs::write(folder.join(format!("{stem}.{format}")), text).unwrap();
}

/// One file of instances, one of entries, and one with the entries of `s1` alone.
pub fn mesh(services: usize, format: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let instances: Value =
        (0..services * INSTANCES_EACH).map(|n| instance(n / INSTANCES_EACH, n % INSTANCES_EACH)).collect();
    let others = (0..services).filter(|service| *service != 1).flat_map(|service| entries(&format!("s{service}"), 10));
    write(folder.path(), "instances", format, &[json!({"services": instances})]);
    write(folder.path(), "entries", format, &others.collect::<Vec<_>>());
    write(folder.path(), "s1", format, &entries("s1", 10));
    folder
}
