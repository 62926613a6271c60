//! Tables and credentials from a running Consul.
//!
//! `resource` lists the queries, `reader` runs one, and `replies` converts the responses to the model. `wants` works
//! out which resources a proxy needs, and `follow` keeps a `watch` on each. `survey` reads them once, for the
//! inspection commands.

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
