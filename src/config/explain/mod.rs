//! Why a request goes where it goes. The answer comes from the code that routes real requests.

pub(crate) mod describe;
mod explanation;
mod question;
mod rule;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

pub use explanation::*;
pub use question::{Question, Unanswerable};

use crate::message::{Head, ProxyError};
use crate::model::identity::ServiceName;
use crate::routing::{
    Access, Action, Chain, Edge, EditContext, EndpointState, HealthRegistry, Protocol, Route, Subject, Table, Target,
    WeightedTarget,
};
use question::EntryPoint;

pub fn explain(
    table: &Table,
    health: &HealthRegistry,
    now: Instant,
    question: &Question,
) -> Result<Explanation, Unanswerable> {
    if let Some((request, edge)) = question.at_edge(table)? {
        return Ok(at_edge(table, health, now, request, edge));
    }
    let (request, entrance) = question.locate(table)?;
    let is_inbound = matches!(entrance, EntryPoint::Inbound(_));
    let caller = question.caller.as_ref().or(table.caller.as_ref().filter(|_| !is_inbound));
    Ok(ExplainContext { table, health, now, request: &request, caller, entrance }.answer())
}

/// Explains a request at a gateway, assuming that the TLS SNI equals the request's host.
fn at_edge(table: &Table, health: &HealthRegistry, now: Instant, mut request: Head, edge: &Edge) -> Explanation {
    let server_name = describe::text(request.domain());
    let received = edge.receive(&mut request, Some(&server_name));
    let refused = |error: ProxyError| Some(format!("{} {error}", error.status));
    let nowhere = Chain::new(table.caller.clone().unwrap_or_else(|| "".into()), Protocol::Http, Vec::new());
    let (virtual_host, refusal) = match received {
        Ok(Some(virtual_host)) => {
            let rule = virtual_host.chain.select(&request).and_then(|(_, route)| route.rule.as_ref());
            let checked =
                rule.filter(|_| !edge.normalization.keep_path).map(|rule| virtual_host.chain.confirm(&request, rule));
            (Some(virtual_host), checked.and_then(Result::err).and_then(refused))
        }
        Ok(None) => (None, Some(format!("307 to {}", describe::text(request.target())))),
        Err(error) => (None, refused(error)),
    };
    let chain = virtual_host.filter(|_| refusal.is_none()).map_or(&nowhere, |virtual_host| &virtual_host.chain);
    let caller = table.caller.as_ref();
    let entrance = EntryPoint::Chain(chain);
    let answer = ExplainContext { table, health, now, request: &request, caller, entrance }.answer();
    Explanation {
        caller: None,
        listener: virtual_host.map(|virtual_host| describe::virtual_host(edge, virtual_host)),
        refusal,
        ..answer
    }
}

/// Describes a target, with the current rotation state of each instance of its service.
pub fn survey(target: &Target, health: &HealthRegistry, now: Instant) -> TriedTarget {
    let endpoint_states = health.endpoint_states(target, now);
    let selected = target.endpoints.iter().zip(endpoint_states).map(|(endpoint, endpoint_state)| {
        let (state, why) = match endpoint_state {
            EndpointState::In { weight } => (RotationState::In, format!("weight {weight}")),
            EndpointState::LastResort { why, .. } => (RotationState::LastResort, why),
            EndpointState::Out { why } => (RotationState::Out, why.into()),
        };
        SeenInstance { id: endpoint.id.to_string(), address: Some(endpoint.address.to_string()), state, why }
    });
    let excluded = target.excluded.iter().map(|instance| SeenInstance {
        id: instance.id.to_string(),
        address: None,
        state: RotationState::Out,
        why: instance.why.into(),
    });
    TriedTarget {
        service: target.service.clone(),
        subset: target.subset.clone(),
        datacenter: target.datacenter.clone(),
        filter: target.filter.clone(),
        only_passing: target.only_passing,
        balancing: describe::balancing(target.balancing).into(),
        serving: false,
        instances: selected.chain(excluded).collect(),
    }
}

#[derive(Clone, Copy)]
struct ExplainContext<'a> {
    table: &'a Table,
    health: &'a HealthRegistry,
    now: Instant,
    request: &'a Head,
    caller: Option<&'a ServiceName>,
    entrance: EntryPoint<'a>,
}

