//! All that one replica knows, and the way from a change in the cluster to the proxies that it concerns.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::api::last_good;
use super::api::watch::Watched;
use super::chains::Chains;
use super::cluster::{Cluster, Pod, Service, Slice, parsed};
use super::entries::Entries;
use super::gateways::Gateways;
use super::hub::Hub;
use super::inject::items;
use super::render::World;
use super::{Name, Settings};
use crate::capture::annotations::Annotations;
use crate::identity::ServiceName;
use crate::model::Kind;
use crate::model::gateway::ResourceKind;

/// Something that a document was made from, and that can change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fact {
    Pod(Name),
    /// A Kubernetes Service, or its name in the mesh.
    Service(Name),
    /// The Services and pods behind a name of the mesh.
    Members(ServiceName),
    Address(IpAddr),
    Ranges,
    Entry(Kind, ServiceName),
    Chain(ServiceName),
    /// Any Gateway API object, or anything that one may refer to.
    Routes,
    /// Whether a Service is the parent of a route.
    Routed(Name),
}

pub type Facts = HashSet<Fact>;

pub struct State {
    settings: Arc<Settings>,
    pub cluster: Cluster,
    pub entries: Entries,
    pub chains: Chains,
    pub gateways: Gateways,
    pub hub: Hub,
    /// For the namespaces that have a label about it, whether their pods' traffic is captured.
    pub captures: HashMap<Arc<str>, bool>,
    /// The service that each stored chain belongs to.
    stored: HashMap<Name, ServiceName>,
}

impl State {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (cluster, chains) = (Cluster::new(settings.clone()), Chains::new(&settings.datacenter));
        let (entries, hub, captures, stored) = Default::default();
        Self { settings, cluster, entries, chains, gateways: Gateways::default(), hub, captures, stored }
    }

    /// Takes in an object, or with `None` its deletion. Proxies hear of it after `publish`.
    pub fn observe(&mut self, watched: Watched, name: Name, object: Option<&DynamicObject>) {
        let ranges = |field: &str| object.map(|it| parsed(items(&it.data["spec"][field]))).unwrap_or_default();
        match watched {
            Watched::Service => self.gateways.set(ResourceKind::Service, &name, object),
            Watched::Namespace => self.gateways.set(ResourceKind::Namespace, &name, object),
            _ => {}
        }
        match watched {
            Watched::Resource(kind) => self.gateways.set(kind, &name, object),
            Watched::GatewayDeployment => self.gateways.set_deployment(&name, object),
            Watched::Pod => self.cluster.set_pod(&name, object.map(Pod::of)),
            Watched::Service => self.cluster.set_service(&name, object.map(Service::of)),
            Watched::EndpointSlice => self.cluster.set_slice(&name, object.map(Slice::of)),
            Watched::Node => self.cluster.set_ranges(format!("node {}", name.name), ranges("podCIDRs")),
            Watched::ServiceCidr => self.cluster.set_ranges(format!("services {}", name.name), ranges("cidrs")),
            Watched::Entry(kind) => self.entries.set((kind, name), object, &self.settings, Instant::now()),
            Watched::Namespace => {
                let label = object.and_then(|it| Annotations::new(it.labels()).flag("transparent-proxy"));
                self.captures.remove(&name.name);
                self.captures.extend(label.map(|captures| (name.name, captures)));
            }
            Watched::LastGood => match object.and_then(last_good::read) {
                Some((service, entries)) => {
                    self.stored.insert(name, service.clone());
                    self.chains.set_stored(service, Some(entries));
                }
                None => self.stored.remove(&name).into_iter().for_each(|service| self.chains.set_stored(service, None)),
            },
        }
    }

    /// Puts in force what has changed, entries only if they were due by `now`.
    pub fn publish(&mut self, now: Instant) {
        let mut changed = std::mem::take(&mut self.cluster.changed);
        changed.extend(self.cluster.ranges.lapse(now).into_iter().map(Fact::Address));
        self.gateways.commit(&mut changed);
        let entries = self.entries.commit(now);
        if !entries.is_empty() || self.chains.in_force(&super::chains::any_service()).is_none() {
            for service in self.chains.update(&self.entries.in_force()) {
                self.entries.unsettle(&service);
                changed.insert(Fact::Chain(service));
            }
            changed.extend(entries.into_iter().map(|(kind, name)| Fact::Entry(kind, name)));
        }
        self.refresh(&changed);
    }

    /// When `publish` will have something to do, even if nothing more changes.
    pub fn next_due(&self) -> Option<Instant> {
        self.entries.next_commit().into_iter().chain(self.cluster.ranges.next_lapse()).min()
    }

    pub fn refresh(&mut self, changed: &Facts) {
        if !changed.is_empty() {
            let (world, hub) = self.parts();
            hub.refresh(changed, &world);
        }
    }

    pub fn parts(&mut self) -> (World<'_>, &mut Hub) {
        (
            World { settings: &self.settings, cluster: &self.cluster, chains: &self.chains, gateways: &self.gateways },
            &mut self.hub,
        )
    }

    pub fn world(&self) -> World<'_> {
        World { settings: &self.settings, cluster: &self.cluster, chains: &self.chains, gateways: &self.gateways }
    }
}
