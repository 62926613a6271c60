//! One reading of Consul, for the commands that inspect a configuration.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::api::{Api, Call, Error};
use super::reader::{Reader, STRANGER_NAMESPACE};
use super::replies;
use super::resource::{Data, Instances, Resource, merge};
use super::wants::{Known, Wants};
use crate::compile::{Compiler, Options, Purpose};
use crate::model::{Code, Diagnostic, Kind, Snapshot};
use crate::routing::Action;

/// Kinds of entry that Pointsman does not act on, and what follows from that.
const OTHER_KINDS: [(&str, &str); 6] = [
    ("ingress-gateway", "that gateway must stay on Envoy"),
    ("terminating-gateway", "that gateway must stay on Envoy"),
    ("api-gateway", "that gateway must stay on Envoy"),
    ("exported-services", "callers in peers and other partitions are refused"),
    ("sameness-group", "nothing in a peer or another partition is reached"),
    ("jwt-provider", "a service whose intentions use it refuses all traffic"),
];

pub struct Survey {
    pub snapshot: Snapshot,
    /// What to compile the snapshot with.
    pub options: Options,
}

impl Survey {
    /// What a proxy or a question with this purpose would use, and the intentions of its callees.
    pub async fn of(api: &Api, purpose: &Purpose) -> Result<Self> {
        let options = Options::new(replies::purpose(purpose));
        let (mut known, mut compiler) = (Known::new(), Compiler::new(options.clone()));
        let mut wants = Wants::of(purpose, &known, &mut compiler);
        while let Some(resource) = wants.resources.keys().find(|resource| !known.contains_key(resource)) {
            let data = match resource {
                // The reader of a sidecar's chains need not be allowed to get its certificate.
                Resource::Leaf(service) => {
                    let datacenter = datacenter(api, service).await?;
                    Data::Leaf { chain: String::new(), key: String::new(), datacenter }
                }
                Resource::Intentions(_) => Data::Config(Snapshot::default()),
                _ => read(api, resource).await?,
            };
            known.insert(resource.clone(), Arc::new(data));
            wants = Wants::of(purpose, &known, &mut compiler);
        }
        known.retain(|resource, _| wants.resources.contains_key(resource));
        known.insert(Resource::AllIntentions, Arc::new(read(api, &Resource::AllIntentions).await?));
        let snapshot = merge(known.values().map(|data| &**data));
        let callee = crate::compile::services(&snapshot).pop_first().map_or("consul".into(), |service| service.name);
        let (datacenter, default_intention) =
            (wants.datacenter.unwrap_or_default(), default_policy(api, &callee).await?);
        Ok(Self { snapshot, options: Options { datacenter, default_intention, ..options } })
    }

    /// Every entry and every sidecar of the agent's datacenter, with a warning for each other thing in use.
    pub async fn whole(api: &Api) -> Result<Self> {
        api.require(&[("service", "", "read"), ("node", "", "read")])
            .await
            .context("cannot read the catalog from Consul")?;
        let mut parts = vec![read(api, &Resource::AllIntentions).await?];
        for kind in Kind::ALL.iter().filter(|kind| **kind != Kind::ServiceIntentions) {
            parts.push(read(api, &Resource::Entries(kind.native_name())).await?);
        }
        let Data::Names(names) = read(api, &Resource::ServiceNames).await? else { bail!("Consul lists no services") };
        for service in names {
            parts.push(read(api, &Resource::Instances(Instances { service, remote: None, plain: true })).await?);
        }
        let mut snapshot = merge(&parts);
        let gateways = snapshot.instances.extract_if(.., |it| !it.service.kind.is_empty() && !it.is_proxy());
        let gateways: BTreeSet<_> = gateways.map(|it| format!("{} {}", it.service.kind, it.service.name)).collect();
        snapshot.diagnostics.extend(gateways.into_iter().map(|it| unsupported(it, "it must stay on Envoy")));
        snapshot.instances.retain(|instance| instance.mesh_address().is_some());
        for (kind, consequence) in OTHER_KINDS {
            snapshot.diagnostics.extend(in_use(api, &["config", kind], kind, consequence).await);
        }
        snapshot
            .diagnostics
            .extend(in_use(api, &["peerings"], "peering", "nothing in a peer is reached or admitted").await);
        let purpose = Purpose::Inspect { services: Vec::new(), caller: None, plain: false };
        Ok(Self {
            snapshot,
            options: Options { datacenter: datacenter(api, "consul").await?, ..Options::new(purpose) },
        })
    }
}

/// Another datacenter that does not answer is worth a warning, and no more.
async fn read(api: &Api, resource: &Resource) -> Result<Data> {
    let cause = format!("cannot read {resource} from Consul");
    match Reader::new(api.clone(), resource.clone()).next().await {
        Err(error) if resource.is_remote() => {
            let warning = Diagnostic::warning(Code::Unreadable, format!("{cause}: {error}"));
            Ok(Data::Config(Snapshot { diagnostics: vec![warning], ..Snapshot::default() }))
        }
        outcome => outcome.context(cause.clone())?.context(cause),
    }
}

async fn datacenter(api: &Api, service: &str) -> Result<String> {
    match read(api, &Resource::Datacenter(service.into())).await? {
        Data::Datacenter(name) => Ok(name),
        _ => bail!("Consul names no datacenter"),
    }
}

/// Unlike the question that a sidecar puts to its agent, this one needs only the right to read.
async fn default_policy(api: &Api, callee: &str) -> Result<Action> {
    let call = Call::get(&["connect", "intentions", "check"]).with("source", format!("{STRANGER_NAMESPACE}/none"));
    let verdict: Value = api.json(call.with("destination", callee)).await.context("cannot read the default policy")?;
    Ok(if verdict["Allowed"] == true { Action::Allow } else { Action::Deny })
}

async fn in_use(api: &Api, path: &[&str], kind: &str, consequence: &str) -> Vec<Diagnostic> {
    let list = async {
        let reply = api.send(Call::get(path)).await?;
        if reply.status == 404 || !reply.status.is_success() && reply.says("invalid config entry kind") {
            return Ok::<_, Error>(Value::Null);
        }
        reply.success()?.whole()?.json()
    };
    let warn = |item: &Value| unsupported(format!("{kind} {}", item["Name"].as_str().unwrap_or_default()), consequence);
    match list.await {
        Ok(list) => replies::items(&list).into_iter().flatten().map(warn).collect(),
        Err(error) => {
            vec![Diagnostic::warning(Code::Unreadable, format!("cannot tell if any {kind} is in use: {error}"))]
        }
    }
}

fn unsupported(subject: String, consequence: &str) -> Diagnostic {
    let warning = Diagnostic::warning(Code::Unsupported, format!("not supported: {consequence}"));
    Diagnostic { file: replies::origin().file, subject, ..warning }
}
