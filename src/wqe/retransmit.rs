//! The table behind an RC send ring, in which the NIC finds the WQE to resend for a PSN.
#![expect(unsafe_code, reason = "writes into rings")]

use std::num::NonZeroU32;

use crate::abi::hardware::MAX_24_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFormat {
    /// Datagrams are not resent.
    None,
    /// 8-byte entries, indexed like the doorbell.
    ShortPsn,
    /// 16-byte entries that have the start slot too.
    LongPsn,
    /// 8-byte entries, indexed by a count of WQEs.
    Msn { mask: u32 },
}

/// What the table says of one WQE.
pub struct TableEntry {
    pub wqe_type: u8,
    pub first_psn: u32,
    pub next_psn: u32,
    /// How many WQEs the queue took before it.
    pub sequence: u32,
    /// Where it starts, as the doorbell counts.
    pub index: u32,
    pub slot: u32,
}

/// The PSN that follows a message of `length` bytes. An empty one takes a packet too.
#[inline(always)]
pub fn next_psn(first_psn: u32, length: u32, mtu_shift: u32) -> u32 {
    (first_psn + (length.saturating_sub(1) >> mtu_shift) + 1) & MAX_24_BITS
}

/// A ring's table. Its format is kept as separate fields, which compile to plain branches where a
/// `match` would jump through a table.
pub struct Table {
    start: *mut u64,
    msn_mask: Option<NonZeroU32>,
    has_long_psns: bool,
    has_short_psns: bool,
}

impl Table {
    pub fn new(start: *mut u64, format: TableFormat) -> Self {
        let msn_mask = if let TableFormat::Msn { mask } = format {
            NonZeroU32::new(mask)
        } else {
            None
        };
        let (has_long_psns, has_short_psns) = (
            format == TableFormat::LongPsn,
            format == TableFormat::ShortPsn,
        );
        Self {
            start,
            msn_mask,
            has_long_psns,
            has_short_psns,
        }
    }

    /// # Safety
    /// The table must be mapped, and be of the ring that the entry's index is in.
    #[inline(always)]
    pub unsafe fn write(&self, entry: TableEntry) {
        let (first, next) = (u64::from(entry.first_psn), u64::from(entry.next_psn));
        let (index, slot) = (entry.index as usize, u64::from(entry.slot as u16));
        let psns = || first | u64::from(entry.wqe_type) << 24 | next << 32;
        // SAFETY: the mask or the caller keeps the entry inside the table.
        unsafe {
            if let Some(mask) = self.msn_mask {
                self.start
                    .add((entry.sequence & mask.get()) as usize)
                    .write(first | next << 24 | slot << 48);
            } else if self.has_long_psns {
                self.start
                    .cast::<[u64; 2]>()
                    .add(index)
                    .write([psns(), slot]);
            } else if self.has_short_psns {
                self.start.add(index).write(psns());
            }
        }
    }
}
