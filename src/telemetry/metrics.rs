//! Prometheus metrics. Every label's value is a configured name or comes from a fixed list.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry};

use crate::message::Reason;

/// The series of a target that has left the table stay this long, so that their last counts are scraped.
const LINGER: Duration = Duration::from_secs(120);
const SECONDS: [f64; 16] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    durations: HistogramVec,
    grpc: IntCounterVec,
    tcp: IntCounterVec,
    request_bytes: IntCounterVec,
    response_bytes: IntCounterVec,
    errors: IntCounterVec,
    retries: IntCounterVec,
    ejections: IntCounterVec,
    failovers: IntCounterVec,
    redistributions: IntCounterVec,
    mirrors: IntCounterVec,
    pub connections_opened: IntCounterVec,
    pub connections_open: IntGaugeVec,
    absent_since: Mutex<HashMap<(String, String), Instant>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Outbound,
    Inbound,
    Mirror,
}

/// The series of one target, looked up once by each worker.
pub struct Meter {
    metrics: Arc<Metrics>,
    pub direction: Direction,
    pub service: String,
    pub subset: String,
    by_code: RefCell<Vec<(u16, IntCounter)>>,
    by_grpc_status: RefCell<Vec<(u16, IntCounter)>>,
    durations: OnceCell<Histogram>,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,
}

