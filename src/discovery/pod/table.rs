//! Builds one pod's table from the feed's documents.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::Compilers;
use super::ports::{INBOUND_PORT, MESH_PORT, OUTBOUND_PORT};
use crate::config::compile::{Compiled, Purpose};
use crate::discovery::feed::{AddressOwner, Document, PodConfig, ServedService, Topic, View, destination};
use crate::model::address::Address;
use crate::model::identity::ServiceName;
use crate::model::{Code, Declared, Diagnostic, Snapshot, Upstream};
use crate::routing::*;

/// The settings that the sidecar has locally, without the feed.
pub struct Pod {
    /// Other sidecars call the first.
    pub addresses: Vec<IpAddr>,
    pub captures: bool,
}

impl Pod {
    pub fn table(&self, view: &View, compilers: &mut Compilers) -> Compiled {
        let table = view.own().and_then(|own| self.assemble(own, view, compilers));
        let mut compiled = compilers.finish(table);
        let problems = view.own().into_iter().flat_map(|own| &own.problems);
        compiled.diagnostics.extend(problems.map(|problem| Diagnostic::error(Code::InvalidInstance, problem)));
        compiled.diagnostics.sort();
        compiled
    }

    fn assemble(&self, own: &PodConfig, view: &View, compilers: &mut Compilers) -> Option<Table> {
        let mut table = Table { version: version(view), ..Table::default() };
        for served in &own.services {
            self.add_own_side(own, served, compilers, &mut table)?;
        }
        guard_unexposed_ports(own, &mut table);
        for upstream in &own.upstreams {
            let chain = compilers.chain(view, upstream, view.members(&destination(upstream))?.ports.first()?)?;
            table.chains.entry(chain.service.clone()).or_insert_with(|| chain.clone());
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, upstream.local_bind_port)).into();
            table.listeners.push(Listener { address, role: Role::Upstream(chain) });
        }
        if self.captures {
            self.add_capture(own, view, compilers, &mut table)?;
        }
        Some(table)
    }

    /// All of a pod's services share one listener, and callers choose among them by server name.
    fn add_own_side(
        &self,
        own: &PodConfig,
        served: &ServedService,
        compilers: &mut Compilers,
        table: &mut Table,
    ) -> Option<()> {
        let mut instance = served.instance.clone();
        instance.service.address = self.addresses.first()?.to_string();
        let proxy = instance.service.connect.sidecar_service.as_mut()?.proxy.as_mut()?;
        proxy.config.insert("bind_address".into(), instance.service.address.clone().into());
        instance.service.ports.clone_from(&served.ports);
        let purpose = Purpose::Sidecar { id: instance.service.id.clone() };
        let instances = vec![Arc::new(Declared::new(instance))];
        let snapshot = Snapshot {
            entries: served.entries.clone(),
            deleted_intentions: served.deleted_intentions.clone(),
            instances,
            ..Snapshot::default()
        };
        let part = compilers.compile(own, purpose, &snapshot)?;
        if table.caller.is_none() {
            *table = Table { version: std::mem::take(&mut table.version), ..Table::clone(&part) };
            return Some(());
        }
        let mesh_listener = table.listeners.iter_mut().find_map(|listener| match &mut listener.role {
            Role::Inbound(services) => Some(services),
            _ => None,
        });
        mesh_listener?.extend(part.local_services().cloned());
        let is_new = |new: &&Listener| matches!(new.role, Role::Exposed(_)) && table.role(&new.address).is_none();
        let exposed: Vec<_> = part.listeners.iter().filter(is_new).cloned().collect();
        table.listeners.extend(exposed);
        Some(())
    }

    fn add_capture(&self, own: &PodConfig, view: &View, compilers: &mut Compilers, table: &mut Table) -> Option<()> {
        let mut listen =
            |ip: IpAddr, port, role| table.listeners.push(Listener { address: Address::Ip((ip, port).into()), role });
        listen(Ipv4Addr::LOCALHOST.into(), OUTBOUND_PORT, Role::Captured { inbound: false });
        if self.addresses.iter().any(IpAddr::is_ipv6) {
            listen(Ipv6Addr::LOCALHOST.into(), OUTBOUND_PORT, Role::Captured { inbound: false });
        }
        self.addresses.iter().for_each(|address| listen(*address, INBOUND_PORT, Role::Captured { inbound: true }));
        let Document::Ranges(ranges) = view.get(&Topic::Ranges)? else { return None };
        let permissive = own.services.iter().filter(|served| served.permissive).flat_map(|served| &served.ports);
        let permissive: Vec<u16> = permissive.map(|port| port.port).collect();
        table.capture = Capture {
            ranges: ranges.clone(),
            ranges_are_complete: own.ranges_are_complete,
            mesh_only: own.mesh_only,
            permissive_http: self.permissive_http(&permissive, table),
            permissive,
            ..Capture::default()
        };
        for (topic, document) in view.iter() {
            let (Topic::Address(address), Document::Address(owner)) = (topic, document) else { continue };
            let destination = match owner {
                AddressOwner::Unknown => continue,
                AddressOwner::Outside => Destination { ports: Vec::new(), otherwise: CaptureAction::Outside },
                AddressOwner::Service(service) => to_service(service, view, compilers, table)?,
                AddressOwner::Routed(service) => to_routes(service, view, compilers, table)?,
                AddressOwner::Pod { name, sidecar, ports, open_ports } => {
                    let meshed =
                        ports.iter().map(|(port, service)| (*port, to_pod(own, service, name, *sidecar, *port)));
                    let ports = open_ports.iter().map(|port| (*port, CaptureAction::Outside)).chain(meshed).collect();
                    Destination {
                        ports,
                        otherwise: CaptureAction::Refused(
                            "the pod lacks its sidecar, or neither it nor its Services declare this port",
                        ),
                    }
                }
            };
            table.capture.known.insert(*address, destination);
        }
        Some(())
    }

    fn permissive_http(&self, ports: &[u16], table: &Table) -> BTreeMap<SocketAddr, Role> {
        let mut roles = BTreeMap::new();
        for service in table.local_services().filter(|service| service.protocol.is_http()) {
            let Some(port) = service.port().filter(|port| ports.contains(port)) else { continue };
            let chain = Arc::new(Chain::new(service.name.clone(), service.protocol, vec![service.route.clone()]));
            for address in &self.addresses {
                roles.entry(SocketAddr::new(*address, port)).or_insert_with(|| Role::Exposed(chain.clone()));
            }
        }
        roles
    }
}

