//! An exchange is one request and its response, or one TCP connection. This module routes it, relays it and reports it.

mod deadlines;
mod edge;
mod flow;
mod forward;
mod inbound;
mod mirror;
mod relay;
mod replay;
mod report;
mod rule;
mod task_pool;

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use inbound::{local_service, unreachable_ports};
use relay::Relay;
pub use task_pool::{Job, TaskPool};

use super::loops;
use super::serve::{Downstream, ExternalClient};
use crate::message::{Fields, Head, Known, Length, Part, ProxyError, REASON_HEADER, Reason};
use crate::routing::{Chain, Role, Table};
use crate::telemetry::{Direction, Tracer};
use crate::transport::Pipe;

/// How long a caller may take to read an error.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// The state of one request, or one TCP connection, while it is proxied.
struct Exchange<'a> {
    downstream: &'a Rc<Downstream>,
    direction: Direction,
    relay: Relay<'a>,
    started: Instant,
    notes: report::ExchangeRecord,
    response_filters: Option<rule::ResponseFilters>,
}

/// Runs one exchange to its end. `port` is the application's port that a link's stream names, or 0.
pub async fn run(downstream: &Rc<Downstream>, caller: &mut dyn Pipe, request: Result<Head, ProxyError>, port: u16) {
    let _counted = downstream.worker.exchanges.enter();
    let _active = downstream.external_client.as_deref().map(ExternalClient::activity);
    let mut exchange = Exchange::new(downstream, downstream.direction, caller);
    let (request, outcome) = match request {
        Ok(mut request) => {
            let outcome = exchange.dispatch(&mut request, port).await;
            (Some(request), outcome)
        }
        Err(error) => (None, Err(error)),
    };
    exchange.record(request.as_ref(), outcome.as_ref().err());
    if let Err(error) = outcome {
        Box::pin(exchange.fail(request.as_ref(), &error)).await;
    }
}

impl<'a> Exchange<'a> {
    fn new(downstream: &'a Rc<Downstream>, direction: Direction, caller: &'a mut dyn Pipe) -> Self {
        Self {
            downstream,
            direction,
            relay: Relay::new(caller),
            started: Instant::now(),
            notes: Default::default(),
            response_filters: None,
        }
    }

    async fn dispatch(&mut self, request: &mut Head, port: u16) -> Result<(), ProxyError> {
        // One table snapshot routes the request, so a reload cannot affect it halfway. Only the chain is kept
        // afterwards, so that old tables are freed.
        let table = self.downstream.worker.table()?;
        let telemetry = &self.downstream.worker.proxy.telemetry;
        if telemetry.wants_details() {
            self.notes.config_version.clone_from(&table.version);
            let begin = |tracer: &Arc<Tracer>| tracer.begin(request, &mut self.downstream.worker.random.borrow_mut());
            self.notes.span = telemetry.tracer.as_ref().and_then(begin).map(Box::new);
        }
        let mut must_confirm = false;
        // Read the hop count first: a gateway strips the headers that it comes from.
        let hops = if self.downstream.mesh.is_none() { loops::next_hop_count(request)? } else { None };
        let chain = match table.role(self.downstream.listener()) {
            Some(Role::Inbound(_)) => {
                let service = local_service(&table, self.downstream, port)?.clone();
                drop(table);
                return self.admit(request, &service, port).await;
            }
            Some(Role::Upstream(chain) | Role::Exposed(chain)) => chain.clone(),
            Some(Role::Edge(edge)) => {
                let Some(virtual_host) = self.receive(request, edge)? else {
                    return Box::pin(self.redirect_to_normal_form(request)).await;
                };
                must_confirm = !edge.normalization.keep_path;
                virtual_host.chain.clone()
            }
            Some(Role::ByHost) => chain_for_host(&table, request)?.clone(),
            None | Some(Role::Captured { .. }) => {
                self.relay.caller.close_after_response();
                return Err(Reason::NoRoute.because("this listener has been removed"));
            }
        };
        drop(table);
        let (position, mut route) = chain.select(request).ok_or(Reason::NoRoute)?;
        self.notes.route = Some(position);
        if let Some(rule) = &route.rule {
            if must_confirm {
                chain.confirm(request, rule)?;
            }
            route = match self.follow(request, rule)? {
                Ok(onward) => onward,
                Err(answer) => return Box::pin(self.answer_for_filter(request, answer)).await,
            };
        }
        // Only a callee's sidecar may say who is calling.
        request.fields.remove_known(Known::ClientCert);
        if let Some(hops) = hops {
            loops::set_hop_count(request, hops);
        }
        supply_host(request, &chain.service.name);
        self.forward(request, route).await
    }

