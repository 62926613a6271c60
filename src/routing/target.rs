//! Where a chain ends: a subset of a service in one datacenter, with its instances.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Balancing, Ejection, Status};
use crate::model::address::Address;
use crate::model::identity::{DEFAULT_DATACENTER, ServiceName};

/// An immutable [`TargetSpec`] with its fingerprint. The equivalent of an Envoy cluster.
#[derive(Debug)]
pub struct Target {
    spec: TargetSpec,
    fingerprint: u64,
}

/// The endpoints of a service subset in one datacenter, and the settings for connecting to them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TargetSpec {
    pub service: ServiceName,
    /// Empty for the whole service.
    pub subset: String,
    pub datacenter: String,
    pub filter: String,
    pub only_passing: bool,
    pub protocol: Protocol,
    /// Mutual TLS to the instances' sidecars; otherwise plain text to their own ports.
    pub mesh: bool,
    /// Whether its endpoint is the application beside this sidecar.
    pub is_own_application: bool,
    /// Replaces the server name that Consul's rules give.
    pub external_sni: Option<String>,
    pub connect_timeout: Duration,
    pub balancing: Balancing,
    pub limits: Limits,
    pub ejection: Ejection,
    /// The instances that pass the filter and can be dialled, whatever their health.
    pub endpoints: Vec<Endpoint>,
    /// The service's other instances, for `explain`.
    pub excluded: Vec<Excluded>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protocol {
    #[default]
    Tcp,
    Http,
    Http2,
    Grpc,
}

/// For each sidecar and target, across all workers. Unset is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Limits {
    pub max_connections: Option<u32>,
    pub max_pending_requests: Option<u32>,
    pub max_concurrent_requests: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub id: Arc<str>,
    pub address: Address,
    /// Which of several application ports behind that sidecar is meant; 0 for its first.
    pub app_port: u16,
    /// The health status in the service catalog.
    pub status: Status,
    pub passing_weight: u16,
    pub warning_weight: u16,
    /// Checks that this very process runs: of its own application, or in `local` of every instance.
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Excluded {
    pub id: Arc<str>,
    pub why: &'static str,
}

/// Connections and health belong to an address together with the identity that it must prove.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EndpointKey {
    pub address: Address,
    pub service: ServiceName,
    pub datacenter: String,
    pub mesh: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub name: String,
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
    /// How many results in a row change the status. 0 and 1 both mean at once.
    pub success_before_passing: u32,
    pub failures_before_warning: u32,
    pub failures_before_critical: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    Http {
        url: String,
        method: String,
        headers: Vec<(String, String)>,
        body: String,
        follow_redirects: bool,
        tls_skip_verify: bool,
        tls_server_name: Option<String>,
    },
    /// `HOST:PORT`.
    Tcp { address: String },
    /// `HOST:PORT[/SERVICE]`.
    Grpc { address: String, tls: bool, tls_skip_verify: bool, tls_server_name: Option<String> },
}

impl TargetSpec {
    /// A whole mesh service with Consul's defaults and no instances.
    pub fn new(service: ServiceName) -> Self {
        Self {
            service,
            subset: String::new(),
            datacenter: DEFAULT_DATACENTER.into(),
            filter: String::new(),
            only_passing: false,
            protocol: Protocol::Tcp,
            mesh: true,
            is_own_application: false,
            external_sni: None,
            connect_timeout: Duration::from_secs(5),
            balancing: Balancing::default(),
            limits: Limits::default(),
            ejection: Ejection::default(),
            endpoints: Vec::new(),
            excluded: Vec::new(),
        }
    }

    pub fn build(self) -> Arc<Target> {
        // The hash is randomly keyed, so that nobody can craft a config entry whose fingerprint collides with
        // another's.
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Arc::new(Target { fingerprint: HASHER.hash_one(&self), spec: self })
    }

    pub fn key_of(&self, endpoint: &Endpoint) -> EndpointKey {
        EndpointKey {
            address: endpoint.address.clone(),
            service: self.service.clone(),
            datacenter: self.datacenter.clone(),
            mesh: self.mesh,
        }
    }
}

impl Target {
    /// Equal for equal targets within one process. Workers find their state for a target by it.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

impl Deref for Target {
    type Target = TargetSpec;

    fn deref(&self) -> &TargetSpec {
        &self.spec
    }
}

impl fmt::Display for TargetSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subset.as_str() {
            "" => write!(f, "{} in {}", self.service, self.datacenter),
            subset => write!(f, "subset {subset} of {} in {}", self.service, self.datacenter),
        }
    }
}

impl Endpoint {
    pub fn new(id: &str, address: Address) -> Self {
        let id = id.into();
        let status = Status::Passing;
        let checks = Vec::new();
        Self { id, address, app_port: 0, status, passing_weight: 1, warning_weight: 1, checks }
    }
}

impl Protocol {
    pub(crate) fn is_http(self) -> bool {
        self != Self::Tcp
    }

    pub(crate) fn is_http2(self) -> bool {
        matches!(self, Self::Http2 | Self::Grpc)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Http => "http",
            Self::Http2 => "http2",
            Self::Grpc => "grpc",
        }
    }
}
