//! Atomic, durable file writes: a reader sees either the old content or the new, even after a crash.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

use super::folder::cannot;

pub(crate) const SECRET: u32 = 0o600;
pub(crate) const PUBLIC: u32 = 0o644;
/// Threads that write in parallel, because a file system commits concurrent fsyncs together.
const WRITERS: usize = 32;
/// Bounds the temporary files that a crash leaves behind.
const BATCH: usize = 512;

pub struct NewFile {
    pub path: PathBuf,
    pub content: String,
    pub mode: u32,
}

pub fn replace(path: PathBuf, content: String, mode: u32) -> Result<()> {
    replace_all(&[NewFile { path, content, mode }])
}

/// Syncs each file to disk under a temporary name, then renames the files into place in order.
pub fn replace_all(files: &[NewFile]) -> Result<()> {
    for batch in files.chunks(BATCH) {
        for (file, staged) in batch.iter().zip(stage_all(batch)?) {
            staged.persist(&file.path).with_context(|| cannot("write", &file.path))?;
        }
        for folder in batch.iter().map(NewFile::folder).collect::<BTreeSet<_>>() {
            File::open(folder).and_then(|folder| folder.sync_all()).with_context(|| cannot("write", folder))?;
        }
    }
    Ok(())
}

fn stage_all(files: &[NewFile]) -> Result<Vec<TempPath>> {
    let stage = |file: &NewFile| file.stage().with_context(|| cannot("write", &file.path));
    std::thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(WRITERS));
        let writers: Vec<_> =
            shares.map(|share| scope.spawn(move || Vec::from_iter(share.iter().map(stage)))).collect();
        writers.into_iter().flat_map(|writer| writer.join().expect("writing does not panic")).collect()
    })
}

impl NewFile {
    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("."))
    }

    fn stage(&self) -> io::Result<TempPath> {
        let mut file = NamedTempFile::new_in(self.folder())?;
        file.write_all(self.content.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(self.mode))?;
        file.as_file().sync_all()?;
        Ok(file.into_temp_path())
    }
}
