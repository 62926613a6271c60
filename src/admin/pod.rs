//! What a sidecar answers to the kubelet and to its own pod.

use http::{Request, StatusCode};
use hyper::body::Incoming;

use super::{Reply, text};
use crate::kubernetes::capture::hooks::Hooks;
use crate::proxy::Proxy;

pub async fn hook(hooks: &Hooks, request: &Request<Incoming>) -> Reply {
    let Some(hook) = hooks.get(request.uri().path()) else {
        return text(StatusCode::NOT_FOUND, "this listener has only the pod's probes");
    };
    match hook.run(request.headers()).await {
        Ok(()) => text(StatusCode::OK, "ok"),
        Err(error) => text(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")),
    }
}

/// The paths are Consul's, which Jobs written for it call. The kubelet itself ends the sidecar after the application.
pub fn lifecycle(proxy: &Proxy, path: &str) -> Reply {
    match path {
        "/graceful_shutdown" => {
            proxy.begin_drain();
            text(StatusCode::OK, "draining")
        }
        "/graceful_startup" => text(StatusCode::OK, "started"),
        _ => text(StatusCode::NOT_FOUND, "this listener has only /graceful_startup and /graceful_shutdown"),
    }
}
