//! The containers and the volume that a pod gets.

use std::fmt::Display;
use std::num::NonZeroU16;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Injector, SIDECAR, field};
use crate::discovery::feed::AUDIENCE;
use crate::kubernetes::capture::annotations::Annotations;
use crate::kubernetes::capture::hooks::Hooks;
use crate::kubernetes::capture::{Exemptions, METRICS_PORT, SIDECAR_GROUP, SIDECAR_USER};
use crate::kubernetes::controller::host_name;

const PROGRAM: &str = "/pointsman";
const TOKEN_VOLUME: &str = "pointsman-token";
const TOKEN_FOLDER: &str = "/var/run/secrets/pointsman";

impl Injector<'_> {
    /// A container that proves its pod to the controller and follows the feed.
    pub fn proxy(&self, command: &str) -> Value {
        let from_pod = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let ready = json!({"path": "/ready", "port": METRICS_PORT});
        let mut env = vec![
            from_pod("POINTSMAN_POD_IP", "status.podIP"),
            variable("POINTSMAN_PROBES", format!("$(POINTSMAN_POD_IP):{METRICS_PORT}")),
            variable("POINTSMAN_CONTROLLER", format!("https://{}", host_name(self.namespace))),
            variable("POINTSMAN_CONTROLLER_ROOT", self.root),
            variable("POINTSMAN_TOKEN_FILE", format!("{TOKEN_FOLDER}/token")),
            from_pod("POINTSMAN_POD_ADDRESSES", "status.podIPs"),
        ];
        let more = self.template.sidecar_env.as_object().into_iter().flatten();
        env.extend(
            more.map(|(name, value)| variable(name, value.as_str().map_or_else(|| value.to_string(), Into::into))),
        );
        json!({
            "name": SIDECAR,
            "image": self.template.image,
            "imagePullPolicy": self.template.image_pull_policy,
            "command": [PROGRAM, command],
            "env": env,
            "ports": [{"name": "mesh-metrics", "containerPort": METRICS_PORT}],
            "resources": self.template.sidecar_resources,
            "securityContext": security(SIDECAR_USER, SIDECAR_GROUP, &[]),
            "volumeMounts": [{"name": TOKEN_VOLUME, "mountPath": TOKEN_FOLDER, "readOnly": true}],
            "startupProbe": {"httpGet": ready, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 600},
            "readinessProbe": {"httpGet": ready, "periodSeconds": 5, "timeoutSeconds": 3},
        })
    }

    pub(super) fn sidecar(
        &self,
        annotations: &mut Annotations,
        captures: bool,
        port: u16,
        hooks: &Hooks,
    ) -> Result<Value> {
        let mut sidecar = self.proxy("sidecar");
        // SIGTERM comes only once the application has exited, so there is nothing left to wait for by then.
        let mut args = Vec::from(["--drain-lead=0s", "--drain-outbound=0s", "--drain-deadline=2s"].map(String::from));
        args.push(format!("--lifecycle-port={port}"));
        args.extend(captures.then(|| "--captured".into()));
        args.extend(
            annotations.number::<NonZeroU16>("consul-envoy-proxy-concurrency").map(|n| format!("--workers={n}")),
        );
        if !hooks.is_empty() {
            // The kubelet expands `$(NAME)` in arguments.
            args.push(format!("--hooks={}", serde_json::to_string(hooks)?.replace('$', "$$")));
        }
        sidecar["args"] = args.into();
        sidecar["restartPolicy"] = "Always".into();
        sidecar["lifecycle"] =
            json!({"preStop": {"exec": {"command": [PROGRAM, "drain", format!("--lifecycle-port={port}")]}}});
        for resource in ["cpu", "memory"] {
            let [request, limit] =
                ["request", "limit"].map(|it| annotations.text(&format!("sidecar-proxy-{resource}-{it}")));
            // A request is the limit unless it is given, since the default request may lie above that limit.
            for (bound, quantity) in [("requests", request.or(limit)), ("limits", limit)] {
                if let Some(quantity) = quantity {
                    *field(field(&mut sidecar["resources"], bound)?, resource)? = quantity.into();
                }
            }
        }
        Ok(sidecar)
    }

    pub(super) fn capture(&self, exemptions: &Exemptions, sidecar: &Value) -> Value {
        fn flags(name: &str, values: &[impl Display]) -> Vec<String> {
            values.iter().map(|value| format!("--exclude-{name}={value}")).collect()
        }
        let args = [
            flags("inbound-ports", &exemptions.inbound_ports),
            flags("outbound-ports", &exemptions.outbound_ports),
            flags("outbound-cidrs", &exemptions.outbound_ranges),
            flags("uids", &exemptions.users),
        ];
        json!({
            "name": super::CAPTURE,
            "image": self.template.image,
            "imagePullPolicy": self.template.image_pull_policy,
            "command": [PROGRAM, "capture"],
            "args": args.concat(),
            "resources": sidecar["resources"],
            "securityContext": security(0, 0, &["NET_ADMIN"]),
        })
    }
}

pub fn token_volume() -> Value {
    let token = json!({"audience": AUDIENCE, "expirationSeconds": 3600, "path": "token"});
    json!({"name": TOKEN_VOLUME, "projected": {"sources": [{"serviceAccountToken": token}]}})
}

fn variable(name: &str, value: impl Display) -> Value {
    json!({"name": name, "value": value.to_string()})
}

fn security(user: u32, group: u32, capabilities: &[&str]) -> Value {
    json!({
        "runAsUser": user,
        "runAsGroup": group,
        "runAsNonRoot": user != 0,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"], "add": capabilities},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}
