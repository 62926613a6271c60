//! Forwards a request along its route: picks a split (a weighted target) and an instance, and retries when that is
//! safe.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Instant;

use super::replay::KeepUntil;
use super::{Exchange, mirror, relay};
use crate::message::{Head, Known, ProxyError, Reason};
use crate::proxy::loops;
use crate::proxy::upstream::{Choice, Lease, Peer, TriedEndpoints};
use crate::routing::{
    AttemptContext, AttemptTiming, Attempts, ConcurrencyPermit, EditContext, MAX_RETRIES_IN_FLIGHT, Outcome,
    RequestHash, RetryDecision, Route, SLOW_CONNECT, WeightedTarget, hash_request,
};
use crate::telemetry::{Direction, MetricEvent};

/// The attempts of one request so far.
#[derive(Default)]
struct History {
    attempts: Attempts,
    passed: TriedEndpoints,
    /// The last instance that was left for being slow to connect. It may yet be the only one that works.
    slow: Option<Rc<Peer>>,
    /// This request's permit from the target's retry budget.
    budget: Option<ConcurrencyPermit>,
}

impl Exchange<'_> {
    pub(super) async fn forward(&mut self, request: &Head, route: &Route) -> Result<(), ProxyError> {
        let worker = &self.downstream.worker;
        let mut split = self.choose_split(request, route, None)?;
        self.relay.begin(request, route);
        if !route.faults.is_empty() {
            Box::pin(self.inject_faults(route)).await?;
        }
        let hash = match &route.hash_policies[..] {
            [] => RequestHash::default(),
            policies => hash_request(policies, request, self.downstream.remote().ip(), worker.random()),
        };
        if !route.mirrors.is_empty() {
            mirror::arrange(self, request, route);
        }
        let mut history = History::default();
        let mut choice = self.choose(&route.legs[split], hash.hash, &history.passed)?;
        loop {
            self.relay.replay.keep_until(self.body_is_needed_until(request, route, &choice));
            let outgoing = self.edit_request(request, route, &route.legs[split]);
            let outcome = self.attempt(&choice, &outgoing, &route.legs[split], &history).await;
            let result = outcome.as_ref().map(|(_, response)| response);
            let health_outcome = self.outcome_of(result);
            let decision = match result {
                Ok(_) if !route.retry.is_active() => RetryDecision::Stop,
                _ => self.retry_decision(&mut history, &choice, request, (route, &route.legs[split]), result),
            };
            let next_split = match decision {
                RetryDecision::Retry(_) if route.redistribute => {
                    self.choose_split(request, route, Some(split)).unwrap_or(split)
                }
                _ => split,
            };
            let next = match decision {
                RetryDecision::Stop => None,
                _ => self.choose_again(request, route, next_split, hash.hash, &history.passed),
            };
            // A response that begins well may still be cut, or end with a bad gRPC status.
            let is_outcome_pending =
                health_outcome == Outcome::Success && next.is_none() && result.is_ok_and(has_outcome_to_come);
            if !is_outcome_pending {
                self.record_outcome(&choice, health_outcome);
            }
            let Some(next) = next else {
                let attempts = std::mem::take(&mut history.attempts);
                drop(history);
                let (lease, response) = outcome.map_err(|error| attempts.final_fault(error))?;
                let finished = self.respond(request, lease, response, (route, &route.legs[split]), &hash).await;
                if is_outcome_pending {
                    self.record_outcome(&choice, self.outcome_of_body(&finished));
                }
                return finished;
            };
            let why = result.map_or_else(|error| error.reason.code(), |_| "status");
            choice.state.meter(worker, self.direction).count(MetricEvent::Retry(why));
            drop(outcome);
            (split, choice) = next;
            if let RetryDecision::Retry(pause) = decision {
                self.relay.clock.attempt_ended();
                Box::pin(self.relay.wait(tokio::time::sleep(pause))).await?;
            }
        }
    }

    fn body_is_needed_until(&self, request: &Head, route: &Route, choice: &Choice) -> KeepUntil {
        if self.direction == Direction::Inbound && self.relay.caller.carries_faults() {
            return KeepUntil::Never;
        }
        // An HTTP/2 application may take a whole body, and then refuse its stream as unseen.
        match request.is_idempotent() || route.retry.is_active() || choice.speaks_http2(request) {
            true => KeepUntil::Answered,
            false => KeepUntil::Delivered,
        }
    }

    /// Picks the index of a split by weight. `other_than` is a split that has just failed.
    fn choose_split(&mut self, request: &Head, route: &Route, other_than: Option<usize>) -> Result<usize, ProxyError> {
        let worker = &self.downstream.worker;
        let now = self.now(other_than.is_some());
        let is_usable = |split: usize| {
            Some(split) != other_than && worker.upstreams.has_instance(worker, &route.legs[split], None, now)
        };
        let drawn = other_than
            .or_else(|| route.pick_split(request, worker.random(), |_| true))
            .ok_or(Reason::InvalidBackend)?;
        let meter =
            |split: usize| worker.upstreams.of(worker, &route.legs[split].primary).meter(worker, self.direction);
        let moved =
            (route.redistribute && !is_usable(drawn)).then(|| route.pick_split(request, worker.random(), is_usable));
        let split = moved.flatten().inspect(|_| meter(drawn).count(MetricEvent::Redistribution)).unwrap_or(drawn);
        self.relay.meter.get_or_insert_with(|| meter(split));
        Ok(split)
    }

    async fn inject_faults(&mut self, route: &Route) -> Result<(), ProxyError> {
        for fault in route.faults.iter().filter(|fault| fault.share.includes(self.downstream.worker.random())) {
            if let Some(delay) = fault.delay {
                self.relay.wait(tokio::time::sleep(delay)).await?;
            }
            if let Some(status) = fault.status {
                return Err(ProxyError { status, ..Reason::InjectedFault.into() });
            }
        }
        Ok(())
    }

    fn choose(&self, split: &WeightedTarget, hash: Option<u64>, tried: &TriedEndpoints) -> Result<Choice, ProxyError> {
        let worker = &self.downstream.worker;
        let choice = worker.upstreams.choose(worker, split, hash, tried, self.now(self.notes.attempts > 0));
        let choice = choice
            .ok_or_else(|| Reason::NoInstance.because(format_args!("{} has no usable instance", **split.primary)))?;
        if choice.state.target.fingerprint() != split.primary.fingerprint() {
            worker.upstreams.of(worker, &split.primary).meter(worker, self.direction).count(MetricEvent::Failover);
        }
        Ok(choice)
    }

    fn choose_again(
        &mut self,
        request: &Head,
        route: &Route,
        split: usize,
        hash: Option<u64>,
        tried: &TriedEndpoints,
    ) -> Option<(usize, Choice)> {
        if let Ok(choice) = self.choose(&route.legs[split], hash, tried) {
            return Some((split, choice));
        }
        let other = route.redistribute.then(|| self.choose_split(request, route, Some(split)).ok())??;
        Some((other, self.choose(&route.legs[other], hash, tried).ok()?))
    }

    /// The first attempt reuses the time of the request's arrival.
    fn now(&self, is_later: bool) -> Instant {
        if is_later { Instant::now() } else { self.started }
    }

    pub(super) fn edit_request<'r>(&self, request: &'r Head, route: &Route, split: &WeightedTarget) -> Cow<'r, Head> {
        let mut edited = Cow::Borrowed(request);
        if let Some(path) = route.rewritten_path(request) {
            edited.to_mut().fields.set("x-envoy-original-path", request.target());
            edited.to_mut().set_path(&path);
        }
        let context = EditContext { caller: self.downstream.remote(), request: &request.fields };
        for edits in [&split.request_edits, &route.request_edits].into_iter().filter(|edits| !edits.is_empty()) {
            edits.apply(&mut edited.to_mut().fields, context);
        }
        edited
    }

    async fn attempt(
        &mut self,
        choice: &Choice,
        request: &Head,
        split: &WeightedTarget,
        history: &History,
    ) -> Result<(Lease, Head), ProxyError> {
        let worker = &self.downstream.worker;
        let mut now = self.now(self.notes.attempts > 0);
        self.relay.meter = Some(choice.state.meter(worker, self.direction));
        self.notes.last_choice = Some(choice.clone());
        self.notes.attempts += 1;
        self.notes.sent_at = None;
        self.relay.clock.attempt_began();
        let fresh = history.attempts.needs_new_connection() || self.relay.caller.is_resend();
        let mut lease = match choice.lease_at_once(worker, request, fresh, now)? {
            Some(lease) => lease,
            None => {
                let lease = Box::pin(self.wait_for_lease(choice, request, fresh, split, &history.passed)).await?;
                now = Instant::now();
                lease
            }
        };
        self.notes.sent_at = Some(now);
        self.relay.liveness = choice.liveness(worker, &lease);
        if choice.peer().may_loop() && !request.is_tcp() && request.fields.known(Known::Hops).is_none() {
            let mut counted = request.clone();
            loops::set_hop_count(&mut counted, 0);
            lease.pipe().send_head(&counted);
        } else {
            lease.pipe().send_head(request);
        }
        let response = self.relay.response_head(lease.pipe()).await.inspect_err(|error| lease.record_fault(error))?;
        lease.record_response();
        Ok((lease, response))
    }

    async fn wait_for_lease(
        &mut self,
        choice: &Choice,
        request: &Head,
        fresh: bool,
        split: &WeightedTarget,
        tried: &TriedEndpoints,
    ) -> Result<Lease, ProxyError> {
        let worker = &self.downstream.worker;
        let permit = self.relay.wait(choice.wait_for_turn(request)).await??;
        let lease = choice.lease(worker, permit, request, fresh);
        if self.direction == Direction::Inbound {
            let as_app_unreachable = |error: ProxyError| match error.reason {
                Reason::ConnectFailed | Reason::ConnectTimeout => Reason::AppUnreachable.because(error.detail),
                _ => error,
            };
            return self.relay.wait(lease).await?.map_err(as_app_unreachable);
        }
        let began = Instant::now();
        let give_up_if_silent = async {
            tokio::time::sleep(SLOW_CONNECT).await;
            let is_silent = choice.peer().suspect_unless_heard(worker, &choice.state.target, began);
            if !is_silent || !worker.upstreams.has_instance(worker, split, Some(tried), Instant::now()) {
                std::future::pending::<()>().await;
            }
            Reason::ConnectTimeout.because(format_args!("{} is not answering", choice.endpoint().address))
        };
        let first = async {
            tokio::select! {
                biased;
                lease = lease => lease,
                error = give_up_if_silent => Err(error),
            }
        };
        self.relay.wait(first).await?
    }

    fn retry_decision(
        &self,
        history: &mut History,
        choice: &Choice,
        request: &Head,
        (route, split): (&Route, &WeightedTarget),
        result: Result<&Head, &ProxyError>,
    ) -> RetryDecision {
        let worker = &self.downstream.worker;
        let is_outbound = self.direction != Direction::Inbound;
        history.record(choice.peer(), result.err().filter(|_| is_outbound), !route.hash_policies.is_empty());
        let context = AttemptContext {
            policy: &route.retry,
            is_idempotent: request.is_idempotent(),
            can_resend: self.relay.can_start_over(),
            is_outbound,
            has_other_instance: result.is_ok()
                || worker.upstreams.has_instance(worker, split, Some(&history.passed), Instant::now()),
        };
        let decision = history.attempts.decide(result, context, worker.random());
        if matches!(decision, RetryDecision::Retry(_)) {
            history.budget = history.budget.take().or_else(|| choice.state.limits.retries.hold(MAX_RETRIES_IN_FLIGHT));
            if history.budget.is_none() {
                return RetryDecision::Stop;
            }
            history.passed.refused.clear();
        }
        decision
    }

    fn outcome_of(&self, result: Result<&Head, &ProxyError>) -> Outcome {
        match result {
            _ if self.direction != Direction::Outbound => Outcome::Neutral,
            Ok(head) => Outcome::of_response(head.status(), relay::grpc_status(&head.fields), || self.timing()),
            Err(error) => Outcome::of_fault(error, self.timing()),
        }
    }

    fn outcome_of_body(&self, finished: &Result<(), ProxyError>) -> Outcome {
        match finished {
            Ok(()) => Outcome::of_response(200, self.relay.grpc_status, || self.timing()),
            Err(error) => Outcome::of_cut_response(error, self.timing()),
        }
    }

    fn timing(&self) -> AttemptTiming {
        let now = Instant::now();
        AttemptTiming {
            total: now - self.started,
            at_instance: self.notes.sent_at.map(|sent_at| now - sent_at),
            waits_for_caller: self.relay.waits_for_caller(),
            unread: self.relay.time_unread(),
        }
    }

    /// Records an attempt's outcome for passive health checking (outlier detection), which may eject the instance.
    fn record_outcome(&self, choice: &Choice, outcome: Outcome) {
        let worker = &self.downstream.worker;
        let health = &choice.peer().health;
        match outcome {
            Outcome::Success => health.record_success(),
            Outcome::Failure
                if health.record_failure(&choice.state.target.ejection, Instant::now(), worker.random()) =>
            {
                choice.state.meter(worker, self.direction).count(MetricEvent::Ejection);
                tracing::warn!("{} of {} keeps failing and is ejected", choice.endpoint().id, **choice.state.target);
            }
            Outcome::Failure | Outcome::Neutral => {}
        }
    }

    async fn respond(
        &mut self,
        request: &Head,
        mut lease: Lease,
        mut response: Head,
        (route, split): (&Route, &WeightedTarget),
        hash: &RequestHash,
    ) -> Result<(), ProxyError> {
        let context = EditContext { caller: self.downstream.remote(), request: &request.fields };
        split.response_edits.apply(&mut response.fields, context);
        route.response_edits.apply(&mut response.fields, context);
        self.filter_response(request, &mut response.fields);
        for cookie in &hash.new_cookies {
            response.fields.append("set-cookie", cookie);
        }
        if self.downstream.is_retiring() {
            self.relay.caller.close_after_response();
        }
        let finished = self.relay.finish(lease.pipe(), &response).await;
        match &finished {
            Ok(()) => lease.release(),
            Err(error) if response.opens_tunnel() => Box::pin(self.relay.pass_on_last_bytes(lease.pipe(), error)).await,
            Err(_) => {}
        }
        finished
    }
}

fn has_outcome_to_come(response: &Head) -> bool {
    !response.is_whole_message() && !response.opens_tunnel()
}

impl History {
    /// Records an attempt at `peer`, which the next should avoid if it can.
    fn record(&mut self, peer: &Rc<Peer>, error: Option<&ProxyError>, is_hashed: bool) {
        // A hashed request has affinity to its instance, and a stale connection is no sign that the instance is bad.
        let keeps_instance = is_hashed && error.is_some_and(|error| error.reason == Reason::StaleConnection);
        if !keeps_instance {
            self.passed.tried.push(Rc::clone(peer));
        }
        let Some(error) = error.filter(|error| Attempts::is_refusal(error)) else { return };
        if error.reason == Reason::ConnectTimeout {
            self.slow = Some(Rc::clone(peer));
        } else if let Some(slow) = self.slow.take() {
            self.passed.refused.retain(|refused| !Rc::ptr_eq(refused, &slow));
        }
        self.passed.refused.push(Rc::clone(peer));
    }
}
