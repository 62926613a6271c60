//! Ends an exchange with a proxy of another make that has lost our trust, or is dead and not just before a slow application.
//!
//! Only HTTP/2 has pings, but any proxy completes a TLS handshake whatever its application does. So when one has left
//! an exchange waiting and has said nothing else either, we knock with a new connection.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Peer;
use super::pool::Terms;
use crate::message::{Fault, Reason};
use crate::proxy::trust;
use crate::proxy::worker::Worker;
use crate::routing::{Reach, Target};

const FIRST_LOOK: Duration = Duration::from_millis(500);
/// For an exchange that the peer is known to have outlived, such as a stream or a long poll.
const LATER_LOOKS: Duration = Duration::from_secs(5);
/// A knock counts ticks and not time, so that a stall of our own process is never blamed on the peer.
const TICK: Duration = Duration::from_millis(250);
/// With the first look, these match the link's: out of rotation in 1.5 s, and given up after 4.25 s.
const SILENT_AFTER: u32 = 4;
const DEAD_AFTER: u32 = 15;

/// What all exchanges with one peer know of it.
#[derive(Default)]
pub struct Pulse {
    heard: Cell<Option<Instant>>,
    given_up: Cell<Option<Instant>>,
    is_knocking: Cell<bool>,
    knocked: Notify,
}

type Watch = Pin<Box<dyn Future<Output = Fault>>>;

/// One exchange's watch over its peer.
pub struct Vigil {
    subject: Subject,
    first_look: Duration,
    watch: Option<Watch>,
    trust: Watch,
}

#[derive(Clone)]
pub(super) struct Subject {
    pub worker: Rc<Worker>,
    pub peer: Rc<Peer>,
    pub target: Arc<Target>,
}

impl Vigil {
    pub(super) fn over(subject: Subject, terms: Rc<Terms>) -> Box<Self> {
        let worker = subject.worker.clone();
        let trust = Box::pin(async move {
            // The pool has just checked, and most exchanges end sooner.
            sleep(FIRST_LOOK).await;
            Box::pin(trust::lost(&worker, terms.peer.clone(), terms.credentials.clone())).await
        });
        Box::new(Self { subject, first_look: FIRST_LOOK, watch: None, trust })
    }

    pub fn hear(&mut self) {
        self.subject.peer.pulse.heard.set(Some(Instant::now()));
        (self.first_look, self.watch) = (LATER_LOOKS, None);
    }

    pub fn poll_dead(&mut self, cx: &mut Context) -> Poll<Fault> {
        if let Poll::Ready(fault) = self.trust.as_mut().poll(cx) {
            return Poll::Ready(fault);
        }
        self.watch.get_or_insert_with(|| Box::pin(self.subject.clone().watch(self.first_look))).as_mut().poll(cx)
    }
}

impl Subject {
    async fn watch(self, mut pause: Duration) -> Fault {
        let pulse = &self.peer.pulse;
        loop {
            let since = Some(Instant::now());
            sleep(std::mem::replace(&mut pause, LATER_LOOKS)).await;
            // A TCP proxy passes each connection on, and databases hold empty ones against their callers.
            if !self.target.protocol.is_http() && self.peer.health.reach() != Reach::Silent {
                continue;
            }
            while pulse.heard.get() < since {
                if pulse.given_up.get() > since {
                    return Reason::PeerSilent.into();
                }
                if !pulse.is_knocking.replace(true) {
                    spawn_local(self.clone().knock());
                }
                pulse.knocked.notified().await;
            }
        }
    }

    async fn knock(self) {
        let (pulse, began) = (&self.peer.pulse, Some(Instant::now()));
        let stays_silent = async {
            for tick in 1..=DEAD_AFTER {
                sleep(TICK).await;
                if pulse.heard.get() > began {
                    return false;
                } else if tick == SILENT_AFTER {
                    self.peer.suspect(&self.worker, &self.target, &Reason::PeerSilent.into());
                }
            }
            true
        };
        let is_dead = tokio::select! {
            biased;
            true = self.peer.answers_handshake(&self.worker, &self.target) => false,
            is_dead = stays_silent => is_dead,
        };
        if is_dead { &pulse.given_up } else { &pulse.heard }.set(Some(Instant::now()));
        pulse.is_knocking.set(false);
        pulse.knocked.notify_waiters();
    }
}
