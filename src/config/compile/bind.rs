//! Binds a plan to the current instances, producing a chain that can route requests.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;

use super::catalog::Catalog;
use super::lower::{Report, header_edits, protocol};
use super::plan::{Plan, PlannedTarget, Resolved, TargetId};
use crate::model::address::Address;
use crate::model::{self, CheckDefinition, Instance, UpstreamConfig, or};
use crate::routing::*;

const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// One caller's settings for connecting to an upstream service.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Dialing {
    pub config: UpstreamConfig,
    /// Connects in plain text to the instances' application ports, bypassing their sidecars.
    pub plain: bool,
    /// The listener speaks HTTP even to a service with no protocol.
    pub at_least_http: bool,
}

impl Dialing {
    pub fn protocol(&self) -> Option<Protocol> {
        protocol(&self.config.protocol, &mut Report::default())
    }

    pub(crate) fn protocol_over(&self, planned: Protocol) -> Protocol {
        let protocol = self.protocol().unwrap_or(planned);
        if self.at_least_http && !protocol.is_http() { Protocol::Http } else { protocol }
    }
}

/// Builds the chain for `plan`. `datacenter` is the default for instances that name none. Instances at `own_addresses`
/// are excluded.
pub fn bind(
    plan: &Plan,
    dialing: &Dialing,
    catalog: &Catalog,
    datacenter: &str,
    own_addresses: &BTreeSet<Address>,
) -> Chain {
    let protocol = dialing.protocol_over(plan.protocol);
    let mut binder = Binder { dialing, catalog, datacenter, own_addresses, protocol, targets: HashMap::default() };
    let mut routes = plan.lowered.routes.clone();
    for (route, splits) in routes.iter_mut().zip(&plan.splits) {
        route.legs = splits.legs.iter().map(|planned| binder.weighted_target(planned)).collect();
        route.sticky.clone_from(&splits.split_policy.sticky);
        route.redistribute = splits.split_policy.redistribute;
        route.timeouts.request = route.timeouts.request.or(plan.request_timeout);
        let mut resolvers = splits.legs.iter().filter_map(|planned| planned.primary.resolver.as_ref());
        if let Some(resolver) = resolvers.find(|resolver| resolver.load_balancer.is_hash_based()) {
            route.hash_policies.clone_from(&resolver.lowered.hash_policies);
        }
    }
    for (rule, planned) in plan.lowered.mirrors.iter().zip(&plan.mirrors) {
        let mirror = Mirror { share: rule.share, leg: binder.weighted_target(planned) };
        routes[rule.routes.clone()].iter_mut().for_each(|route| route.mirrors.push(mirror.clone()));
    }
    let mut chain = Chain::new(plan.service.clone(), protocol, routes);
    for rollout in plan.splits.iter().rev().filter_map(|splits| splits.split_policy.rollout.as_ref()) {
        if !chain.rollouts.contains(rollout) {
            chain.rollouts.push(rollout.clone());
        }
    }
    chain
}

/// The state of one [`bind`] call. Caches targets, so that routes to the same destination share one.
struct Binder<'a> {
    dialing: &'a Dialing,
    catalog: &'a Catalog,
    datacenter: &'a str,
    own_addresses: &'a BTreeSet<Address>,
    protocol: Protocol,
    targets: HashMap<(TargetId, Duration, Balancing), Arc<Target>>,
}

impl Binder<'_> {
    fn weighted_target(&mut self, planned: &PlannedTarget) -> WeightedTarget {
        let edits = |modifiers| header_edits(modifiers, &mut Report::default());
        WeightedTarget {
            weight: planned.weight,
            primary: self.target(&planned.primary, &planned.primary),
            failover: planned.failover.iter().map(|target| self.target(target, &planned.primary)).collect(),
            request_edits: edits(&planned.request_headers),
            response_edits: edits(&planned.response_headers),
        }
    }

    /// A failover target takes the connect timeout and the balancing of its primary.
    fn target(&mut self, resolved: &Resolved, primary: &Resolved) -> Arc<Target> {
        let config = &self.dialing.config;
        let connect_timeout = match config.connect_timeout_ms {
            0 => primary.connect_timeout(),
            milliseconds => Duration::from_millis(milliseconds.into()),
        };
        let balancing = primary.resolver.as_ref().map(|resolver| resolver.lowered.balancing).unwrap_or_default();
        let key = (resolved.place.clone(), connect_timeout, balancing);
        if let Some(known) = self.targets.get(&key) {
            return known.clone();
        }
        let TargetId { service, subset, datacenter } = resolved.place.clone();
        let model::Subset { filter, only_passing } = resolved.subset().cloned().unwrap_or_default();
        let model::UpstreamLimits { max_connections, max_pending_requests, max_concurrent_requests } =
            config.limits.clone().unwrap_or_default();
        let (endpoints, excluded) = self.endpoints(resolved);
        let spec = TargetSpec {
            service,
            subset,
            datacenter,
            filter,
            only_passing,
            protocol: self.protocol,
            mesh: !self.dialing.plain,
            is_own_application: false,
            external_sni: resolved.external_sni.clone(),
            connect_timeout,
            balancing,
            limits: Limits { max_connections, max_pending_requests, max_concurrent_requests },
            ejection: config.passive_health_check.as_ref().map(ejection).unwrap_or_default(),
            endpoints,
            excluded,
        };
        self.targets.entry(key).or_insert(spec.build()).clone()
    }

    fn endpoints(&self, Resolved { place: target_id, resolver, .. }: &Resolved) -> (Vec<Endpoint>, Vec<Excluded>) {
        let filter = resolver.as_ref().and_then(|resolver| resolver.lowered.filters.get(&target_id.subset));
        let (mut endpoints, mut excluded) = (Vec::new(), Vec::new());
        for instance in self.catalog.members(&target_id.service) {
            let outcome = match filter {
                _ if instance.datacenter(self.datacenter) != target_id.datacenter => Err("it is in another datacenter"),
                Some(filter) if !filter.matches(instance) => Err("the filter does not select it"),
                _ => self.address(instance),
            };
            match outcome {
                Ok(address) => endpoints.push(endpoint(instance, address, self.dialing.plain)),
                Err(why) => excluded.push(Excluded { id: instance.service.id.as_str().into(), why }),
            }
        }
        (endpoints, excluded)
    }

    fn address(&self, instance: &Instance) -> Result<Address, &'static str> {
        let address = dialled_address(instance, self.dialing.plain)?;
        if self.own_addresses.contains(&address) { Err("it is at this proxy's own address") } else { Ok(address) }
    }
}

