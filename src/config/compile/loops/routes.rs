//! Finds the targets that a chain sends unmodified requests to. A modified request may match another route when it
//! returns, so it proves no loop.

use crate::config::compile::check::covers;
use crate::routing::{Chain, Filter, Matcher, Route, Target};

/// Whether some request reaches a wanted target unchanged.
pub(crate) fn leads_to(chain: &Chain, is_wanted: impl Fn(&Target) -> bool) -> bool {
    let routes = chain.routes();
    let is_shadowed = |index: usize| routes[..index].iter().any(|route| covers(&route.matcher, &routes[index].matcher));
    (0..routes.len()).any(|index| targets(&routes[index]).into_iter().any(&is_wanted) && !is_shadowed(index))
}

/// The targets that a request reaches unchanged when only a catch-all matches it.
pub(crate) fn default_targets(chain: &Chain) -> Vec<&Target> {
    let any_request = Matcher::default();
    chain.routes().iter().find(|route| covers(&route.matcher, &any_request)).map(targets).unwrap_or_default()
}

fn targets(route: &Route) -> Vec<&Target> {
    if let Some(rule) = &route.rule {
        let keeps_request = |filters: &[Filter]| {
            filters.iter().all(|filter| matches!(filter, Filter::ResponseHeaders(_) | Filter::Cors(_)))
        };
        let used = rule.backends.iter().filter(|backend| backend.weight > 0);
        let unchanged = used.filter(|backend| keeps_request(&rule.filters) && keeps_request(&backend.filters));
        return unchanged.flat_map(|backend| &backend.chain).flat_map(|chain| default_targets(chain)).collect();
    }
    let answers_itself = route.faults.iter().any(|fault| fault.status.is_some() && fault.share.0 >= 1.0);
    if answers_itself || route.prefix_rewrite.is_some() || !route.request_edits.is_empty() {
        return Vec::new();
    }
    route
        .legs
        .iter()
        .filter(|split| split.weight > 0 && split.request_edits.is_empty())
        .map(|split| &*split.primary)
        .collect()
}
