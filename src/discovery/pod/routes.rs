//! Gateway API routes from the feed: all of a gateway's, or those on one Service that a sidecar calls.

use std::sync::Arc;

use super::Compilers;
use super::table::version;
use crate::config::compile::{BackendPort, Backends, GatewayPurpose, Purpose};
use crate::discovery::feed::{Port, Routes, Topic, View};
use crate::model::Snapshot;
use crate::model::identity::ServiceName;
use crate::routing::{Chain, Table};

impl Compilers {
    pub(super) fn gateway(&mut self, view: &View, purpose: &GatewayPurpose) -> Option<Table> {
        let own = view.own()?;
        let version = version(view);
        let routes = view.routes(&Topic::Gateway)?;
        let purpose = Purpose::Gateway(GatewayPurpose { name: routes.parent.clone(), ..purpose.clone() });
        let served = own.services.first()?;
        let backends = self.backends(view, routes);
        let snapshot =
            Snapshot { entries: served.entries.clone(), resources: routes.resources.clone(), ..Snapshot::default() };
        let table = self.compile_with(own, purpose, "", &snapshot, backends)?;
        // The feed does not carry other services' intentions.
        Some(Table { version, callee_access: Default::default(), ..Table::clone(&table) })
    }

    /// `None` if no route governs this pod's calls to that port.
    pub(super) fn routed(&mut self, view: &View, service: &ServiceName, port: &Port) -> Option<Arc<Chain>> {
        let routes = view.routes(&Topic::Routes(service.clone()))?;
        let services = vec![routes.parent.clone()];
        let caller = Some(routes.caller.clone());
        let purpose = Purpose::Inspect { services, caller, plain: false };
        let snapshot = Snapshot { resources: routes.resources.clone(), ..Snapshot::default() };
        let backends = self.backends(view, routes);
        let table = self.compile_with(view.own()?, purpose, &port.number.to_string(), &snapshot, backends)?;
        table
            .chains
            .get(&routes.parent)
            .filter(|chain| chain.routes().iter().all(|route| route.rule.is_some()))
            .cloned()
    }

    fn backends(&mut self, view: &View, routes: &Routes) -> Backends {
        let chain = |(backend, service): &(BackendPort, ServiceName)| {
            Some((backend.clone(), self.backend(view, BackendPort { service: service.clone(), ..backend.clone() })?))
        };
        Backends { chains: routes.backends.iter().filter_map(chain).collect(), onward: routes.onward.clone() }
    }

    fn backend(&mut self, view: &View, to: BackendPort) -> Option<Arc<Chain>> {
        let own = view.own()?;
        let service = to.service.clone();
        let port = view.members(&service)?.ports.iter().find(|port| port.number == to.port)?;
        let is_plain = |service| view.members(service).is_some_and(|members| !members.asks_for_sidecar);
        let plain = view.chain(&service)?.services.iter().all(is_plain);
        let caller = own.services.first()?.instance.service_name();
        let table = self.compile(
            own,
            Purpose::Backend { caller, to, plain },
            &super::compilers::snapshot(view, &service, port)?,
        )?;
        table.chains.get(&service).cloned()
    }
}
