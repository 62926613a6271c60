//! One port of a gateway: which of its listeners a request belongs to, and the route that it takes there.

use std::sync::Arc;

use rustls::sign::CertifiedKey;

use super::normalize::holds_however_read;
use super::{Chain, ListenerInfo, Normalization, Normalized, Rule};
use crate::message::{Head, ProxyError, Reason};

/// One port of a gateway, with the virtual hosts that share it.
#[derive(Debug)]
pub struct Edge {
    pub listener_info: ListenerInfo,
    /// The most specific first.
    pub virtual_hosts: Vec<VirtualHost>,
    pub normalization: Normalization,
}

/// One listener of a Gateway.
#[derive(Debug)]
pub struct VirtualHost {
    pub name: String,
    pub hostname: Hostname,
    pub certificates: Vec<Arc<CertifiedKey>>,
    /// The listener's routes. There is no catch-all route.
    pub chain: Arc<Chain>,
}

/// A name, a wildcard such as `*.shop.test`, or empty for any. In lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Hostname(pub String);

impl Edge {
    pub(crate) fn virtual_host(&self, hostname: &[u8]) -> Option<&VirtualHost> {
        self.virtual_hosts.iter().find(|virtual_host| virtual_host.hostname.takes(hostname))
    }

    /// Normalises the request and finds its listener. `None` asks for a redirect to the normalised target.
    pub fn receive(&self, request: &mut Head, server_name: Option<&str>) -> Result<Option<&VirtualHost>, ProxyError> {
        if self.normalization.apply(request)? == Normalized::Redirect {
            return Ok(None);
        }
        let virtual_host = self.virtual_host(request.domain()).ok_or(Reason::NoRoute)?;
        let by_handshake = || self.virtual_host(server_name.unwrap_or_default().as_bytes());
        if self.listener_info.is_tls && !by_handshake().is_some_and(|sni_host| std::ptr::eq(sni_host, virtual_host)) {
            return Err(Reason::Misdirected.into());
        }
        Ok(Some(virtual_host))
    }
}

impl Chain {
    /// Refuses a path that an application could read as one which `rule`, having matched it, does not expose.
    pub(crate) fn confirm(&self, request: &Head, rule: &Arc<Rule>) -> Result<(), ProxyError> {
        let meets_rule = |as_read: &Head| {
            let other = self.select(as_read).and_then(|(_, route)| route.rule.as_ref());
            other.is_some_and(|other| Arc::ptr_eq(other, rule))
        };
        if holds_however_read(request, meets_rule) { Ok(()) } else { Err(Reason::AmbiguousPath.into()) }
    }
}

impl Hostname {
    /// `.shop.test` for `*.shop.test`.
    pub(crate) fn wildcard_suffix(&self) -> Option<&str> {
        self.0.strip_prefix('*')
    }

    pub fn takes(&self, name: &[u8]) -> bool {
        match self.wildcard_suffix() {
            Some(end) => name.len() > end.len() && name[name.len() - end.len()..].eq_ignore_ascii_case(end.as_bytes()),
            None => self.0.is_empty() || name.eq_ignore_ascii_case(self.0.as_bytes()),
        }
    }

    /// The narrower of two hostnames, or `None` if they do not overlap.
    pub fn intersect<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        let (narrow, wide) = if self.specificity() >= other.specificity() { (self, other) } else { (other, self) };
        wide.takes(narrow.0.as_bytes()).then_some(narrow)
    }

    /// An exact name is above every wildcard, and a longer wildcard above a shorter.
    pub(crate) fn specificity(&self) -> (bool, usize) {
        (!self.0.is_empty() && self.wildcard_suffix().is_none(), self.0.len())
    }
}
