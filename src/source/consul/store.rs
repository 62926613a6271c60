//! Consul as a store: config entries with check-and-set, and keys with sessions.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, Call, Error};
use crate::model::Kind;

/// An entry as Consul spells it, with every field kept, so that writing it back loses nothing.
#[derive(Clone, Debug)]
pub struct StoredEntry {
    pub json: Value,
    pub modify_index: u64,
}

#[derive(Clone, Debug)]
pub struct Key {
    pub name: String,
    pub value: Vec<u8>,
    pub modify_index: u64,
    /// The session that holds its lock.
    pub holder: Option<Session>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Session(String);

/// What must hold for a key to be written.
#[derive(Clone, Copy)]
pub enum Condition<'a> {
    /// It still has this modify index. 0 means that it does not exist.
    Unchanged(u64),
    /// No other session holds it. This one then does.
    Acquire(&'a Session),
    /// This session holds it. None then does.
    Release(&'a Session),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KeyReply {
    key: String,
    value: Option<String>,
    modify_index: u64,
    session: Option<Session>,
}

impl Api {
    pub async fn entry(&self, kind: Kind, name: &str) -> Result<Option<StoredEntry>, Error> {
        let reply = self.send(Call::get(&["config", kind.native_name(), name]).with("consistent", "")).await?;
        if reply.is_absence() {
            return Ok(None);
        }
        let json: Value = reply.success()?.json()?;
        let modify_index = json["ModifyIndex"].as_u64().ok_or_else(|| Error::new("the entry has no ModifyIndex"))?;
        Ok(Some(StoredEntry { json, modify_index }))
    }

    /// False if someone else wrote it since `modify_index`, which is 0 for a new entry.
    pub async fn put_entry(&self, entry: &Value, modify_index: u64) -> Result<bool, Error> {
        self.json(Call::new(Method::PUT, &["config"]).with("cas", modify_index).json(entry)).await
    }

    pub async fn key(&self, name: &str) -> Result<Option<Key>, Error> {
        Ok(self.read_keys(key_call(Method::GET, name)).await?.pop())
    }

    pub async fn keys(&self, prefix: &str) -> Result<Vec<Key>, Error> {
        self.read_keys(key_call(Method::GET, prefix).with("recurse", "")).await
    }

    async fn read_keys(&self, call: Call) -> Result<Vec<Key>, Error> {
        let reply = self.send(call.with("consistent", "")).await?.whole()?;
        if reply.is_absence() {
            return Ok(Vec::new());
        }
        let key = |KeyReply { key, value, modify_index, session }| {
            let value = BASE64_STANDARD.decode(value.unwrap_or_default()).map_err(Error::new)?;
            Ok(Key { name: key, value, modify_index, holder: session })
        };
        reply.success()?.json::<Vec<KeyReply>>()?.into_iter().map(key).collect()
    }

    /// False if the condition does not hold.
    pub async fn put_key(&self, name: &str, value: Vec<u8>, condition: Condition<'_>) -> Result<bool, Error> {
        let call = key_call(Method::PUT, name).body(value);
        let call = match condition {
            Condition::Unchanged(index) => call.with("cas", index),
            Condition::Acquire(session) => call.with("acquire", &session.0),
            Condition::Release(session) => call.with("release", &session.0),
        };
        self.json(call).await
    }

    /// False if someone else wrote it since `modify_index`.
    pub async fn delete_key(&self, name: &str, modify_index: u64) -> Result<bool, Error> {
        self.json(key_call(Method::DELETE, name).with("cas", modify_index)).await
    }

    /// Unless it is renewed within `ttl`, which is 10 s at the least, it ends, and its locks are free at once.
    pub async fn create_session(&self, name: &str, ttl: Duration) -> Result<Session, Error> {
        let session = json!({"Name": name, "TTL": format!("{}s", ttl.as_secs()), "LockDelay": "0s"});
        let created: Value = self.json(Call::new(Method::PUT, &["session", "create"]).json(&session)).await?;
        Session::deserialize(&created["ID"]).map_err(Error::new)
    }

    /// False if it has ended.
    pub async fn renew_session(&self, session: &Session) -> Result<bool, Error> {
        let reply = self.send(Call::new(Method::PUT, &["session", "renew", &session.0])).await?;
        Ok(reply.status != StatusCode::NOT_FOUND && reply.success().map(|_| true)?)
    }

    pub async fn destroy_session(&self, session: &Session) -> Result<(), Error> {
        self.send(Call::new(Method::PUT, &["session", "destroy", &session.0])).await?.success().map(drop)
    }
}

fn key_call(method: Method, name: &str) -> Call {
    Call::new(method, &["kv"].into_iter().chain(name.split('/')).collect::<Vec<_>>())
}
