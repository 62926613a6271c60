//! What the proxy tells of its work: metrics, access logs and spans.

mod access_log;
mod lines;
mod metrics;
mod trace;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use access_log::{AccessLog, LogFormat};
pub use lines::LineWriter;
pub use metrics::{Direction, Meter, Metrics, Occurrence};
pub use trace::{Span, Tracer};

use crate::message::{Fault, Head};

pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub access_log: Option<AccessLog>,
    pub tracer: Option<Arc<Tracer>>,
}

/// A finished exchange. Text that does not apply is empty.
pub struct Report<'a> {
    pub meter: &'a Meter,
    /// `None` if it could not be read.
    pub request: Option<&'a Head>,
    pub remote: SocketAddr,
    /// The SPIFFE ID that the other sidecar proved.
    pub peer: &'a str,
    pub config_version: &'a str,
    pub route: Option<usize>,
    pub instance: &'a str,
    pub attempts: u32,
    /// `None` for TCP.
    pub status: Option<u16>,
    pub grpc_status: Option<u8>,
    pub fault: Option<&'a Fault>,
    pub request_bytes: u64,
    pub response_bytes: u64,
    pub duration: Duration,
}

impl Telemetry {
    /// Whether anyone reads more of a [`Report`] than the metrics do.
    pub fn wants_details(&self) -> bool {
        self.access_log.is_some() || self.tracer.is_some()
    }

    /// Waits briefly for pending lines and spans, before the process exits.
    pub async fn finish(&self, service: &str) {
        self.access_log.iter().for_each(|log| log.lines.finish());
        if let Some(tracer) = &self.tracer {
            // Nobody is left to tell of a failure.
            let _ = tokio::time::timeout(Duration::from_secs(2), tracer.flush(service)).await;
        }
    }

    pub fn record(&self, report: &Report, span: Option<&Span>) {
        match report.status {
            Some(101) => report.meter.count_request(101, None, None),
            Some(status) => report.meter.count_request(status, report.grpc_status, Some(report.duration)),
            None => report.meter.count(Occurrence::TcpConnection),
        }
        if let Some(fault) = report.fault {
            report.meter.count(Occurrence::Error(fault.reason));
        }
        if let Some(access_log) = &self.access_log {
            access_log.write(report);
        }
        if let Some((tracer, span)) = self.tracer.as_ref().zip(span) {
            tracer.finish(span, report);
        }
    }
}

impl Report<'_> {
    /// Each fact that applies, by name. The query is left out, since it may hold secrets.
    fn facts(&self, mut emit: impl FnMut(&'static str, Fact)) {
        let request = self.request.filter(|request| !request.is_tcp());
        let header = |name| request.and_then(|request| request.fields.values(name).next()).unwrap_or_default();
        let texts: [(_, &[u8]); 13] = [
            ("direction", self.meter.direction.as_str().as_bytes()),
            ("service", self.meter.service.as_bytes()),
            ("subset", self.meter.subset.as_bytes()),
            ("instance", self.instance.as_bytes()),
            ("method", request.map(Head::method).unwrap_or_default()),
            ("host", header("host")),
            ("path", request.map(Head::path).unwrap_or_default()),
            ("reason", self.fault.map_or("", |fault| fault.reason.code()).as_bytes()),
            ("detail", self.fault.map_or("", |fault| &fault.detail).as_bytes()),
            ("peer", self.peer.as_bytes()),
            ("request_id", header("x-request-id")),
            ("trace_id", header("traceparent").get(3..35).unwrap_or_default()),
            ("config", self.config_version.as_bytes()),
        ];
        for (name, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            emit(name, Fact::Text(text));
        }
        let numbers = [
            ("status", self.status.map(u64::from)),
            ("grpc_status", self.grpc_status.map(u64::from)),
            ("route", self.route.map(|route| route as u64)),
            ("attempts", Some(self.attempts.into())),
            ("request_bytes", Some(self.request_bytes)),
            ("response_bytes", Some(self.response_bytes)),
            ("duration_us", Some(self.duration.as_micros() as u64)),
        ];
        for (name, number) in numbers {
            number.into_iter().for_each(|number| emit(name, Fact::Number(number)));
        }
    }
}

enum Fact<'a> {
    Text(&'a [u8]),
    Number(u64),
}
