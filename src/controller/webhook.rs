//! Answers to the API server's admission reviews.

use k8s_openapi::ByteString;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::entries::{Object, Refusal};
use super::inject::{Injector, text};
use super::verdict::{sentence, sentences};
use super::{Controller, Name};
use crate::compile::Survey;
use crate::model::{Diagnostic, Kind};

pub fn inject(controller: &Controller, mut review: Value) -> Value {
    let namespace = text(&review["request"]["namespace"]);
    let captures = controller.state().captures.get(namespace).copied();
    let injector = Injector {
        template: &controller.settings.sidecar,
        namespace: &controller.settings.pod.namespace,
        root: &controller.serving.root,
        captures,
    };
    let mut pod = review.pointer_mut("/request/object").map(Value::take).unwrap_or_default();
    let outcome = injector.inject(&mut pod).map(|warnings| {
        let fields = ["/metadata/annotations", "/metadata/labels", "/spec"].into_iter();
        let patch = fields.filter_map(|path| Some(json!({"op": "add", "path": path, "value": pod.pointer(path)?})));
        let patch = ByteString(patch.collect::<Value>().to_string().into());
        json!({"patchType": "JSONPatch", "patch": patch, "warnings": warnings})
    });
    respond(&review, outcome.map_err(|error| format!("{error:#}")))
}

/// Refuses only what is wrong whatever else there is, so that entries can be applied in any order.
pub fn validate(controller: &Controller, review: Value) -> Value {
    respond(&review, examine(controller, &review["request"]).map(|warnings| json!({"warnings": warnings})))
}

fn examine(controller: &Controller, request: &Value) -> Result<Vec<String>, String> {
    let kind: Kind = serde_json::from_value(request["kind"]["kind"].clone()).map_err(|error| error.to_string())?;
    let object: DynamicObject = serde_json::from_value(request["object"].clone()).map_err(|error| error.to_string())?;
    if object.metadata.deletion_timestamp.is_some() {
        return Ok(Vec::new());
    }
    let entry = match Object::of(kind, &object, &controller.settings).entry {
        Ok(entry) => entry,
        Err(Refusal { reason: "Invalid", message }) => return Err(message),
        Err(Refusal { message, .. }) => return Ok(vec![message]),
    };
    let survey = Survey::of(std::slice::from_ref(&entry));
    let problems = survey.diagnostics(kind, &entry.name).iter().filter(|problem| !problem.is_moot_in_pods());
    let (errors, warnings): (Vec<_>, Vec<_>) = problems.cloned().partition(Diagnostic::is_error);
    if !errors.is_empty() {
        return Err(sentences(&errors));
    }
    let key = (kind, Name::new(&object.namespace().unwrap_or_default(), &object.name_any()));
    let rival = controller.state().entries.rival(&key, &entry).map(|refusal| refusal.message);
    Ok(warnings.iter().map(sentence).chain(rival).collect())
}

fn respond(review: &Value, outcome: Result<Value, String>) -> Value {
    let allowed = outcome.is_ok();
    let mut response = outcome.unwrap_or_else(|message| json!({"status": {"code": 400, "message": message}}));
    (response["allowed"], response["uid"]) = (allowed.into(), review["request"]["uid"].clone());
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}
