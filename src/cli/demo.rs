//! `pointsman demo`.

use std::num::NonZeroUsize;
use std::process::ExitCode;

/// Run the canary example on loopback, with real sidecars and certificates and no set-up
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pointsman demo\n  pointsman demo --requests 20000")]
pub struct Command {
    /// Send this many requests, print who answered them, and exit
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(crate::demo::run(self.requests.map(NonZeroUsize::get)))?;
        Ok(ExitCode::SUCCESS)
    }
}
