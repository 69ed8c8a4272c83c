//! The chip generations, and what firmware is set up with.

use std::sync::Arc;
use std::time::Duration;

use crate::dma::Dma;

/// Sizes that the hardware fixes, and plausible values for those that firmware decides.
pub mod limits {
    /// How many CQs, QPs, SRQs or AHs there may be, of each.
    pub const MAX_OBJECTS: u32 = 1 << 16;
    /// How many memory keys there may be.
    pub const MAX_MRS: u32 = 1 << 18;
    /// Doorbells and WQEs have room for this many queue and AH IDs.
    pub const IDS: u32 = 1 << 20;
    /// The longest RC message.
    pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;
    /// The most entries of an SQ, RQ or SRQ ring, whose indices have 16 bits in a CQE.
    pub const MAX_QUEUE_DEPTH: u32 = 1 << 16;
    /// The most entries of a CQ's ring.
    pub const MAX_CQ_DEPTH: u32 = 1 << 20;
    /// The unit in which WQEs are measured.
    pub const SLOT_BYTES: u32 = 16;
    /// The size of every CQE.
    pub const CQE_BYTES: u32 = 32;
    /// The slots of a WQE's header.
    pub const HEADER_SLOTS: u32 = 2;
    /// The SGEs of a static WQE.
    pub const STATIC_SGES: u32 = 6;
    /// The most SGEs of a variable WQE.
    pub const VARIABLE_SGES: u32 = 13;
    /// The slots of a static WQE.
    pub const STATIC_SLOTS: u32 = HEADER_SLOTS + STATIC_SGES;
    /// Entries of a send queue that must stay unused on P4. Linux's driver adds them on every chip.
    pub const RESERVED_WQES: u32 = 128;
    /// The length of a variable send ring must be a multiple of this many slots.
    pub const SQ_SLOT_ALIGNMENT: u32 = 256;
}

/// A generation of the NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// BCM574xx. It has no atomics, and its UD QPs stall.
    P4,
    /// BCM575xx.
    P5,
    /// BCM576xx. It alone heeds a doorbell's valid bit, epoch and toggle.
    P7,
}

impl Chip {
    /// Whether it carries out compare-and-swap and fetch-and-add.
    pub fn has_atomics(self) -> bool {
        self != Self::P4
    }

    /// Whether it ignores an arm whose toggle is not that of the last notification.
    pub fn has_toggles(self) -> bool {
        self == Self::P7
    }
}

/// What a NIC is for its whole life.
#[derive(Clone)]
pub struct Config {
    /// The generation.
    pub chip: Chip,
    /// RC send rings end with an MSN table, in place of a PSN table.
    pub msn_table: bool,
    /// No acknowledgement times out sooner, whatever a QP asks.
    pub shortest_timeout: Duration,
    /// What the reserved lkey reaches, by bus address.
    pub physical_memory: Option<Arc<dyn Dma>>,
}

impl Config {
    /// The usual firmware of `chip`, on a link where an answer is never late.
    pub fn new(chip: Chip) -> Self {
        let (msn_table, shortest_timeout) = (chip == Chip::P7, Duration::from_micros(100));
        Self { chip, msn_table, shortest_timeout, physical_memory: None }
    }
}
