//! The chips that the function can be.

/// The version that firmware reports.
pub const FIRMWARE: [u8; 4] = [230, 0, 0, 0];

/// The register that pacing reads, in the chip's own address space.
pub const FIFO_ROOM_REGISTER: u32 = 0x0100_01a8;
pub const FIFO_ROOM_SHIFT: u8 = 15;
pub const FIFO_ROOM_MASK: u32 = 0xffff << FIFO_ROOM_SHIFT;

/// A generation of the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// BCM57508, with static WQEs and push.
    P5,
    /// BCM57608, with variable WQEs, the MSN table and toggles.
    P7,
}

impl Chip {
    /// Also its PCI device ID.
    pub(crate) fn number(self) -> u16 {
        match self {
            Self::P5 => 0x1750,
            Self::P7 => 0x1760,
        }
    }

    pub(crate) fn doorbell_fifo_depth(self) -> u32 {
        match self {
            Self::P5 => 0x2c00,
            Self::P7 => 0x8000,
        }
    }
}
