//! A gateway's limits for each external client.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::routing::{ConcurrencyLimit, ConcurrencyPermit};

#[derive(Clone, Debug, Default)]
pub struct EdgeOptions {
    /// For a connection with no request, and for a caller that neither sends its request nor reads its response.
    pub idle_timeout: Duration,
    /// `None` means half of `--max-connections`.
    pub max_connections_per_client: Option<u32>,
    pub trusted_proxies: Vec<IpNet>,
}

/// The open connections of each address.
#[derive(Default)]
pub struct Clients {
    /// Clients choose the keys, so this uses the standard hasher, which resists hash flooding.
    open: std::collections::HashMap<IpAddr, Arc<ConcurrencyLimit>>,
    sweep_at: usize,
}

impl EdgeOptions {
    pub fn trusts(&self, ip: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|network| network.contains(&ip))
    }
}

impl Clients {
    /// `None` if the address has `limit` already. In IPv6 a whole /64 is one client.
    pub fn hold(&mut self, ip: IpAddr, limit: u32) -> Option<ConcurrencyPermit> {
        if self.open.len() >= self.sweep_at {
            self.open.retain(|_, connections| connections.get() > 0);
            self.sweep_at = 2 * self.open.len() + 64;
        }
        let client = match ip {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        };
        self.open.entry(client).or_default().hold(limit)
    }
}
