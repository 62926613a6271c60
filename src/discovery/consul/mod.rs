//! Tables and credentials from a running Consul.
//!
//! A `resource` is one thing that Consul knows, a `reader` asks for it, and `replies` turns the answers into the model.
//! `follow` keeps a `watch` on each resource that a proxy `wants`; `survey` reads them once, for the commands that inspect.

mod api;
mod connection;
mod follow;
mod reader;
mod replies;
mod resource;
mod restart;
mod rights;
mod store;
mod survey;
mod wants;
mod watch;

pub use api::{Api, Error};
pub use follow::start;
pub use store::{Key, StoredEntry};
pub use survey::ConsulSnapshot;
