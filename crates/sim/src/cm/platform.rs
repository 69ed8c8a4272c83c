//! What the connection manager knows of the process, its devices and their addresses.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use crate::gid;
use crate::link::{PortTicket, Station};

/// A RoCE v2 entry of a device's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    pub ip: IpAddr,
    pub gid_index: u8,
    /// The device's node GUID.
    pub guid: [u8; 8],
    /// The port's active MTU, as the kernel encodes it.
    pub mtu: u8,
    pub port_is_up: bool,
}

pub struct Platform {
    pub station: Arc<Station>,
    /// Ports below 1024 may be bound.
    pub privileged: bool,
    addresses: Vec<LocalAddress>,
    /// The claims that show the addresses of active ports to other network namespaces.
    published: Vec<PortTicket>,
}

impl Platform {
    pub fn new(station: Arc<Station>, privileged: bool) -> Self {
        Self { station, privileged, addresses: Vec::new(), published: Vec::new() }
    }

    /// Forgets a device's addresses. False if it had none.
    pub(super) fn remove_device(&mut self, guid: [u8; 8]) -> bool {
        let (gone, kept): (Vec<_>, _) = self.addresses.iter().partition(|it| it.guid == guid);
        self.set_addresses(kept);
        !gone.is_empty()
    }

    pub(super) fn set_addresses(&mut self, addresses: Vec<LocalAddress>) {
        let active: Vec<_> = addresses.iter().filter(|it| it.port_is_up).map(|it| it.ip).collect();
        // The fabric has said why if it cannot be locked, and then nothing can be bound either.
        let published = self.station.claim_addresses(&active).unwrap_or_default();
        for ticket in std::mem::replace(&mut self.published, published) {
            self.station.release_port(ticket);
        }
        self.addresses = addresses;
    }

    /// The GID entry that serves `address`, if this process has one.
    pub(super) fn local(&self, address: IpAddr) -> Option<LocalAddress> {
        let wanted = gid_address(address);
        let fits = |it: &&LocalAddress| it.ip == wanted && it.ip.is_ipv4() == address.is_ipv4();
        self.addresses.iter().find(fits).copied()
    }

    /// The address to send from, if any adapter on the fabric has `destination`.
    pub(super) fn source_for(&self, destination: IpAddr) -> io::Result<Option<IpAddr>> {
        if let Some(own) = self.local(destination) {
            return Ok(own.port_is_up.then_some(destination));
        }
        if destination.is_loopback() || !self.station.reaches(destination)? {
            return Ok(None);
        }
        // No packet is routed, so the longest common prefix stands in for the routing table.
        let distance = |ip| gid::from_ip(ip).to_bits() ^ gid::from_ip(destination).to_bits();
        let usable = |it: &&LocalAddress| it.port_is_up && it.ip.is_ipv4() == destination.is_ipv4();
        let sources = self.addresses.iter().filter(usable).map(|it| it.ip);
        Ok(sources.min_by_key(|&ip| (ip.is_loopback(), distance(ip))))
    }
}

/// The address in the GID table that stands for `address`.
pub fn gid_address(address: IpAddr) -> IpAddr {
    gid::serving(address).to_canonical()
}
