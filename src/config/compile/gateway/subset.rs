//! Which objects each proxy needs, for a controller that hands it only those.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::resources::Slot;
use super::{BackendPort, Context, MeshFacts, Resources, ServedGateway};
use crate::model::gateway::{Resource, ResourceKind, Statuses};
use crate::model::identity::{DEFAULT_NAMESPACE, ServiceName};
use crate::model::{Declared, referenced};

/// All Gateway API objects of a cluster.
#[derive(Default)]
pub struct RouteAnalyser(Resources);

#[derive(Default)]
pub struct ResourceSubset {
    resources: BTreeMap<(ResourceKind, ServiceName), Arc<Declared<Resource>>>,
    pub backends: BTreeSet<BackendPort>,
    /// At a gateway, each Service that a route names, with its [`MeshFacts::onward_services`].
    pub onward: BTreeMap<ServiceName, Vec<ServiceName>>,
}

impl RouteAnalyser {
    pub fn update(&mut self, resources: &[Arc<Declared<Resource>>]) {
        self.0.update(resources);
    }

    pub(crate) fn set_unread_secrets(&mut self, reasons: impl IntoIterator<Item = (ServiceName, String)>) {
        self.0.unread_secrets = reasons.into_iter().collect();
    }

    /// The Services that some route names as its parent.
    pub(crate) fn routed_services(&self) -> impl Iterator<Item = &ServiceName> {
        self.0.parents(ResourceKind::Service)
    }

    pub fn statuses(&self, mesh: impl MeshFacts) -> Statuses {
        Context { resources: &self.0, mesh }.statuses()
    }

    /// Of Secrets it holds only those that the Gateway may use.
    pub(crate) fn for_gateway(&self, name: &ServiceName, mesh: impl MeshFacts) -> Option<ResourceSubset> {
        let (scene, mut excerpt) = (Context { resources: &self.0, mesh }, ResourceSubset::default());
        let (slot, gateway) = self.0.gateways().find(|(slot, _)| slot.name == *name)?;
        excerpt.add(slot);
        for listener in ServedGateway::new(&self.0, slot, gateway).listeners {
            for to in listener.spec.tls.iter().flat_map(|tls| &tls.certificate_refs) {
                let secret = referenced(name, &to.namespace, &to.name);
                self.0.grants(&secret.namespace).for_each(|grant| excerpt.add(grant));
                let is_permitted = self.0.permit(slot, ResourceKind::Secret, &secret, "").is_ok();
                self.0.get(ResourceKind::Secret, &secret).filter(|_| is_permitted).inspect(|it| excerpt.add(it));
            }
            listener.routes.iter().for_each(|attached| excerpt.add_route(scene, attached.route, true));
        }
        Some(excerpt)
    }

    /// `None` if no route on the Service bears on callers in that namespace.
    pub(crate) fn for_caller(
        &self,
        service: &ServiceName,
        namespace: &str,
        mesh: impl MeshFacts,
    ) -> Option<ResourceSubset> {
        let (scene, mut excerpt) = (Context { resources: &self.0, mesh }, ResourceSubset::default());
        for port in scene.ports(service)? {
            scene
                .mesh_routes(service, &port, namespace)
                .iter()
                .for_each(|route| excerpt.add_route(scene, route, false));
        }
        excerpt.resources.first_key_value()?;
        excerpt.add(self.0.get(ResourceKind::Service, service)?);
        Some(excerpt)
    }
}

impl ResourceSubset {
    pub fn resources(&self) -> Vec<Arc<Declared<Resource>>> {
        self.resources.values().cloned().collect()
    }

    fn add(&mut self, slot: &Slot) {
        self.resources.insert((slot.kind(), slot.name.clone()), slot.in_force.clone());
    }

    fn add_route(&mut self, scene: Context<impl MeshFacts>, route: &Slot, at_edge: bool) {
        let resources = scene.resources;
        self.add(route);
        let namespace = ServiceName::new(DEFAULT_NAMESPACE, &route.name.namespace);
        resources.get(ResourceKind::Namespace, &namespace).filter(|_| at_edge).inspect(|it| self.add(it));
        for (to, field) in route.references() {
            let service = referenced(&route.name, &to.namespace, &to.name);
            resources.grants(&service.namespace).filter(|_| at_edge).for_each(|grant| self.add(grant));
            resources.get(ResourceKind::Service, &service).inspect(|it| self.add(it));
            if at_edge && !self.onward.contains_key(&service) {
                let onward = scene.onward_services(&service);
                onward.iter().flat_map(|to| resources.grants(&to.namespace)).for_each(|grant| self.add(grant));
                self.onward.insert(service, onward);
            }
            self.backends.extend(scene.resolve(route, to, field, at_edge).ok());
        }
    }
}
