//! Reads one resource, and then waits for each of its changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Value, json};
use xxhash_rust::xxh64::xxh64;

use super::api::{Api, Call, Error, Reply};
use super::replies;
use super::resource::{Data, Instances, Resource};
use super::restart::Grace;
use crate::model::Snapshot;
use crate::routing::Action;

/// Also how long a connection that died without a word can go unnoticed.
const WAIT: Duration = Duration::from_secs(120);
/// While a check keeps its last result, which must end even if Consul has no news.
const SHORT_WAIT: Duration = Duration::from_secs(5);

/// A caller in a namespace that does not exist, whom no intention of Consul's names, not even `*`.
pub const STRANGER_NAMESPACE: &str = "pointsman-default-policy";

pub struct Reader {
    api: Api,
    resource: Resource,
    /// `None` at first and after a failure, when nothing that was learnt before is relied on.
    position: Option<Position>,
    /// Of the last body that was turned into data.
    digest: Option<u64>,
    sidecar_id: String,
    default_intention: Action,
    grace: Grace,
}

#[derive(Clone, PartialEq)]
pub enum Position {
    Index(u64),
    Hash(String),
    /// An older Consul gives no index with a match, so the list of all intentions is waited on in its place.
    IndexOfList(u64),
    /// This Consul has no such kind of entry, until it is upgraded and so restarted.
    KindUnknown,
}

impl Reader {
    pub fn new(api: Api, resource: Resource) -> Self {
        let (position, digest, sidecar_id, grace) = Default::default();
        Self { api, resource, position, digest, sidecar_id, default_intention: Action::Deny, grace }
    }

    pub fn position(&self) -> Option<Position> {
        self.position.clone()
    }

    /// The first call returns at once, with data. Later ones wait, and give `None` if nothing has changed.
    pub async fn next(&mut self) -> Result<Option<Data>, Error> {
        let outcome = match self.position.take() {
            Some(position) => self.after(position).await,
            None => self.afresh().await,
        };
        if outcome.is_err() {
            self.position = None;
        }
        outcome
    }

    async fn afresh(&mut self) -> Result<Option<Data>, Error> {
        if self.digest.take().is_some() {
            self.grace.note_reconnection(Instant::now());
        }
        match &self.resource {
            Resource::Registration(id) => self.sidecar_id = self.find_sidecar(id).await?,
            Resource::Intentions(service) => self.default_intention = self.default_policy(service).await?,
            Resource::Instances(asked) => {
                self.api.require(&[("service", &asked.service, "read"), ("node", "", "read")]).await?
            }
            _ => {}
        }
        let (mut reply, mut position) = self.ask(self.settled(self.call())).await?;
        if matches!(self.resource, Resource::Intentions(_)) && reply.status.is_success() && reply.index().is_none() {
            (reply, position) = self.match_after(self.settled(Resource::AllIntentions.call())).await?;
        }
        self.accept(reply, position).await
    }

    async fn after(&mut self, position: Position) -> Result<Option<Data>, Error> {
        let wait = if self.grace.is_holding() { SHORT_WAIT } else { WAIT };
        let call = match &position {
            Position::Index(index) => self.call().with("index", index),
            Position::Hash(hash) => self.call().with("hash", hash),
            Position::IndexOfList(index) => Resource::AllIntentions.call().with("index", index),
            Position::KindUnknown => return self.afresh().await,
        };
        let (reply, next) = match position {
            Position::IndexOfList(_) => self.match_after(call.waiting(wait)).await?,
            _ => self.ask(call.waiting(wait)).await?,
        };
        let is_answer = reply.status.is_success() || reply.is_absence();
        match (position, &next) {
            // A restored snapshot, or a server that has not caught up: only a consistent read can tell.
            (Position::Index(old), Position::Index(new)) | (Position::IndexOfList(old), Position::IndexOfList(new))
                if is_answer && *new < old =>
            {
                self.afresh().await
            }
            _ => self.accept(reply, next).await,
        }
    }

    async fn ask(&self, call: Call) -> Result<(Reply, Position), Error> {
        let reply = self.api.send(call).await?;
        let position = match reply.header("x-consul-contenthash") {
            Some(hash) => Position::Hash(hash.into()),
            // With an index of 0, Consul would not wait.
            None => Position::Index(reply.index().unwrap_or(0).max(1)),
        };
        Ok((reply, position))
    }

    async fn match_after(&self, list: Call) -> Result<(Reply, Position), Error> {
        let index = self.api.send(list).await?.success()?.index().unwrap_or(0).max(1);
        Ok((self.api.send(self.settled(self.call())).await?, Position::IndexOfList(index)))
    }