/// Something that befell a request on its way to a target.
#[derive(Clone, Copy, Debug)]
pub enum Occurrence {
    TcpConnection,
    Error(Reason),
    /// Why: a reason's code, or `status`.
    Retry(&'static str),
    Ejection,
    Failover,
    Redistribution,
    /// What became of the copy.
    Mirror(&'static str),
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name: &str, help: &str, labels: &[&[&str]]| {
            register(
                &registry,
                IntCounterVec::new(Opts::new(format!("pointsman_{name}_total"), help), &labels.concat())?,
            )
        };
        let (flow, target): (&[&str], &[&str]) = (&["direction", "service", "subset"], &["service", "subset"]);
        let durations =
            HistogramOpts::new("pointsman_request_duration_seconds", "From a request's head to its response's end.");
        let open = Opts::new("pointsman_connections_open", "Accepted connections that are open.");
        Ok(Self {
            requests: counter("requests", "Finished HTTP requests, by status.", &[flow, &["code"]])?,
            durations: register(&registry, HistogramVec::new(durations.buckets(SECONDS.into()), flow)?)?,
            grpc: counter("grpc_responses", "Finished gRPC calls, by gRPC status.", &[flow, &["grpc_status"]])?,
            tcp: counter("tcp_connections", "Finished connections of tcp services.", &[flow])?,
            request_bytes: counter("request_bytes", "Body and tunnel bytes from callers.", &[flow])?,
            response_bytes: counter("response_bytes", "Body and tunnel bytes to callers.", &[flow])?,
            errors: counter("errors", "Requests and connections that the proxy ended.", &[flow, &["reason"]])?,
            retries: counter("retries", "Further attempts, by what ended the last.", &[target, &["reason"]])?,
            ejections: counter("ejections", "Instances ejected for failing repeatedly.", &[target])?,
            failovers: counter("failovers", "Attempts that left this target for its failover.", &[target])?,
            redistributions: counter("redistributions", "Requests that left this leg for another.", &[target])?,
            mirrors: counter("mirrors", "Copies for this target, by outcome.", &[target, &["outcome"]])?,
            connections_opened: counter("connections_opened", "Connections accepted or dialled.", &[&["kind"]])?,
            connections_open: register(&registry, IntGaugeVec::new(open, &["kind"])?)?,
            absent_since: Mutex::default(),
            registry,
        })
    }

    pub fn meter(self: &Arc<Self>, direction: Direction, service: String, subset: String) -> Meter {
        let labels = [direction.as_str(), &service, &subset];
        Meter {
            request_bytes: self.request_bytes.with_label_values(&labels),
            response_bytes: self.response_bytes.with_label_values(&labels),
            metrics: self.clone(),
            direction,
            service,
            subset,
            by_code: RefCell::default(),
            by_grpc_status: RefCell::default(),
            durations: OnceCell::new(),
        }
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    /// Drops the series of each service and subset that has long not been `present`.
    pub fn expire(&self, now: Instant, present: impl Fn(&str, &str) -> bool) {
        let mut absent_since = self.absent_since.lock().unwrap_or_else(PoisonError::into_inner);
        absent_since.retain(|(service, subset), _| !present(service, subset));
        // Every meter has a series of bytes, so these name all targets.
        for metric in self.request_bytes.collect().iter().flat_map(MetricFamily::get_metric) {
            let (service, subset) = target_of(metric);
            if !present(&service, &subset) {
                absent_since.entry((service, subset)).or_insert(now);
            }
        }
        let gone: Vec<_> =
            absent_since.extract_if(|_, since| now - *since >= LINGER).map(|(target, _)| target).collect();
        if gone.is_empty() {
            return;
        }
        let flows = [&self.requests, &self.grpc, &self.tcp, &self.request_bytes, &self.response_bytes, &self.errors];
        let events = [&self.retries, &self.ejections, &self.failovers, &self.redistributions, &self.mirrors];
        flows.into_iter().chain(events).for_each(|counters| remove_series(counters, &gone));
        remove_series(&self.durations, &gone);
    }
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}

fn target_of(metric: &prometheus::proto::Metric) -> (String, String) {
    let label = |name| metric.get_label().iter().find(|pair| pair.name() == name).map_or("", |pair| pair.value());
    (label("service").into(), label("subset").into())
}

fn remove_series<B: MetricVecBuilder>(series: &MetricVec<B>, targets: &[(String, String)]) {
    for metric in series.collect().iter().flat_map(MetricFamily::get_metric) {
        if targets.contains(&target_of(metric)) {
            let labels: HashMap<_, _> = metric.get_label().iter().map(|pair| (pair.name(), pair.value())).collect();
            // It was there a moment ago, and nobody else removes.
            let _ = series.remove(&labels);
        }
    }
}

impl Meter {
    /// A tunnel has no duration, since its length says nothing about latency.
    pub fn count_request(&self, status: u16, grpc_status: Option<u8>, duration: Option<Duration>) {
        self.count_by(&self.by_code, &self.metrics.requests, status);
        if let Some(grpc_status) = grpc_status {
            self.count_by(&self.by_grpc_status, &self.metrics.grpc, grpc_status.into());
        }
        if let Some(duration) = duration {
            let labels = || [self.direction.as_str(), &self.service, &self.subset];
            self.durations
                .get_or_init(|| self.metrics.durations.with_label_values(&labels()))
                .observe(duration.as_secs_f64());
        }
    }

    fn count_by(&self, known: &RefCell<Vec<(u16, IntCounter)>>, all: &IntCounterVec, code: u16) {
        let mut known = known.borrow_mut();
        if let Some((_, counter)) = known.iter().find(|(known, _)| *known == code) {
            return counter.inc();
        }
        let counter = all.with_label_values(&[self.direction.as_str(), &self.service, &self.subset, &code.to_string()]);
        counter.inc();
        known.push((code, counter));
    }

    pub fn count(&self, occurrence: Occurrence) {
        let (metrics, direction, service, subset) =
            (&self.metrics, self.direction.as_str(), &*self.service, &*self.subset);
        let counter = match occurrence {
            Occurrence::TcpConnection => metrics.tcp.with_label_values(&[direction, service, subset]),
            Occurrence::Error(reason) => metrics.errors.with_label_values(&[direction, service, subset, reason.code()]),
            Occurrence::Retry(why) => metrics.retries.with_label_values(&[service, subset, why]),
            Occurrence::Ejection => metrics.ejections.with_label_values(&[service, subset]),
            Occurrence::Failover => metrics.failovers.with_label_values(&[service, subset]),
            Occurrence::Redistribution => metrics.redistributions.with_label_values(&[service, subset]),
            Occurrence::Mirror(outcome) => metrics.mirrors.with_label_values(&[service, subset, outcome]),
        };
        counter.inc();
    }
}

impl Direction {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Outbound => "outbound",
            Self::Inbound => "inbound",
            Self::Mirror => "mirror",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_of_removed_targets_expire_and_others_stay() {
        let metrics = Arc::new(Metrics::new().unwrap());
        for subset in ["kept", "removed"] {
            let meter = metrics.meter(Direction::Outbound, "shop".into(), subset.into());
            meter.count_request(200, Some(0), Some(Duration::from_millis(3)));
            meter.count(Occurrence::Retry("status"));
        }
        let text_at = |now| {
            metrics.expire(now, |_, subset| subset == "kept");
            prometheus::TextEncoder::new().encode_to_string(&metrics.gather()).unwrap()
        };
        let start = Instant::now();
        assert!(text_at(start).contains("removed"));
        let later = text_at(start + LINGER);
        assert!(later.contains("kept") && !later.contains("removed"), "{later}");
    }
}
