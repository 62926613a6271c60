//! Tells when files have changed and then settled.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use crate::live::Live;
use crate::read::walk;

const LOOK_INTERVAL: Duration = Duration::from_millis(25);
/// A save in several steps is one change if its steps are closer together than this.
const QUIET: Duration = Duration::from_millis(100);
/// Files that never rest, or that a writer keeps open, are read anyway after this long.
const MAX_SETTLING: Duration = Duration::from_secs(2);
/// For file systems that send no events.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Made before the first reading, so that no change falls between that and [`Watch::spawn`].
pub struct Watch {
    roots: Vec<PathBuf>,
    is_wanted: fn(&Path) -> bool,
    watcher: RecommendedWatcher,
    events: Arc<Events>,
    seen: Survey,
}

#[derive(Default)]
struct Events {
    arrived: Notify,
    /// Wanted files that have been written to and not yet closed.
    being_written: Mutex<BTreeSet<PathBuf>>,
}

#[derive(Default, PartialEq)]
struct Survey {
    /// Each file's inode, size and time of change.
    files: Vec<(PathBuf, [u64; 4])>,
    /// Watching folders, not files, also sees a rename and the swap of a symlink.
    folders: BTreeSet<PathBuf>,
}

impl Watch {
    /// Watches each root that is a file, and the wanted files below each that is a folder.
    pub fn new(roots: Vec<PathBuf>, is_wanted: fn(&Path) -> bool) -> anyhow::Result<Self> {
        let events = Arc::new(Events::default());
        let (sink, names) = (events.clone(), roots.clone());
        let handler = move |event: notify::Result<Event>| {
            let is_ours =
                |path: &Path| is_wanted(path) || names.iter().any(|root| root.file_name() == path.file_name());
            sink.record(event.unwrap_or_default(), is_ours);
        };
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let watcher = RecommendedWatcher::new(handler, config).context("cannot watch files")?;
        let mut watch = Self { roots, is_wanted, watcher, events, seen: Survey::default() };
        watch.accept(watch.survey());
        Ok(watch)
    }

    /// Calls `reload` on a thread of its own, for as long as the process runs: after each change, and on SIGHUP.
    pub fn spawn(mut self, name: &str, live: &Live, mut reload: impl FnMut() + Send + 'static) -> anyhow::Result<()> {
        let mut requests = live.reload.subscribe();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let follow = async move {
            loop {
                tokio::select! {
                    // Whoever signals has finished saving.
                    Ok(()) = requests.changed() => self.settle(Duration::ZERO).await,
                    () = self.next_change() => {}
                }
                reload();
            }
        };
        std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(follow))?;
        Ok(())
    }

    async fn next_change(&mut self) {
        loop {
            tokio::time::timeout(POLL_INTERVAL, self.events.arrived.notified()).await.ok();
            if self.survey() != self.seen {
                return self.settle(QUIET).await;
            }
            // A busy neighbour of our files must not keep us surveying.
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    /// Waits until the files have rested for `quiet`, and nobody is writing to them.
    async fn settle(&mut self, quiet: Duration) {
        let start = Instant::now();
        let (mut survey, mut changed_at) = (self.survey(), start);
        while start.elapsed() < MAX_SETTLING && (changed_at.elapsed() < quiet || self.events.has_writer(&survey)) {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let next = self.survey();
            if next != survey {
                (survey, changed_at) = (next, Instant::now());
            }
        }
        self.events.writers().clear();
        if survey != self.seen {
            self.accept(survey);
        }
    }

    fn accept(&mut self, survey: Survey) {
        for gone in self.seen.folders.difference(&survey.folders) {
            // The watch on a deleted folder has ended by itself.
            self.watcher.unwatch(gone).ok();
        }
        // Known folders too, as another may have taken the place of one.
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

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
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
                    survey
                        .files
                        .push((path.into(), [stat.ino(), stat.size(), stat.ctime() as u64, stat.ctime_nsec() as u64]));
                }
            }
        }
        survey
    }
}

impl Events {
    fn record(&self, event: Event, is_ours: impl Fn(&Path) -> bool) {
        match (event.kind, event.paths.into_iter().next()) {
            (EventKind::Modify(ModifyKind::Data(_)), Some(path)) if !is_ours(&path) => return,
            (EventKind::Modify(ModifyKind::Data(_)), Some(path)) => drop(self.writers().insert(path)),
            (EventKind::Access(AccessKind::Close(AccessMode::Write)) | EventKind::Remove(_), Some(path)) => {
                self.writers().remove(&path);
            }
            _ => {}
        }
        self.arrived.notify_one();
    }

    fn has_writer(&self, survey: &Survey) -> bool {
        let is_surveyed = |stat: fs::Metadata| survey.files.iter().any(|(_, [inode, ..])| *inode == stat.ino());
        self.writers().iter().any(|path| fs::metadata(path).is_ok_and(is_surveyed))
    }

    fn writers(&self) -> std::sync::MutexGuard<'_, BTreeSet<PathBuf>> {
        self.being_written.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
