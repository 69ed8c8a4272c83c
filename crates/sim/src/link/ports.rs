//! The connection manager's ports and addresses, which the stations of a network namespace share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, iter};

use bitflags::bitflags;

use super::station::Station;
use super::table::{ClaimSlot, Claims, StationId};

bitflags! {
    /// How a port is held.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PortUse: u32 {
        /// It may be shared with other claims that say so.
        const REUSABLE = 1;
        /// A wildcard address stands for its own family only.
        const ONE_FAMILY = 2;
        /// Connection requests are taken.
        const LISTENING = 4;
    }
}

/// Kept beside the [`PortUse`] bits.
const IS_IPV4: u32 = 1 << 31;

/// No port space has this number. A claim in it says that its station has the address.
const ADDRESSES: u16 = 0;

/// A port in one of the connection manager's port spaces, on one address or on the wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortClaim {
    /// The port space, such as `RDMA_PS_TCP`.
    pub space: u16,
    /// The port's number.
    pub port: u16,
    /// The bound address.
    pub address: IpAddr,
    /// How it is held.
    pub usage: PortUse,
}

impl PortClaim {
    fn of_address(address: IpAddr) -> Self {
        let port = match address {
            IpAddr::V4(address) => address.to_bits() as u16,
            IpAddr::V6(address) => address.to_bits() as u16,
        };
        Self { space: ADDRESSES, port, address, usage: PortUse::REUSABLE }
    }

    /// Whether a request for `address` on this port is for this claim's holder.
    pub fn listens_on(&self, address: IpAddr) -> bool {
        let family_fits = self.address.is_ipv4() == address.is_ipv4()
            || !self.usage.contains(PortUse::ONE_FAMILY);
        let address_fits = self.address == address || self.address.is_unspecified() && family_fits;
        self.usage.contains(PortUse::LISTENING) && address_fits
    }

    /// Linux's errno, if two claims on one port cannot both stand.
    fn conflict(&self, other: &Self) -> Option<i32> {
        let both = self.usage & other.usage;
        let families_differ = self.address.is_ipv4() != other.address.is_ipv4();
        if both.contains(PortUse::REUSABLE) || both.contains(PortUse::ONE_FAMILY) && families_differ
        {
            None
        } else if self.address.is_unspecified() || other.address.is_unspecified() {
            Some(libc::EADDRNOTAVAIL)
        } else {
            (self.address == other.address).then_some(libc::EADDRINUSE)
        }
    }
}

/// Names a claim that stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortTicket(usize);

fn name(space: u16, port: u16) -> u32 {
    u32::from(space) << u16::BITS | u32::from(port)
}

impl ClaimSlot {
    fn owner(&self) -> StationId {
        StationId(self.owner.load(Acquire))
    }

    fn load(&self, space: u16, port: u16) -> PortClaim {
        let [high, low] = self.address.each_ref().map(|half| half.load(Relaxed));
        let flags = self.flags.load(Relaxed);
        let address = match flags & IS_IPV4 {
            0 => Ipv6Addr::from_bits(u128::from(high) << u64::BITS | u128::from(low)).into(),
            _ => Ipv4Addr::from_bits(low as u32).into(),
        };
        PortClaim { space, port, address, usage: PortUse::from_bits_truncate(flags) }
    }

    fn store(&self, owner: StationId, claim: &PortClaim) {
        let (address, family) = match claim.address {
            IpAddr::V4(address) => (address.to_bits().into(), IS_IPV4),
            IpAddr::V6(address) => (address.to_bits(), 0),
        };
        self.address[0].store((address >> u64::BITS) as u64, Relaxed);
        self.address[1].store(address as u64, Relaxed);
        self.flags.store(claim.usage.bits() | family, Relaxed);
        self.name.store(name(claim.space, claim.port), Relaxed);
        self.owner.store(owner.0, Release);
    }
}

impl Claims {
    fn head(&self, port: u16) -> &AtomicU32 {
        &self.heads[usize::from(port) % self.heads.len()]
    }

    /// The slots that may hold a claim on `port`.
    fn chain(&self, port: u16) -> impl Iterator<Item = (PortTicket, &ClaimSlot)> {
        let follow = |link: &AtomicU32| {
            let index = link.load(Acquire).checked_sub(1)? as usize;
            Some((PortTicket(index), self.slots.get(index)?))
        };
        iter::successors(follow(self.head(port)), move |(_, slot)| follow(&slot.next))
    }

    /// Adds a free slot to the chain of `port`.
    fn grow(&self, port: u16) -> Option<PortTicket> {
        let index = self.used.load(Relaxed);
        let slot = self.slots.get(index as usize)?;
        self.used.store(index + 1, Relaxed);
        slot.owner.store(0, Relaxed);
        slot.next.store(self.head(port).load(Relaxed), Relaxed);
        self.head(port).store(index + 1, Release);
        Some(PortTicket(index as usize))
    }
}

impl Station {
    /// Makes `claim`, in place of this station's `earlier` one on the same port. A refusal leaves
    /// that standing.
    pub fn claim_port(
        &self,
        claim: &PortClaim,
        earlier: Option<PortTicket>,
    ) -> io::Result<PortTicket> {
        self.fabric.exclusively(|| match self.conflict(claim, earlier) {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => self.store(claim, earlier),
        })?
    }