    async fn accept(&mut self, reply: Reply, position: Position) -> Result<Option<Data>, Error> {
        let is_entry = matches!(self.resource, Resource::Entry(..) | Resource::Entries(_));
        if is_entry && !reply.status.is_success() && reply.says("invalid config entry kind") {
            self.position = Some(Position::KindUnknown);
            return Ok(Some(Data::Config(Snapshot::default())));
        }
        let is_absent = matches!(self.resource, Resource::Entry(..)) && reply.is_absence();
        let reply = if is_absent { reply } else { reply.success()?.whole()? };
        if !self.resource.is_agents_own() && reply.header("x-consul-knownleader") == Some("false") {
            return Err(Error::new("no leader vouches for the reply"));
        }
        let digest = Some(xxh64(&reply.body, 0));
        let data = match is_absent {
            _ if digest == self.digest && !self.grace.is_holding() => None,
            true => Some(Data::Config(Snapshot::default())),
            false => Some(self.parse(&reply).await?),
        };
        (self.position, self.digest) = (Some(position), digest);
        Ok(data)
    }

    async fn parse(&mut self, reply: &Reply) -> Result<Data, Error> {
        match &self.resource {
            Resource::Registration(_) => replies::registration(reply).map(Data::Config),
            Resource::Leaf(_) => replies::leaf(reply),
            Resource::Roots => replies::roots(reply),
            Resource::Intentions(service) => {
                let matches: Value = reply.json()?;
                let list = matches.get(&**service).ok_or_else(|| Error::new("the reply is about another service"))?;
                Ok(Data::Intentions { entries: replies::intentions(list)?, default: self.default_intention })
            }
            Resource::AllIntentions => replies::intentions(&reply.json()?).map(Data::Config),
            Resource::Datacenter(_) => replies::datacenter(reply),
            Resource::ServiceNames => replies::names(reply),
            Resource::Entry(..) | Resource::Entries(_) => replies::entries(reply).map(Data::Config),
            Resource::Instances(asked) => {
                let mut instances = replies::instances(reply, asked)?;
                if instances.is_empty() {
                    self.confirm_none(asked).await?;
                }
                self.grace.apply(&mut instances, Instant::now());
                Ok(Data::Config(Snapshot {
                    instances: instances.into_iter().map(Arc::new).collect(),
                    ..Snapshot::default()
                }))
            }
        }
    }

    /// To a token that lacks a right, Consul may send an empty list with no mark on it.
    async fn confirm_none(&self, Instances { service, plain, .. }: &Instances) -> Result<(), Error> {
        let sidecar = format!("{service}-sidecar-proxy");
        let rights = [("service", &**service, "read"), ("node", "", "read"), ("service", &sidecar, "read")];
        self.api.require(&rights[..if *plain { 2 } else { 3 }]).await
    }

    async fn find_sidecar(&self, wanted: &str) -> Result<String, Error> {
        let reply = self.api.send(Call::get(&["agent", "services"])).await?.success()?;
        let unknown = match replies::sidecar_id(&reply, wanted) {
            Ok(id) => return Ok(id),
            Err(unknown) => unknown,
        };
        // The list leaves out what the token may not see.
        self.api.require(&[("service", "", "read")]).await.map_err(|error| match error.is_refusal {
            true => Error::refusal(format!("{error}, and {unknown}")),
            false => error,
        })?;
        Err(unknown)
    }

    /// Only the agent's verdict takes both `default_intention_policy` and the ACL default into account.
    async fn default_policy(&self, service: &str) -> Result<Action, Error> {
        let stranger = format!("spiffe://none.consul/ns/{STRANGER_NAMESPACE}/dc/none/svc/none");
        let question = json!({"Target": service, "ClientCertURI": stranger});
        let call = Call::new(Method::POST, &["agent", "connect", "authorize"]).json(&question);
        let verdict: Value = self.api.json(call).await?;
        let is_default = verdict["Reason"].as_str().is_some_and(|reason| !reason.starts_with("Matched"));
        Ok(if is_default && verdict["Authorized"] == true { Action::Allow } else { Action::Deny })
    }

    fn call(&self) -> Call {
        match self.resource {
            Resource::Registration(_) => Resource::Registration(self.sidecar_id.clone()).call(),
            _ => self.resource.call(),
        }
    }

    /// A leader that has just started can answer before it has replayed its log, unless it is asked not to.
    fn settled(&self, call: Call) -> Call {
        if self.resource.is_agents_own() { call } else { call.with("consistent", "") }
    }
}
