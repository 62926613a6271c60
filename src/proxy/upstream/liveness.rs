//! Ends an exchange with a third-party proxy (such as Envoy) that is dead or whose certificate is no longer trusted.
//!
//! A dead proxy must be told apart from one in front of a slow application. Only HTTP/2 has pings, but any proxy
//! completes a TLS handshake whatever its application does. So a peer that leaves an exchange waiting and sends nothing
//! else is probed with a new connection.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Peer;
use super::pool::TlsValidity;
use crate::message::{ProxyError, Reason};
use crate::proxy::trust;
use crate::proxy::worker::Worker;
use crate::routing::{Connectivity, Target};
use crate::transport::liveness::{Silence, TICK};

/// How long a request may wait for its response, with nothing else from the peer, before a handshake is tried.
const WAITING_TICKS: u32 = 2;
const WAITING_INTERVAL: Duration = TICK.saturating_mul(WAITING_TICKS);
/// The same interval once the response or tunnel has begun.
const ESTABLISHED_INTERVAL: Duration = Duration::from_secs(5);
/// A handshake that has failed or taken this long is tried again, since TCP's own retries back off.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);

/// The liveness state that all of a worker's exchanges with one peer share.
#[derive(Default)]
pub struct PeerLiveness {
    heard: Cell<Option<Instant>>,
    /// How long the probe in progress has gone unanswered, and when that was recorded.
    silence: Cell<Option<(Instant, Silence)>>,
    is_knocking: Cell<bool>,
    changed: Notify,
}

impl PeerLiveness {
    pub fn hear(&self) {
        self.heard.set(Some(Instant::now()));
    }

    pub(crate) fn was_heard_after(&self, time: Instant) -> bool {
        self.heard.get() >= Some(time)
    }
}

type Watch = Pin<Box<dyn Future<Output = ProxyError>>>;

/// Watches the peer of one exchange for silence and for loss of trust in its certificate.
pub struct LivenessWatch {
    subject: Subject,
    is_established: bool,
    watch: Option<Watch>,
    trust: Watch,
}

/// The peer that is watched, and what is needed to probe it.
#[derive(Clone)]
pub(super) struct Subject {
    pub worker: Rc<Worker>,
    pub peer: Rc<Peer>,
    pub target: Arc<Target>,
}

impl LivenessWatch {
    pub(super) fn over(subject: Subject, validity: Rc<TlsValidity>) -> Box<Self> {
        let worker = subject.worker.clone();
        let trust = Box::pin(async move {
            // The pool has just checked the certificate, and most exchanges end before this delay does.
            sleep(WAITING_INTERVAL).await;
            Box::pin(trust::lost(&worker, validity.peer.clone(), validity.credentials.clone())).await
        });
        Box::new(Self { subject, is_established: false, watch: None, trust })
    }

    /// Records that the peer has sent something, or has taken more of an upload that was blocked.
    pub fn hear(&mut self) {
        self.subject.peer.peer_liveness.hear();
        self.watch = None;
    }

    pub(crate) fn response_began(&mut self) {
        self.is_established = true;
        self.watch = None;
    }

    pub(crate) fn poll_dead(&mut self, cx: &mut Context) -> Poll<ProxyError> {
        if let Poll::Ready(error) = self.trust.as_mut().poll(cx) {
            return Poll::Ready(error);
        }
        self.watch.get_or_insert_with(|| Box::pin(self.subject.clone().watch(self.is_established))).as_mut().poll(cx)
    }
}

impl Subject {
    async fn watch(self, is_established: bool) -> ProxyError {
        let liveness = &self.peer.peer_liveness;
        let (interval, fails_at) = match is_established {
            true => (ESTABLISHED_INTERVAL, Silence::FailAll),
            false => (WAITING_INTERVAL, Silence::FailWaiting),
        };
        loop {
            let since = Instant::now();
            sleep(interval).await;
            // A TCP proxy forwards the probe to its application, and databases penalise clients for empty connections.
            // So a TCP peer is probed only once it is marked silent.
            if !self.target.protocol.is_http() && self.peer.health.reach() != Connectivity::Silent {
                continue;
            }
            while !liveness.was_heard_after(since) {
                if liveness.silence.get().is_some_and(|(at, silence)| at > since && silence >= fails_at) {
                    return Reason::PeerSilent.into();
                }
                if !liveness.is_knocking.replace(true) {
                    spawn_local(self.clone().probe());
                }
                liveness.changed.notified().await;
            }
        }
    }

    async fn probe(self) {
        let liveness = &self.peer.peer_liveness;
        tokio::select! {
            biased;
            () = self.handshake_answered() => liveness.hear(),
            () = self.count_silence() => {}
        }
        liveness.is_knocking.set(false);
        liveness.changed.notify_waiters();
    }

    async fn handshake_answered(&self) {
        while timeout(HANDSHAKE_TIMEOUT, self.peer.answers_handshake(&self.worker, &self.target)).await != Ok(true) {
            sleep(WAITING_INTERVAL).await;
        }
    }

    /// Completes when the peer is heard on another connection, or has been silent for as long as any exchange waits.
    async fn count_silence(&self) {
        let liveness = &self.peer.peer_liveness;
        let began = Instant::now();
        for ticks in WAITING_TICKS + 1.. {
            sleep(TICK).await;
            if liveness.was_heard_after(began) {
                return;
            }
            let silence = Silence::after(ticks);
            if silence == Silence::OutOfRotation && Silence::after(ticks - 1) == Silence::Brief {
                self.peer.suspect_unless_heard(&self.worker, &self.target, began);
            }
            liveness.silence.set(Some((Instant::now(), silence)));
            match silence {
                Silence::Brief | Silence::OutOfRotation => {}
                Silence::FailWaiting => liveness.changed.notify_waiters(),
                Silence::FailAll => return,
            }
        }
    }
}
