//! Takes a request down its route: a leg, an instance, and as many attempts as are sound.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{Exchange, mirror};
use crate::message::{Delivery, Fault, Head, Reason};
use crate::proxy::upstream::{Choice, Lease, Passed, Peer};
use crate::routing::{EditContext, GaugeHold, Leg, MAX_RETRIES_IN_FLIGHT, RequestHash, Route, back_off, hash_request};
use crate::telemetry::{Direction, Occurrence};

/// How often a request that no application saw may move on.
const MAX_MOVES: u32 = 16;
const MAX_STALE_RESENDS: u32 = 2;
/// An instance that has not connected by then counts as silent, and the request goes to another if there is one.
const SLOW_CONNECT: Duration = Duration::from_millis(1500);

#[derive(Default)]
struct Attempts {
    passed: Passed,
    /// The last instance that was left for being slow to connect. It may yet be the only one that works.
    slow: Option<Rc<Peer>>,
    moves: u32,
    stale_resends: u32,
    retries: u32,
    /// Our part of the target's retry budget.
    budget: Option<GaugeHold>,
}

enum Again {
    No,
    AtOnce,
    After(Duration),
}

impl Exchange<'_> {
    pub(super) async fn forward(&mut self, request: &Head, route: &Route) -> Result<(), Fault> {
        let worker = &self.origin.worker;
        let mut leg = self.draw_leg(request, route, None)?;
        self.relay.begin(request, route);
        if !route.faults.is_empty() {
            Box::pin(self.inject_faults(route)).await?;
        }
        let hash = match &route.hash_policies[..] {
            [] => RequestHash::default(),
            policies => hash_request(policies, request, self.origin.remote().ip(), worker.random()),
        };
        if !route.mirrors.is_empty() {
            mirror::arrange(self, request, route);
        }
        let mut attempts = Attempts::default();
        let mut choice = self.choose(&route.legs[leg], hash.hash, &attempts.passed)?;
        loop {
            let outgoing = self.edit_request(request, route, &route.legs[leg]);
            let outcome = self.attempt(&choice, &outgoing, &route.legs[leg], &attempts).await;
            let result = outcome.as_ref().map(|(_, response)| response);
            self.judge(&choice, result);
            let again = attempts.plan(self, &choice, request, (route, &route.legs[leg]), result);
            let next_leg = match again {
                Again::After(_) if route.redistribute => self.draw_leg(request, route, Some(leg)).unwrap_or(leg),
                _ => leg,
            };
            let next = match again {
                Again::No => None,
                _ => self.choose_again(request, route, next_leg, hash.hash, &attempts.passed),
            };
            let Some(next) = next else {
                let (lease, response) = outcome?;
                drop(attempts);
                return self.respond(request, lease, response, (route, &route.legs[leg]), &hash).await;
            };
            let why = result.map_or_else(|fault| fault.reason.code(), |_| "status");
            choice.state.meter(worker, self.direction).count(Occurrence::Retry(why));
            drop(outcome);
            (leg, choice) = next;
            if let Again::After(pause) = again {
                Box::pin(self.relay.wait(tokio::time::sleep(pause))).await?;
            }
        }
    }

    /// `other_than` is a leg that has just failed.
    fn draw_leg(&mut self, request: &Head, route: &Route, other_than: Option<usize>) -> Result<usize, Fault> {
        let (worker, now) = (&self.origin.worker, self.now(other_than.is_some()));
        let is_usable =
            |leg: usize| Some(leg) != other_than && worker.upstreams.has_instance(worker, &route.legs[leg], None, now);
        let drawn =
            other_than.or_else(|| route.draw_leg(request, worker.random(), |_| true)).ok_or(Reason::InvalidBackend)?;
        let meter = |leg: usize| worker.upstreams.of(worker, &route.legs[leg].primary).meter(worker, self.direction);
        let moved =
            (route.redistribute && !is_usable(drawn)).then(|| route.draw_leg(request, worker.random(), is_usable));
        let leg = moved.flatten().inspect(|_| meter(drawn).count(Occurrence::Redistribution)).unwrap_or(drawn);
        self.relay.meter.get_or_insert_with(|| meter(leg));
        Ok(leg)
    }

    async fn inject_faults(&mut self, route: &Route) -> Result<(), Fault> {
        for fault in route.faults.iter().filter(|fault| fault.share.includes(self.origin.worker.random())) {
            if let Some(delay) = fault.delay {
                self.relay.wait(tokio::time::sleep(delay)).await?;
            }
            if let Some(status) = fault.status {
                return Err(Fault { status, ..Reason::InjectedFault.into() });
            }
        }
        Ok(())
    }

    fn choose(&self, leg: &Leg, hash: Option<u64>, passed: &Passed) -> Result<Choice, Fault> {
        let worker = &self.origin.worker;
        let choice = worker.upstreams.choose(worker, leg, hash, passed, self.now(!passed.is_empty()));
        let choice = choice
            .ok_or_else(|| Reason::NoInstance.because(format_args!("{} has no usable instance", **leg.primary)))?;
        if choice.state.target.fingerprint() != leg.primary.fingerprint() {
            worker.upstreams.of(worker, &leg.primary).meter(worker, self.direction).count(Occurrence::Failover);
        }
        Ok(choice)
    }

    fn choose_again(
        &mut self,
        request: &Head,
        route: &Route,
        leg: usize,
        hash: Option<u64>,
        passed: &Passed,
    ) -> Option<(usize, Choice)> {
        if let Ok(choice) = self.choose(&route.legs[leg], hash, passed) {
            return Some((leg, choice));
        }
        let other = route.redistribute.then(|| self.draw_leg(request, route, Some(leg)).ok())??;
        Some((other, self.choose(&route.legs[other], hash, passed).ok()?))
    }

    /// The first attempt reuses the time of the request's arrival.
    fn now(&self, is_later: bool) -> Instant {
        if is_later { Instant::now() } else { self.started }
    }

    pub(super) fn edit_request<'r>(&self, request: &'r Head, route: &Route, leg: &Leg) -> Cow<'r, Head> {
        let mut edited = Cow::Borrowed(request);
        if let Some(path) = route.rewritten_path(request) {
            edited.to_mut().fields.set("x-envoy-original-path", request.target());
            edited.to_mut().set_path(&path);
        }
        let context = EditContext { caller: self.origin.remote(), request: &request.fields };
        for edits in [&leg.request_edits, &route.request_edits].into_iter().filter(|edits| !edits.is_empty()) {
            edits.apply(&mut edited.to_mut().fields, context);
        }
        edited
    }

    async fn attempt(
        &mut self,
        choice: &Choice,
        request: &Head,
        leg: &Leg,
        attempts: &Attempts,
    ) -> Result<(Lease, Head), Fault> {
        self.relay.meter = Some(choice.state.meter(&self.origin.worker, self.direction));
        self.notes.last_choice = Some(choice.clone());
        self.notes.attempts += 1;
        let now = self.now(!attempts.passed.is_empty());
        let mut lease = match choice.lease_at_once(request, attempts.stale_resends > 0, now)? {
            Some(lease) => lease,
            None => Box::pin(self.wait_for_lease(choice, request, leg, attempts)).await?,
        };
        self.relay.vigil = choice.vigil(&self.origin.worker, &lease);
        lease.pipe().send_head(request);
        let response = self.relay.response_head(lease.pipe()).await?;
        Ok((lease, response))
    }

    async fn wait_for_lease(
        &mut self,
        choice: &Choice,
        request: &Head,
        leg: &Leg,
        attempts: &Attempts,
    ) -> Result<Lease, Fault> {
        let worker = &self.origin.worker;
        let turn = self.relay.wait(choice.wait_for_turn(request)).await??;
        let lease = choice.lease(worker, turn, request, attempts.stale_resends > 0);
        if self.direction == Direction::Inbound {
            let not_there = |fault: Fault| match fault.reason {
                Reason::ConnectFailed | Reason::ConnectTimeout => Reason::AppUnreachable.because(fault.detail),
                _ => fault,
            };
            return self.relay.wait(lease).await?.map_err(not_there);
        }
        let give_up = async {
            tokio::time::sleep(SLOW_CONNECT).await;
            let fault = Reason::ConnectTimeout.because(format_args!("{} is not answering", choice.endpoint().address));
            choice.peer().suspect(worker, &choice.state.target, &fault);
            if !worker.upstreams.has_instance(worker, leg, Some(&attempts.passed), Instant::now()) {
                std::future::pending::<()>().await;
            }
            fault
        };
        let first = async {
            tokio::select! {
                biased;
                lease = lease => lease.inspect_err(|fault| choice.peer().suspect(worker, &choice.state.target, fault)),
                fault = give_up => Err(fault),
            }
        };
        self.relay.wait(first).await?
    }

    /// Passive health checking. What we or the callee's sidecar turned down says nothing against an instance.
    fn judge(&self, choice: &Choice, result: Result<&Head, &Fault>) {
        let (worker, health) = (&self.origin.worker, &choice.peer().health);
        match result {
            _ if self.direction != Direction::Outbound => {}
            Ok(response) if response.status() < 500 => health.record_success(),
            Err(fault) if fault.delivery == Delivery::Rejected => {}
            Err(fault) if !counts_towards_ejection(fault.reason, self.started) => {}
            _ if health.record_failure(&choice.state.target.ejection, Instant::now(), worker.random()) => {
                choice.state.meter(worker, self.direction).count(Occurrence::Ejection);
                tracing::warn!("{} of {} keeps failing and is ejected", choice.endpoint().id, **choice.state.target);
            }
            _ => {}
        }
    }

    async fn respond(
        &mut self,
        request: &Head,
        mut lease: Lease,
        mut response: Head,
        (route, leg): (&Route, &Leg),
        hash: &RequestHash,
    ) -> Result<(), Fault> {
        let context = EditContext { caller: self.origin.remote(), request: &request.fields };
        leg.response_edits.apply(&mut response.fields, context);
        route.response_edits.apply(&mut response.fields, context);
        self.filter_response(request, &mut response.fields);
        for cookie in &hash.new_cookies {
            response.fields.append("set-cookie", cookie);
        }
        if self.origin.is_retiring() {
            self.relay.caller.close_after_response();
        }
        self.relay.finish(lease.pipe(), &response).await?;
        lease.release();
        Ok(())
    }
}

