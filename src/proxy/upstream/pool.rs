//! The open connections to one instance.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::live::Live;
use crate::wire::link::{self, Link};
use crate::wire::tls::{Credentials, PeerCertificate};
use crate::wire::{http1, http2};

/// Under the shortest idle timeout that common servers have without saying so.
const APP_IDLE: Duration = Duration::from_secs(4);
/// A request that cannot be resent gets only a connection too young for any server to be closing it.
const APP_IDLE_WITHOUT_RESEND: Duration = Duration::from_millis(500);
/// Other proxies keep connections for an hour, and each costs a handshake.
const PROXY_IDLE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pool {
    pub link: RefCell<Option<Link>>,
    http2: RefCell<Vec<Pooled<http2::Client>>>,
    /// The most recently used comes last.
    #[expect(clippy::vec_box, reason = "a lease takes the box, which keeps every exchange small")]
    idle: RefCell<Vec<Box<Pooled<http1::Connection>>>>,
}

pub struct Pooled<C> {
    pub connection: C,
    idle_since: Instant,
    terms: Option<Rc<Terms>>,
}

/// What a TLS connection to another proxy rests on.
pub struct Terms {
    pub peer: PeerCertificate,
    /// It gets no new request after this, so that the last have time to finish before the certificate ends.
    pub until: Instant,
    /// Nor once these have been replaced.
    pub credentials: Arc<Credentials>,
    pub live: Arc<Live>,
}

pub enum Channel {
    Link(link::Stream),
    Http1(Box<Pooled<http1::Connection>>),
    Http2(Box<http2::Stream>, Option<Rc<Terms>>),
}

/// What an attempt needs of a connection. A link serves every need.
#[derive(Clone, Copy)]
pub struct Need {
    pub http2: bool,
    pub fresh: bool,
    pub can_resend: bool,
    pub app_port: u16,
}

impl Pool {
    pub fn take(&self, need: Need, now: Instant) -> Option<Channel> {
        if let Some(link) = &*self.link.borrow() {
            let is_ready = link.session().takes_streams() && link.session().is_vouched_for();
            return is_ready.then(|| Channel::Link(link.open(need.app_port)));
        }
        if need.http2 {
            let mut clients = self.http2.borrow_mut();
            clients.retain(|client| !client.connection.is_closed() && client.is_within_terms(now));
            return clients.iter().find_map(Pooled::open);
        }
        let mut idle = self.idle.borrow_mut();
        while let Some(mut pooled) = idle.pop_if(|newest| !need.fresh && newest.is_young(need.can_resend, now)) {
            if pooled.is_within_terms(now) && pooled.connection.is_still_idle(!need.can_resend) {
                return Some(Channel::Http1(pooled));
            }
        }
        None
    }

    /// Exchanges that are under way keep their connections.
    pub fn forget_all_but_link(&self) {
        drop((self.http2.take(), self.idle.take()));
    }

    pub fn add_http2(&self, client: Pooled<http2::Client>) {
        self.http2.borrow_mut().push(client);
    }

    /// Returns whether the connection can carry another exchange.
    pub fn keep(&self, mut pooled: Box<Pooled<http1::Connection>>) -> bool {
        let is_reusable = pooled.connection.restart();
        if is_reusable {
            pooled.idle_since = Instant::now();
            self.idle.borrow_mut().push(pooled);
        }
        is_reusable
    }

    /// Closes what has been idle too long, and returns whether anything is left to look at again.
    pub fn sweep(&self, now: Instant) -> bool {
        let (mut idle, mut clients) = (self.idle.borrow_mut(), self.http2.borrow_mut());
        idle.retain_mut(|pooled| pooled.is_young(true, now) && pooled.connection.is_still_idle(false));
        idle.shrink_to(16);
        let mut is_first = true;
        clients.retain(|client| std::mem::take(&mut is_first) || client.connection.streams() > 0);
        !idle.is_empty() || clients.len() > 1
    }
}

impl<C> Pooled<C> {
    pub fn new(connection: C, terms: Option<Rc<Terms>>) -> Self {
        Self { connection, idle_since: Instant::now(), terms }
    }

    fn is_within_terms(&self, now: Instant) -> bool {
        self.terms.as_deref().is_none_or(|Terms { until, credentials, live, .. }| {
            now < *until && live.credentials.get().is_some_and(|newest| Arc::ptr_eq(&newest, credentials))
        })
    }
}

impl Channel {
    /// `Some` towards a proxy of another make.
    pub fn terms(&self) -> Option<&Rc<Terms>> {
        match self {
            Self::Link(_) => None,
            Self::Http1(pooled) => pooled.terms.as_ref(),
            Self::Http2(_, terms) => terms.as_ref(),
        }
    }
}

impl Pooled<http2::Client> {
    pub fn open(&self) -> Option<Channel> {
        Some(Channel::Http2(Box::new(self.connection.open()?), self.terms.clone()))
    }
}

impl Pooled<http1::Connection> {
    fn is_young(&self, can_resend: bool, now: Instant) -> bool {
        let limit = match self.connection.keep_alive_hint() {
            Some(hint) => (hint / 2).min(PROXY_IDLE),
            None if self.terms.is_some() => PROXY_IDLE,
            None if can_resend => APP_IDLE,
            None => APP_IDLE_WITHOUT_RESEND,
        };
        now.saturating_duration_since(self.idle_since) < limit
    }
}
