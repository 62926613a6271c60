//! What the token may do, and what Consul does with a caller that no intention names.
//!
//! Consul leaves out of a list what the token may not see, and does not always say so. Rights are therefore asked for.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::api::{Api, Call, Error};
use crate::routing::Action;

/// The most that Consul answers at once.
const MAX_QUESTIONS: usize = 64;
/// The name of a service, and of a namespace, that nobody has.
const STRANGER: &str = "pointsman-default-policy";

/// A kind of resource and the name of one, or an empty name for all.
pub type Readable<'a> = (&'a str, &'a str);

impl Api {
    /// Whether the token may read each, here or in another datacenter.
    pub(super) async fn may_read(&self, things: &[Readable<'_>], remote: Option<&str>) -> Result<Vec<bool>, Error> {
        let mut verdicts = Vec::new();
        for some in things.chunks(MAX_QUESTIONS) {
            let question = |&(kind, name): &Readable| json!({"Resource": kind, "Segment": name, "Access": "read"});
            let call = Call::new(Method::POST, &["internal", "acl", "authorize"]).in_datacenter(remote);
            let reply = self.send(call.json(&some.iter().map(question).collect())).await?;
            if reply.status == StatusCode::UNAUTHORIZED && reply.says("ACL support disabled") {
                return Ok(vec![true; things.len()]);
            }
            let answers: Value = reply.success()?.json()?;
            verdicts.extend((0..some.len()).map(|index| answers[index]["Allow"] == true));
        }
        Ok(verdicts)
    }

    pub(super) async fn must_read(&self, things: &[Readable<'_>], remote: Option<&str>) -> Result<(), Error> {
        match things.iter().zip(self.may_read(things, remote).await?).find(|(_, may)| !may) {
            None => Ok(()),
            Some(((kind, ""), _)) => Err(Error::denial(format!("the token lacks read on every {kind}"))),
            Some(((kind, name), _)) => Err(Error::denial(format!("the token lacks read on the {kind} {name}"))),
        }
    }

    /// Only the agent's verdict takes in both `default_intention_policy` and the ACL default. It needs write on `own`.
    pub(super) async fn default_policy(&self, own: &str) -> Result<Action, Error> {
        // Not even `*` names a caller from another namespace.
        let stranger = format!("spiffe://none.consul/ns/{STRANGER}/dc/none/svc/{STRANGER}");
        let question = json!({"Target": own, "ClientCertURI": stranger});
        let verdict: Value =
            self.json(Call::new(Method::POST, &["agent", "connect", "authorize"]).json(&question)).await?;
        let is_default = verdict["Reason"].as_str().is_some_and(|reason| !reason.starts_with("Matched"));
        Ok(allow_if(is_default && verdict["Authorized"] == true))
    }

    /// The same for a token that may only read. `is_masked` if an intention from `*` to `*` would answer instead.
    pub(super) async fn guess_default_policy(&self, callee: &str, is_masked: bool) -> Result<Action, Error> {
        match self.default_policy(callee).await {
            Err(error) if error.lacks_rights => {}
            outcome => return outcome,
        }
        let call =
            Call::get(&["connect", "intentions", "check"]).with("source", STRANGER).with("destination", STRANGER);
        let reply = self.send(call).await?;
        match reply.header("x-consul-default-acl-policy").filter(|_| is_masked || !reply.status.is_success()) {
            Some(policy) => Ok(allow_if(policy == "allow")),
            None => Ok(allow_if(reply.success()?.json::<Value>()?["Allowed"] == true)),
        }
    }
}

fn allow_if(holds: bool) -> Action {
    if holds { Action::Allow } else { Action::Deny }
}
