//! Opens connections to an instance. Each dial runs in its own task, so it can outlive the request that started it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Peer;
use super::pool::{Channel, Need, Pooled, TlsValidity};
use crate::message::{Delivery, ProxyError, Reason};
use crate::proxy::loops::{self, ListenerKind};
use crate::proxy::trust::LinkTrust;
use crate::proxy::worker::{Count, Worker};
use crate::routing::{SLOW_CONNECT, Target};
use crate::transport::http1::{self, Side};
use crate::transport::link::{End, Link};
use crate::transport::tls::{self, MutualTlsConnection};
use crate::transport::{DescriptorPressure, Socket, Transport, http2, is_exhaustion};

/// How many HTTP/1 dials to one instance go on after their requests have ended.
const MAX_ABANDONED_DIALS: usize = 4;
/// After a failed dial, no spare connection is dialled for this long.
const SPARE_RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long the result of checking whether an address is a Pointsman listener is cached. A burst of dials shares one
/// check.
const LISTENER_CHECK_TTL: Duration = Duration::from_millis(5);

/// One worker's dials in progress to one instance, and what earlier dials found.
#[derive(Default)]
pub struct DialState {
    /// Whether a connection that requests will share is being dialled. Others wait for it.
    is_dialling_shared: Cell<bool>,
    abandoned: Count,
    last_failure: RefCell<Option<(Instant, ProxyError)>>,
    /// Whether the instance's proxy turned out not to be a Pointsman.
    is_other_proxy: Cell<bool>,
    listener: Cell<Option<(Instant, ListenerKind)>>,
}

/// One connection attempt, run as its own task.
struct Dial {
    peer: Rc<Peer>,
    worker: Rc<Worker>,
    target: Arc<Target>,
    need: Need,
    purpose: Purpose,
}

/// Who will use the connection that a dial opens.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// An HTTP/1 or TCP connection for the request that asks.
    OneRequest,
    /// A link or an HTTP/2 connection, which other requests wait for.
    Shared,
    /// An extra shared connection next to working ones. Its failure does not count against the instance's health.
    Spare,
}

/// The result of a dial. `Ok(None)` for a link, which goes straight into the pool.
type Dialled = Result<Option<Channel>, ProxyError>;

impl Peer {
    /// Takes a pooled connection or dials one, within the connect timeout. On error, no request bytes have been sent.
    pub(super) async fn connect(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
    ) -> Result<Channel, ProxyError> {
        let connected = timeout(target.connect_timeout, self.find_or_dial(worker, target, need)).await;
        connected.unwrap_or_else(|_| Err(connect_timeout(target))).map_err(|error| self.with_address(&error))
    }

    /// Dials a spare connection when every shared one carries a bulk transfer, so that small requests do not queue
    /// behind it.
    pub(super) fn keep_spare_connection(self: &Rc<Self>, worker: &Rc<Worker>, target: &Arc<Target>, now: Instant) {
        // Between a sidecar and its own application there is no network on which to queue.
        if self.is_own_application || !self.pool.needs_spare(now) || self.dials.is_dialling_shared.get() {
            return;
        }
        if self.dials.last_failure.borrow().as_ref().is_none_or(|(at, _)| now >= *at + SPARE_RETRY_AFTER) {
            drop(self.start_dial(worker, target, Need::for_probe(target), Purpose::Spare));
        }
    }

    /// Whether a request to this peer may come back with no other sign of having been here, and so needs a hop count.
    ///
    /// That is so if the address is a Pointsman's plain-text listener. An application without a sidecar may pass requests
    /// back too, which shows as ever more of them in flight. Each lease holds one reference to its peer.
    pub(crate) fn may_loop(self: &Rc<Self>) -> bool {
        let is_proxy = self.dials.listener.get().is_some_and(|(_, kind)| kind != ListenerKind::Application);
        let has_no_sidecar = !self.key.mesh && !self.is_own_application;
        is_proxy || (has_no_sidecar && Rc::strong_count(self) > loops::SUSPECT_IN_FLIGHT)
    }

    /// Probes the peer with a new TLS handshake. A refused connection counts as alive: a draining proxy has closed its
    /// listener.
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

