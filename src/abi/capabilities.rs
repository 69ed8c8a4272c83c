//! What a context learns from its kernel driver, in a form that is the same for every driver.

use std::fmt;

use crate::error::{Error, Result};

/// A generation of the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chip {
    /// BCM573xx and BCM574xx.
    P4,
    /// BCM575xx.
    P5,
    /// BCM576xx.
    P7,
}

/// How send and receive requests lie in their rings. The kernel decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WqeMode {
    /// Each takes 128 bytes.
    Static,
    /// Each takes as many 16-byte slots as it needs.
    Variable,
}

impl Chip {
    /// The generation of a `CHIP_NUM_*` of Linux's `bnxt.h`. Later chips have other WQEs and CQEs.
    pub(crate) fn from_number(number: u16) -> Result<Self> {
        match number {
            0x16c8..=0x16ca | 0x16cd..=0x16d2 | 0x16d5..=0x16db | 0x16df | 0x16e0 => Ok(Self::P4),
            0xc452 | 0xc454 | 0xd730 | 0xd802 | 0xd804 | 0xd808 => Ok(Self::P4),
            0x1750..=0x1752 => Ok(Self::P5),
            0x1760 | 0xd818 => Ok(Self::P7),
            _ => {
                let what = if matches!(number, 0x1770 | 0x1778) { "a P8" } else { "unknown" };
                let reason =
                    format!("chip {number:#06x} is {what}; this provider drives P4, P5 and P7");
                Err(Error::unsupported("open_device", reason))
            }
        }
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Display for WqeMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Static => "static",
            Self::Variable => "variable",
        })
    }
}

impl WqeMode {
    /// The mode with this number in a context reply.
    pub(crate) fn from_number(number: u32) -> Result<Self> {
        match number {
            0 => Ok(Self::Static),
            1 => Ok(Self::Variable),
            _ => Err(Error::unsupported(
                "open_device",
                format!("the kernel uses WQE mode {number}; only 0 and 1 are known"),
            )),
        }
    }
}

/// The chip, and the rules by which its kernel driver sizes rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub chip: Chip,
    pub wqe_mode: WqeMode,
    /// The kernel does not round depths up to powers of two.
    pub exact_depths: bool,
    /// RC send rings have an MSN table, and not a PSN table.
    pub msn_table: bool,
    /// Send WQEs that stay unused, or else the NIC may complete out of order.
    pub reserved_wqes: u32,
    /// The kernel works a variable send ring's slots out from the caps, and is not told them.
    pub kernel_counts_slots: bool,
    /// Where the kernel cuts a receive ring off, if not just above `max_qp_wr`.
    pub max_recv_entries: Option<u32>,
    pub rate_limit: bool,
    pub max_cq_depth: u32,
}

impl Capabilities {
    /// The usual [`reserved_wqes`](Self::reserved_wqes).
    pub const RESERVED_WQES: u32 = 128;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chips_go_by_their_numbers() {
        for number in [0x16c8, 0x16cd, 0x16d7, 0x16db, 0x16e0, 0xc454, 0xd730, 0xd808] {
            assert_eq!(Chip::from_number(number).unwrap(), Chip::P4);
        }
        for number in [0, 0x16cb, 0x1753, 0x1770, 0x1778, 0x1780] {
            let error = Chip::from_number(number).unwrap_err().to_string();
            assert!(error.contains(&format!("chip {number:#06x}")), "{error}");
        }
    }
}
