//! One worker's view of one instance: its connections, and what they show of its health.

use std::cell::{Cell, OnceCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::dial::DialState;
use super::liveness::PeerLiveness;
use super::pool::{BRIEFLY_IDLE, Channel, Need, Pool, Pooled};
use crate::message::{ProxyError, Reason};
use crate::proxy::live::Live;
use crate::proxy::worker::Worker;
use crate::routing::{Connectivity, EndpointKey, Health, Status, Target};
use crate::transport::http1;
use crate::transport::link::{Link, Notice, PeerActivity};

const FIRST_PROBE_DELAY: Duration = Duration::from_millis(100);
const MAX_PROBE_DELAY: Duration = Duration::from_secs(1);

/// An upstream instance, with this worker's connection pool for it. `health` is shared by all workers.
pub struct Peer {
    pub(super) key: EndpointKey,
    /// The SPIFFE ID from its verified certificate.
    pub(super) identity: OnceCell<String>,
    pub health: Arc<Health>,
    pub(super) pool: Pool,
    pub(super) dials: DialState,
    pub(super) peer_liveness: PeerLiveness,
    pub(super) link_activity: PeerActivity,
    /// Raised when a dial ends or a link changes.
    pub(super) changed: Notify,
    live: Arc<Live>,
    pub(super) is_own_application: bool,
    is_probing: Cell<bool>,
    is_sweeping: Cell<bool>,
}

impl Peer {
    pub(super) fn new(worker: &Worker, target: &Target, key: EndpointKey) -> Rc<Self> {
        Rc::new(Self {
            health: worker.proxy.live.health.of(&key),
            key,
            identity: OnceCell::new(),
            pool: Pool::default(),
            dials: DialState::default(),
            peer_liveness: PeerLiveness::default(),
            link_activity: PeerActivity::default(),
            changed: Notify::new(),
            live: worker.proxy.live.clone(),
            is_own_application: target.is_own_application,
            is_probing: Cell::new(false),
            is_sweeping: Cell::new(false),
        })
    }

    pub fn identity(&self) -> &str {
        self.identity.get().map_or("", String::as_str)
    }

    /// Updates the instance's health from the state of a link, and removes the link if it takes no more streams.
    pub(super) fn review_link(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>, link: &Link) {
        self.changed.notify_waiters();
        let links = &self.pool.links;
        if !links.contains(link) {
            return;
        }
        let is_open = link.session().takes_streams();
        if link.session().is_silent() {
            links.ping_all();
            if !links.has_live_link() {
                self.set_reach(Connectivity::Silent);
            }
        } else if is_open && link.session().has_ever_heard() {
            let notice = link.session().notice().clone();
            self.set_reach(if notice.draining { Connectivity::Draining } else { Connectivity::Reachable });
            self.apply_notice(notice);
            self.keep_spare_connection(worker, target, Instant::now());
        }
        if !is_open {
            links.remove(link);
            if !links.has_live_link() && !self.health.has_no_known_problem() {
                self.probe_later(worker, target);
            }
        }
    }

    /// Clears the health status that the peer announced over a link. A third-party proxy that replaces a Pointsman
    /// sends no notices, so nothing else would clear it.
    pub(super) fn forget_notice(&self) {
        self.apply_notice(Notice::default());
    }

    /// Marks the instance reachable after a connection other than a link has opened.
    pub(super) fn record_connected(&self) {
        self.peer_liveness.hear();
        self.set_reach(Connectivity::Reachable);
    }

    /// Takes the instance out of rotation until a connection to it succeeds.
    pub(super) fn record_failed_dial(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        error: &ProxyError,
        began: Instant,
    ) {
        match error.reason {
            Reason::Overloaded | Reason::NotReady => {}
            Reason::ConnectTimeout | Reason::PeerSilent => drop(self.suspect_unless_heard(worker, target, began)),
            _ if self.pool.links.has_live_link() => {}
            _ => {
                self.set_reach(Connectivity::Unreachable(error.to_string().into()));
                self.probe_later(worker, target);
            }
        }
    }

    /// Marks the instance silent and returns `true`, unless it has been heard on any connection after `since`.
    pub(crate) fn suspect_unless_heard(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        since: Instant,
    ) -> bool {
        // An application that is slow to accept is busy, and its pooled connections are all the more useful.
        if self.is_own_application || self.pool.links.has_live_link() || self.peer_liveness.was_heard_after(since) {
            return false;
        }
        self.pool.forget_all_but_links();
        self.set_reach(Connectivity::Silent);
        self.probe_later(worker, target);
        true
    }

    fn apply_notice(&self, notice: Notice) {
        let short_of_critical = if notice.warning { Status::Warning } else { Status::Passing };
        self.health.set_checks(if notice.critical { Status::Critical } else { short_of_critical });
        let is_reachable = notice.unreachable_ports.is_empty();
        if self.health.set_unreachable_ports(notice.unreachable_ports) {
            let EndpointKey { service, address, .. } = &self.key;
            match is_reachable {
                true => tracing::info!("{service} at {address} is back in rotation"),
                false => {
                    tracing::warn!(
                        "{service} at {address} leaves rotation: {}",
                        ProxyError::from(Reason::AppUnreachable)
                    )
                }
            }
        }
    }

    fn set_reach(&self, connectivity: Connectivity) {
        if !self.health.set_reach(connectivity.clone()) {
            return;
        }
        let EndpointKey { service, address, .. } = &self.key;
        if self.is_own_application {
            self.live.checks_changed.raise();
            return match connectivity {
                Connectivity::Unreachable(why) => {
                    tracing::warn!("callers are told that the application of {service} is down: {why}")
                }
                _ => tracing::info!("the application of {service} at {address} takes connections again"),
            };
        }
        match connectivity {
            Connectivity::Reachable => tracing::info!("{service} at {address} is back in rotation"),
            Connectivity::Draining => tracing::info!("{service} at {address} is draining"),
            Connectivity::Silent => tracing::warn!("{service} at {address} has gone silent and leaves rotation"),
            Connectivity::Unreachable(why) => tracing::warn!("{service} leaves rotation: {why}"),
        }
    }

    /// Redials with backoff, because no request tries an instance that is out of rotation. Stops on success, or when
    /// the instance leaves the table.
    fn probe_later(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>) {
        if self.is_probing.replace(true) {
            return;
        }
        let (peer, worker, target): (Weak<Self>, _, _) = (Rc::downgrade(self), worker.clone(), target.clone());
        spawn_local(async move {
            let mut pause = FIRST_PROBE_DELAY;
            loop {
                sleep(pause).await;
                let Some(peer) = peer.upgrade() else { return };
                if let Ok(channel) = peer.connect(&worker, &target, Need::for_probe(&target)).await {
                    peer.is_probing.set(false);
                    return match peer.pool.links.best().filter(|_| matches!(channel, Channel::Link(_))) {
                        Some(link) => peer.review_link(&worker, &target, &link),
                        None => peer.set_reach(Connectivity::Reachable),
                    };
                }
                pause = MAX_PROBE_DELAY.min(pause * 2);
            }
        });
    }

    /// Pools a connection after a complete exchange, if it can carry another.
    pub(super) fn keep(self: &Rc<Self>, mut pooled: Box<Pooled<http1::Connection>>) {
        if pooled.connection.restart() {
            self.keep_unused(pooled);
        }
    }

    pub(super) fn keep_unused(self: &Rc<Self>, pooled: Box<Pooled<http1::Connection>>) {
        self.pool.keep(pooled);
        self.sweep_later();
    }

    /// Starts the task that closes idle connections, unless it is running.
    pub(super) fn sweep_later(self: &Rc<Self>) {
        if self.is_sweeping.replace(true) {
            return;
        }
        let peer = Rc::downgrade(self);
        spawn_local(async move {
            let mut pause = Pool::SHORTEST_SWEEP;
            let mut had_unanswered = false;
            loop {
                sleep(pause).await;
                let Some(peer) = peer.upgrade() else { return };
                // An application with a thread for each connection may not get to a new one until an idle one closes.
                let has_unanswered = peer.health.unanswered_connections.get() > 0;
                let must_make_way = std::mem::replace(&mut had_unanswered, has_unanswered) && has_unanswered;
                if must_make_way {
                    peer.pool.close_idle_http1(BRIEFLY_IDLE, Instant::now());
                }
                match peer.pool.sweep(Instant::now()) {
                    Some(next) => pause = next,
                    None => return peer.is_sweeping.set(false),
                }
            }
        });
    }
}
