//! Credentials from the folder that `--certs` names.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, anyhow};

use super::watch::Watch;
use crate::identity::ServiceName;
use crate::live::Live;
use crate::wire::tls::{Credentials, InvalidCredentials};

/// Publishes `ca.pem`, `SERVICE.pem` and `SERVICE.key`, or fails. From then on it follows them on its own thread.
pub fn start(folder: &Path, service: &ServiceName, live: Arc<Live>) -> anyhow::Result<()> {
    let name = &service.name;
    let paths = ["ca.pem".into(), format!("{name}.pem"), format!("{name}.key")].map(|file| folder.join(file));
    let watch = Watch::new(paths.to_vec(), |_| false)?;
    let files = Files { paths, live: live.clone() };
    let hint = || format!("no usable certificate for {service}; `pointsman ca issue {service}` makes one");
    files.publish().with_context(hint)?;
    watch.spawn("certs", &live, move || {
        if let Err(error) = files.publish() {
            tracing::error!("refused, and the last good certificates stay in force: {error:#}");
        }
    })
}

/// Does nothing if they are in force already. `roots` says where the roots came from.
pub fn publish(live: &Live, new: Credentials, roots: impl std::fmt::Display) {
    if live.credentials.get().is_some_and(|old| old.has_same_roots(&new) && old.own().is_same(new.own())) {
        return;
    }
    if let Err(why) = new.self_check(SystemTime::now()) {
        tracing::warn!("peers that trust only {roots} will refuse the certificate of {}: {why}", new.own().id);
    }
    let expiry = humantime::format_rfc3339_seconds(new.own().not_after);
    tracing::info!("the certificate of {} is in force until {expiry}", new.own().id);
    live.credentials.publish(new);
}

struct Files {
    /// The roots, the chain and the key.
    paths: [PathBuf; 3],
    live: Arc<Live>,
}

impl Files {
    fn publish(&self) -> anyhow::Result<()> {
        self.read().map(|new| publish(&self.live, new, self.paths[0].display()))
    }

    fn read(&self) -> anyhow::Result<Credentials> {
        let [roots, chain, key] = &self.paths;
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        Credentials::from_pem(&read(roots)?, &read(chain)?, &read(key)?).map_err(|error| {
            let path = match error {
                InvalidCredentials::Roots(_) => roots,
                InvalidCredentials::Certificate(_) => chain,
                InvalidCredentials::Key(_) => key,
            };
            anyhow!("{}: {error}", path.display())
        })
    }
}
