//! Reads the Secrets that our Gateways name, one by one. To watch them would take the right to list all Secrets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use futures_util::StreamExt;
use kube::api::DynamicObject;

use super::{Gateways, api_resource};
use crate::controller::api::{api, promptly};
use crate::controller::{Controller, Name};
use crate::model::gateway::{Body, ResourceKind};
use crate::model::referenced;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Where there are more, they take turns.
const READS_IN_A_LOOK: usize = 20;
const READS_AT_ONCE: usize = 8;

pub(super) struct Tried {
    at: Instant,
    /// Whether the API server has ever given the Secret, or said that there is none.
    is_read: bool,
}

/// Returns once each has been tried, since no Gateway is in force before that. Then it follows them.
pub async fn start(controller: &Arc<Controller>) {
    while !controller.state().gateways.untried_secrets().is_empty() {
        read(controller, false).await;
    }
    tokio::spawn(keep(controller.clone()));
}

async fn keep(controller: Arc<Controller>) {
    let (named, mut next_look) = (controller.state().gateways.secret_named.clone(), Instant::now() + LOOK_EVERY);
    loop {
        drop(tokio::time::timeout_at(next_look.into(), named.notified()).await);
        let looks_again = Instant::now() >= next_look;
        read(&controller, looks_again).await;
        if looks_again {
            next_look = Instant::now() + LOOK_EVERY;
        }
        let mut state = controller.state();
        if state.gateways.is_stale {
            state.publish(Instant::now());
        }
    }
}

async fn read(controller: &Controller, looks_again: bool) {
    let names = controller.state().gateways.secrets_to_read(looks_again);
    let read = |name| async move {
        let found = get(controller, &name).await;
        controller.state().gateways.note_secret(name, found);
    };
    futures_util::stream::iter(names).for_each_concurrent(READS_AT_ONCE, read).await;
}

async fn get(controller: &Controller, name: &Name) -> anyhow::Result<Option<DynamicObject>> {
    let secrets = api(&controller.client, &api_resource(ResourceKind::Secret), Some(&name.namespace));
    Ok(promptly(secrets.get_opt(&name.name)).await?.filter(|secret| secret.data["type"] == "kubernetes.io/tls"))
}

impl Gateways {
    /// Each of our Gateways with each Secret that it names.
    fn secret_references(&self) -> Vec<(&Name, Name)> {
        let mut named = Vec::new();
        for (name, object) in self.of_kind(ResourceKind::Gateway).filter(|(_, object)| self.is_ours(object)) {
            let Body::Gateway(gateway) = &object.resource.body else { continue };
            let references = gateway.listeners.iter().flat_map(|it| &it.tls).flat_map(|tls| &tls.certificate_refs);
            named.extend(references.map(|to| (name, referenced(name, &to.namespace, &to.name))));
        }
        named.retain(|(_, secret)| is_object_name(&secret.namespace) && is_object_name(&secret.name));
        named
    }

    pub(super) fn untried_secrets(&self) -> BTreeSet<Name> {
        let named = self.secret_references().into_iter().map(|(_, secret)| secret);
        named.filter(|secret| !self.tried_secrets.contains_key(secret)).collect()
    }

    pub(super) fn with_unread_secrets(&self) -> HashSet<Name> {
        let is_unread = |secret: &Name| self.tried_secrets.get(secret).is_none_or(|tried| !tried.is_read);
        self.secret_references().into_iter().filter(|(_, it)| is_unread(it)).map(|(name, _)| name.clone()).collect()
    }

