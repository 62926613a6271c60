//! Where the cluster's addresses lie.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Default)]
pub struct Ranges {
    /// By the Node or ServiceCIDR that declares them.
    by_owner: BTreeMap<String, Vec<IpNet>>,
    /// Their union, in order.
    declared: Vec<IpNet>,
    /// Around the addresses that were seen elsewhere, since many network plugins declare nothing.
    inferred: BTreeSet<IpNet>,
}

impl Ranges {
    /// Returns whether that changes anything.
    pub fn declare(&mut self, owner: String, ranges: Vec<IpNet>) -> bool {
        if self.by_owner.get(&owner).map_or(&[][..], Vec::as_slice) == ranges {
            return false;
        }
        drop(if ranges.is_empty() { self.by_owner.remove(&owner) } else { self.by_owner.insert(owner, ranges) });
        self.declared = IpNet::aggregate(&self.by_owner.values().flatten().copied().collect());
        true
    }

    /// Returns whether that changes anything.
    pub fn notice(&mut self, address: IpAddr) -> bool {
        let around = IpNet::new_assert(address, if address.is_ipv4() { 16 } else { 48 }).trunc();
        !self.is_declared(address) && self.inferred.insert(around)
    }

    /// An inferred range may hold other machines as well, and a declared one does not.
    pub fn is_declared(&self, address: IpAddr) -> bool {
        let after = self.declared.partition_point(|range| range.network() <= address);
        self.declared[..after].last().is_some_and(|range| range.contains(&address))
    }

    pub fn all(&self) -> Vec<IpNet> {
        IpNet::aggregate(&self.declared.iter().chain(&self.inferred).copied().collect())
    }
}
