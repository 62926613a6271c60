//! Replacing the root in three stages. After each, every sidecar accepts every other, whether or not it has reloaded.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::durable::{NewFile, PUBLIC, replace_all};
use super::{Authority, Credentials, Folder, Leaf};

/// A stage that was interrupted can be run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stage {
    /// Make a new root, and trust it beside the old one
    Add,
    /// Sign every leaf that has not expired again, with the new root
    Reissue,
    /// Stop trusting the old root
    Retire,
}

/// Which root a leaf needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signer {
    Current,
    /// The one that a rotation under way will remove.
    Old,
    Foreign,
}

pub struct Reissued {
    pub signed: Vec<PathBuf>,
    pub expired: Vec<PathBuf>,
}

impl Folder {
    /// The last stage that was begun, if a rotation is under way.
    pub fn rotation(&self) -> Result<Option<Stage>> {
        let (_lock, state) = self.open()?;
        Ok(state.incoming.map(|_| Stage::Add).or(state.outgoing.map(|_| Stage::Reissue)))
    }

    pub fn signers(&self) -> Result<Vec<(PathBuf, Leaf, Signer)>> {
        let (_lock, state) = self.open()?;
        let signing = state.signing.authority()?;
        let outgoing = state.outgoing.as_ref().map(Credentials::authority).transpose()?;
        let signer = |leaf: &Leaf| match signing.has_signed(leaf) {
            true if state.incoming.is_none() => Signer::Current,
            true => Signer::Old,
            false if outgoing.as_ref().is_some_and(|old| old.has_signed(leaf)) => Signer::Old,
            false => Signer::Foreign,
        };
        let with_signer = |(path, leaf)| {
            let signer = signer(&leaf);
            (path, leaf, signer)
        };
        Ok(self.leaves()?.into_iter().map(with_signer).collect())
    }

    pub fn add_root(&self, lifetime: Duration) -> Result<()> {
        let (_lock, mut state) = self.open()?;
        ensure!(state.outgoing.is_none(), "a rotation is under way and past this stage: finish it first");
        let incoming = match &state.incoming {
            Some(incoming) => incoming.authority()?,
            None => Authority::generate(&state.trust_domain, lifetime)?,
        };
        state.incoming = Some(incoming.credentials());
        self.save(&state)?;
        self.trust(&incoming)
    }

    /// Each leaf keeps its key, so that only one file changes, and gets its first lifetime anew.
    ///
    /// One that has expired stays so, or whoever still holds its key would be let in again.
    pub fn reissue_leaves(&self) -> Result<Reissued> {
        let (_lock, mut state) = self.open()?;
        if let Some(incoming) = state.incoming.take() {
            let trusted = self.roots()?.contains(incoming.authority()?.root());
            ensure!(trusted, "{} lacks the new root: run the stage `add` again", self.roots_path().display());
            state.outgoing = Some(std::mem::replace(&mut state.signing, incoming));
            self.save(&state)?;
        }
        let Some(old) = &state.outgoing else { bail!("no rotation is under way: the first stage is `add`") };
        let (old, new) = (old.authority()?, state.signing.authority()?);
        let (mut files, mut expired) = (Vec::new(), Vec::new());
        for (path, leaf) in self.leaves()?.into_iter().filter(|(_, leaf)| old.has_signed(leaf)) {
            if leaf.has_expired() {
                expired.push(path);
            } else {
                files.push(NewFile {
                    path,
                    content: new.sign(&leaf.public_key, &leaf.id, leaf.lifetime)?,
                    mode: PUBLIC,
                });
            }
        }
        replace_all(&files)?;
        Ok(Reissued { signed: files.into_iter().map(|file| file.path).collect(), expired })
    }

    pub fn retire_root(&self) -> Result<()> {
        let (_lock, mut state) = self.open()?;
        ensure!(state.incoming.is_none(), "the leaves still need the old root: run the stage `reissue` first");
        let Some(old) = state.outgoing.take() else { bail!("no rotation is under way: the first stage is `add`") };
        let old = old.authority()?;
        if let Some((path, _)) = self.leaves()?.iter().find(|(_, leaf)| !leaf.has_expired() && old.has_signed(leaf)) {
            bail!("{} still needs the old root: run the stage `reissue` again", path.display());
        }
        self.distrust(&old)?;
        self.save(&state)
    }
}
