//! Counts as the figures and curves of the dashboard.

use serde_json::{Value, json};

use crate::telemetry::{Flow, History, MetricEvent, Metrics, Traffic};

/// "Now" is this many steps.
const RECENT: u32 = 5;

/// Of these flows together, now. What cannot be said without traffic is null.
pub(crate) fn figures(history: &History, flows: &[Flow]) -> Value {
    let traffic: Traffic = flows.iter().flat_map(|flow| history.steps(flow, RECENT)).sum();
    let (finished, time) = (f64::from(traffic.finished), History::STEP * history.length().clamp(1, RECENT));
    json!({
        "rate": finished / time.as_secs_f64(),
        "errors": (finished > 0.).then(|| (f64::from(traffic.failed) / finished).min(1.)),
        "p50": traffic.latency(0.5),
        "p99": traffic.latency(0.99),
    })
}

/// One value for each step, oldest first.
pub fn curves(history: &History, flow: &Flow) -> Value {
    let steps = history.steps(flow, History::STEPS);
    json!({
        "finished": steps.iter().map(|step| step.finished).collect::<Value>(),
        "failed": steps.iter().map(|step| step.failed).collect::<Value>(),
        "p99": steps.iter().map(|step| step.latency(0.99).map(|seconds| (seconds * 1e6).round() / 1e6)).collect::<Value>(),
    })
}

/// For each flow, what the proxy itself has done to its requests since the start, and how often.
pub fn events(metrics: &Metrics, flows: &[Flow]) -> Vec<Vec<(String, u64)>> {
    let named = |&(occurrence, count): &(MetricEvent, u64)| {
        let name = match occurrence {
            MetricEvent::Error(reason) => reason.code().into(),
            MetricEvent::Retry(why) => format!("retry after {why}"),
            MetricEvent::Ejection => "ejection".into(),
            MetricEvent::Failover => "failover".into(),
            MetricEvent::Redistribution => "redistribution".into(),
            _ => return None,
        };
        Some((name, count))
    };
    let mut events = vec![Vec::new(); flows.len()];
    metrics.read(|flow, totals| {
        if let Some(index) = flows.iter().position(|wanted| wanted == flow) {
            events[index] = totals.occurrences.iter().filter_map(named).collect();
        }
    });
    events
}