    /// Reports an error to the caller: as an error response if that is still possible, or else by aborting.
    async fn fail(&mut self, request: Option<&Head>, error: &ProxyError) {
        // The details name instances and addresses, which are for our log and not for the public.
        let public =
            self.downstream.external_client.as_ref().map(|_| ProxyError { detail: Box::default(), ..error.clone() });
        let (caller, error) = (&mut *self.relay.caller, public.as_ref().unwrap_or(error));
        if self.relay.status.is_some() || caller.carries_faults() || error.reason == Reason::CallerGone {
            return caller.abort(error);
        }
        if request.is_some_and(Head::is_grpc) {
            let mut fields = error.grpc_fields();
            fields.append("content-type", "application/grpc");
            request.iter().for_each(|request| self.filter_response(request, &mut fields));
            return self.answer(200, fields, String::new()).await;
        }
        let mut fields = Fields::default();
        fields.append(REASON_HEADER, error.reason.code());
        request.iter().for_each(|request| self.filter_response(request, &mut fields));
        fields.append("content-type", "text/plain; charset=utf-8");
        fields.append("x-content-type-options", "nosniff");
        self.answer(error.status, fields, format!("{error}\n")).await;
    }

    async fn redirect_to_normal_form(&mut self, request: &Head) -> Result<(), ProxyError> {
        let mut fields = Fields::default();
        fields.append("location", request.target());
        self.answer(307, fields, String::new()).await;
        Ok(())
    }

    /// Sends a response of the proxy's own.
    async fn answer(&mut self, status: u16, mut fields: Fields, body: String) {
        let caller = &mut *self.relay.caller;
        let phrase = http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        if !body.is_empty() {
            fields.append("content-length", body.len().to_string());
        }
        let mut head = Head::response(status, phrase.unwrap_or_default().as_bytes(), fields);
        head.length = if body.is_empty() { Length::Empty } else { Length::Exact(body.len() as u64) };
        if self.downstream.is_retiring() {
            caller.close_after_response();
        }
        caller.send_head(&head);
        if !body.is_empty() {
            caller.send(Part::Data { bytes: body.into(), last: true });
        }
        self.relay.status = Some(status);
        // A caller that does not take it loses its connection.
        let _ = tokio::time::timeout(ANSWER_TIMEOUT, poll_fn(|cx| caller.poll_flush(cx))).await;
    }
}

fn chain_for_host<'a>(table: &'a Table, request: &Head) -> Result<&'a Arc<Chain>, ProxyError> {
    let hostname = String::from_utf8_lossy(request.hostname());
    table
        .chain_for_host(&hostname)
        .ok_or_else(|| Reason::NoRoute.because(format_args!("no service is named {hostname:?}")))
}

/// Adds a missing `Host` header, which HTTP/1.0 callers may omit and HTTP/1.1 requires.
fn supply_host(request: &mut Head, service: &str) {
    if request.fields.known(Known::Host).is_none() && !request.is_tcp() {
        let host = if crate::model::identity::is_spiffe_segment(service) { service } else { "" };
        request.fields.append("Host", host);
    }
}
