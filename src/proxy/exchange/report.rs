//! Tells telemetry how an exchange went.

use std::time::Instant;

use super::Exchange;
use crate::message::{Head, ProxyError, Reason};
use crate::proxy::upstream::Choice;
use crate::telemetry::{Direction, Report, Span};

/// Details collected during an exchange for its access log line and span.
#[derive(Default)]
pub(super) struct ExchangeRecord {
    pub config_version: String,
    pub route: Option<usize>,
    pub attempts: u32,
    /// When the last attempt left for its instance, if it did.
    pub sent_at: Option<Instant>,
    pub last_choice: Option<Choice>,
    pub span: Option<Box<Span>>,
}

impl Exchange<'_> {
    pub(super) fn record(&self, request: Option<&Head>, error: Option<&ProxyError>) {
        let Self { downstream, relay, notes, .. } = self;
        let now = Instant::now();
        let worker = &downstream.worker;
        worker.note_freed_memory();
        if self.direction == Direction::Outbound && worker.proxy.options.is_sidecar {
            worker.last_outbound.set(now);
        }
        let meter = relay.meter.clone().unwrap_or_else(|| worker.bare_meter(self.direction));
        let callee = notes.last_choice.as_ref().map(|choice| choice.peer().identity());
        let status = relay.status.or(error.map(|error| error.status));
        let report = Report {
            meter: &meter,
            request,
            remote: downstream.remote(),
            peer: downstream.mesh.as_ref().map(|caller| &*caller.uri).or(callee).unwrap_or_default(),
            config_version: &notes.config_version,
            route: notes.route,
            instance: notes.last_choice.as_ref().map_or("", |choice| &choice.endpoint().id),
            attempts: notes.attempts,
            status: status.filter(|_| !request.is_some_and(Head::is_tcp)),
            grpc_status: relay
                .grpc_status
                .or(error.map(ProxyError::grpc_status))
                .filter(|_| request.is_some_and(Head::is_grpc)),
            fault: error,
            request_bytes: relay.request_bytes,
            response_bytes: relay.response_bytes,
            duration: now - self.started,
        };
        worker.proxy.telemetry.record(&report, notes.span.as_deref());
        if let Some(error) = error.filter(|error| !matches!(error.reason, Reason::CallerGone | Reason::InjectedFault)) {
            let callee: &dyn std::fmt::Display =
                if meter.service.is_empty() { downstream.listener() } else { &meter.service };
            worker.log(
                error,
                &format_args!("{} request from {} to {callee}", self.direction.as_str(), downstream.remote()),
            );
        }
    }
}
