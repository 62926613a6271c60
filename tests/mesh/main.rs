//! The mesh from outside: the real binary and real sockets. It needs nothing but Rust, on Linux.

#[path = "../support/mod.rs"]
mod support;

mod access_log;
mod admin;
mod balancing;
mod ca;
mod canary;
mod certificates;
mod checks;
mod dead_peers;
mod demo;
mod edge;
mod explain;
mod extensions;
mod floods;
mod gateway;
mod grpc;
mod http1;
mod http2;
mod identity;
mod intentions;
mod intermediary;
mod limits;
mod local;
mod metrics;
mod reload;
mod resolver;
mod resources;
mod retries;
mod reuse;
mod rollouts;
mod router;
mod smuggling;
mod splitter;
mod tcp;
mod timeouts;
mod traces;
mod websocket;