    /// Makes `claim` on a free one of `ports`, chosen at random, and sets its port.
    pub fn claim_any_port(
        &self,
        claim: &mut PortClaim,
        ports: RangeInclusive<u16>,
    ) -> io::Result<PortTicket> {
        // Random tries first: a scan alone would gather the ports in ever longer runs.
        let guesses = iter::repeat_with(|| fastrand::u16(ports.clone())).take(ports.len() / 8);
        let mut candidates = guesses.chain(ports.clone());
        self.fabric.exclusively(|| {
            let is_free =
                |&port: &u16| self.conflict(&PortClaim { port, ..*claim }, None).is_none();
            let free = candidates.find(is_free);
            claim.port = free.ok_or(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))?;
            self.store(claim, None)
        })?
    }

    /// Lets the stations of other namespaces reach this one at `addresses`, until they are released.
    pub fn claim_addresses(&self, addresses: &[IpAddr]) -> io::Result<Vec<PortTicket>> {
        let claim = |&address| self.store(&PortClaim::of_address(address), None);
        self.fabric.exclusively(|| addresses.iter().map(claim).collect())?
    }

    /// Gives back one of this station's claims.
    pub fn release_port(&self, ticket: PortTicket) {
        self.claims().slots[ticket.0].owner.store(0, Release);
    }

    /// Whether any live station has `address`.
    pub fn reaches(&self, address: IpAddr) -> io::Result<bool> {
        self.fabric.exclusively(|| self.holders_of(address).any(|holder| self.is_alive(holder)))
    }

    /// The live station that has the address `gid`, and listens on `address` and `port`. Where
    /// several namespaces have one, as for 127.0.0.1, this station's own comes first.
    pub fn listener(
        &self,
        space: u16,
        port: u16,
        address: IpAddr,
        gid: IpAddr,
    ) -> io::Result<Option<StationId>> {
        self.fabric.exclusively(|| {
            (self.claims_on(space, port))
                .filter_map(|(_, owner, claim)| claim.listens_on(address).then_some(owner))
                .filter(|&owner| self.holders_of(gid).any(|it| it == owner) && self.is_alive(owner))
                .min_by_key(|&owner| !self.shares_namespace(owner))
        })
    }

    /// Moves the station to another network namespace, as a test's stand-in for a container.
    pub fn set_namespace(&self, namespace: u32) {
        self.slot_of(self.id()).identity.namespace.store(namespace, Relaxed);
    }

    fn shares_namespace(&self, other: StationId) -> bool {
        let namespace = |station| self.slot_of(station).identity.namespace.load(Relaxed);
        namespace(other) == namespace(self.id())
    }

    fn claims(&self) -> &Claims {
        &self.fabric.table().claims
    }

    /// The claims on a port. Their owners may have been killed, which takes a system call to learn.
    fn claims_on(
        &self,
        space: u16,
        port: u16,
    ) -> impl Iterator<Item = (PortTicket, StationId, PortClaim)> {
        (self.claims().chain(port))
            .filter(move |(_, slot)| slot.name.load(Relaxed) == name(space, port))
            .map(move |(ticket, slot)| (ticket, slot.owner(), slot.load(space, port)))
            .filter(|(_, owner, _)| self.is_attached(*owner))
    }

    fn holders_of(&self, address: IpAddr) -> impl Iterator<Item = StationId> {
        let claims = self.claims_on(ADDRESSES, PortClaim::of_address(address).port);
        claims.filter_map(move |(_, owner, claim)| (claim.address == address).then_some(owner))
    }

    fn conflict(&self, claim: &PortClaim, earlier: Option<PortTicket>) -> Option<i32> {
        (self.claims_on(claim.space, claim.port))
            .filter(|&(ticket, owner, _)| Some(ticket) != earlier && self.shares_namespace(owner))
            .find_map(|(_, owner, rival)| claim.conflict(&rival).filter(|_| self.is_alive(owner)))
    }

    fn store(&self, claim: &PortClaim, earlier: Option<PortTicket>) -> io::Result<PortTicket> {
        let claims = self.claims();
        let lapsed = || claims.chain(claim.port).find(|(_, slot)| !self.is_attached(slot.owner()));
        let ticket = earlier.or_else(|| Some(lapsed()?.0)).or_else(|| claims.grow(claim.port));
        let ticket = ticket.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
        claims.slots[ticket.0].store(self.id(), claim);
        Ok(ticket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::Fabric;

    #[test]
    fn every_ephemeral_port_can_be_had_and_chains_stay_short() {
        let station = Station::join(Fabric::private().unwrap(), 0).unwrap();
        let (ports, address) = (32768..=60999, Ipv4Addr::LOCALHOST.into());
        let mut claim = PortClaim { space: 1, port: 0, address, usage: PortUse::empty() };
        for _ in 0..2 {
            let next = || station.claim_any_port(&mut claim, ports.clone()).ok();
            let tickets: Vec<_> = iter::from_fn(next).collect();
            assert_eq!(tickets.len(), ports.len());
            tickets.into_iter().for_each(|ticket| station.release_port(ticket));
        }
        let longest = ports.map(|port| station.claims().chain(port).count()).max();
        assert_eq!(longest, Some(7));
    }
}
