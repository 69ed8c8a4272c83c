//! The table behind an RC send ring, in which the NIC finds the WQE to resend for a PSN.

use crate::abi::hardware::MAX_24_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFormat {
    /// Datagrams are not resent.
    None,
    /// 8-byte entries, indexed like the doorbell.
    ShortPsn,
    /// 16-byte entries that have the WQE's doorbell index too.
    LongPsn,
    /// 8-byte entries, indexed by a count of WQEs.
    Msn { mask: u32 },
}

/// The PSNs of one WQE.
#[derive(Clone, Copy)]
pub struct Psns {
    first: u32,
    pub next: u32,
}

impl Psns {
    #[inline(always)]
    pub fn new(first: u32, packets: u32) -> Self {
        Self { first, next: (first + packets) & MAX_24_BITS }
    }

    #[inline(always)]
    pub fn short_entry(self, wqe_type: u8) -> u64 {
        u64::from(self.first) | u64::from(wqe_type) << 24 | u64::from(self.next) << 32
    }

    #[inline(always)]
    pub fn long_entry(self, wqe_type: u8, start: u32) -> [u64; 2] {
        [self.short_entry(wqe_type), (start as u16).into()]
    }

    #[inline(always)]
    pub fn msn_entry(self, start: u32) -> u64 {
        u64::from(self.first) | u64::from(self.next) << 24 | u64::from(start) << 48
    }
}
