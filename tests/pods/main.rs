//! What can be shown of Kubernetes without a cluster. `tests/kubernetes` has the rest.

mod feed;
mod inject;
#[path = "../support/mod.rs"]
mod support;
