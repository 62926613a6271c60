//! Where a running proxy gets its table and its certificates. Each source publishes to [`crate::proxy::live::Live`].

pub(crate) mod certs;
pub mod consul;
pub(crate) mod expiry;
pub(crate) mod feed;
pub mod files;
pub(crate) mod pod;
mod publisher;
mod watch;