    async fn find_or_dial(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
    ) -> Result<Channel, ProxyError> {
        let began = Instant::now();
        loop {
            let changed = self.changed.notified();
            if let Some(channel) = self.pool.take(need, Instant::now()) {
                return Ok(channel);
            }
            let is_shared = need.http2 || (self.key.mesh && !self.dials.is_other_proxy.get());
            let purpose = if is_shared { Purpose::Shared } else { Purpose::OneRequest };
            if let Some(link) = self.pool.links.best() {
                // An idle link may be dead, so it must answer a ping before it gets a request.
                link.with(|session| session.ping());
                changed.await;
            } else if let Some((_, error)) = self.dials.last_failure.borrow().as_ref().filter(|(at, _)| *at > began) {
                return Err(error.clone());
            } else if is_shared && self.dials.is_dialling_shared.get() {
                changed.await;
            } else if let Ok(dialled) = self.start_dial(worker, target, need, purpose).await
                && let Some(channel) = dialled?
            {
                return Ok(channel);
            }
        }
    }

    fn start_dial(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        target: &Arc<Target>,
        need: Need,
        purpose: Purpose,
    ) -> oneshot::Receiver<Dialled> {
        let (requester, result) = oneshot::channel();
        self.dials.is_dialling_shared.update(|is_dialling| is_dialling || purpose != Purpose::OneRequest);
        spawn_local(
            Dial { peer: self.clone(), worker: worker.clone(), target: target.clone(), need, purpose }.run(requester),
        );
        result
    }

    fn with_address(&self, error: &ProxyError) -> ProxyError {
        let detail = if error.detail.is_empty() { error.reason.meaning() } else { &error.detail };
        let delivery = if error.delivery == Delivery::Rejected { Delivery::Rejected } else { Delivery::Unseen };
        error.reason.because(format_args!("{}: {detail}", self.key.address)).with_delivery(delivery)
    }
}

impl Dial {
    async fn run(self, mut requester: oneshot::Sender<Dialled>) {
        let Self { peer, worker, target, .. } = &self;
        let began = Instant::now();
        let dialled = tokio::select! {
            biased;
            dialled = timeout(target.connect_timeout, self.open()) => dialled.unwrap_or_else(|_| Err(connect_timeout(target))),
            () = self.cancelled(&mut requester) => return,
            () = self.suspect_when_slow(began), if self.purpose != Purpose::Spare => return,
        };
        if self.purpose != Purpose::OneRequest {
            peer.dials.is_dialling_shared.set(false);
        }
        if let Err(error) = &dialled {
            peer.dials.last_failure.replace(Some((Instant::now(), error.clone())));
            if self.purpose != Purpose::Spare {
                peer.record_failed_dial(worker, target, &peer.with_address(error), began);
            }
        }
        peer.changed.notify_waiters();
        if let Err(Ok(Some(Channel::Http1(unclaimed)))) = requester.send(dialled)
            && target.protocol.is_http()
        {
            peer.keep_unused(unclaimed);
        }
    }

    /// Completes when the request has ended and the connection is not worth finishing for a later request.
    async fn cancelled(&self, requester: &mut oneshot::Sender<Dialled>) {
        if self.purpose == Purpose::OneRequest {
            requester.closed().await;
            let is_reusable = self.target.protocol.is_http() && !self.peer.is_own_application;
            if !is_reusable || self.peer.dials.abandoned.get() >= MAX_ABANDONED_DIALS {
                return;
            }
        }
        let _counted = (self.purpose == Purpose::OneRequest).then(|| self.peer.dials.abandoned.enter());
        std::future::pending().await
    }

    /// Marks the instance silent if the dial is slow; never completes. Requests with short timeouts end too soon to do
    /// this.
    async fn suspect_when_slow(&self, began: Instant) {
        sleep(SLOW_CONNECT).await;
        self.peer.suspect_unless_heard(&self.worker, &self.target, began);
        std::future::pending().await
    }

    async fn open(&self) -> Dialled {
        let Self { peer, worker, target, need, .. } = self;
        if !peer.key.mesh {
            self.refuse_loop().await?;
            if !need.http2 {
                peer.pool.close_oldest_idle();
            }
        }
        let socket = self.open_socket().await?;
        worker.proxy.telemetry.metrics.connections_opened.with_label_values(&["upstream"]).inc();
        let (transport, validity) = if peer.key.mesh {
            let secured = Box::pin(secure(worker, target, socket, need.http2)).await?;
            peer.identity.get_or_init(|| secured.peer.id.to_string());
            let link = LinkTrust::of(secured);
            peer.dials.is_other_proxy.set(link.is_err());
            match link {
                Ok((trust, transport)) => return self.adopt_link(trust, transport).await.map(|()| None),
                Err(secured) => {
                    peer.forget_notice();
                    let validity = tls_validity(worker, &secured);
                    (secured.transport, Some(validity))
                }
            }
        } else {
            (Transport::Plain(socket), None)
        };
        let channel = if need.http2 {
            let mut client = Pooled::new(Box::pin(http2::Client::handshake(transport)).await?, validity);
            let first = client.open(Instant::now());
            peer.pool.add_http2(client);
            peer.sweep_later();
            first
        } else {
            Some(Channel::Http1(Box::new(Pooled::new(http1::Connection::new(transport, Side::Client), validity))))
        };
        peer.record_connected();
        Ok(channel)
    }

