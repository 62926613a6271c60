//! What a command sets up in its process.

use std::io;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

use crate::telemetry::LineWriter;

pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub fn start_logging(level: tracing::Level) -> io::Result<LineWriter> {
    let log = LineWriter::start(io::stderr(), Arc::default())?;
    let writer = log.clone();
    tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(move || writer.clone()).init();
    Ok(log)
}

/// Takes all the open files that we are allowed, and returns how many that is.
pub fn raise_file_limit() -> u32 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this is refused, the present limit serves.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as u32
}
