//! An agent that restarts marks its checks critical until each has run once. That says nothing of the instances.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::model::{CheckState, Declared, Instance};

/// Three of the intervals that Consul gives a sidecar's check.
const GRACE: Duration = Duration::from_secs(30);

/// Lets such checks keep their last result for a while.
#[derive(Default)]
pub struct Grace {
    /// The checks that were not critical, by node and id.
    healthy: HashMap<(String, String), String>,
    holding_since: Option<Instant>,
    reconnected_at: Option<Instant>,
}

impl Grace {
    pub fn is_holding(&self) -> bool {
        self.holding_since.is_some()
    }

    pub fn note_reconnection(&mut self, now: Instant) {
        self.reconnected_at = Some(now);
    }

    pub fn apply(&mut self, instances: &mut [Declared<Instance>], now: Instant) {
        let is_recent = |then: Instant| now - then < GRACE;
        let (may_hold, was_away) =
            (self.holding_since.is_none_or(is_recent), self.reconnected_at.is_some_and(is_recent));
        let (before, mut is_holding) = (std::mem::take(&mut self.healthy), false);
        for check in instances.iter_mut().flat_map(|instance| &mut instance.value.checks) {
            let key = (check.node.clone(), check.check_id.clone());
            let held = before.get(&key).filter(|_| may_hold && has_not_run(check, was_away));
            if let Some(status) = held {
                check.status.clone_from(status);
                is_holding = true;
            }
            // Under `discard_check_output` no check has any, and its absence means nothing.
            if held.is_some() || check.status != "critical" && !check.output.is_empty() {
                self.healthy.insert(key, check.status.clone());
            }
        }
        self.holding_since = self.holding_since.or(Some(now)).filter(|_| is_holding);
    }
}

/// A probe that has failed always says why. An alias may stand for a check that does not, such as a TTL.
fn has_not_run(check: &CheckState, was_away: bool) -> bool {
    check.status == "critical"
        && match &*check.r#type {
            "tcp" | "udp" | "http" | "grpc" | "h2ping" => check.output.is_empty(),
            "alias" => was_away && (check.output.is_empty() || check.output.ends_with("failing: ")),
            _ => false,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status_after(grace: &mut Grace, now: Instant, [kind, status, output]: [&str; 3]) -> String {
        let check =
            CheckState { r#type: kind.into(), status: status.into(), output: output.into(), ..Default::default() };
        let mut instances = [Declared::new(Instance { checks: vec![check], ..Default::default() })];
        grace.apply(&mut instances, now);
        instances[0].checks[0].status.clone()
    }

    #[test]
    fn a_result_is_kept_only_for_a_while() {
        let (mut grace, start) = (Grace::default(), Instant::now());
        status_after(&mut grace, start, ["tcp", "passing", "connected"]);
        assert_eq!(status_after(&mut grace, start, ["tcp", "critical", ""]), "passing");
        assert_eq!(status_after(&mut grace, start + GRACE / 2, ["tcp", "critical", ""]), "passing");
        assert_eq!(status_after(&mut grace, start + GRACE, ["tcp", "critical", ""]), "critical");
        assert_eq!(status_after(&mut grace, start + GRACE, ["tcp", "critical", ""]), "critical");
    }

    #[test]
    fn a_real_failure_counts_at_once() {
        let alias = "Aliased check \"ttl\" failing: ";
        for [kind, before, after] in
            [["tcp", "ok", "refused"], ["tcp", "", ""], ["ttl", "ok", ""], ["alias", "ok", alias]]
        {
            let (mut grace, now) = (Grace::default(), Instant::now());
            status_after(&mut grace, now, [kind, "passing", before]);
            assert_eq!(status_after(&mut grace, now, [kind, "critical", after]), "critical", "{kind}");
        }
    }
}
