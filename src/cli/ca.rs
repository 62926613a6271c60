#[derive(clap::Args)]
pub struct Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<std::process::ExitCode> {
        anyhow::bail!("not built yet")
    }
}
