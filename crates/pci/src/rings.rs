//! The rings that HWRM makes, and the interrupts that they raise.
//!
//! An entry on an armed completion ring puts one on its NQ, and an entry on an armed NQ raises its
//! MSI-X vector. Each then stays quiet until it is armed again. The CREQ is an NQ too.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::config::MSIX_VECTORS;
use crate::doorbell::{self, Doorbell};
use crate::layout::{Layout, layouts};
use crate::pbl::Pbl;

pub const ENTRY_BYTES: usize = 16;
pub type Entry = [u8; ENTRY_BYTES];
/// Bit 0 of this byte of an entry is 1 on the first lap, and flips with each.
const PHASE_BYTE: usize = 8;
const MAX_RINGS: u16 = 512;
const MAX_DEPTH: u32 = 1 << 20;

pub const CQ_NOTIFICATION: u8 = 0x30;

layouts! {
    /// `nq_cn` and `nq_srq_event`.
    struct Notification {
        /// The toggle is in the top two bits.
        0 => kind: u8,
        1 => event: u8,
        4 => handle_low: u32,
        12 => handle_high: u32,
    }
}

impl Notification {
    pub fn about(handle: u64, kind: u8) -> Self {
        Self { kind, event: 0, handle_low: handle as u32, handle_high: (handle >> 32) as u32 }
    }
}

/// What a ring is for, and the ring or vector that it is tied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Nq {
        vector: u16,
    },
    Completion {
        nq: u16,
        handle: u64,
    },
    Transmit {
        completions: u16,
    },
    Receive,
    /// Buffers for the rest of a frame that overflows one of the receive ring's.
    Aggregation {
        receive: u16,
    },
}

pub struct Ring {
    pub role: Role,
    entries: Pbl,
    depth: u32,
    producer: u32,
    consumer: u32,
    phase: u8,
    armed: bool,
}

impl Ring {
    pub fn new(role: Role, entries: Pbl, depth: u32) -> Result<Self> {
        ensure!(
            (2..=MAX_DEPTH).contains(&depth),
            "a ring has 2 to {MAX_DEPTH} entries, not {depth}"
        );
        if let Role::Nq { vector } = role {
            ensure!(vector < MSIX_VECTORS, "vector {vector} is not among the {MSIX_VECTORS}");
        }
        entries.check(0, depth as usize * ENTRY_BYTES)?;
        Ok(Self { role, entries, depth, producer: 0, consumer: 0, phase: 1, armed: false })
    }

    /// How many entries the consumer has yet to take.
    pub fn pending(&self) -> u32 {
        (self.producer + self.depth - self.consumer) % self.depth
    }

    pub fn room(&self) -> u32 {
        self.depth - 1 - self.pending()
    }

    /// The descriptor that is `ahead` of the next one, on a ring that the guest produces.
    pub fn peek<T: Layout>(&self, ahead: u32) -> Result<T> {
        let (index, mut entry) = ((self.consumer + ahead) % self.depth, Entry::default());
        self.entries.read(u64::from(index) * ENTRY_BYTES as u64, &mut entry)?;
        Ok(T::parse(&entry))
    }

    pub fn consume(&mut self, count: u32) {
        self.consumer = (self.consumer + count) % self.depth;
    }

    fn produce(&mut self, mut entry: Entry) -> Result<()> {
        ensure!(self.room() > 0, "its {} entries have not been taken", self.depth - 1);
        entry[PHASE_BYTE] = entry[PHASE_BYTE] & !1 | self.phase;
        let (offset, split) = (u64::from(self.producer) * ENTRY_BYTES as u64, PHASE_BYTE + 1);
        self.entries.write(offset + split as u64, &entry[split..])?;
        self.entries.write(offset, &entry[..split])?;
        self.producer = (self.producer + 1) % self.depth;
        self.phase ^= u8::from(self.producer == 0);
        Ok(())
    }
}

/// Every ring, by ID.
#[derive(Default)]
pub struct Rings {
    rings: BTreeMap<u16, Ring>,
    /// A bit for each MSI-X vector that has yet to be signalled.
    pub raised: u32,
}

impl Rings {
    pub fn insert(&mut self, ring: Ring) -> Result<u16> {
        if let Role::Completion { nq, .. } = ring.role {
            self.check_nq(nq)?;
        }
        let id = (0..MAX_RINGS).find(|id| !self.rings.contains_key(id));
        let id = id.with_context(|| format!("all {MAX_RINGS} rings are in use"))?;
        self.rings.insert(id, ring);
        Ok(id)
    }

    pub fn remove(&mut self, id: u16) -> Result<()> {
        self.rings.remove(&id).map(drop).with_context(|| format!("there is no ring {id}"))
    }

    pub fn get(&mut self, id: u16) -> Result<&mut Ring> {
        self.rings.get_mut(&id).with_context(|| format!("there is no ring {id}"))
    }

    pub fn find(&self, wanted: impl Fn(&Ring) -> bool) -> Option<u16> {
        self.rings.iter().find_map(|(&id, ring)| wanted(ring).then_some(id))
    }

    pub fn check_nq(&mut self, id: u16) -> Result<()> {
        ensure!(matches!(self.get(id)?.role, Role::Nq { .. }), "ring {id} is no NQ");
        Ok(())
    }

    /// Writes entries on a completion ring or an NQ, and tells the guest if it has asked.
    pub fn post(&mut self, id: u16, entries: &[Entry]) -> Result<()> {
        let ring = self.get(id)?;
        let takes_entries = matches!(ring.role, Role::Nq { .. } | Role::Completion { .. });
        ensure!(takes_entries, "ring {id} is neither a completion ring nor an NQ");
        let written = entries.iter().try_for_each(|&entry| ring.produce(entry));
        written.with_context(|| format!("ring {id} has lost an entry"))?;
        self.notify(id)
    }

    fn notify(&mut self, id: u16) -> Result<()> {
        let ring = self.get(id)?;
        if ring.pending() == 0 || !std::mem::take(&mut ring.armed) {
            return Ok(());
        }
        match ring.role {
            Role::Nq { vector } => self.raised |= 1 << vector,
            Role::Completion { nq, handle } => {
                // The ID may have gone to another kind of ring since.
                self.check_nq(nq)?;
                self.post(nq, &[Notification::about(handle, CQ_NOTIFICATION).to_bytes()])?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn ring(&mut self, doorbell: Doorbell) -> Result<()> {
        use doorbell::{CQ, CQ_ARMALL, CQ_ARMSE, NQ, NQ_ARM, NQ_MASK, SQ, SRQ};
        let (kind, index) = (doorbell.kind(), doorbell.index());
        let id = u16::try_from(doorbell.xid()).unwrap_or(u16::MAX);
        let ring = self.get(id)?;
        ensure!(index < ring.depth, "its index is beyond the ring's {} entries", ring.depth);
        match (ring.role, kind) {
            (Role::Transmit { .. }, SQ) | (Role::Receive | Role::Aggregation { .. }, SRQ) => {
                ring.producer = index;
            }
            (Role::Completion { .. }, CQ) => ring.consumer = index,
            (Role::Completion { .. }, CQ_ARMSE | CQ_ARMALL) | (Role::Nq { .. }, NQ_ARM) => {
                (ring.consumer, ring.armed) = (index, true);
            }
            (Role::Nq { .. }, NQ | NQ_MASK) => (ring.consumer, ring.armed) = (index, false),
            (role, _) => bail!("its type does not suit ring {id}, {role:?}"),
        }
        self.notify(id)
    }
}
