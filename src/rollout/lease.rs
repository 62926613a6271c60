//! Who runs a rollout, and whether they still do. A wrong guess is safe: a runner that has lost its lease stops.

use std::fs;
use std::time::Duration;

use super::now;
use crate::rollout::steps::{Lease, RolloutState};

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);
pub(crate) const LEASE_DURATION: Duration = Duration::from_secs(10);

pub fn own() -> Lease {
    Lease { host: kernel("hostname"), pid: std::process::id(), pid_space: pid_space(), nonce: fastrand::u32(..) }
}

pub fn has_runner(state: &RolloutState) -> bool {
    state.runner.as_ref().is_some_and(|lease| !has_exited(lease)) && now().since(state.heartbeat) < LEASE_DURATION
}

/// Known only of a process on this machine.
fn has_exited(lease: &Lease) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", lease.pid));
    let is_visible = !lease.pid_space.is_empty() && lease.pid_space == pid_space();
    is_visible && !status.is_ok_and(|status| !status.contains("State:\tZ"))
}

fn pid_space() -> String {
    let namespace = fs::read_link("/proc/self/ns/pid");
    namespace.map(|namespace| format!("{} {}", kernel("random/boot_id"), namespace.display())).unwrap_or_default()
}

fn kernel(setting: &str) -> String {
    fs::read_to_string(format!("/proc/sys/kernel/{setting}")).unwrap_or_default().trim().into()
}
