//! Which rollout, in which store.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::super::consul::ConsulFlags;
use super::super::inspect::{swallowed, wrong_usage};
use crate::rollout::Rollout;
use crate::rollout::store::{Consul, Files, Store};
use crate::steps::is_name;

#[derive(clap::Args)]
#[command(next_help_heading = "Where the mesh is configured")]
pub struct Target {
    /// Files and folders with config entries and service definitions
    #[arg(long, value_name = "PATH", num_args = 1.., value_hint = clap::ValueHint::AnyPath, env = "POINTSMAN_CONFIG")]
    pub config: Vec<PathBuf>,
    #[command(flatten)]
    consul: ConsulFlags,
}

#[derive(clap::Args)]
pub struct Named {
    /// The `metadata.name` of its Rollout
    name: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Target {
    pub async fn open(self, name: String) -> Result<Rollout> {
        ensure!(is_name(&name), "{name:?} is no name of a rollout: that is the `metadata.name` of its Rollout");
        let store = match self.consul.api(&self.config)? {
            Some(api) => Store::Consul(Consul::new(api)),
            None => Store::Files(Files::new(self.config)?),
        };
        Ok(Rollout { name, store })
    }
}

impl Named {
    pub async fn open(mut self) -> Result<Rollout> {
        let name = self.name.or_else(|| swallowed(&mut self.target.config));
        self.target.open(name.unwrap_or_else(|| wrong_usage("NAME is missing"))).await
    }
}
