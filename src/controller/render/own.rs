//! What a proxy is told about its own pod.

use std::sync::Arc;

use super::World;
use crate::capture::MESH_PORT;
use crate::controller::Name;
use crate::controller::cluster::Pod;
use crate::controller::state::Fact;
use crate::feed::{Entries, Own, Served};
use crate::identity::ServiceName;
use crate::model::*;

const PERMISSIVE: &str = "permissive";

impl World<'_> {
    pub(super) fn own(&self, name: &Name, facts: &mut Vec<Fact>) -> Option<Own> {
        let memberships = self.memberships(name, facts);
        let pod = self.cluster.pods.get(name)?;
        let served = |(service, ports)| self.served(&service, ports, name, pod, facts);
        let services: Vec<_> = memberships.into_iter().map(served).collect();
        let placed = |upstream: &Upstream| Upstream {
            destination_namespace: self.settings.home(or(&upstream.destination_namespace, &name.namespace)).into(),
            ..upstream.clone()
        };
        let mesh = spec::<Mesh>(&services.first()?.entries);
        Some(Own {
            mesh_only: mesh.is_some_and(|mesh| mesh.transparent_proxy.mesh_destinations_only),
            services,
            upstreams: pod.registered.upstreams.iter().map(placed).collect(),
            datacenter: self.settings.datacenter.clone(),
            denies_by_default: self.settings.denies_by_default,
            problems: pod.problems.clone(),
        })
    }

    /// Whether the entry asks for plain text to be let in, and the Mesh does not allow that.
    pub fn is_permissive_in_vain(&self, entry: &Entry) -> bool {
        let mesh = self.chains.survey.entry(Kind::Mesh, &"mesh".into()).and_then(|mesh| Mesh::of(mesh));
        tls_mode(entry) == Some(PERMISSIVE) && !mesh.is_some_and(|mesh| mesh.allow_enabling_permissive_mutual_tls)
    }

    fn served(
        &self,
        service: &ServiceName,
        ports: Vec<AppPort>,
        name: &Name,
        pod: &Pod,
        facts: &mut Vec<Fact>,
    ) -> Served {
        let governing = [
            (Kind::ServiceDefaults, service.clone()),
            (Kind::ProxyDefaults, "global".into()),
            (Kind::Mesh, "mesh".into()),
            (Kind::ServiceIntentions, service.clone()),
            (Kind::ServiceIntentions, referenced(service, "", WILDCARD)),
            (Kind::ServiceIntentions, ServiceName::new(WILDCARD, WILDCARD)),
        ];
        let chain = self.chains.in_force(service);
        facts.extend(governing.iter().map(|(kind, name)| Fact::Entry(*kind, name.clone())));
        facts.extend([service].into_iter().chain(chain.map(|(tracked_as, _)| tracked_as)).cloned().map(Fact::Chain));
        let settled = |(kind, name): &(Kind, ServiceName)| {
            let is_it = |entry: &&Arc<Declared<Entry>>| entry.kind() == *kind && entry.name == *name;
            let is_invalid = self.chains.survey.diagnostics(*kind, name).iter().any(Diagnostic::is_error);
            let last_good = chain.filter(|_| is_invalid).and_then(|(_, chain)| chain.entries.iter().find(is_it));
            last_good.or(self.chains.survey.entry(*kind, name)).cloned()
        };
        let entries: Entries = governing.iter().filter_map(settled).collect();
        let deciding = entries.iter().find(|entry| tls_mode(entry).is_some());
        let permissive = deciding.is_some_and(|it| tls_mode(it) == Some(PERMISSIVE) && !self.is_permissive_in_vain(it));
        // The callee must speak what its callers do, even while they are on a last good chain.
        let mut config = pod.registered.proxy_config.clone();
        config.entry("protocol").or_insert(chain.map_or("", |(_, chain)| chain.protocol.as_str()).into());
        config.insert("bind_port".into(), MESH_PORT.into());
        let proxy = Some(Box::new(Proxy { config, ..Proxy::default() }));
        // Only what the sidecar's own listeners are made from, so that little else disturbs them.
        let Registration { id, name, namespace, .. } = self.instance(service, name, pod).service;
        let sidecar_service = Some(Box::new(Registration { port: MESH_PORT, proxy, ..Registration::default() }));
        let connect = Connect { sidecar_service, native: false };
        let service = Registration { id, name, namespace, connect, ..Registration::default() };
        Served { instance: Instance { service, ..Instance::default() }, ports, entries, permissive }
    }
}

fn spec<T: SpecOf>(entries: &Entries) -> Option<&T> {
    entries.iter().find_map(|entry| T::of(entry))
}

fn tls_mode(entry: &Entry) -> Option<&str> {
    let mode = match &entry.spec {
        Spec::ServiceDefaults(spec) => &spec.mutual_tls_mode,
        Spec::ProxyDefaults(spec) => &spec.mutual_tls_mode,
        _ => return None,
    };
    (!mode.is_empty()).then_some(mode)
}
