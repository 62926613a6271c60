//! `pointsman chain`.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::output::{self, DOUBTFUL, FAINT, Format, PLAIN, STRONG, Tree, count, paint};
use super::{Source, warn_if_unknown};
use crate::compile::{self, Compiler, Options, Purpose};
use crate::explain::describe;
use crate::identity::ServiceName;
use crate::model::{HttpMatch, ServiceRouter, Snapshot, SpecOf};
use crate::routing::{Balancing, Chain, Leg, Route, Target};

/// Draw the compiled chain of a service, with effective weights
#[derive(clap::Args)]
#[command(override_usage = "pointsman chain [OPTIONS] <SERVICE> <--config <PATH>...|--consul <ADDR>>")]
#[command(after_help = "Examples:
  pointsman chain my-app --config config/canary
  pointsman chain my-app --config config/canary --json")]
pub struct Command {
    /// NAME or NAMESPACE/NAME
    service: Option<String>,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub fn run(mut self) -> anyhow::Result<ExitCode> {
        let service: ServiceName = self.source.operand(self.service, "SERVICE").into();
        let snapshot = self.source.load(Some(&service))?;
        // The whole set counts, as it does when Consul is given it, but only this chain's warnings are of interest.
        let mut diagnostics = compile::check(&snapshot, &self.source.datacenter);
        diagnostics.retain(|problem| problem.is_error() || problem.service.as_ref() == Some(&service));
        diagnostics.extend(warn_if_unknown(&snapshot, &service).filter(|_| diagnostics.is_empty()));
        if output::report(&diagnostics)? {
            return Ok(ExitCode::FAILURE);
        }
        let purpose = Purpose::Inspect { services: vec![service.clone()], caller: None, plain: false };
        let options = Options { datacenter: self.source.datacenter, ..Options::new(purpose) };
        let table = Compiler::new(options).compile(&snapshot).table.unwrap_or_default();
        let chain = &table.chains[&service];
        if self.format.json {
            output::print_json(&as_json(chain, &snapshot))?;
        } else {
            as_tree(chain, !snapshot.instances.is_empty()).print()?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn as_json(chain: &Chain, snapshot: &Snapshot) -> Value {
    let own = snapshot.entries.iter().filter(|entry| entry.name == chain.service);
    let written = own.filter_map(|entry| ServiceRouter::of(entry)).flat_map(|router| &router.routes);
    let catch_all = HttpMatch { path_prefix: "/".into(), ..HttpMatch::default() };
    let matches = written.map(|route| &route.r#match.http).chain([&catch_all]);
    let route = |(route, http): (&Route, &HttpMatch)| {
        let http = HttpMatch { methods: route.matcher.methods.clone(), ..http.clone() };
        json!({"match": http, "targets": route.legs.iter().map(leg_as_json).collect::<Value>()})
    };
    json!({"protocol": chain.protocol.as_str(), "routes": chain.routes().iter().zip(matches).map(route).collect::<Value>()})
}

fn leg_as_json(leg: &Leg) -> Value {
    let place = |target: &Target| {
        json!({
            "service": target.service,
            "subset": target.subset,
            "datacenter": target.datacenter,
            "filter": target.filter,
            "only_passing": target.only_passing,
        })
    };
    let mut json = place(&leg.primary);
    json["weight"] = leg.weight.into();
    json["connect_timeout_ms"] = json!(leg.primary.connect_timeout.as_millis());
    json["failover"] = leg.failover.iter().map(|target| place(target)).collect();
    json
}

fn as_tree(chain: &Chain, with_instances: bool) -> Tree {
    let route = |(index, route): (usize, &Route)| {
        let title = describe::route(chain.routes(), index);
        let legs = route.legs.iter().map(|leg| leg_as_tree(leg, with_instances));
        Tree::new(paint(STRONG, title), describe::actions(route).into_iter().map(Tree::note).chain(legs))
    };
    let title = format!("{} ({})", paint(STRONG, &chain.service), chain.protocol.as_str());
    Tree::new(title, chain.routes().iter().enumerate().map(route))
}

fn leg_as_tree(leg: &Leg, with_instances: bool) -> Tree {
    let line = |target: &Target| {
        let mut parts = vec![paint(PLAIN, &**target)];
        parts.extend((!target.filter.is_empty()).then(|| paint(FAINT, format!("where {}", target.filter))));
        parts.extend(target.only_passing.then(|| paint(FAINT, "only passing")));
        let style = if target.endpoints.is_empty() { DOUBTFUL } else { FAINT };
        parts.extend(
            with_instances
                .then(|| paint(style, format!("({})", count(target.endpoints.len(), "instance", "instances")))),
        );
        parts.join("  ")
    };
    let Leg { primary, request_edits, response_edits, .. } = leg;
    let mut notes = describe::edits(request_edits, response_edits);
    notes.extend((primary.balancing != Balancing::default()).then(|| describe::balancing(primary.balancing).into()));
    let failover = leg.failover.iter().map(|target| Tree::leaf(format!("failover to {}", line(target))));
    let weight = paint(STRONG, format!("{}%", f64::from(leg.weight) / 100.0));
    Tree::new(format!("{weight} {}", line(primary)), notes.into_iter().map(Tree::note).chain(failover))
}
