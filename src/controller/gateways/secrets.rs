//! Reads the Secrets that our Gateways name, one by one. To watch them would take the right to list all Secrets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::api::DynamicObject;

use super::{Gateways, api_resource};
use crate::controller::api::{api, promptly};
use crate::controller::{Controller, Name};
use crate::model::gateway::{Body, ResourceKind};
use crate::model::referenced;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const READS_AT_ONCE: usize = 8;

/// Returns once all have been read, since a gateway would drop a certificate that it is not sent. Then it follows them.
pub async fn start(controller: &Arc<Controller>) {
    while !read(controller, true).await {
        tokio::time::sleep(LOOK_EVERY).await;
    }
    tokio::spawn(keep(controller.clone()));
}

async fn keep(controller: Arc<Controller>) {
    let (named, mut next_look) = (controller.state().gateways.secret_named.clone(), Instant::now() + LOOK_EVERY);
    loop {
        drop(tokio::time::timeout_at(next_look.into(), named.notified()).await);
        let began = Instant::now();
        read(&controller, began >= next_look).await;
        if began >= next_look {
            next_look = Instant::now() + LOOK_EVERY.max(began.elapsed() * 4);
        }
        let mut state = controller.state();
        if state.gateways.is_stale {
            state.publish(Instant::now());
        }
    }
}

/// All of them, or only those that are newly named. Returns whether none failed; one that does stays as it was.
async fn read(controller: &Controller, all: bool) -> bool {
    let names = controller.state().gateways.secrets_to_read(all);
    let reads = futures_util::stream::iter(names).map(|name| async move {
        let found = get(controller, &name).await;
        let gateways = &mut controller.state().gateways;
        match &found {
            Ok(secret) => gateways.set(ResourceKind::Secret, &name, secret.as_ref()),
            Err(error) => tracing::warn!("cannot read the Secret {name}: {error:#}"),
        }
        gateways.tried_secrets.insert(name);
        found.is_ok()
    });
    !reads.buffer_unordered(READS_AT_ONCE).collect::<Vec<_>>().await.contains(&false)
}

async fn get(controller: &Controller, name: &Name) -> anyhow::Result<Option<DynamicObject>> {
    let secrets = api(&controller.client, &api_resource(ResourceKind::Secret), Some(&name.namespace));
    Ok(promptly(secrets.get_opt(&name.name)).await?.filter(|secret| secret.data["type"] == "kubernetes.io/tls"))
}

impl Gateways {
    pub(super) fn named_secrets(&self) -> BTreeSet<Name> {
        let mut named = BTreeSet::new();
        for (name, object) in self.of_kind(ResourceKind::Gateway).filter(|(_, object)| self.is_ours(object)) {
            let Body::Gateway(gateway) = &object.resource.body else { continue };
            let references = gateway.listeners.iter().flat_map(|it| &it.tls).flat_map(|tls| &tls.certificate_refs);
            named.extend(references.map(|to| referenced(name, &to.namespace, &to.name)));
        }
        named.retain(|secret| is_object_name(&secret.namespace) && is_object_name(&secret.name));
        named
    }

    /// Also forgets those that no Gateway names any more.
    fn secrets_to_read(&mut self, all: bool) -> Vec<Name> {
        let named = self.named_secrets();
        for unnamed in self.tried_secrets.extract_if(.., |name| !named.contains(name)).collect::<Vec<_>>() {
            self.set(ResourceKind::Secret, &unnamed, None);
        }
        named.into_iter().filter(|name| all || !self.tried_secrets.contains(name)).collect()
    }
}

/// A reference may hold any text, and this one becomes part of a URL.
fn is_object_name(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    text.len() <= 253 && text.starts_with(is_plain) && text.chars().all(|it| is_plain(it) || it == '-' || it == '.')
}
