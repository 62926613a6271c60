//! Keeps each service's last good chain in a ConfigMap, for the replica that starts while its entries are broken.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams};
use serde_json::json;

use super::secrets::fingerprint;
use super::{api, object, promptly};
use crate::controller::inject::text;
use crate::controller::state::Fact;
use crate::controller::{Controller, OWN_NAME};
use crate::identity::ServiceName;
use crate::model::Entry;

pub const LABEL: &str = "pointsman.dev/last-good-chain";
const FORMAT: &str = "1";
const LOOK_EVERY: Duration = Duration::from_secs(1);
const WRITES_AT_A_TIME: usize = 200;

pub fn resource() -> ApiResource {
    super::resource("v1", "ConfigMap", "configmaps")
}

pub fn read(stored: &DynamicObject) -> Option<(ServiceName, Vec<Entry>)> {
    let data = Some(&stored.data["data"]).filter(|data| data["format"] == FORMAT)?;
    Some((text(&data["service"]).into(), serde_json::from_str(text(&data["entries"])).ok()?))
}

pub async fn keep(controller: Arc<Controller>) {
    for round in 0_u64.. {
        tokio::time::sleep(LOOK_EVERY).await;
        if !controller.is_leader.load(SeqCst) {
            if round % 5 == 0 {
                let mut state = controller.state();
                let changed = state.chains.defer_to_stored().into_iter().map(Fact::Chain).collect();
                state.refresh(&changed);
            }
            continue;
        }
        let unstored: Vec<_> = controller.state().chains.unstored().take(WRITES_AT_A_TIME).collect();
        for (service, entries) in unstored {
            match write(&controller, &service, entries.as_deref()).await {
                Ok(()) => controller.state().chains.set_stored(service, entries),
                Err(error) => tracing::warn!("cannot store the last good chain of {service}: {error:#}"),
            }
        }
    }
}

async fn write(controller: &Controller, service: &ServiceName, entries: Option<&[Entry]>) -> Result<()> {
    let maps = api(&controller.client, &resource(), Some(&controller.settings.pod.namespace));
    let name = format!("pointsman-chain-{:.32}", fingerprint(&service.to_string()));
    let Some(entries) = entries else { return promptly(maps.delete(&name, &DeleteParams::default())).await.map(drop) };
    let data = json!({"data": {"format": FORMAT, "service": service, "entries": serde_json::to_string(entries)?}});
    let mut map = object(&resource(), &name, data);
    map.labels_mut().insert(LABEL.into(), "true".into());
    promptly(maps.patch(&name, &PatchParams::apply(OWN_NAME).force(), &Patch::Apply(map))).await.map(drop)
}
