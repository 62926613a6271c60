//! `/metrics`: the proxy's counters, and gauges that are read off at the moment of the scrape.

use std::collections::HashSet;
use std::time::{Instant, SystemTime};

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

use crate::proxy::Proxy;
use crate::routing::Standing;

pub fn render(proxy: &Proxy) -> prometheus::Result<String> {
    let (table, metrics) = (proxy.live.table.get().unwrap_or_default(), &proxy.telemetry.metrics);
    let targets: HashSet<_> =
        table.targets().map(|target| (target.service.to_string(), target.subset.clone())).collect();
    metrics.expire(Instant::now(), |service, subset| {
        service.is_empty() || targets.contains(&(service.into(), subset.into()))
    });
    let mut families = metrics.gather();
    families.extend(read_off(proxy)?.gather());
    TextEncoder::new().encode_to_string(&families)
}

fn read_off(proxy: &Proxy) -> prometheus::Result<Registry> {
    let (registry, live) = (Registry::new(), &proxy.live);
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(format!("pointsman_{name}"), help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let single =
        |name, help, value| gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value));
    gauge("build_info", "The release.", &["version"])?.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1.);
    single("ready", "1 if the proxy should get traffic.", proxy.readiness().is_ok().into())?;
    single(
        "config_problems",
        "Errors that keep part of the newest configuration out of force.",
        proxy.problems().len() as f64,
    )?;
    if let Some(table) = live.table.get() {
        gauge("config_info", "The configuration in force.", &["version"])?.with_label_values(&[&table.version]).set(1.);
        let age = live.table.published_at().elapsed().unwrap_or_default();
        single("config_age_seconds", "Time since the configuration in force was loaded.", age.as_secs_f64())?;
        let instances = gauge("instances", "Instances by standing.", &["service", "subset", "datacenter", "standing"])?;
        for target in table.chains.values().flat_map(|chain| chain.targets()) {
            let standings = live.health.standings(target, Instant::now());
            let in_rotation = standings.iter().filter(|standing| matches!(standing, Standing::In { .. })).count();
            for (standing, count) in [("in", in_rotation), ("out", standings.len() - in_rotation)] {
                instances
                    .with_label_values(&[&target.service.to_string(), &target.subset, &target.datacenter, standing])
                    .set(count as f64);
            }
        }
    }
    let expiry =
        gauge("certificate_expiry_timestamp_seconds", "When the certificate being served ends.", &["service"])?;
    for leaf in live.credentials.get().iter().flat_map(|credentials| credentials.leaves()) {
        let end = leaf.not_after.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        expiry.with_label_values(&[leaf.id.service.to_string()]).set(end.as_secs_f64());
    }
    let dropped =
        Opts::new("pointsman_telemetry_dropped_total", "Lines and spans dropped so as not to hold up traffic.");
    let dropped = IntCounterVec::new(dropped, &["kind"])?;
    proxy
        .telemetry
        .access_log
        .iter()
        .for_each(|log| dropped.with_label_values(&["access_log"]).inc_by(log.lines.dropped()));
    proxy.telemetry.tracer.iter().for_each(|tracer| dropped.with_label_values(&["span"]).inc_by(tracer.dropped()));
    registry.register(Box::new(dropped))?;
    Ok(registry)
}