/// The address that callers dial to reach the instance, or the reason why there is none.
pub(crate) fn dialled_address(instance: &Instance, plain: bool) -> Result<Address, &'static str> {
    let socket = &instance.service.socket_path;
    match if plain { Some(instance.application_address()) } else { instance.mesh_address() } {
        None => Err("it has no sidecar"),
        Some(_) if plain && !socket.is_empty() => Ok(unix(socket)),
        Some((_, 0)) => Err("it has no port"),
        Some((host, port)) => Ok(Address::new(host, port)),
    }
}

pub fn unix(path: &str) -> Address {
    Address::Unix(std::path::Path::new(path).into())
}

fn endpoint(instance: &Instance, address: Address, with_checks: bool) -> Endpoint {
    Endpoint {
        status: match instance.status() {
            model::Status::Passing => Status::Passing,
            model::Status::Warning => Status::Warning,
            model::Status::Critical => Status::Critical,
        },
        app_port: instance.service.ports.first().map_or(0, |own| own.port),
        passing_weight: instance.service.passing_weight(),
        warning_weight: instance.service.warning_weight(),
        // Use only the application's own checks: a sidecar's checks say nothing about an application that is dialled
        // directly.
        checks: instance.service.check_definitions().filter(|_| with_checks).filter_map(check).collect(),
        ..Endpoint::new(&instance.service.id, address)
    }
}

/// Converts a health check definition. `None` unless it is an HTTP, TCP or gRPC check with a positive interval.
pub fn check(check: &CheckDefinition) -> Option<Check> {
    let tls_server_name = Some(check.tls_server_name.clone()).filter(|name| !name.is_empty());
    let tls_skip_verify = check.tls_skip_verify;
    let kind = check.types().next()?;
    let headers =
        check.header.iter().flat_map(|(name, values)| values.iter().map(|value| (name.clone(), value.clone())));
    let probe = match kind {
        "http" => Probe::Http {
            url: check.http.clone(),
            method: or(&check.method, "GET").to_ascii_uppercase(),
            headers: headers.collect(),
            body: check.body.clone(),
            follow_redirects: !check.disable_redirects,
            tls_skip_verify,
            tls_server_name,
        },
        "tcp" => Probe::Tcp { address: check.tcp.clone() },
        "grpc" => {
            Probe::Grpc { address: check.grpc.clone(), tls: check.grpc_use_tls, tls_skip_verify, tls_server_name }
        }
        _ => return None,
    };
    Some(Check {
        name: or(&check.name, or(&check.id, kind)).into(),
        probe,
        interval: check.interval.positive()?,
        timeout: check.timeout.positive().unwrap_or(DEFAULT_CHECK_TIMEOUT),
        success_before_passing: check.success_before_passing,
        failures_before_warning: match check.failures_before_warning {
            0 => check.failures_before_critical,
            failures => failures,
        },
        failures_before_critical: check.failures_before_critical,
    })
}

fn ejection(check: &model::PassiveHealthCheck) -> Ejection {
    let default = Ejection::default();
    Ejection {
        max_failures: if check.max_failures == 0 { default.max_failures } else { check.max_failures },
        base_time: check.base_ejection_time.positive().unwrap_or(default.base_time),
        interval: check.interval.positive().unwrap_or(default.interval),
        enforcing_percent: check.enforcing_consecutive_5xx.unwrap_or(default.enforcing_percent),
        max_percent: check.max_ejection_percent.unwrap_or(default.max_percent),
    }
}
