//! Where a running proxy gets its table and its certificates. Each source publishes to [`crate::proxy::live::Live`].

pub mod certs;
pub mod consul;
pub mod expiry;
pub mod feed;
pub mod files;
pub mod pod;
mod publisher;
mod watch;