/// Applies the intentions of all the pod's services to each port that no Service exposes, since none owns the port.
fn guard_unexposed_ports(own: &PodConfig, table: &mut Table) {
    let mut all: Vec<_> =
        table.local_services().map(|service| (service.name.clone(), service.access.clone())).collect();
    all.dedup_by(|(later, _), (first, _)| later == first);
    let services = table.listeners.iter_mut().flat_map(|listener| match &mut listener.role {
        Role::Inbound(services) if all.len() > 1 => &mut services[..],
        _ => &mut [],
    });
    for service in services.filter(|service| service.port().is_some_and(|port| own.unexposed_ports.contains(&port))) {
        let others = all.iter().filter(|(name, _)| *name != service.name);
        let access = others.fold(Access::clone(&service.access), |access, (_, other)| access.and(other));
        Arc::make_mut(service).access = Arc::new(access);
    }
}

/// Each port of a Service has a chain of its own, so the limit on one chain alone would not bound a caller's memory.
const MAX_SERVICE_DESTINATIONS: usize = 40_000;

/// Builds the destination for a Service's address. As in Consul, an unknown port maps to the Service's first.
fn to_service(service: &ServiceName, view: &View, compilers: &mut Compilers, table: &mut Table) -> Option<Destination> {
    let (destination_namespace, destination_name) = (service.namespace.to_string(), service.name.to_string());
    let upstream = Upstream { destination_namespace, destination_name, ..Upstream::default() };
    let mut ports = Vec::new();
    let mut destinations = 0;
    for port in &view.members(service)?.ports {
        if destinations > MAX_SERVICE_DESTINATIONS {
            ports.push((
                port.number,
                CaptureAction::Refused("the chains of the Service's earlier ports have over 40,000 destinations"),
            ));
            continue;
        }
        let chain = compilers.chain(view, &upstream, port)?;
        let legs = chain.routes().iter().flat_map(|route| &route.legs);
        destinations += legs.map(|leg| 1 + leg.failover.len()).sum::<usize>();
        table.chains.entry(service.clone()).or_insert_with(|| chain.clone());
        ports.push((port.number, CaptureAction::Mesh(Role::Upstream(chain))));
    }
    Some(Destination { otherwise: ports.first()?.1.clone(), ports })
}

fn to_routes(service: &ServiceName, view: &View, compilers: &mut Compilers, table: &mut Table) -> Option<Destination> {
    let routed = view.members(service)?.ports.iter().filter_map(|port| {
        let chain = compilers.routed(view, service, port)?;
        table.chains.entry(service.clone()).or_insert_with(|| chain.clone());
        Some((port.number, CaptureAction::Mesh(Role::Upstream(chain))))
    });
    Some(Destination { ports: routed.collect(), otherwise: CaptureAction::Outside })
}

/// Routes to one pod, ready or not. It is proxied as TCP, so the connection lasts as long as the pod.
fn to_pod(own: &PodConfig, service: &ServiceName, name: &str, sidecar: IpAddr, app_port: u16) -> CaptureAction {
    let endpoint = Endpoint { app_port, ..Endpoint::new(name, Address::Ip((sidecar, MESH_PORT).into())) };
    let target = TargetSpec {
        datacenter: own.datacenter.clone(),
        endpoints: vec![endpoint],
        ..TargetSpec::new(service.clone())
    };
    CaptureAction::Mesh(Role::Upstream(Arc::new(Chain::new(
        service.clone(),
        Protocol::Tcp,
        vec![Route::to(target.build())],
    ))))
}

pub(super) fn version(view: &View) -> String {
    let documents = serde_json::to_vec(&view.iter().collect::<Vec<_>>()).unwrap_or_default();
    format!("{:012x}", xxhash_rust::xxh64::xxh64(&documents, 0) >> 16)
}
