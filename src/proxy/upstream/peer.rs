//! One worker's dealings with one instance: dialling it, and finding out whether it is there.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::pool::{Channel, Need, Pool, Pooled, Terms};
use super::vigil::Pulse;
use crate::message::{Delivery, Fault, Reason};
use crate::proxy::listen::is_exhaustion;
use crate::proxy::trust::LinkTrust;
use crate::proxy::worker::Worker;
use crate::routing::{EndpointKey, Health, Reach, Status, Target};
use crate::wire::http1::{self, Side};
use crate::wire::link::{End, Link};
use crate::wire::tls::{self, Secured};
use crate::wire::{Socket, Transport, http2};

const SWEEP: Duration = Duration::from_secs(1);
const FIRST_PROBE: Duration = Duration::from_millis(100);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);

pub struct Peer {
    key: EndpointKey,
    /// The SPIFFE ID that it has proved.
    identity: OnceCell<String>,
    pub health: Arc<Health>,
    pub(super) pool: Pool,
    pub(super) pulse: Pulse,
    /// Whether the instance's proxy turned out not to be a Pointsman.
    is_other_proxy: Cell<bool>,
    /// Held while dialling a connection that all requests will share.
    dialling: Mutex<()>,
    last_failure: RefCell<Option<(Instant, Fault)>>,
    link_changed: Notify,
    is_probing: Cell<bool>,
    is_sweeping: Cell<bool>,
}

impl Peer {
    pub(super) fn new(worker: &Worker, key: EndpointKey) -> Rc<Self> {
        Rc::new(Self {
            health: worker.proxy.live.health.of(&key),
            key,
            identity: OnceCell::new(),
            pool: Pool::default(),
            pulse: Pulse::default(),
            is_other_proxy: Cell::new(false),
            dialling: Mutex::new(()),
            last_failure: RefCell::new(None),
            link_changed: Notify::new(),
            is_probing: Cell::new(false),
            is_sweeping: Cell::new(false),
        })
    }

    pub fn identity(&self) -> &str {
        self.identity.get().map_or("", String::as_str)
    }

    /// Whatever goes wrong here, nothing has been sent.
    pub(super) async fn connect(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
    ) -> Result<Channel, Fault> {
        let late = || Reason::ConnectTimeout.because(format_args!("no connection within {:?}", target.connect_timeout));
        let connected = timeout(target.connect_timeout, self.find_or_dial(worker, target, need)).await;
        connected.unwrap_or_else(|_| Err(late())).map_err(|fault| {
            let detail = if fault.detail.is_empty() { fault.reason.meaning() } else { &fault.detail };
            fault.reason.because(format_args!("{}: {detail}", self.key.address)).with_delivery(Delivery::Unseen)
        })
    }

    async fn find_or_dial(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
    ) -> Result<Channel, Fault> {
        let began = Instant::now();
        loop {
            let will_be_shared = || need.http2 || self.key.mesh && !self.is_other_proxy.get();
            let mut _turn = None;
            if will_be_shared() {
                _turn = Some(self.dialling.lock().await).filter(|_| will_be_shared());
            }
            if let Some(channel) = self.pool.take(need, Instant::now()) {
                return Ok(channel);
            }
            if let Some((_, fault)) = self.last_failure.borrow().as_ref().filter(|(at, _)| *at > began) {
                return Err(fault.clone());
            }
            let link = self.pool.link.borrow().clone().filter(|link| link.session().takes_streams());
            let dialled = match link {
                // A link that has lain unused may be dead, and is asked before it is trusted with a request.
                Some(link) => self.hear_from(&link).await.or(Ok(())),
                None => match self.dial(worker, target, need).await {
                    Ok(Some(channel)) => return Ok(channel),
                    shared => shared.map(drop),
                },
            };
            dialled.inspect_err(|fault| drop(self.last_failure.replace(Some((Instant::now(), fault.clone())))))?;
        }
    }

