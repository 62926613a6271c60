//! Loads and reloads the files and directories that `--config` names.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use walkdir::{DirEntry, WalkDir};
use xxhash_rust::xxh64::xxh64;

use super::held::HeldContents;
use super::ports::SidecarPorts;
use super::{Format, MAX_FILE_BYTES, read, salvage};
use crate::model::{Code, Diagnostic, Severity, Snapshot};

/// Remembers each file, so that an unchanged one is not parsed again and a broken one keeps its last good contents.
pub struct FileSet {
    paths: Vec<PathBuf>,
    files: HashMap<PathBuf, KnownFile>,
    held: HeldContents,
    ports: SidecarPorts,
}

#[derive(Default)]
struct KnownFile {
    hash: Option<u64>,
    contents: Snapshot,
    /// Whether the file is broken and its text may hold intentions.
    mentions_intentions: bool,
}

/// Walks a path recursively in name order, following symlinks and skipping hidden names.
pub fn walk(path: &Path) -> impl Iterator<Item = Result<DirEntry, walkdir::Error>> + use<> {
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

impl FileSet {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, files: HashMap::default(), held: HeldContents::default(), ports: SidecarPorts::default() }
    }

    pub fn load(&mut self) -> Snapshot {
        let mut all = Snapshot::default();
        let mut broken = Vec::new();
        let mut may_hide_intentions = false;
        let mut before = std::mem::take(&mut self.files);
        for path in self.list(&before, &mut all.diagnostics) {
            let known = before.remove(&path);
            let hash_before = known.as_ref().map(|file| file.hash);
            let mut file = known.unwrap_or_default();
            file.refresh(&path);
            if file.contents.diagnostics.iter().any(Diagnostic::is_error) {
                broken.push((path.clone(), hash_before != Some(file.hash)));
                may_hide_intentions |= file.mentions_intentions;
            }
            all.entries.extend_from_slice(&file.contents.entries);
            all.instances.extend_from_slice(&file.contents.instances);
            all.resources.extend_from_slice(&file.contents.resources);
            all.diagnostics.extend_from_slice(&file.contents.diagnostics);
            self.files.insert(path, file);
        }
        self.held.add_to(&mut all, broken, may_hide_intentions);
        self.ports.assign(&mut all.instances);
        all
    }

    fn list(&self, known: &HashMap<PathBuf, KnownFile>, diagnostics: &mut Vec<Diagnostic>) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for (root, found) in self.paths.iter().flat_map(|root| walk(root).map(move |found| (root, found))) {
            let error = match found {
                Ok(entry) => {
                    let is_config = entry.file_type().is_file() && Format::of(entry.path()).is_some();
                    let is_named = entry.depth() == 0 && !entry.file_type().is_dir();
                    files.extend((is_config || is_named).then(|| entry.into_path()));
                    continue;
                }
                Err(error) => error,
            };
            let path = error.path().unwrap_or(root);
            let is_stray_link = Format::of(path).is_none() && !path.is_dir() && known_below(known, path).is_empty();
            let Some(cause) = error.io_error().filter(|_| path == root || !(is_hidden(path) || is_stray_link)) else {
                continue;
            };
            let below = known_below(known, path);
            let was_deleted = cause.kind() == io::ErrorKind::NotFound && path.symlink_metadata().is_err();
            if was_deleted && !known.is_empty() && below.iter().all(|file| file == path) {
                diagnostics.push(Diagnostic { severity: Severity::Warning, ..unreadable(path, cause) });
                continue;
            }
            // Keep the known files of a directory that cannot be listed.
            diagnostics.push(unreadable(path, cause));
            files.extend(below);
        }
        if files.is_empty() && !diagnostics.iter().any(Diagnostic::is_error) {
            let none = Diagnostic::error(Code::EmptyFile, "there is no .yaml, .yml, .json or .hcl file here");
            diagnostics.push(in_file(self.paths.first().map_or(Path::new(""), |path| path), none));
            files = known_below(known, Path::new(""));
        }
        // Deduplicate files that are reachable by several paths.
        let mut seen = HashSet::default();
        files.retain(|path| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
        files
    }
}

fn known_below(known: &HashMap<PathBuf, KnownFile>, path: &Path) -> Vec<PathBuf> {
    let mut below: Vec<_> = known.keys().filter(|file| file.starts_with(path)).cloned().collect();
    below.sort();
    below
}

impl KnownFile {
    fn refresh(&mut self, path: &Path) {
        let bytes = match read_bytes(path) {
            Ok(bytes) => bytes,
            Err(diagnostic) => {
                (self.hash, self.contents.diagnostics) = (None, vec![*diagnostic]);
                return;
            }
        };
        let hash = Some(xxh64(&bytes, 0));
        if std::mem::replace(&mut self.hash, hash) == hash {
            return;
        }
        let name = path.to_string_lossy();
        let format = Format::of(path).unwrap_or(Format::Yaml);
        let mut new = read(&name, format, &bytes, Severity::Error);
        let Snapshot { entries, instances, resources, .. } = &self.contents;
        let had_contents = !entries.is_empty() || !instances.is_empty() || !resources.is_empty();
        for emptied in new.diagnostics.iter_mut().filter(|problem| had_contents && problem.code == Code::EmptyFile) {
            emptied.severity = Severity::Error;
        }
        let is_broken = new.diagnostics.iter().any(Diagnostic::is_error);
        self.mentions_intentions = is_broken && salvage::mentions_intentions(&bytes);
        let intentions = is_broken.then(|| salvage::readable_intentions(&name, format, &bytes, &new, entries));
        if had_contents && is_broken {
            let inner = new.entries.iter().map(|entry| &entry.diagnostics);
            let inner = inner.chain(new.resources.iter().map(|resource| &resource.diagnostics));
            let inner = inner.chain(new.instances.iter().map(|instance| &instance.diagnostics)).flatten();
            self.contents.diagnostics = new.diagnostics.iter().chain(inner).cloned().collect();
        } else {
            self.contents = new;
        }
        salvage::overlay(&mut self.contents.entries, intentions.unwrap_or_default());
    }
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, Box<Diagnostic>> {
    let mut bytes = Vec::new();
    let size = fs::File::open(path).and_then(|file| match file.metadata()?.len() {
        size if size > MAX_FILE_BYTES => Ok(size),
        size => {
            bytes.reserve(size as usize + 1);
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map(|size| size as u64)
        }
    });
    if size.map_err(|error| unreadable(path, &error))? > MAX_FILE_BYTES {
        let cause = format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(in_file(path, Diagnostic::error(Code::Limit, cause).hint("split it into several")).into());
    }
    Ok(bytes)
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    in_file(path, Diagnostic::error(Code::Unreadable, format!("cannot read it: {error}")))
}

fn in_file(path: &Path, diagnostic: Diagnostic) -> Diagnostic {
    Diagnostic { file: Some(path.to_string_lossy().into()), ..diagnostic }
}