    async fn refuse_loop(&self) -> Result<(), ProxyError> {
        let Self { peer, target, .. } = self;
        let kind = match peer.dials.listener.get() {
            Some((checked, kind)) if checked.elapsed() < LISTENER_CHECK_TTL => kind,
            _ => {
                let kind = loops::listener_at(&peer.key.address, target).await;
                peer.dials.listener.set(Some((Instant::now(), kind)));
                kind
            }
        };
        // `pointsman local` may legitimately point at a sidecar. If that does loop, the HTTP hop count ends it.
        let is_certain = peer.is_own_application || !target.protocol.is_http();
        if kind == ListenerKind::ProxyForSameService && is_certain {
            let service = &target.service;
            return Err(
                Reason::LoopDetected.because(format_args!("this is a proxy's listener that leads back to {service}"))
            );
        }
        Ok(())
    }

    /// Connects. If file descriptors or ports have run out, closes idle connections and tries once more.
    async fn open_socket(&self) -> Result<Socket, ProxyError> {
        let address = &self.peer.key.address;
        let mut connected = Socket::connect(address).await;
        if connected.as_ref().is_err_and(is_exhaustion) {
            self.worker.wait_for_idle_to_close().await;
            connected = Socket::connect(address).await;
        }
        let socket = connected.map_err(|error| match is_exhaustion(&error) {
            true => Reason::Overloaded.because(error),
            false => Reason::ConnectFailed.because(error),
        })?;
        if socket.descriptor_pressure() != DescriptorPressure::None {
            self.worker.proxy.close_idle.raise();
        }
        Ok(socket)
    }

    /// Pools a new link and starts its task. Returns once the callee has sent data, which shows that it accepts our
    /// certificate.
    async fn adopt_link(&self, trust: LinkTrust, transport: Transport) -> Result<(), ProxyError> {
        let link = Link::new(End::Caller, self.peer.link_activity.clone());
        self.peer.pool.links.add(link.clone());
        self.peer.sweep_later();
        let (peer, worker, target, driven) =
            (Rc::downgrade(&self.peer), self.worker.clone(), self.target.clone(), link.clone());
        spawn_local(async move {
            let review = || peer.upgrade().map_or((), |peer| peer.review_link(&worker, &target, &driven));
            trust.drive(&worker, &driven, transport, |_| review()).await;
            review();
        });
        while link.session().takes_streams() && !link.session().is_vouched_for() {
            self.peer.changed.notified().await;
        }
        let session = link.session();
        match session.closed() {
            _ if session.takes_streams() => Ok(()),
            _ if session.is_silent() => Err(Reason::PeerSilent.into()),
            Some(error) if error.reason == Reason::StaleConnection => Err(Reason::ConnectFailed.because(&error.detail)),
            Some(error) => Err(error.clone()),
            None => Err(Reason::Draining.into()),
        }
    }
}

fn connect_timeout(target: &Target) -> ProxyError {
    Reason::ConnectTimeout.because(format_args!("no connection within {:?}", target.connect_timeout))
}

async fn secure(
    worker: &Worker,
    target: &Target,
    socket: Socket,
    http2: bool,
) -> Result<MutualTlsConnection, ProxyError> {
    let credentials = worker.proxy.live.credentials.get().ok_or(Reason::NotReady)?;
    let expected = credentials.own().id.sibling(&target.service, &target.datacenter);
    let sni = target.external_sni.clone().unwrap_or_else(|| expected.sni(&target.subset));
    let offer = worker.table()?.tls.outgoing;
    tls::connect(socket, credentials, tls::Dial { expected: &expected, sni: &sni, http2, offer }).await
}

fn tls_validity(worker: &Worker, secured: &MutualTlsConnection) -> Rc<TlsValidity> {
    let left = secured.peer.halfway_to_expiry().duration_since(SystemTime::now()).unwrap_or_default();
    let until = Instant::now() + left.min(Duration::from_secs(365 * 24 * 3600));
    let peer = secured.peer.clone();
    let credentials = secured.credentials.clone();
    Rc::new(TlsValidity { peer, until, credentials, live: worker.proxy.live.clone() })
}
