//! The commands that read a configuration and say what it means.

mod chain;
mod check;
mod explain;
mod instances;
mod output;

use std::path::PathBuf;
use std::process::ExitCode;

use crate::compile;
use crate::identity::{DEFAULT_DATACENTER, ServiceName};
use crate::model::{Diagnostic, Snapshot};
use crate::read::FileSet;

#[derive(clap::Subcommand)]
pub enum Command {
    Check(check::Command),
    Chain(chain::Command),
    Instances(instances::Command),
    Explain(explain::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Check(command) => command.run(),
            Self::Chain(command) => command.run(),
            Self::Instances(command) => command.run(),
            Self::Explain(command) => command.run(),
        }
    }
}

/// Where the entries and instances come from.
#[derive(clap::Args)]
struct Source {
    /// Files and folders with config entries and service definitions
    #[arg(long, value_name = "PATH", num_args = 1.., value_hint = clap::ValueHint::AnyPath)]
    #[arg(env = "POINTSMAN_CONFIG")]
    config: Vec<PathBuf>,
    /// The datacenter to look from, and that of instances which name none
    #[arg(long, value_name = "NAME", default_value = DEFAULT_DATACENTER, env = "POINTSMAN_DATACENTER")]
    datacenter: String,
}

impl Source {
    /// With `num_args`, `--config` also takes an operand that follows it.
    fn operand(&mut self, given: Option<String>, name: &str) -> String {
        let has_spare = self.config.len() > 1;
        let swallowed = || self.config.pop_if(|_| has_spare).map(|last| last.to_string_lossy().into_owned());
        given.or_else(swallowed).unwrap_or_else(|| wrong_usage(&format!("{name} is missing")))
    }

    fn load(&self) -> Snapshot {
        if self.config.is_empty() {
            wrong_usage("name the configuration: files or folders, with --config or in POINTSMAN_CONFIG");
        }
        FileSet::new(self.config.clone()).load()
    }
}

fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, format!("{message}\n\nSee --help.\n")).exit()
}

/// Any name has a chain, so a misspelt one is only worth a warning.
fn warn_if_unknown(snapshot: &Snapshot, service: &ServiceName) -> Option<Diagnostic> {
    compile::unknown_service(service, &compile::services(snapshot))
}
