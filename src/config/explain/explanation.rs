//! The result types of `explain`, as printed with `--json` and sent by the admin listener.

use serde::{Deserialize, Serialize};

use crate::model::identity::ServiceName;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// The configuration version.
    pub version: String,
    pub request: String,
    pub caller: Option<ServiceName>,
    pub service: ServiceName,
    pub protocol: String,
    pub missed: Vec<MissedRoute>,
    /// The matching route. Exposed paths and Gateway API routes have no catch-all, so there may be none.
    pub route: Option<TakenRoute>,
    /// At a gateway, the listener that the request belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listener: Option<String>,
    /// The gateway's own response, if it rejects or redirects the request before routing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

/// A route that was tried and did not match.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MissedRoute {
    pub index: usize,
    pub conditions: String,
    pub why: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TakenRoute {
    pub index: usize,
    pub conditions: String,
    pub rewritten_path: Option<String>,
    pub actions: Vec<String>,
    /// Whether a sticky value fixes the split.
    pub pinned: bool,
    pub splits: Vec<TakenSplit>,
    /// A route from Gateway API has this in place of splits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<TakenRule>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TakenRule {
    pub name: String,
    /// What the proxy itself answers, if the rule has no backend to draw.
    pub answer: Option<String>,
    pub backends: Vec<TakenBackend>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TakenBackend {
    pub name: String,
    /// In percent.
    pub chance: f64,
    pub actions: Vec<String>,
    /// What the proxy itself answers, if the request goes no further.
    pub answer: Option<String>,
    /// The request's route through the backend's own chain.
    pub onward: Option<Explanation>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TakenSplit {
    /// In percent, as configured.
    pub weight: f64,
    /// In percent, for this request now.
    pub chance: f64,
    pub actions: Vec<String>,
    /// The primary, then its failover.
    pub targets: Vec<TriedTarget>,
    /// `None` if the caller, or the callee's intentions, are not known.
    pub intention: Option<AccessDecision>,
    /// Intentions apply, but the configuration source gives them only to the callee.
    pub only_callee_knows: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TriedTarget {
    pub service: ServiceName,
    pub subset: String,
    pub datacenter: String,
    pub filter: String,
    pub only_passing: bool,
    pub balancing: String,
    /// Whether the split's requests go here now.
    pub serving: bool,
    pub instances: Vec<SeenInstance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SeenInstance {
    pub id: String,
    pub address: Option<String>,
    pub state: RotationState,
    pub why: String,
}

/// Whether an instance is in the load balancing rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RotationState {
    In,
    LastResort,
    Out,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AccessDecision {
    pub allowed: bool,
    pub intention: Option<String>,
    pub why: String,
}

impl TakenSplit {
    pub fn has(&self, state: RotationState) -> bool {
        self.targets.iter().any(|target| target.has(state))
    }
}

impl TriedTarget {
    pub fn has(&self, state: RotationState) -> bool {
        self.instances.iter().any(|instance| instance.state == state)
    }
}