impl ExplainContext<'_> {
    fn answer(&self) -> Explanation {
        let request = self.request;
        let (service, routes, selected) = match self.entrance {
            EntryPoint::Chain(chain) => (&chain.service, chain.routes(), chain.select(request)),
            EntryPoint::Inbound(own) => (&own.name, std::slice::from_ref(&own.route), Some((0, &own.route))),
        };
        let earlier = &routes[..selected.map_or(routes.len(), |(index, _)| index)];
        // A gateway may have thousands of routes for other hosts. List a few of them only if this host has no route.
        let is_for_host = |route: &Route| {
            route.matcher.conditions.iter().all(|it| it.subject != Subject::Hostname || it.holds(request))
        };
        let has_own = routes.iter().any(is_for_host);
        let shown = earlier
            .iter()
            .enumerate()
            .filter(|(index, route)| is_for_host(route) || (!has_own && *index < MAX_OTHER_HOST_ROUTES));
        let missed = shown.filter_map(|(index, route)| {
            let why = describe::miss(&route.matcher, route.matcher.miss(request)?, request);
            Some(MissedRoute { index, conditions: describe::matcher(&route.matcher), why })
        });
        Explanation {
            version: self.table.version.clone(),
            request: format!("{} {}", describe::text(request.method()), describe::text(request.target())),
            caller: self.caller.cloned(),
            service: service.clone(),
            protocol: self.protocol().as_str().into(),
            missed: missed.collect(),
            route: selected.map(|(index, route)| self.route(index, route)),
            listener: None,
            refusal: None,
        }
    }

    fn protocol(&self) -> Protocol {
        match self.entrance {
            EntryPoint::Chain(chain) => chain.protocol,
            EntryPoint::Inbound(own) => own.protocol,
        }
    }

    fn route(&self, index: usize, route: &Route) -> TakenRoute {
        let mut splits: Vec<TakenSplit> = route.legs.iter().map(|weighted| self.split(route, weighted)).collect();
        let has = |state| -> Vec<bool> { splits.iter().map(|split| split.weight > 0.0 && split.has(state)).collect() };
        let mut usable =
            [has(RotationState::In), has(RotationState::LastResort)].into_iter().filter(|_| route.redistribute);
        let eligible = usable.find(|legs| legs.contains(&true)).unwrap_or_else(|| vec![true; splits.len()]);
        let pinned = route
            .sticky_hash(self.request)
            .and_then(|_| route.pick_split(self.request, 0, |position| eligible[position]));
        let counts = |position: usize| pinned.map_or(eligible[position], |pinned| pinned == position);
        let total: f64 =
            splits.iter().enumerate().filter(|(position, _)| counts(*position)).map(|(_, split)| split.weight).sum();
        for (_, split) in splits.iter_mut().enumerate().filter(|(position, _)| counts(*position) && total > 0.0) {
            split.chance = (split.weight / total * 10_000.0).round() / 100.0;
        }
        TakenRoute {
            index,
            conditions: describe::matcher(&route.matcher),
            rewritten_path: route.rewritten_path(self.request).as_deref().map(describe::text),
            actions: describe::actions(route),
            pinned: pinned.is_some(),
            splits,
            rule: route.rule.as_ref().map(|rule| self.rule(rule)),
        }
    }

    fn split(&self, route: &Route, weighted: &WeightedTarget) -> TakenSplit {
        let mut targets: Vec<TriedTarget> =
            weighted.targets().map(|target| survey(target, self.health, self.now)).collect();
        let first_with = |state| targets.iter().position(|target| target.has(state));
        let serving = first_with(RotationState::In).or_else(|| first_with(RotationState::LastResort));
        if let Some(serving) = serving {
            targets[serving].serving = true;
        }
        let callee = &targets[serving.unwrap_or(0)].service;
        TakenSplit {
            weight: f64::from(weighted.weight) / 100.0,
            chance: 0.0,
            actions: describe::edits(&weighted.request_edits, &weighted.response_edits),
            intention: self
                .access(callee)
                .filter(|_| weighted.primary.mesh || matches!(self.entrance, EntryPoint::Inbound(_)))
                .and_then(|access| self.intention(access, route, weighted)),
            only_callee_knows: weighted.primary.mesh && self.access(callee).is_none(),
            targets,
        }
    }

    fn access(&self, callee: &ServiceName) -> Option<&Access> {
        match self.entrance {
            EntryPoint::Inbound(own) => Some(&own.access),
            EntryPoint::Chain(_) => self.table.callee_access.get(callee).map(|access| &**access),
        }
    }

    /// Evaluates the callee's intentions on the request as it would arrive: rewritten, edited and normalised.
    fn intention(&self, access: &Access, route: &Route, weighted: &WeightedTarget) -> Option<AccessDecision> {
        let decided =
            |action, intention, why: String| Some(AccessDecision { allowed: action == Action::Allow, intention, why });
        let caller = match (self.caller, &access.closed) {
            (_, Some(why)) => return decided(Action::Deny, None, why.clone()),
            (None, _) if access.intentions.is_empty() && access.also_required.is_empty() => {
                return decided(access.default, None, DEFAULT_DECIDES.into());
            }
            (caller, _) => caller?,
        };
        let mut arriving = self.request.clone();
        if let Some(path) = route.rewritten_path(self.request) {
            arriving.set_path(&path);
        }
        let context = EditContext { caller: SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), request: &self.request.fields };
        weighted.request_edits.apply(&mut arriving.fields, context);
        route.request_edits.apply(&mut arriving.fields, context);
        // The Mesh entry is global, so the callee normalises requests as this proxy does.
        let normalization = self.table.local_services().next().map(|own| own.normalization).unwrap_or_default();
        if let Err(error) = normalization.apply(&mut arriving) {
            return decided(Action::Deny, None, error.to_string());
        }
        let decision = access.decide(caller, self.protocol().is_http().then_some(&arriving));
        let why = match (decision.intention, decision.permission) {
            _ if decision.ambiguous_path => "the application could read the path as one that is denied".into(),
            (None, _) => DEFAULT_DECIDES.into(),
            (Some(intention), Some(at)) => {
                format!("permissions[{at}] matches: {}", describe::matcher(&intention.permissions[at].matcher))
            }
            (Some(intention), None) if intention.action.is_some() => "it is the most specific intention".into(),
            (Some(_), None) if !self.protocol().is_http() => "permissions cannot admit a TCP connection".into(),
            (Some(_), None) => "no permission matches, so the default decides".into(),
        };
        let why = match decision.intention {
            Some(intention) => format!("{why}; for the caller {caller}, in {}", intention.entry),
            None => format!("{why}; the caller is {caller}"),
        };
        decided(decision.action, decision.intention.map(|intention| intention.label.clone()), why)
    }
}

const MAX_OTHER_HOST_ROUTES: usize = 20;
const DEFAULT_DECIDES: &str = "no intention names the caller, so the default decides";
