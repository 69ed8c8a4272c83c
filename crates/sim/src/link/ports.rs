//! The connection manager's ports, which all stations share as one machine's processes do.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bitflags::bitflags;

use super::station::Station;
use super::table::{ClaimSlot, StationId};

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

impl Station {
    /// Makes `claim`, in place of this station's `earlier` one. A refusal leaves that standing.
    pub fn claim_port(
        &self,
        claim: &PortClaim,
        earlier: Option<PortTicket>,
    ) -> io::Result<PortTicket> {
        self.fabric.exclusively(|| {
            let rivals = self.claims_on(claim.space, claim.port);
            let mut rivals = rivals.filter(|(ticket, ..)| Some(*ticket) != earlier);
            if let Some(errno) = rivals.find_map(|(_, _, rival)| claim.conflict(&rival)) {
                return Err(io::Error::from_raw_os_error(errno));
            }
            let ticket = earlier.or_else(|| self.free_slot());
            let ticket = ticket.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
            self.fabric.table().claims[ticket.0].store(self.id(), claim);
            Ok(ticket)
        })?
    }

    /// Gives back one of this station's claims.
    pub fn release_port(&self, ticket: PortTicket) {
        self.fabric.table().claims[ticket.0].owner.store(0, Release);
    }

    /// The live station that listens on `address` and `port`.
    pub fn listener(
        &self,
        space: u16,
        port: u16,
        address: IpAddr,
    ) -> io::Result<Option<StationId>> {
        self.fabric.exclusively(|| {
            let mut claims = self.claims_on(space, port);
            claims.find_map(|(_, owner, claim)| claim.listens_on(address).then_some(owner))
        })
    }

    fn claims_on(
        &self,
        space: u16,
        port: u16,
    ) -> impl Iterator<Item = (PortTicket, StationId, PortClaim)> {
        let slots = self.fabric.table().claims.iter().enumerate();
        slots
            .filter(move |(_, slot)| slot.name.load(Relaxed) == name(space, port))
            .map(move |(index, slot)| (PortTicket(index), slot.owner(), slot.load(space, port)))
            .filter(|(_, owner, _)| self.is_alive(*owner))
    }

    /// Takes the slots of the dead last, since asking after each owner is a system call.
    fn free_slot(&self) -> Option<PortTicket> {
        let slots = &self.fabric.table().claims;
        let unused = slots.iter().position(|slot| slot.owner().0 == 0);
        let lapsed = || slots.iter().position(|slot| !self.is_alive(slot.owner()));
        unused.or_else(lapsed).map(PortTicket)
    }
}
