//! The table after an RC send ring, where the provider writes down each WQE's PSNs.

use std::sync::Arc;

use crate::chip::{Chip, Config};
use crate::dma::Dma;
use crate::transport::PsnRange;
use crate::wire::MASK_24;

const MSN_NEXT_SHIFT: u32 = 24;
const MSN_START_SHIFT: u32 = 48;
const PSN_NEXT_SHIFT: u32 = 32;

/// How the entries of an RC QP's retransmit table look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFormat {
    /// P4's PSN table: 8 bytes each, indexed like the doorbell.
    Psn,
    /// The PSN table of later chips: 16 bytes each. Their start slot is not read.
    WidePsn,
    /// The MSN table: 8 bytes each, indexed by a counter of its own.
    Msn,
}

impl TableFormat {
    /// The format that firmware with `config` reads.
    pub fn of(config: &Config) -> Self {
        match config.chip {
            _ if config.msn_table => Self::Msn,
            Chip::P4 => Self::Psn,
            Chip::P5 | Chip::P7 => Self::WidePsn,
        }
    }

    /// The size of one entry.
    pub fn entry_bytes(self) -> u32 {
        if self == Self::WidePsn { 16 } else { 8 }
    }

    /// How many entries the NIC uses, for a send ring of `depth` WQEs or `variable` slots.
    pub fn entries(self, depth: u32, variable: bool) -> u32 {
        match self {
            Self::Msn => depth.next_power_of_two() >> u32::from(variable),
            Self::Psn | Self::WidePsn => depth,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TableEntry {
    pub psns: PsnRange,
    /// The WQE's doorbell index, in an MSN entry.
    pub start: Option<u32>,
}

pub struct Table {
    memory: Arc<dyn Dma>,
    /// Where the table starts in `memory`.
    offset: u32,
    entries: u32,
    format: TableFormat,
    next_msn: u32,
    /// Drivers keep their MSN counter across a reset, which the NIC has not seen all of.
    counter_is_lost: bool,
}

impl Table {
    pub fn new(memory: Arc<dyn Dma>, offset: u32, entries: u32, format: TableFormat) -> Self {
        Self { memory, offset, entries, format, next_msn: 0, counter_is_lost: false }
    }

    pub fn reset(&mut self) {
        self.counter_is_lost = self.format == TableFormat::Msn;
    }

    /// The index of the entry for the next WQE, whose doorbell index is `position`.
    pub fn take_next(&mut self, position: u32, fits: impl Fn(TableEntry) -> bool) -> u32 {
        if self.format != TableFormat::Msn {
            return position;
        }
        let index = self.locate(self.next_msn, fits);
        self.next_msn = (index + 1) % self.entries;
        index
    }

    /// Where the entry expected at `index` is. After a reset, any one that fits will do.
    pub fn locate(&self, index: u32, fits: impl Fn(TableEntry) -> bool) -> u32 {
        let mut onwards = (index..self.entries).chain(0..index);
        let found = self.counter_is_lost.then(|| onwards.find(|&index| fits(self.entry(index))));
        found.flatten().unwrap_or(index)
    }

    pub fn entry(&self, index: u32) -> TableEntry {
        let word = u64::from_le(self.memory.load(self.offset + index * self.format.entry_bytes()));
        let (next, start) = match self.format {
            TableFormat::Psn | TableFormat::WidePsn => (word >> PSN_NEXT_SHIFT, None),
            TableFormat::Msn => (word >> MSN_NEXT_SHIFT, Some((word >> MSN_START_SHIFT) as u16)),
        };
        let psns = PsnRange { first: word as u32 & MASK_24, next: next as u32 & MASK_24 };
        TableEntry { psns, start: start.map(u32::from) }
    }

    pub fn bytes(&self, index: u32) -> Vec<u8> {
        let size = self.format.entry_bytes();
        let mut bytes = vec![0; size as usize];
        self.memory.read((self.offset + index * size).into(), &mut bytes);
        bytes
    }
}
