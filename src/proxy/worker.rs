//! One thread with its own event loop, connection pools and counters.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use prometheus::{IntCounter, IntGauge};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;

use super::exchange::TaskPool;
use super::listen::{self, Handoff};
use super::upstream::{BRIEFLY_IDLE, Upstreams};
use super::{Phase, Proxy, serve};
use crate::message::{Head, ProxyError, Reason};
use crate::model::identity::ServiceName;
use crate::routing::{Access, Table};
use crate::telemetry::{Direction, Meter};
use crate::transport::{http2, link};

pub(crate) const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How many tasks run between two polls for I/O events. A higher number makes for larger batches on the link.
const EVENT_INTERVAL: u32 = 512;
const RETURN_MEMORY_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two searches for idle connections to close.
const CLOSE_IDLE_INTERVAL: Duration = Duration::from_millis(20);

/// The state that all tasks of one worker thread share.
pub struct Worker {
    pub proxy: Arc<Proxy>,
    pub upstreams: Upstreams,
    pub link_tasks: Rc<TaskPool<link::Stream>>,
    pub http2_tasks: Rc<TaskPool<http2::Stream>>,
    pub random: RefCell<fastrand::Rng>,
    pub phase: Cell<Phase>,
    phase_changed: Notify,
    pub access_changed: Notify,
    pub credentials_changed: Notify,
    /// Notified when idle inbound links should close to free resources.
    pub close_idle_links: Notify,
    pub exchanges: Count,
    pub mirrors: Count,
    /// Connections that a drain closes.
    pub front_connections: Count,
    pub last_outbound: Cell<Instant>,
    pub callers: ConnectionMeter,
    pub peers: ConnectionMeter,
    has_freed: Cell<bool>,
    freed: Notify,
    bare_meters: [OnceCell<Rc<Meter>>; 3],
    last_logged: RefCell<HashMap<Reason, (Instant, u64)>>,
}

/// A single-threaded count of live [`Counted`] guards.
#[derive(Default)]
pub struct Count(Rc<()>);

