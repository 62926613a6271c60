//! The rollout store in a Kubernetes namespace. State is kept in a ConfigMap, and each config entry's status tells when
//! the sidecars have applied it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::api::ApiResource;
use serde_json::{Value, json};

use crate::config::read::Format;
use crate::kubernetes::controller::outside::Namespace;
use crate::kubernetes::controller::{Condition, crds, resource};
use crate::model::identity::{DEFAULT_NAMESPACE, ServiceName};
use crate::model::{Declared, Entry, Instance, Kind, Snapshot};
use crate::rollout::Document;
use crate::rollout::steps::Propagation;
use crate::rollout::store::{ClusterStore, StoreFuture, Versioned, is_blank};

const STATE_KEY: &str = "state.json";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const US: &str = "pointsman-rollout";

pub struct Kubernetes(pub Namespace);

impl ClusterStore for Kubernetes {
    fn place(&self, name: &str) -> String {
        format!("the ConfigMap {}/{US}-{name}", self.0.name)
    }

    fn load<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Versioned<Vec<u8>>> {
        Box::pin(self.load(name))
    }

    fn save<'a>(&'a self, name: &'a str, state: Versioned<String>) -> StoreFuture<'a, bool> {
        Box::pin(self.save(name, state))
    }

    fn document<'a>(&'a self, kind: Kind, name: &'a ServiceName) -> StoreFuture<'a, Versioned<Document>> {
        Box::pin(self.document(kind, name))
    }

    fn put<'a>(&'a self, entry: &'a Entry, document: Versioned<Document>) -> StoreFuture<'a, bool> {
        Box::pin(self.put(entry, document))
    }

    fn instances<'a>(&'a self, service: &'a ServiceName) -> StoreFuture<'a, Snapshot> {
        Box::pin(self.instances(service))
    }

    fn arrival<'a>(&'a self, entries: &'a [(Kind, ServiceName)], elapsed: Duration) -> StoreFuture<'a, Propagation> {
        Box::pin(self.arrival(entries, elapsed))
    }
}

impl Kubernetes {
    async fn load(&self, name: &str) -> Result<Versioned<Vec<u8>>> {
        let found = self.0.get(&config_maps(), &format!("{US}-{name}")).await;
        let found = found.with_context(|| format!("cannot read {}", self.place(name)))?.unwrap_or_default();
        Ok(Versioned { value: found["data"][STATE_KEY].as_str().unwrap_or_default().into(), version: version(&found) })
    }

    async fn save(&self, name: &str, Versioned { value, version }: Versioned<String>) -> Result<bool> {
        let mut object = blank(&config_maps(), &format!("{US}-{name}"));
        (object["metadata"]["resourceVersion"], object["data"][STATE_KEY]) = (version.into(), value.into());
        self.0.put(&config_maps(), object).await.with_context(|| format!("cannot write {}", self.place(name)))
    }

    async fn document(&self, kind: Kind, service: &ServiceName) -> Result<Versioned<Document>> {
        let (document, object) = self.object(kind, service).await?;
        Ok(Versioned { value: document, version: version(&object) })
    }

    async fn object(&self, kind: Kind, ServiceName { namespace, name }: &ServiceName) -> Result<(Document, Value)> {
        ensure!(&**namespace == DEFAULT_NAMESPACE, "name the service as `{name}`, and its namespace with --namespace");
        let place = format!("the {kind} {}/{name}", self.0.name);
        let resource = crds::resource(kind);
        let found = self.0.get(&resource, name).await.with_context(|| format!("cannot read {place}"))?;
        let object = found.unwrap_or_else(|| blank(&resource, name));
        Ok((Document { place, format: Format::Json, text: object.to_string() }, object))
    }

    /// Writes an entry, even a blank one. That is deleted only after its status shows that the sidecars have it, since
    /// a deleted object has no status.
    async fn put(&self, entry: &Entry, Versioned { value: document, .. }: Versioned<Document>) -> Result<bool> {
        let written = self.0.put(&crds::resource(entry.kind()), serde_json::from_str(&document.text)?).await;
        written.with_context(|| format!("cannot write {}", document.place))
    }

    /// Entries are read as those of the default namespace, so their instances must be too.
    async fn instances(&self, service: &ServiceName) -> Result<Snapshot> {
        let declared = |mut instance: Instance| {
            instance.service.namespace.clear();
            Arc::new(Declared::new(instance))
        };
        let instances = self.0.instances(&service.name).await?.into_iter().map(declared).collect();
        Ok(Snapshot { instances, ..Snapshot::default() })
    }

    async fn arrival(&self, entries: &[(Kind, ServiceName)], _: Duration) -> Result<Propagation> {
        for (kind, service) in entries {
            let (document, object) = self.object(*kind, service).await?;
            let Some(version) = version(&object) else { continue };
            let arrival = arrival(&document.place, &object);
            if arrival != Propagation::Done {
                return Ok(arrival);
            }
            if object["metadata"]["labels"][MANAGED_BY] == US && is_blank(&document.entry(*kind, service)?) {
                // A blank entry has no effect, so a failure to delete it, such as for lack of rights, is ignored.
                self.0.delete(&crds::resource(*kind), &service.name, Some(version)).await.ok();
            }
        }
        Ok(Propagation::Done)
    }
}

fn arrival(place: &str, object: &Value) -> Propagation {
    let conditions: Vec<Condition> = serde_json::from_value(object["status"]["conditions"].clone()).unwrap_or_default();
    // Consul's own CRDs drop `observedGeneration`, so the message has it too.
    let generation = format!("generation {} ", object["metadata"]["generation"]);
    let find = |kind: &str| conditions.iter().find(|condition| condition.r#type == kind);
    match find("Applied").filter(|applied| applied.message.starts_with(&generation)) {
        None => Propagation::Pending(Some(format!("the controller has not reported on {generation}of {place}"))),
        Some(applied) if applied.status == "True" => Propagation::Done,
        Some(applied) => match find("Synced").filter(|synced| synced.status == "False") {
            Some(synced) => Propagation::Refused(format!("{place} is refused: {}", synced.message)),
            None => Propagation::Pending(Some(format!("{place}: {}", applied.message))),
        },
    }
}

fn config_maps() -> ApiResource {
    resource("v1", "ConfigMap", "configmaps")
}

fn blank(resource: &ApiResource, name: &str) -> Value {
    let metadata = json!({"name": name, "labels": {MANAGED_BY: US}});
    json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata})
}

fn version(object: &Value) -> Option<String> {
    object["metadata"]["resourceVersion"].as_str().map(Into::into)
}
