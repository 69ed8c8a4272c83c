//! The doorbell BAR's pages, and the fields of a doorbell that decide who takes it.

use crate::config::DOORBELL_BAR_BYTES;
use crate::pbl::PAGE_BYTES;

/// Where the page of DPI 0, the kernel's, lies. Older chips have their doorbells before it.
pub const FIRST_PAGE: u64 = 0x1_0000;
pub const PAGES: u32 = ((DOORBELL_BAR_BYTES as u64 - FIRST_PAGE) / PAGE_BYTES) as u32;
/// From here on, a page is push buffers.
pub const FIRST_PUSH_BUFFER: usize = 256;

pub const SQ: u8 = 0x0;
pub const RQ: u8 = 0x1;
pub const SRQ: u8 = 0x2;
pub const SRQ_ARM: u8 = 0x3;
pub const CQ: u8 = 0x4;
pub const CQ_ARMSE: u8 = 0x5;
pub const CQ_ARMALL: u8 = 0x6;
pub const CQ_CUTOFF_ACK: u8 = 0x9;
pub const NQ: u8 = 0xa;
pub const NQ_ARM: u8 = 0xb;
pub const NQ_MASK: u8 = 0xe;

/// A 64-bit doorbell.
#[derive(Clone, Copy, Debug)]
pub struct Doorbell(pub u64);

impl Doorbell {
    pub fn kind(self) -> u8 {
        (self.0 >> 60) as u8
    }

    /// The ID of its queue.
    pub fn xid(self) -> u32 {
        (self.0 >> 32) as u32 & 0xf_ffff
    }

    pub fn index(self) -> u32 {
        self.0 as u32 & 0xff_ffff
    }

    pub fn is_valid(self) -> bool {
        self.0 >> 58 & 1 != 0
    }

    /// Whether it is for a ring that HWRM made: one of Ethernet's, an NQ or the CREQ.
    pub fn is_for_hwrm_ring(self) -> bool {
        const PATH_L2: u64 = 1 << 56;
        self.0 & PATH_L2 != 0 || matches!(self.kind(), NQ | NQ_ARM | NQ_MASK)
    }
}
