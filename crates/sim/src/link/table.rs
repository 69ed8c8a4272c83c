//! The layout of the table that all stations share. All zeroes is its empty state.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Release};

/// Changes with this layout, the rings' or the frames'. It is part of the file's name.
pub const FORMAT_VERSION: u32 = 3;
pub const MAX_STATIONS: usize = 256;
pub const QP_NUMBERS: usize = 1 << 20;
const MAX_CLAIMS: usize = 1 << 17;
const CLAIM_CHAINS: usize = 1 << 12;
pub const PENDING_WORDS: usize = MAX_STATIONS / u64::BITS as usize;

/// Names one adapter instance, and is not reused soon after it is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StationId(pub(super) u32);

impl StationId {
    /// `serial` counts arrivals. The result is never zero, which means nobody.
    pub(super) fn new(slot: usize, serial: u32) -> Self {
        let slots = MAX_STATIONS as u32;
        Self((serial % (u32::MAX / slots) + 1) * slots + slot as u32)
    }

    pub(crate) fn slot(self) -> usize {
        self.0 as usize % MAX_STATIONS
    }
}

#[repr(C, align(128))]
pub struct StationSlot {
    /// A bit for each slot whose ring to this one may hold frames.
    pub pending: [AtomicU64; PENDING_WORDS],
    /// The futex word of `signal`.
    pub signal: AtomicU32,
    /// A ring that this station found full has room again.
    pub room: AtomicU32,
    /// Read for every frame and rarely written, so it has its own cache line.
    pub identity: Identity,
}

#[repr(C, align(64))]
pub struct Identity {
    pub id: AtomicU32,
    /// The inode of its process's network namespace.
    pub namespace: AtomicU32,
    /// Tells which file the station captures to, if any.
    pub capture: AtomicU64,
}

/// A claim on a port. Only its release, which clears `owner`, needs no lock on the fabric.
#[repr(C)]
pub struct ClaimSlot {
    pub owner: AtomicU32,
    /// The port space and the port.
    pub name: AtomicU32,
    pub flags: AtomicU32,
    /// The next slot of its chain, counted from 1. Zero ends the chain.
    pub next: AtomicU32,
    pub address: [AtomicU64; 2],
}

/// A hash table by port. A slot stays in its chain once it is used, so that a process may be killed
/// at any point.
#[repr(C)]
pub struct Claims {
    /// How many slots are in chains.
    pub used: AtomicU32,
    /// The first slot of each chain, counted from 1.
    pub heads: [AtomicU32; CLAIM_CHAINS],
    pub slots: [ClaimSlot; MAX_CLAIMS],
}

impl Claims {
    /// Frees every slot. No station may be left.
    pub fn clear(&self) {
        self.heads.iter().chain([&self.used]).for_each(|word| word.store(0, Release));
    }
}

#[repr(C)]
pub struct Table {
    pub arrivals: AtomicU32,
    pub next_qp_number: AtomicU32,
    pub slots: [StationSlot; MAX_STATIONS],
    pub claims: Claims,
    pub qp_owners: [AtomicU32; QP_NUMBERS],
}
