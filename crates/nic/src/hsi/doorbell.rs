//! The doorbell's format.

use std::fmt;

const INDEX_MASK: u64 = 0xff_ffff;
const EPOCH_BIT: u32 = 24;
const TOGGLE_SHIFT: u32 = 25;
pub const TOGGLE_MASK: u8 = 3;
const XID_SHIFT: u32 = 32;
const XID_MASK: u64 = 0xf_ffff;
const PATH_SHIFT: u32 = 56;
const PATH_MASK: u64 = 3;
const VALID_BIT: u32 = 58;
const TYPE_SHIFT: u32 = 60;
const DPI_LOW_SHIFT: u32 = 24;
const DPI_HIGH_SHIFT: u32 = 52;
const DPI_HIGH_MASK: u64 = 0xf;

/// What a doorbell says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Sq,
    Rq,
    Srq,
    SrqArm,
    Cq,
    CqArmSolicited,
    CqArmAll,
    CqArmEna,
    SrqArmEna,
    CutOffAck,
    PushStart,
    PushEnd,
}

/// One store to the doorbell page.
#[derive(Clone, Copy, Debug)]
pub struct Doorbell {
    pub kind: Kind,
    /// The queue's ID, or the QP's number.
    pub xid: u32,
    pub index: u32,
    /// Absent where the chip ignores it.
    pub epoch: Option<bool>,
    pub toggle: u8,
    /// For a push, the page that holds the buffer.
    pub dpi: u32,
}

impl Doorbell {
    /// Decodes a store. A `strict` chip heeds the valid bit and the epoch.
    pub fn decode(value: u64, strict: bool) -> Result<Self, &'static str> {
        let kind = match value >> TYPE_SHIFT {
            0x0 => Kind::Sq,
            0x1 => Kind::Rq,
            0x2 => Kind::Srq,
            0x3 => Kind::SrqArm,
            0x4 => Kind::Cq,
            0x5 => Kind::CqArmSolicited,
            0x6 => Kind::CqArmAll,
            0x7 => Kind::CqArmEna,
            0x8 => Kind::SrqArmEna,
            0x9 => Kind::CutOffAck,
            0xc => Kind::PushStart,
            0xd => Kind::PushEnd,
            _ => return Err("its type is unknown"),
        };
        if value >> PATH_SHIFT & PATH_MASK != 0 {
            return Err("its path is not RoCE");
        }
        if strict && value >> VALID_BIT & 1 == 0 {
            return Err("its valid bit is clear");
        }
        let dpi_high = (value >> DPI_HIGH_SHIFT & DPI_HIGH_MASK) as u32;
        Ok(Self {
            kind,
            xid: (value >> XID_SHIFT & XID_MASK) as u32,
            index: (value & INDEX_MASK) as u32,
            epoch: strict.then_some(value >> EPOCH_BIT & 1 != 0),
            toggle: (value >> TOGGLE_SHIFT) as u8 & TOGGLE_MASK,
            dpi: dpi_high << u8::BITS | u32::from((value >> DPI_LOW_SHIFT) as u8),
        })
    }
}

impl fmt::Display for Doorbell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, xid, index, .. } = self;
        match kind {
            Kind::Sq | Kind::Rq | Kind::PushStart | Kind::PushEnd => {
                write!(f, "{kind:?}, QP {xid:#x}, index {index}")
            }
            _ => write!(f, "{kind:?}, queue {xid}, index {index}"),
        }
    }
}
