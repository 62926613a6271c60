//! One view as routes, branches, targets and flows, each of which points to the next by position.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::traffic;
use super::views::{View, flow};
use crate::explain::{State, describe, survey};
use crate::proxy::Proxy;
use crate::routing::{Backend, Leg, Route, Target};
use crate::telemetry::{Direction, Flow, History};

const MAX_ROUTES: usize = 50;
const MAX_INSTANCES: usize = 60;

/// The targets and flows that have been pointed to so far.
struct Picture<'a> {
    direction: Direction,
    targets: Vec<(&'a Target, Flow)>,
}

pub fn draw(view: &View, proxy: &Proxy, history: &History, now: Instant) -> Value {
    let (routes, mut picture) = (view.routes, Picture { direction: view.direction, targets: Vec::new() });
    // The last route comes first, so that flows have the order and colours of its splits.
    let last = routes.len().checked_sub(1).map(|last| picture.route(routes, last));
    let earlier = 0..routes.len().min(MAX_ROUTES).saturating_sub(1);
    let drawn: Vec<_> = earlier.map(|index| picture.route(routes, index)).chain(last).collect();

    let mut known = BTreeSet::new();
    let flows: Vec<_> =
        picture.targets.iter().map(|(_, flow)| flow).filter(|flow| known.insert(*flow)).cloned().collect();
    let target = |(target, flow): &(&Target, Flow)| {
        let mut seen = survey(target, &proxy.live.health, now);
        let in_rotation = seen.instances.iter().filter(|instance| instance.state == State::In).count();
        let mut excluded = BTreeMap::<_, usize>::new();
        for instance in seen.instances.extract_if(.., |instance| instance.address.is_none()) {
            *excluded.entry(instance.why).or_default() += 1;
        }
        seen.instances.sort_by_key(|instance| instance.state == State::In);
        seen.instances.truncate(MAX_INSTANCES);
        let flow = flows.iter().position(|known| known == flow);
        json!({"seen": seen, "excluded": excluded, "flow": flow, "in": in_rotation, "of": target.endpoints.len()})
    };
    let flow = |(flow, events): (&Flow, _)| {
        json!({
            "service": flow.service,
            "subset": flow.subset,
            "is_mirror": flow.direction == Direction::Mirror,
            "now": traffic::figures(history, std::slice::from_ref(flow)),
            "curves": traffic::curves(history, flow),
            "events": events,
        })
    };
    json!({
        "id": view.id,
        "name": view.name,
        "direction": view.direction.as_str(),
        "protocol": view.protocol.as_str(),
        "listener": view.listener.map(ToString::to_string),
        "host": view.host,
        "now": traffic::figures(history, &view.flows()),
        "rollouts": view.chain.map_or(&[][..], |chain| &chain.rollouts),
        "routes_left_out": routes.len() - drawn.len(),
        "routes": drawn,
        "targets": picture.targets.iter().map(target).collect::<Value>(),
        "flows": flows.iter().zip(traffic::events(&proxy.telemetry.metrics, &flows)).map(flow).collect::<Value>(),
    })
}

impl<'a> Picture<'a> {
    fn route(&mut self, routes: &'a [Route], index: usize) -> Value {
        let route = &routes[index];
        let mut branches = self.branches(route, 1.);
        for (rule, backend) in route.rule.iter().flat_map(|rule| rule.backends.iter().map(move |it| (rule, it))) {
            branches.extend(self.backend(backend, describe::share(rule, backend) / 100.));
        }
        json!({"index": index, "title": describe::route(routes, index), "notes": describe::actions(route), "branches": branches})
    }

    /// The branches of every route of its chain, each marked with the route that leads to it.
    fn backend(&mut self, backend: &'a Backend, share: f64) -> Vec<Value> {
        let routes = match &backend.chain {
            Ok(chain) => chain.routes(),
            Err(why) => return vec![json!({"kind": "split", "share": share, "target": null, "notes": [why]})],
        };
        let mut all = Vec::new();
        for index in (0..routes.len()).filter(|index| index + 1 < MAX_ROUTES || index + 1 == routes.len()) {
            let when = (routes.len() > 1).then(|| format!("{}, {}", backend.name, describe::route(routes, index)));
            let notes = when.into_iter().chain(describe::filters(&backend.filters));
            let notes: Vec<Value> = notes.chain(describe::actions(&routes[index])).map(Value::from).collect();
            for mut branch in self.branches(&routes[index], share) {
                if let Some(own) = branch["notes"].as_array_mut() {
                    own.splice(..0, notes.iter().cloned());
                }
                all.push(branch);
            }
        }
        all
    }

    fn branches(&mut self, route: &'a Route, share: f64) -> Vec<Value> {
        let mut branches = self.legs(route, share);
        for mirror in &route.mirrors {
            branches.extend(self.leg(&mirror.leg, "mirror", share * mirror.share.0, Direction::Mirror));
        }
        branches
    }

    /// `share` is the part of the requests that reaches this route.
    fn legs(&mut self, route: &'a Route, share: f64) -> Vec<Value> {
        let total = route.legs.iter().map(|leg| f64::from(leg.weight)).sum::<f64>().max(1.);
        let branches = |leg: &'a Leg| self.leg(leg, "split", share * f64::from(leg.weight) / total, self.direction);
        route.legs.iter().flat_map(branches).collect()
    }

    fn leg(&mut self, leg: &'a Leg, kind: &str, share: f64, direction: Direction) -> Vec<Value> {
        let notes = describe::edits(&leg.request_edits, &leg.response_edits);
        let first =
            json!({"kind": kind, "share": share, "target": self.target(&leg.primary, direction), "notes": notes});
        let failover =
            |target| json!({"kind": "failover", "share": 0, "target": self.target(target, direction), "notes": []});
        std::iter::once(first).chain(leg.failover.iter().map(failover)).collect()
    }

    fn target(&mut self, target: &'a Arc<Target>, direction: Direction) -> usize {
        let is_it = |(known, flow): &(&Target, Flow)| {
            known.fingerprint() == target.fingerprint() && flow.direction == direction
        };
        self.targets.iter().position(is_it).unwrap_or_else(|| {
            self.targets.push((target, flow(direction, target)));
            self.targets.len() - 1
        })
    }
}