/// One unit of a [`Count`], for as long as it lives.
pub struct Counted(#[expect(dead_code, reason = "only its reference is counted")] Rc<()>);

/// The metrics for one kind of accepted connection.
pub struct ConnectionMeter {
    pub opened: IntCounter,
    pub open: IntGauge,
}

impl Worker {
    /// Starts a worker thread. The first worker also accepts connections, and distributes them to itself and the
    /// `others`.
    pub fn spawn(
        proxy: Arc<Proxy>,
        index: usize,
        mut inbox: mpsc::UnboundedReceiver<Handoff>,
        others: Vec<mpsc::UnboundedSender<Handoff>>,
    ) -> io::Result<()> {
        let run = move || {
            let mut builder = Builder::new_current_thread();
            builder.enable_all().event_interval(EVENT_INTERVAL).max_blocking_threads(4);
            builder.build_local(LocalOptions::default())?.block_on(async {
                let worker = Rc::new(Self::new(proxy));
                spawn_local(worker.clone().follow_changes());
                spawn_local(worker.clone().follow_phases(index));
                spawn_local(worker.clone().return_memory());
                spawn_local(worker.clone().close_idle_when_short());
                if index == 0 {
                    spawn_local(listen::keep_listeners(worker.clone(), others));
                }
                while let Some(Handoff { socket, accept_info }) = inbox.recv().await {
                    match socket.attach() {
                        Ok(socket) => serve::spawn(&worker, socket, accept_info),
                        Err(error) => worker.log(&Reason::Overloaded.because(error), &accept_info.listener),
                    }
                }
                std::future::pending::<io::Result<()>>().await
            })
        };
        let run_or_exit = move || {
            if let Err(error) = run() {
                eprintln!("error: a worker cannot start: {error}");
                std::process::exit(1);
            }
        };
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(run_or_exit).map(drop)
    }

    fn new(proxy: Arc<Proxy>) -> Self {
        let connections = |kind| ConnectionMeter {
            opened: proxy.telemetry.metrics.connections_opened.with_label_values(&[kind]),
            open: proxy.telemetry.metrics.connections_open.with_label_values(&[kind]),
        };
        Self {
            upstreams: Upstreams::default(),
            link_tasks: TaskPool::new(),
            http2_tasks: TaskPool::new(),
            has_freed: Cell::new(false),
            freed: Notify::new(),
            random: RefCell::default(),
            phase: Cell::new(Phase::Serving),
            phase_changed: Notify::new(),
            access_changed: Notify::new(),
            credentials_changed: Notify::new(),
            close_idle_links: Notify::new(),
            exchanges: Count::default(),
            mirrors: Count::default(),
            front_connections: Count::default(),
            last_outbound: Cell::new(proxy.started),
            callers: connections("caller"),
            peers: connections("peer"),
            bare_meters: Default::default(),
            last_logged: RefCell::default(),
            proxy,
        }
    }

    pub fn table(&self) -> Result<Arc<Table>, ProxyError> {
        self.proxy.live.table.get().ok_or_else(|| Reason::NotReady.into())
    }

    pub fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    /// The meter with no service or subset, for failures that happen before a target is chosen.
    pub(crate) fn bare_meter(&self, direction: Direction) -> Rc<Meter> {
        let create = || self.proxy.telemetry.metrics.meter(direction, String::new(), String::new());
        self.bare_meters[direction as usize].get_or_init(|| Rc::new(create())).clone()
    }

    pub async fn reaches(&self, phase: Phase) {
        while self.phase.get() < phase {
            self.phase_changed.notified().await;
        }
    }

    /// Logs each reason at most once a second.
    pub fn log(&self, error: &ProxyError, place: &dyn std::fmt::Display) {
        let now = Instant::now();
        let mut last_logged = self.last_logged.borrow_mut();
        let (quiet_until, skipped) = last_logged.entry(error.reason).or_insert((now, 0));
        if now < *quiet_until {
            *skipped += 1;
            return;
        }
        *quiet_until = now + Duration::from_secs(1);
        match std::mem::take(skipped) {
            0 => tracing::warn!("{place}: {error}"),
            skipped => tracing::warn!("{place}: {error} (and {skipped} more of this reason)"),
        }
    }

    pub(crate) fn note_freed_memory(&self) {
        if !self.has_freed.replace(true) {
            self.freed.notify_one();
        }
    }

    /// Asks all workers to close their idle connections, and waits briefly for them to do so.
    pub(crate) async fn wait_for_idle_to_close(&self) {
        self.proxy.close_idle.raise();
        tokio::time::sleep(BRIEFLY_IDLE).await;
    }

    async fn close_idle_when_short(self: Rc<Self>) {
        let mut shortages = self.proxy.close_idle.subscribe();
        while shortages.changed().await.is_ok() {
            self.upstreams.close_idle_connections(Instant::now());
            self.close_idle_links.notify_waiters();
            tokio::time::sleep(CLOSE_IDLE_INTERVAL).await;
        }
    }

    /// Periodically returns freed memory to the OS. The allocator does so only while it is in use, so an idle worker
    /// would keep its peak.
    async fn return_memory(self: Rc<Self>) {
        loop {
            tokio::time::sleep(RETURN_MEMORY_INTERVAL).await;
            let is_quiet = !self.has_freed.take();
            self.link_tasks.shrink();
            self.http2_tasks.shrink();
            Head::free_spares();
            mimalloc::collect(is_quiet);
            while is_quiet && !self.has_freed.get() {
                self.freed.notified().await;
            }
        }
    }

    async fn follow_changes(self: Rc<Self>) {
        let live = &self.proxy.live;
        let mut tables = live.table.subscribe();
        let mut credentials = live.credentials.subscribe();
        let mut access: Vec<(ServiceName, Arc<Access>)> = Vec::new();
        loop {
            tokio::select! {
                _ = credentials.changed() => self.credentials_changed.notify_waiters(),
                _ = tables.changed() => {
                    let Some(table) = live.table.get() else { continue };
                    self.upstreams.keep_only(&table);
                    self.note_freed_memory();
                    let newest: Vec<_> = table.local_services().map(|service| (service.name.clone(), service.access.clone())).collect();
                    if std::mem::replace(&mut access, newest) != access {
                        self.access_changed.notify_waiters();
                    }
                }
            }
        }
    }

    async fn follow_phases(self: Rc<Self>, index: usize) {
        let mut phases = self.proxy.phase.subscribe();
        for phase in [Phase::Draining, Phase::Closing] {
            drop(phases.wait_for(|reached| *reached >= phase).await);
            self.phase.set(phase);
            self.phase_changed.notify_waiters();
        }
        loop {
            // An application that is finishing its work pauses between its calls.
            let is_quiet = self.last_outbound.get().elapsed() >= self.proxy.options.drain_lead;
            let is_empty = self.exchanges.get() == 0 && self.front_connections.get() == 0;
            self.proxy.drained[index].store(is_quiet && is_empty, SeqCst);
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }
}

impl Count {
    pub fn enter(&self) -> Counted {
        Counted(self.0.clone())
    }

    pub fn get(&self) -> usize {
        Rc::strong_count(&self.0) - 1
    }
}
