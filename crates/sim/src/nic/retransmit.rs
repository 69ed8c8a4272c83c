//! The table after an RC send ring, where the provider writes down each WQE's PSNs.

use crate::memory::Span;
use crate::transport::PsnRange;
use crate::wire::MASK_24;

const MSN_NEXT_SHIFT: u32 = 24;
const MSN_START_SHIFT: u32 = 48;
const PSN_NEXT_SHIFT: u32 = 32;

/// How a table's entries look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Indexed like the doorbell.
    Psn,
    /// The same in 16 bytes. The start slot that they add counts only with variable WQEs.
    WidePsn,
    /// Indexed by a counter of its own.
    Msn,
}

impl Format {
    pub fn entry_bytes(self) -> usize {
        match self {
            Self::Psn | Self::Msn => size_of::<u64>(),
            Self::WidePsn => size_of::<u128>(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub psns: PsnRange,
    pub start: Option<u32>,
}

pub struct Table {
    memory: Span,
    format: Format,
    next_msn: usize,
    /// Drivers keep their MSN counter across a reset, which the NIC has not seen all of.
    counter_is_lost: bool,
}

impl Table {
    pub fn new(memory: Span, format: Format) -> Self {
        Self { memory, format, next_msn: 0, counter_is_lost: false }
    }

    pub fn reset(&mut self) {
        self.counter_is_lost = self.format == Format::Msn;
    }

    fn len(&self) -> usize {
        self.memory.len() / self.format.entry_bytes()
    }

    /// The index of the entry for the next WQE, whose doorbell index is `position`.
    pub fn take_next(&mut self, position: u32, fits: impl Fn(Entry) -> bool) -> usize {
        if self.format != Format::Msn {
            return position as usize;
        }
        let index = self.locate(self.next_msn, fits);
        self.next_msn = (index + 1) % self.len();
        index
    }

    /// Where the entry expected at `index` is. After a reset, any one that fits will do.
    pub fn locate(&self, index: usize, fits: impl Fn(Entry) -> bool) -> usize {
        let mut onwards = (index..self.len()).chain(0..index);
        let found = self.counter_is_lost.then(|| onwards.find(|&index| fits(self.entry(index))));
        found.flatten().unwrap_or(index)
    }

    pub fn entry(&self, index: usize) -> Entry {
        let offset = index * self.format.entry_bytes();
        let word = u64::from_le(self.memory.get(offset));
        let (next, start) = match self.format {
            Format::Psn | Format::WidePsn => (word >> PSN_NEXT_SHIFT, None),
            Format::Msn => (word >> MSN_NEXT_SHIFT, Some((word >> MSN_START_SHIFT) as u16)),
        };
        let psns = PsnRange { first: word as u32 & MASK_24, next: next as u32 & MASK_24 };
        Entry { psns, start: start.map(u32::from) }
    }

    pub fn bytes(&self, index: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.format.entry_bytes()];
        self.memory.read(index * bytes.len(), &mut bytes);
        bytes
    }
}
