//! Reading and checking a large mesh in each format, and following a change to one of its services.

use std::sync::Arc;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use pointsman::config::compile::{self, Compiler, Options, Purpose};
use pointsman::config::read::FileSet;
use pointsman::model::address::Address;

use crate::generated::{INSTANCES_EACH, SIZES, entries, mesh, write};

pub fn check(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("compiling/check");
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
pub fn change(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("compiling/change");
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