    /// `None` if the new connection is one to share, and has gone into the pool.
    async fn dial(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
    ) -> Result<Option<Channel>, Fault> {
        self.pool.link.take();
        let socket = Socket::connect(&self.key.address).await.map_err(|error| {
            if is_exhaustion(&error) { Reason::Overloaded } else { Reason::ConnectFailed }.because(error)
        })?;
        worker.proxy.telemetry.metrics.connections_opened.with_label_values(&["upstream"]).inc();
        let (transport, terms) = if self.key.mesh {
            let secured = Box::pin(secure(worker, target, socket, need.http2)).await?;
            self.identity.get_or_init(|| secured.peer.id.to_string());
            match LinkTrust::of(secured) {
                Ok((trust, transport)) => {
                    return self.adopt_link(worker, target, trust, transport).await.map(|()| None);
                }
                Err(secured) => {
                    self.is_other_proxy.set(true);
                    self.health.set_checks(Status::Passing);
                    let terms = terms_of(worker, &secured);
                    (secured.transport, Some(terms))
                }
            }
        } else {
            (Transport::Plain(socket), None)
        };
        let channel = if need.http2 {
            let client = Pooled::new(Box::pin(http2::Client::handshake(transport)).await?, terms);
            let first = client.open();
            self.pool.add_http2(client);
            self.sweep_later();
            first
        } else {
            Some(Channel::Http1(Box::new(Pooled::new(http1::Connection::new(transport, Side::Client), terms))))
        };
        self.set_reach(Reach::Reachable);
        Ok(channel)
    }

    async fn adopt_link(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        trust: LinkTrust,
        transport: Transport,
    ) -> Result<(), Fault> {
        let link = Link::new(End::Caller);
        self.is_other_proxy.set(false);
        if let Some(replaced) = self.pool.link.replace(Some(link.clone())) {
            replaced.with(|session| session.go_away());
        }
        let (peer, worker, target, driven) = (Rc::downgrade(self), worker.clone(), target.clone(), link.clone());
        spawn_local(async move {
            let review = || peer.upgrade().map_or((), |peer| peer.review(&worker, &target, &driven));
            trust.drive(&worker, &driven, transport, |_| review()).await;
            review();
        });
        self.hear_from(&link).await
    }

    async fn hear_from(&self, link: &Link) -> Result<(), Fault> {
        link.with(|session| session.ping());
        while link.session().takes_streams() && !link.session().is_vouched_for() {
            self.link_changed.notified().await;
        }
        match link.session().closed() {
            Some(fault) if fault.reason == Reason::StaleConnection => Err(Reason::ConnectFailed.because(&fault.detail)),
            Some(fault) => Err(fault.clone()),
            None if link.session().takes_streams() => Ok(()),
            None => Err(Reason::Draining.into()),
        }
    }

    /// A refusal is an answer too, since a proxy that drains has closed its listener.
    pub(super) async fn answers_handshake(&self, worker: &Worker, target: &Target) -> bool {
        let socket = match Socket::connect(&self.key.address).await {
            Ok(socket) => socket,
            Err(error) => return error.kind() == std::io::ErrorKind::ConnectionRefused || is_exhaustion(&error),
        };
        if let Ok(mut secured) = secure(worker, target, socket, false).await {
            secured.transport.close(Duration::ZERO).await;
        }
        true
    }

    /// Takes over what a link has learned about the instance.
    fn review(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>, link: &Link) {
        self.link_changed.notify_waiters();
        if !self.pool.link.borrow().as_ref().is_some_and(|current| current.is(link)) {
            return;
        }
        let (is_open, is_silent, notice) = {
            let session = link.session();
            (session.takes_streams(), session.is_silent(), session.notice())
        };
        if is_silent {
            self.set_reach(Reach::Silent);
        } else if is_open {
            self.set_reach(if notice.draining { Reach::Draining } else { Reach::Reachable });
            let short_of_critical = if notice.warning { Status::Warning } else { Status::Passing };
            self.health.set_checks(if notice.critical { Status::Critical } else { short_of_critical });
        }
        if !is_open {
            self.pool.link.take();
            if self.health.reach() != Reach::Reachable || self.health.checks() != Status::Passing {
                self.probe_later(worker, target);
            }
        }
    }

