//! Which resources a proxy needs, given those that are known so far.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::resource::{Data, Instances, Resource, merge};
use crate::compile::{Compiler, Need, Purpose, Start};
use crate::identity::{DEFAULT_NAMESPACE, ServiceName};
use crate::model::{Kind, ServiceDefaults, SpecOf, UpstreamConfig, or};
use crate::routing::Action;

pub type Known = BTreeMap<Resource, Arc<Data>>;

/// The one service that every catalog has.
const CONSUL: &str = "consul";

#[derive(Default)]
pub struct Wants {
    pub resources: BTreeMap<Resource, Importance>,
    /// `None` until it is known.
    pub datacenter: Option<String>,
    pub default_intention: Option<Action>,
    pub plain: bool,
    /// Whole kinds are read, rather than entry by entry.
    in_bulk: bool,
}

/// What must wait for as long as a resource has never been read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Importance {
    Nothing,
    /// The chains that use this entry.
    Chains(Kind, ServiceName),
    Everything,
}

impl Wants {
    pub fn of(purpose: &Purpose, known: &Known, compiler: &mut Compiler) -> Self {
        let mut wants = Self::default();
        let starts = match purpose {
            Purpose::Sidecar { id } => wants.sidecar(id, known),
            Purpose::Local { service, .. } => wants.named(service.as_ref().map(std::slice::from_ref), true, known),
            Purpose::Inspect { services, caller, plain } => {
                caller.iter().for_each(|caller| wants.entry(Kind::ServiceDefaults, caller, Importance::Everything));
                wants.named(Some(services), *plain, known)
            }
        };
        let snapshot = merge(known.values().map(|data| &**data));
        for need in compiler.needs(&snapshot, &starts.unwrap_or_default()) {
            match need {
                Need::Entry(kind, name) => wants.entry(kind, &name, Importance::Chains(kind, name.clone())),
                Need::Instances { service, datacenter, is_primary, has_failover } => {
                    // A datacenter that does not answer is what failover is for.
                    let is_spared = !is_primary || has_failover && wants.datacenter.as_ref() != Some(&datacenter);
                    let chains = Importance::Chains(Kind::ServiceResolver, service.clone());
                    if let Some(resource) = wants.instances_of(&service, &datacenter) {
                        wants.add(resource, if is_spared { Importance::Nothing } else { chains });
                    }
                }
            }
        }
        wants
    }

    /// `None` for peers, partitions and namespaces, which are out of reach.
    pub fn instances_of(&self, service: &ServiceName, datacenter: &str) -> Option<Resource> {
        let remote = (self.datacenter.as_deref()? != datacenter).then(|| datacenter.into());
        let instances = Instances { service: service.name.clone(), remote, plain: self.plain };
        (!datacenter.contains(':') && &*service.namespace == DEFAULT_NAMESPACE)
            .then_some(Resource::Instances(instances))
    }

    fn sidecar(&mut self, id: &str, known: &Known) -> Option<Vec<Start>> {
        let own = self.essential(Resource::Registration(id.into()), known)?.snapshot()?.instances.first()?;
        let service = own.service_name();
        self.essential(Resource::Roots, known);
        if let Some(Data::Intentions { default, .. }) =
            self.essential(Resource::Intentions(service.name.clone()), known)
        {
            self.default_intention = Some(*default);
        }
        for kind in [Kind::ProxyDefaults, Kind::Mesh] {
            self.entry(kind, &kind.fixed_name()?.into(), Importance::Everything);
        }
        let defaults = self.essential(Resource::Entry(Kind::ServiceDefaults, service.name.clone()), known);
        let Data::Leaf { datacenter, .. } = self.essential(Resource::Leaf(service.name), known)? else { return None };
        self.datacenter = Some(datacenter.clone());
        let defaults = defaults?.snapshot()?.entries.first().and_then(|entry| ServiceDefaults::of(entry));
        let upstreams = own.service.proxy.iter().flat_map(|proxy| &proxy.upstreams).filter(|upstream| {
            let is_bound = upstream.local_bind_port != 0 || !upstream.local_bind_socket_path.is_empty();
            is_bound && upstream.destination_type != "prepared_query" && upstream.destination_peer.is_empty()
        });
        let start = |upstream: &crate::model::Upstream| {
            let central = defaults.into_iter().flat_map(|defaults| {
                let overrides = defaults.upstream_config.overrides.iter();
                let own = overrides.filter(|it| it.name == upstream.destination_name && it.peer.is_empty());
                [&defaults.upstream_config.defaults].into_iter().chain(own)
            });
            let mut config = UpstreamConfig::default();
            central.chain([&*upstream.config]).for_each(|layer| config.overlay(layer));
            Start {
                service: ServiceName::new(
                    or(&upstream.destination_namespace, DEFAULT_NAMESPACE),
                    &upstream.destination_name,
                ),
                datacenter: or(&upstream.datacenter, datacenter).into(),
                as_tcp: config.protocol.eq_ignore_ascii_case("tcp"),
            }
        };
        Some(upstreams.map(start).collect())
    }

    /// `None` is every service.
    fn named(&mut self, services: Option<&[ServiceName]>, plain: bool, known: &Known) -> Option<Vec<Start>> {
        (self.plain, self.in_bulk) = (plain, services.is_none());
        let any = services.and_then(<[_]>::first).map_or(CONSUL.into(), |service| service.name.clone());
        let Data::Datacenter(datacenter) = self.essential(Resource::Datacenter(any), known)? else { return None };
        self.datacenter = Some(datacenter.clone());
        let services = match services {
            Some(services) => services.to_vec(),
            None => self.every_service(known)?,
        };
        let start = |service| Start { service, datacenter: datacenter.clone(), as_tcp: false };
        Some(services.into_iter().map(start).collect())
    }

    fn every_service(&mut self, known: &Known) -> Option<Vec<ServiceName>> {
        let kinds = Kind::ALL.iter().filter(|kind| !matches!(kind, Kind::Mesh | Kind::ServiceIntentions));
        let lists = kinds.filter_map(|kind| self.essential(Resource::Entries(kind.native_name()), known));
        let mut services = crate::compile::services(&merge(lists));
        let Data::Names(names) = self.essential(Resource::ServiceNames, known)? else { return None };
        let applications = names.iter().filter(|name| &***name != CONSUL && !name.ends_with("-sidecar-proxy"));
        services.extend(applications.map(|name| ServiceName::new(DEFAULT_NAMESPACE, name)));
        Some(services.into_iter().collect())
    }

    fn essential<'a>(&mut self, resource: Resource, known: &'a Known) -> Option<&'a Data> {
        let data = known.get(&resource).map(|data| &**data);
        self.add(resource, Importance::Everything);
        data
    }

    fn entry(&mut self, kind: Kind, name: &ServiceName, importance: Importance) {
        if !self.in_bulk && &*name.namespace == DEFAULT_NAMESPACE {
            self.add(Resource::Entry(kind, name.name.clone()), importance);
        }
    }

    fn add(&mut self, resource: Resource, importance: Importance) {
        let slot = self.resources.entry(resource).or_insert(Importance::Nothing);
        *slot = importance.max(slot.clone());
    }
}
