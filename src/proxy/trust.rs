//! A connection lasts no longer than the trust in its peer.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;

use super::worker::Worker;
use crate::message::{Fault, Reason};
use crate::wire::Transport;
use crate::wire::link::{Event, Link};
use crate::wire::tls::{Binding, Credentials, Leaf, PeerCertificate, Secured};

/// Timers do not follow the wall clock, which is what certificates are measured by.
const LOOK_AT_CLOCK: Duration = Duration::from_secs(60);
/// Checking a proof costs as much as a handshake, so a peer gets only so many.
const BETWEEN_PROOFS: Duration = Duration::from_millis(100);

/// What the handshake of a link established.
pub struct LinkTrust {
    peer: PeerCertificate,
    own: Leaf,
    credentials: Arc<Credentials>,
    binding: Binding,
}

#[derive(Default)]
struct ProofInbox {
    newest: Cell<Option<Vec<u8>>>,
    arrived: Notify,
}

impl LinkTrust {
    /// Gives the handshake back if it did not agree on a link.
    pub fn of(mut secured: Secured) -> Result<(Self, Transport), Box<Secured>> {
        let Some(binding) = secured.link.take() else { return Err(Box::new(secured)) };
        let Secured { transport, peer, own, credentials, .. } = secured;
        Ok((Self { peer, own, credentials, binding }, transport))
    }

    /// Runs the link until it ends or its peer can no longer be trusted.
    pub async fn drive(
        self,
        worker: &Worker,
        link: &Link,
        transport: Transport,
        mut on_event: impl FnMut(Event),
    ) -> Fault {
        let (inbox, peer) = (ProofInbox::default(), self.peer.id.clone());
        let on_event = |event| match event {
            Event::Proof(proof) => {
                inbox.newest.set(Some(proof));
                inbox.arrived.notify_one();
            }
            other => on_event(other),
        };
        tokio::select! {
            biased;
            fault = link.drive(transport, on_event) => fault,
            fault = self.keep(worker, link, &inbox) => {
                worker.log(&fault, &format_args!("the link with {peer}"));
                link.with(|session| session.close(fault.clone()));
                fault
            }
        }
    }

    async fn keep(mut self, worker: &Worker, link: &Link, inbox: &ProofInbox) -> Fault {
        // Kept while it does not verify, since its root may be on its way to us.
        let mut offered: Option<Vec<u8>> = None;
        loop {
            let (now, changed) = (SystemTime::now(), worker.credentials_changed.notified());
            let credentials = worker.proxy.live.credentials.get().unwrap_or(self.credentials.clone());
            self.show_renewal(&credentials, link);
            offered = inbox.newest.take().or(offered);
            let renewed = offered.as_ref().and_then(|proof| self.binding.verify(proof, &credentials, now).ok());
            if let Some(renewed) = renewed.filter(|renewed| renewed.id == self.peer.id) {
                (self.peer, offered) = (renewed, None);
            } else if let Err(fault) = check_roots(&self.peer, &self.credentials, &credentials) {
                return fault;
            }
            self.credentials = credentials;
            let Ok(left) = self.peer.not_after.duration_since(now) else { return expired() };
            tokio::select! {
                () = changed => {}
                () = async { tokio::time::sleep(BETWEEN_PROOFS).await; inbox.arrived.notified().await } => {}
                () = tokio::time::sleep(left.min(LOOK_AT_CLOCK)) => {}
            }
        }
    }

    fn show_renewal(&mut self, credentials: &Credentials, link: &Link) {
        let leaf = credentials.leaves().iter().find(|leaf| leaf.id == self.own.id);
        if leaf.is_some_and(|leaf| leaf.is_same(&self.own)) {
            return;
        }
        match leaf.and_then(|leaf| Some((leaf, self.binding.prove(leaf)?))) {
            Some((leaf, proof)) => {
                link.with(|session| session.send_proof(&proof));
                self.own = leaf.clone();
            }
            // We are someone else now.
            None => link.with(|session| session.go_away()),
        }
    }
}

/// Completes when the root of another proxy's certificate has been removed.
pub async fn root_removed(worker: &Worker, peer: &PeerCertificate, checked_by: Arc<Credentials>) -> Fault {
    loop {
        let changed = worker.credentials_changed.notified();
        if let Some(Err(fault)) =
            worker.proxy.live.credentials.get().map(|newest| check_roots(peer, &checked_by, &newest))
        {
            return fault;
        }
        changed.await;
    }
}

pub fn expired() -> Fault {
    Reason::TrustLost.because("the peer's certificate has expired")
}

fn check_roots(peer: &PeerCertificate, before: &Credentials, now: &Credentials) -> Result<(), Fault> {
    if now.has_same_roots(before) {
        return Ok(());
    }
    now.still_trusts(peer).map_err(|why| Reason::TrustLost.because(why))
}
