//! Runs the health checks of the current table, and records their results in [`Live::health`].

pub(crate) mod probe;
mod verdict;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, timeout};

use self::verdict::{CheckHistory, Outcome};
use crate::proxy::live::Live;
use crate::routing::{Check, EndpointKey, Health, Status};

/// An instance that has checks.
struct Watched {
    id: Arc<str>,
    health: Arc<Health>,
    checks: HashMap<Check, Running>,
}

/// A check's task, which ends when this is dropped.
struct Running {
    task: JoinHandle<()>,
    verdict: CheckHistory,
}

type Report = (EndpointKey, Check, Outcome);

/// Runs the checks of each table as it is published. Never returns.
pub async fn run(live: Arc<Live>) {
    let mut tables = live.table.subscribe();
    tables.mark_changed();
    let (reporter, mut reports) = mpsc::channel(64);
    let mut watched = HashMap::new();
    loop {
        tokio::select! {
            Ok(()) = tables.changed() => watched = follow_table(&live, watched, &reporter),
            Some((key, check, outcome)) = reports.recv() => {
                if let Some(instance) = watched.get_mut(&key) {
                    instance.record(&live, &check, &outcome);
                }
            }
        }
    }
}

/// Starts the new checks and stops the removed ones. The others go on undisturbed.
fn follow_table(
    live: &Live,
    mut before: HashMap<EndpointKey, Watched>,
    reporter: &mpsc::Sender<Report>,
) -> HashMap<EndpointKey, Watched> {
    let Some(table) = live.table.get() else { return before };
    let mut now = HashMap::new();
    for target in table.targets() {
        for endpoint in target.endpoints.iter().filter(|endpoint| !endpoint.checks.is_empty()) {
            let key = target.key_of(endpoint);
            let watch = || Watched { id: endpoint.id.clone(), health: live.health.of(&key), checks: HashMap::new() };
            let instance = now.entry(key.clone()).or_insert_with(watch);
            for check in &endpoint.checks {
                let survivor = before.get_mut(&key).and_then(|instance| instance.checks.remove(check));
                let start = || Running::start(key.clone(), check.clone(), reporter.clone());
                instance.checks.entry(check.clone()).or_insert_with(|| survivor.unwrap_or_else(start));
            }
        }
    }
    for (key, mut instance) in before {
        instance.checks.clear();
        now.get(&key).unwrap_or(&instance).publish(live);
    }
    now
}

impl Watched {
    fn record(&mut self, live: &Live, check: &Check, outcome: &Outcome) {
        let Some(running) = self.checks.get_mut(check) else { return };
        let before = running.verdict.status();
        running.verdict.record(check, outcome.status);
        let (id, name, detail) = (&self.id, &check.name, &outcome.detail);
        match running.verdict.status() {
            status if status == before => {}
            Some(Status::Warning) => tracing::warn!("check {name:?} of {id} warns: {detail}"),
            Some(Status::Critical) => tracing::warn!("check {name:?} of {id} is critical: {detail}"),
            _ => tracing::info!("check {name:?} of {id} is passing"),
        }
        self.publish(live);
    }

    fn publish(&self, live: &Live) {
        let statuses = || self.checks.values().map(|running| running.verdict.status());
        let mut worst = statuses().flatten().max().unwrap_or_default();
        // Editing a failing check must not let traffic in before the new one has a result.
        if statuses().any(|status| status.is_none()) {
            worst = worst.max(self.health.checks());
        }
        if self.health.set_checks(worst) {
            live.checks_changed.raise();
        }
    }
}

impl Running {
    fn start(key: EndpointKey, check: Check, reporter: mpsc::Sender<Report>) -> Self {
        let task = tokio::spawn(async move {
            let mut ticks = interval(check.interval.max(std::time::Duration::from_millis(10)));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let outcome = match timeout(check.timeout, probe::run(&check.probe)).await {
                    Ok(Ok(outcome)) => outcome,
                    Ok(Err(error)) => Outcome::new(Status::Critical, format!("{error:#}")),
                    Err(_) => Outcome::new(Status::Critical, format!("no answer in {:?}", check.timeout)),
                };
                if reporter.send((key.clone(), check.clone(), outcome)).await.is_err() {
                    return;
                }
            }
        });
        Self { task, verdict: CheckHistory::default() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