    /// The newly named, and with `looks_again` those whose turn it is. Also forgets those that no Gateway names any more.
    fn secrets_to_read(&mut self, looks_again: bool) -> Vec<Name> {
        let named: HashSet<_> = self.secret_references().into_iter().map(|(_, secret)| secret).collect();
        for (unnamed, _) in self.tried_secrets.extract_if(|name, _| !named.contains(name)).collect::<Vec<_>>() {
            self.set(ResourceKind::Secret, &unnamed, None);
        }
        let mut tried: Vec<_> = self.tried_secrets.iter().filter(|_| looks_again).collect();
        tried.sort_by_key(|(_, tried)| tried.at);
        // Those that hold a Gateway back come first, but cannot crowd out the others.
        let (read, unread): (Vec<_>, Vec<_>) = tried.into_iter().partition(|(_, tried)| tried.is_read);
        let due = unread.into_iter().take(READS_IN_A_LOOK / 2).chain(read).take(READS_IN_A_LOOK);
        self.untried_secrets().into_iter().chain(due.map(|(name, _)| name.clone())).collect()
    }

    /// After a failure the Secret stays as it was.
    fn note_secret(&mut self, name: Name, found: anyhow::Result<Option<DynamicObject>>) {
        match &found {
            Ok(secret) => self.set(ResourceKind::Secret, &name, secret.as_ref()),
            Err(error) => tracing::warn!("cannot read the Secret {name}: {error:#}"),
        }
        let was_read = self.tried_secrets.get(&name).is_some_and(|tried| tried.is_read);
        self.is_stale |= found.is_ok() && !was_read;
        self.tried_secrets.insert(name, Tried { at: Instant::now(), is_read: was_read || found.is_ok() });
    }
}

/// A reference may hold any text, and this one becomes part of a URL.
fn is_object_name(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    text.len() <= 253 && text.starts_with(is_plain) && text.chars().all(|it| is_plain(it) || it == '-' || it == '.')
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::controller::state::Facts;
    use crate::model::gateway::CONTROLLER_NAME;

    /// Each names the Secret of its own name.
    fn gateways(count: usize) -> Gateways {
        let mut gateways = Gateways::default();
        let mut set = |kind, name: Name, spec: Value| {
            let object = serde_json::from_value(json!({"metadata": {"name": name.name}, "spec": spec})).unwrap();
            gateways.set(kind, &name, Some(&object));
        };
        set(ResourceKind::GatewayClass, Name::new("", "ours"), json!({"controllerName": CONTROLLER_NAME}));
        for name in (0..count).map(name) {
            let tls = json!({"certificateRefs": [{"name": name.name}]});
            let listener = json!({"name": "tls", "port": 443, "protocol": "HTTPS", "tls": tls});
            set(ResourceKind::Gateway, name, json!({"gatewayClassName": "ours", "listeners": [listener]}));
        }
        gateways
    }

    fn name(index: usize) -> Name {
        Name::new("default", &format!("edge-{index}"))
    }

    #[test]
    fn a_secret_that_was_never_read_holds_back_its_gateway_and_no_other() {
        let mut gateways = gateways(2);
        gateways.note_secret(name(1), Ok(None));
        let mut lacking_after = |found| {
            gateways.note_secret(name(0), found);
            gateways.commit(&mut Facts::default());
            assert!(!gateways.is_stale);
            Vec::from_iter(gateways.lacking_secrets.clone())
        };
        assert_eq!(lacking_after(Err(anyhow::anyhow!("no answer"))), [name(0)]);
        assert_eq!(lacking_after(Ok(None)), []);
        assert_eq!(lacking_after(Err(anyhow::anyhow!("no answer"))), []);
    }

    #[test]
    fn many_secrets_take_turns() {
        let mut gateways = gateways(READS_IN_A_LOOK * 3);
        let mut look = || {
            let names = gateways.secrets_to_read(true);
            names.iter().for_each(|name| gateways.note_secret(name.clone(), Ok(None)));
            names
        };
        let all = BTreeSet::from_iter(look());
        let turns = [look(), look(), look()];
        assert!(turns.iter().all(|turn| turn.len() == READS_IN_A_LOOK));
        assert_eq!(BTreeSet::from_iter(turns.concat()), all);
    }
}
