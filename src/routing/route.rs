//! A chain: the compiled routes of one service, in order, each with its weighted splits.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashSet, HashSetExt};
use xxhash_rust::xxh64::{Xxh64, xxh64};

use super::index::RouteIndex;
use super::{HashPolicy, HeaderEdits, Matcher, Protocol, RetryPolicy, Rule, Subject, Target};
use crate::message::Head;
use crate::model::Progress;
use crate::model::identity::ServiceName;

/// The compiled routes of one service (Consul's discovery chain). The first route that matches applies.
#[derive(Debug)]
pub struct Chain {
    pub service: ServiceName,
    pub protocol: Protocol,
    /// The rollouts that set the chain's weights, the service's own first.
    pub rollouts: Vec<Arc<Progress>>,
    routes: Vec<Route>,
    index: RouteIndex,
    targets: Vec<Arc<Target>>,
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    pub matcher: Matcher,
    pub legs: Vec<WeightedTarget>,
    /// A Gateway API rule. If it is set, `matcher` is the only other field in use.
    pub rule: Option<Arc<Rule>>,
    /// Requests that carry this value take the same split on every sidecar.
    pub sticky: Option<Subject>,
    /// A split with no usable instance gives its share to the others, and a retry may change split.
    pub redistribute: bool,
    /// Replaces the part of the path that `matcher` matched.
    pub prefix_rewrite: Option<String>,
    pub timeouts: Timeouts,
    pub retry: RetryPolicy,
    /// Applied after the split's, on requests and responses alike.
    pub request_edits: HeaderEdits,
    pub response_edits: HeaderEdits,
    pub hash_policies: Vec<HashPolicy>,
    pub mirrors: Vec<Mirror>,
    pub faults: Vec<InjectedFault>,
}

/// One split of a route: a weight, a primary target and its failover targets.
#[derive(Clone, Debug)]
pub struct WeightedTarget {
    /// Counts against the sum of the route's weights. Consul's are hundredths of a percent.
    pub weight: u32,
    pub primary: Arc<Target>,
    pub failover: Vec<Arc<Target>>,
    pub request_edits: HeaderEdits,
    pub response_edits: HeaderEdits,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    /// From the end of the request to the end of the response, across retries.
    pub request: Option<Duration>,
    /// While no data moves in either direction.
    pub idle: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Mirror {
    pub share: Share,
    pub leg: WeightedTarget,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InjectedFault {
    pub share: Share,
    pub delay: Option<Duration>,
    pub status: Option<u16>,
}

/// A fraction of requests, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share(pub f64);

impl Chain {
    pub fn new(service: ServiceName, protocol: Protocol, routes: Vec<Route>) -> Self {
        routes.iter().for_each(|route| route.matcher.prepare());
        let mut seen = HashSet::new();
        let all_targets = routes.iter().flat_map(Route::targets);
        let targets = all_targets.filter(|target| seen.insert(target.fingerprint())).cloned().collect();
        let index = RouteIndex::new(&routes.iter().map(|route| &route.matcher).collect::<Vec<_>>());
        Self { service, protocol, rollouts: Vec::new(), routes, index, targets }
    }

    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Each distinct target once.
    pub fn targets(&self) -> &[Arc<Target>] {
        &self.targets
    }

    /// The first route that matches, and its position.
    pub fn select(&self, request: &Head) -> Option<(usize, &Route)> {
        let position = self.index.first(request, |position| self.routes[position].matcher.matches(request))?;
        Some((position, &self.routes[position]))
    }
}

impl Route {
    /// Sends everything to one target.
    pub fn to(target: Arc<Target>) -> Self {
        Self { legs: vec![WeightedTarget::to(target)], ..Self::default() }
    }

    pub fn targets(&self) -> impl Iterator<Item = &Arc<Target>> {
        let onward = self.rule.iter().flat_map(|rule| rule.chains()).flat_map(|chain| chain.targets());
        self.legs
            .iter()
            .chain(self.mirrors.iter().map(|mirror| &mirror.leg))
            .flat_map(WeightedTarget::targets)
            .chain(onward)
    }

    /// Draws one of the `eligible` splits in proportion to its weight, and gives its position.
    pub fn pick_split(&self, request: &Head, random: u64, eligible: impl Fn(usize) -> bool) -> Option<usize> {
        let legs = || self.legs.iter().enumerate().filter(|(position, split)| split.weight > 0 && eligible(*position));
        if let Some(user) = self.sticky_hash(request) {
            let ranked = legs().map(|(position, split)| (position, split.rank(user, position, &self.legs)));
            return ranked.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(position, _)| position);
        }
        draw_weighted(legs().map(|(position, split)| (position, split.weight)), random)
    }

    /// `Some` if the request's split does not depend on chance.
    pub fn sticky_hash(&self, request: &Head) -> Option<u64> {
        let value = self.sticky.as_ref()?.read(request)?;
        (!value.is_empty()).then(|| xxh64(&value, 0))
    }

    /// The path that the upstream gets, if the route changes it.
    pub(crate) fn rewritten_path(&self, request: &Head) -> Option<Vec<u8>> {
        let replacement = self.prefix_rewrite.as_ref()?;
        let rest = request.path().get(self.matcher.path.literal().len()..)?;
        let slash = if replacement.starts_with('/') { "" } else { "/" };
        Some([slash.as_bytes(), replacement.as_bytes(), rest].concat())
    }
}

impl WeightedTarget {
    /// A split that sends all of a route's traffic to `primary`.
    pub fn to(primary: Arc<Target>) -> Self {
        let (request_edits, response_edits) = Default::default();
        Self { weight: 10_000, primary, failover: Vec::new(), request_edits, response_edits }
    }

    /// In the order in which they are tried.
    pub fn targets(&self) -> impl Iterator<Item = &Arc<Target>> {
        std::iter::once(&self.primary).chain(&self.failover)
    }

    /// Weighted rendezvous hashing: the lowest rank wins, and a split's rank only falls as its weight rises. It depends
    /// on the split's name, so that reordering the splits moves nobody.
    fn rank(&self, user: u64, position: usize, legs: &[WeightedTarget]) -> f64 {
        let Self { primary, .. } = self;
        let duplicates = legs[..position].iter().filter(|split| split.primary.fingerprint() == primary.fingerprint());
        let mut hasher = Xxh64::new(user.wrapping_add(duplicates.count() as u64));
        for name in [&primary.service.namespace, &primary.service.name, &*primary.subset, &*primary.datacenter] {
            hasher.update(name.as_bytes());
            hasher.update(b"/");
        }
        -unit_interval(hasher.digest()).ln() / f64::from(self.weight)
    }
}

impl Share {
    pub(crate) fn includes(self, random: u64) -> bool {
        unit_interval(random) < self.0
    }
}

/// Picks one of the `(position, weight)` choices at random, in proportion to its weight.
pub(super) fn draw_weighted(mut choices: impl Iterator<Item = (usize, u32)> + Clone, random: u64) -> Option<usize> {
    let total: u64 = choices.clone().map(|(_, weight)| u64::from(weight)).sum();
    let point = ((u128::from(random) * u128::from(total)) >> 64) as u64;
    let mut reached = 0;
    choices.find_map(|(position, weight)| {
        reached += u64::from(weight);
        (point < reached).then_some(position)
    })
}

/// Maps a random number to a value strictly between 0 and 1.
fn unit_interval(random: u64) -> f64 {
    ((random >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}