    /// Takes the instance out of rotation until a connection to it succeeds.
    pub fn suspect(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>, fault: &Fault) {
        match fault.reason {
            Reason::Overloaded | Reason::NotReady => return,
            Reason::ConnectTimeout | Reason::PeerSilent => {
                self.pool.forget_all_but_link();
                self.set_reach(Reach::Silent);
            }
            _ => self.set_reach(Reach::Unreachable(fault.to_string().into())),
        }
        self.probe_later(worker, target);
    }

    fn set_reach(&self, reach: Reach) {
        if !self.health.set_reach(reach.clone()) {
            return;
        }
        let EndpointKey { service, address, .. } = &self.key;
        match reach {
            Reach::Reachable => tracing::info!("{service} at {address} is back in rotation"),
            Reach::Draining => tracing::info!("{service} at {address} is draining"),
            Reach::Silent => tracing::warn!("{service} at {address} has gone silent and leaves rotation"),
            Reach::Unreachable(why) => tracing::warn!("{service} leaves rotation: {why}"),
        }
    }

    /// No request will try an instance that is out, so something else must. It ends when the instance leaves the table.
    fn probe_later(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>) {
        if self.is_probing.replace(true) {
            return;
        }
        let (peer, worker, target): (Weak<Self>, _, _) = (Rc::downgrade(self), worker.clone(), target.clone());
        let need = Need { http2: target.protocol.is_http2(), fresh: true, can_resend: false, app_port: 0 };
        spawn_local(async move {
            let mut pause = FIRST_PROBE;
            loop {
                sleep(pause).await;
                let Some(peer) = peer.upgrade() else { return };
                if let Ok(channel) = peer.connect(&worker, &target, need).await {
                    peer.is_probing.set(false);
                    let link = peer.pool.link.borrow().clone().filter(|_| matches!(channel, Channel::Link(_)));
                    return link
                        .map_or_else(|| peer.set_reach(Reach::Reachable), |link| peer.review(&worker, &target, &link));
                }
                pause = SLOWEST_PROBE.min(pause * 2);
            }
        });
    }

    pub(super) fn keep(self: &Rc<Self>, pooled: Box<Pooled<http1::Connection>>) {
        if self.pool.keep(pooled) {
            self.sweep_later();
        }
    }

    fn sweep_later(self: &Rc<Self>) {
        if self.is_sweeping.replace(true) {
            return;
        }
        let peer = Rc::downgrade(self);
        spawn_local(async move {
            loop {
                sleep(SWEEP).await;
                let Some(peer) = peer.upgrade() else { return };
                if !peer.pool.sweep(Instant::now()) {
                    return peer.is_sweeping.set(false);
                }
            }
        });
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(link) = self.pool.link.take() {
            link.with(|session| session.go_away());
        }
    }
}

async fn secure(worker: &Worker, target: &Target, socket: Socket, http2: bool) -> Result<Secured, Fault> {
    let credentials = worker.proxy.live.credentials.get().ok_or(Reason::NotReady)?;
    let expected = credentials.own().id.sibling(&target.service, &target.datacenter);
    let sni = target.external_sni.clone().unwrap_or_else(|| expected.sni(&target.subset));
    let offer = worker.table()?.tls.outgoing;
    tls::connect(socket, credentials, tls::Dial { expected: &expected, sni: &sni, http2, offer }).await
}

fn terms_of(worker: &Worker, secured: &Secured) -> Rc<Terms> {
    let left = secured.peer.halfway_to_expiry().duration_since(SystemTime::now()).unwrap_or_default();
    let until = Instant::now() + left.min(Duration::from_secs(365 * 24 * 3600));
    let (peer, credentials) = (secured.peer.clone(), secured.credentials.clone());
    Rc::new(Terms { peer, until, credentials, live: worker.proxy.live.clone() })
}
