//! The table behind an RC send ring, in which the NIC finds the WQE to resend for a PSN.
#![expect(unsafe_code, reason = "writes into rings")]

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

impl TableFormat {
    /// # Safety
    /// `table` must be of this format, and of the ring that the entry's index is in.
    #[inline(always)]
    pub unsafe fn write(self, table: *mut u64, entry: TableEntry) {
        let (first, next) = (u64::from(entry.first_psn), u64::from(entry.next_psn));
        let (index, slot) = (entry.index as usize, u64::from(entry.slot as u16));
        let psns = || first | u64::from(entry.wqe_type) << 24 | next << 32;
        // SAFETY: the mask or the caller keeps the entry inside the table.
        unsafe {
            if let Self::Msn { mask } = self {
                table
                    .add((entry.sequence & mask) as usize)
                    .write(first | next << 24 | slot << 48);
            } else if self == Self::LongPsn {
                table.cast::<[u64; 2]>().add(index).write([psns(), slot]);
            } else if self == Self::ShortPsn {
                table.add(index).write(psns());
            }
        }
    }
}
