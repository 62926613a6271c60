//! Pointsman, a service-mesh sidecar. `docs/architecture.md` is the map.
//!
//! The modules stand in layers, and each imports only from its own layer and those above it.

// Vocabulary: no I/O, no clock.
pub mod address;
pub mod identity;
pub mod message;
pub mod model;
pub mod pattern;

// Reading: no sockets.
pub mod filter;
pub mod read;

// Deciding: time and randomness are arguments.
pub mod compile;
pub mod explain;
pub mod routing;
pub mod steps;

// Wire: knows nothing of routing.
pub mod ca;
pub mod client;
pub mod telemetry;
pub mod wire;

// Running: sources publish to `live`, and the proxy reads it.
pub mod capture;
pub mod checks;
#[cfg(feature = "kubernetes")]
pub mod controller;
pub mod feed;
pub mod live;
pub mod proxy;
pub mod rollout;
pub mod source;

// Surface: wiring only.
pub mod admin;
pub mod cli;
pub mod demo;
