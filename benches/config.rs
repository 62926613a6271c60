//! Reading and checking a large mesh in each format, and following a change to one of its services.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use pointsman::address::Address;
use pointsman::compile::{self, Compiler, Options, Purpose};
use pointsman::read::FileSet;
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIZES: [usize; 2] = [500, 5_000];
const INSTANCES_EACH: usize = 10;

fn entries(name: &str, canary: u32) -> [Value; 4] {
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

fn write(folder: &Path, stem: &str, format: &str, documents: &[Value]) {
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
fn mesh(services: usize, format: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let instances: Value =
        (0..services * INSTANCES_EACH).map(|n| instance(n / INSTANCES_EACH, n % INSTANCES_EACH)).collect();
    let others = (0..services).filter(|service| *service != 1).flat_map(|service| entries(&format!("s{service}"), 10));
    write(folder.path(), "instances", format, &[json!({"services": instances})]);
    write(folder.path(), "entries", format, &others.collect::<Vec<_>>());
    write(folder.path(), "s1", format, &entries("s1", 10));
    folder
}

fn check(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("check");
    group.sampling_mode(SamplingMode::Flat);
    for (format, services) in ["json", "yaml", "hcl"].into_iter().flat_map(|format| SIZES.map(|size| (format, size))) {
        let folder = std::cell::LazyCell::new(|| mesh(services, format));
        group.throughput(Throughput::Elements(services as u64));
        group.bench_function(BenchmarkId::new(format, services), |bencher| {
            let paths = vec![folder.path().to_owned()];
            bencher.iter(|| {
                let snapshot = FileSet::new(paths.clone()).load();
                assert_eq!(compile::check(&snapshot, "dc1"), []);
                assert_eq!(snapshot.instances.len(), services * INSTANCES_EACH);
            });
        });
    }
}

/// From the saving of one service's file to a new table, for a sidecar and for a proxy that holds every chain.
fn change(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("change");
    group.sampling_mode(SamplingMode::Flat);
    let local = Purpose::Local { listen: Address::new("127.0.0.1", 8000), service: None };
    let purposes = [("sidecar", Purpose::Sidecar { id: "s0-0".into() }), ("local", local)];
    for ((name, purpose), services) in purposes.iter().flat_map(|purpose| SIZES.map(|size| (purpose, size))) {
        let mut state = None;
        group.bench_function(BenchmarkId::new(*name, services), |bencher| {
            let (folder, files, compiler, table, canary) = state.get_or_insert_with(|| {
                let folder = mesh(services, "json");
                let mut files = FileSet::new(vec![folder.path().into()]);
                let mut compiler = Compiler::new(Options::new(purpose.clone()));
                let table = compiler.compile(&files.load()).table.unwrap();
                (folder, files, compiler, table, 10)
            });
            bencher.iter(|| {
                *canary = (*canary + 1) % 100;
                write(folder.path(), "s1", "json", &entries("s1", *canary));
                let next = compiler.compile(&files.load()).table.unwrap();
                let pairs = next.chains.values().zip(table.chains.values());
                assert_eq!(pairs.filter(|(new, old)| !Arc::ptr_eq(new, old)).count(), 1, "chains compiled again");
                *table = next;
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = check, change
}
criterion_main!(benches);