fn counts_towards_ejection(reason: Reason, started: Instant) -> bool {
    use Reason::*;
    match reason {
        Draining | NotReady | Overloaded | RefusedStream | StaleConnection | Unhealthy => false,
        // These take an instance out until it answers again, and an ejection would only delay its return.
        ConnectFailed | ConnectTimeout | TlsFailed | PeerSilent => false,
        // A quick refusal costs the request nothing, and the application may be just about to listen.
        AppUnreachable => started.elapsed() >= SLOW_CONNECT,
        _ => true,
    }
}

impl Attempts {
    fn plan(
        &mut self,
        exchange: &Exchange,
        choice: &Choice,
        request: &Head,
        (route, leg): (&Route, &Leg),
        result: Result<&Head, &Fault>,
    ) -> Again {
        let worker = &exchange.origin.worker;
        let is_outbound = exchange.direction != Direction::Inbound;
        if result.is_ok() && !route.retry.is_active() || !exchange.relay.can_start_over() {
            return Again::No;
        }
        self.passed.tried.push(Rc::clone(choice.peer()));
        match result.map_err(|fault| (fault.delivery, fault.reason)) {
            Err((Delivery::Unseen, Reason::StaleConnection | Reason::RefusedStream)) if self.moves < MAX_MOVES => {
                self.moves += 1;
                return Again::AtOnce;
            }
            Err((Delivery::Unseen, reason)) if self.moves < MAX_MOVES && is_outbound => {
                self.moves += 1;
                if reason == Reason::ConnectTimeout {
                    self.slow = Some(Rc::clone(choice.peer()));
                } else if let Some(slow) = self.slow.take() {
                    self.passed.refused.retain(|peer| !Rc::ptr_eq(peer, &slow));
                }
                self.passed.refused.push(Rc::clone(choice.peer()));
                if !route.retry.is_active()
                    || worker.upstreams.has_instance(worker, leg, Some(&self.passed), Instant::now())
                {
                    return Again::AtOnce;
                }
            }
            Err((Delivery::Stale, _)) if request.is_idempotent() && self.stale_resends < MAX_STALE_RESENDS => {
                self.stale_resends += 1;
                return Again::AtOnce;
            }
            _ => {}
        }
        let is_covered =
            result.map_or_else(|fault| route.retry.covers_fault(fault), |head| route.retry.covers_response(head));
        if !is_covered || self.retries >= route.retry.retries {
            return Again::No;
        }
        self.budget = self.budget.take().or_else(|| choice.state.limits.retries.hold(MAX_RETRIES_IN_FLIGHT));
        if self.budget.is_none() {
            return Again::No;
        }
        self.retries += 1;
        self.passed.refused.clear();
        Again::After(route.retry.least_wait + back_off(self.retries - 1, worker.random()))
    }
}
