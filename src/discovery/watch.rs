//! Tells when files have changed and then settled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use notify::{Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use crate::config::read::walk;
use crate::proxy::live::Live;

const DEBOUNCE_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A save in several steps is one change if its steps are closer together than this.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// Files that never rest, or that a writer keeps open, are read anyway after this long.
const MAX_SETTLING: Duration = Duration::from_secs(2);
/// For file systems that send no events.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// A debounced file watcher. Create it before the first read, so that no change is missed before [`Watch::spawn`].
pub struct Watch {
    roots: Vec<PathBuf>,
    is_wanted: fn(&Path) -> bool,
    watcher: RecommendedWatcher,
    events: Arc<Events>,
    seen: FolderScan,
}

/// What the file system's events have reported, shared with the watcher's thread.
#[derive(Default)]
struct Events {
    arrived: Notify,
    /// By inode: how each file stood when it was last closed or moved, or `None` if it has only been created.
    finished: Mutex<BTreeMap<u64, Option<Stamp>>>,
}

/// A file's inode, size and time of change.
type Stamp = [u64; 4];

/// The watched files and folders at one moment.
#[derive(Default, PartialEq)]
struct FolderScan {
    files: Vec<(PathBuf, Stamp)>,
    /// Watching folders, not files, also sees a rename and the swap of a symlink.
    folders: BTreeSet<PathBuf>,
}

impl Watch {
    /// Watches each root that is a file, and the wanted files below each that is a folder.
    pub fn new(roots: Vec<PathBuf>, is_wanted: fn(&Path) -> bool) -> anyhow::Result<Self> {
        let events = Arc::new(Events::default());
        let sink = events.clone();
        let handler = move |event: notify::Result<Event>| sink.record(event.unwrap_or_default());
        // Not writes, or a log in a watched folder would wake us for each of its lines.
        let kinds = (EventKindMask::CORE - EventKindMask::MODIFY_DATA) | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_event_kinds(kinds);
        let watcher = RecommendedWatcher::new(handler, config).context("cannot watch files")?;
        let mut watch = Self { roots, is_wanted, watcher, events, seen: FolderScan::default() };
        watch.accept(watch.survey());
        Ok(watch)
    }

    /// Calls `reload` on a thread of its own, for as long as the process runs: after each change, on SIGHUP, and
    /// at the time that it last returned.
    pub fn spawn(
        mut self,
        name: &str,
        live: &Live,
        mut reload: impl FnMut() -> Option<Instant> + Send + 'static,
    ) -> anyhow::Result<()> {
        let mut requests = live.reload.subscribe();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let follow = async move {
            let mut due = None;
            loop {
                tokio::select! {
                    // Skip the debounce: the sender of SIGHUP has finished saving.
                    Ok(()) = requests.changed() => self.settle(Duration::ZERO).await,
                    () = self.next_change() => {}
                    () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                        self.settle(DEBOUNCE).await;
                    }
                }
                due = reload();
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(follow))?;
        Ok(())
    }

    async fn next_change(&mut self) {
        loop {
            tokio::time::timeout(POLL_INTERVAL, self.events.arrived.notified()).await.ok();
            let earlier = self.events.finished().clone();
            if self.survey() != self.seen {
                return self.settle(DEBOUNCE).await;
            }
            self.events.finished().retain(|inode, stamp| earlier.get(inode) != Some(stamp));
            // Rate-limits rescans when unrelated files in a watched folder keep changing.
            tokio::time::sleep(DEBOUNCE_POLL_INTERVAL).await;
        }
    }

    /// Waits until the files have rested for `quiet`, and nobody is writing to them.
    async fn settle(&mut self, quiet: Duration) {
        let start = Instant::now();
        let mut survey = self.survey();
        let mut changed_at = start;
        while start.elapsed() < MAX_SETTLING
            && (changed_at.elapsed() < quiet || self.events.has_writer(&survey, &self.seen))
        {
            tokio::time::sleep(DEBOUNCE_POLL_INTERVAL).await;
            let next = self.survey();
            if next != survey {
                (survey, changed_at) = (next, Instant::now());
            }
        }

        if survey != self.seen {
            self.accept(survey);
        }
    }

    fn accept(&mut self, survey: FolderScan) {
        for gone in self.seen.folders.difference(&survey.folders) {
            // The watch on a deleted folder has ended by itself.
            self.watcher.unwatch(gone).ok();
        }
        // Watch known folders again too, since one may have been replaced.
        for folder in &survey.folders {
            if let Err(error) = self.watcher.watch(folder, RecursiveMode::NonRecursive) {
                tracing::warn!(
                    "cannot watch {}, so changes there take up to {POLL_INTERVAL:?}: {error}",
                    folder.display()
                );
            }
        }
        self.seen = survey;
    }

    fn survey(&self) -> FolderScan {
        let mut survey = FolderScan::default();
        let real_parent = |path: &Path| fs::canonicalize(std::path::absolute(path).ok()?.parent()?).ok();
        for root in &self.roots {
            // A folder above may belong to someone else, and only matters if the root itself is replaced.
            survey.folders.extend(real_parent(root).filter(|parent| fs::read_dir(parent).is_ok()));
            for entry in walk(root).flatten() {
                let path = entry.path();
                if entry.file_type().is_dir() {
                    survey.folders.extend(fs::canonicalize(path));
                } else if (entry.depth() == 0 || (self.is_wanted)(path))
                    && let Ok(stat) = fs::metadata(path)
                {
                    let target = entry.path_is_symlink().then(|| fs::canonicalize(path).ok()).flatten();
                    survey.folders.extend(target.and_then(|target| real_parent(&target)));
                    survey.files.push((path.into(), stamp(&stat)));
                }
            }
        }
        survey
    }
}

impl Events {
    fn record(&self, event: Event) {
        for path in event.paths {
            let Ok(stat) = fs::metadata(&path) else { continue };
            // A new hard link or symlink is complete at once, so no close event is awaited.
            let is_begun = event.kind.is_create() && stat.nlink() == 1 && !path.is_symlink();
            self.finished().insert(stat.ino(), (!is_begun).then(|| stamp(&stat)));
        }
        self.arrived.notify_one();
    }

    /// Whether a file has been begun or changed in place, and not closed since.
    fn has_writer(&self, now: &FolderScan, before: &FolderScan) -> bool {
        let finished = self.finished();
        let before: BTreeMap<_, _> = before.files.iter().map(|(path, stamp)| ((path, stamp[0]), stamp)).collect();
        now.files.iter().any(|(path, stamp)| match finished.get(&stamp[0]) {
            _ if before.get(&(path, stamp[0])) == Some(&stamp) => false,
            Some(closed) => *closed != Some(*stamp),
            None => before.contains_key(&(path, stamp[0])),
        })
    }

    fn finished(&self) -> std::sync::MutexGuard<'_, BTreeMap<u64, Option<Stamp>>> {
        self.finished.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn stamp(stat: &fs::Metadata) -> Stamp {
    [stat.ino(), stat.size(), stat.ctime() as u64, stat.ctime_nsec() as u64]
}
