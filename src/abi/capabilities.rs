//! Context negotiation: what the kernel's reply means for the rings.
//!
//! This is the seam between a kernel driver's control structs and everything else. Nothing above
//! it looks at a context reply.

use std::fmt;

use super::driver::{self, ContextReply, ContextRequest, offers, wants};
use super::hardware::Cqe;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub chip: Chip,
    pub wqe_mode: WqeMode,
    /// The kernel does not round depths up to powers of two.
    pub exact_depths: bool,
    pub msn_table: bool,
    pub push: bool,
    pub pacing: bool,
    pub rate_limit: bool,
    pub max_cq_depth: u32,
}

impl Capabilities {
    pub const REQUEST: ContextRequest =
        ContextRequest { comp_mask: wants::EXACT_DEPTHS | wants::VARIABLE_WQES };

    /// Reads a reply that was zeroed beforehand, so that what an old kernel leaves out means
    /// static WQEs, rounded depths and P4.
    pub fn negotiate(reply: &ContextReply) -> Result<Self> {
        let unknown = |what| Error::unsupported("open_device", format!("the kernel uses {what}"));
        let offered = |bit| reply.comp_mask & bit != 0;
        let chip = match offered(offers::CHIP_ID).then_some(reply.chip_id0 as u16) {
            Some(number) => Chip::from_number(number)?,
            None => Chip::P4,
        };
        let wqe_mode = match offered(offers::WQE_MODE).then_some(reply.mode) {
            None | Some(driver::MODE_STATIC) => WqeMode::Static,
            Some(driver::MODE_VARIABLE) => WqeMode::Variable,
            Some(mode) => return Err(unknown(format!("WQE mode {mode}; only 0 and 1 are known"))),
        };
        if reply.cqe_size as usize != size_of::<Cqe>() {
            return Err(unknown(format!("CQEs of {} bytes; only 32 is known", reply.cqe_size)));
        }
        Ok(Self {
            chip,
            wqe_mode,
            exact_depths: offered(offers::EXACT_DEPTHS),
            // Linux 6.8 to 6.10 give P7 static WQEs and an MSN table, and have no bit for it.
            msn_table: offered(offers::MSN_TABLE)
                || (chip, wqe_mode) == (Chip::P7, WqeMode::Static),
            push: offered(offers::PUSH) && chip != Chip::P4,
            pacing: offered(offers::PACING),
            rate_limit: offered(offers::RATE_LIMIT),
            max_cq_depth: reply.max_cq_depth,
        })
    }
}

/// Refuses a kernel driver whose control structs are not the ones in [`driver`].
pub fn check_driver_abi(version: u32) -> Result<()> {
    let reason = match version {
        driver::ABI_VERSION => return Ok(()),
        _ if driver::OUT_OF_TREE_ABI_VERSIONS.contains(&version) => format!(
            "kernel ABI {version} is that of Broadcom's out-of-tree bnxt_re driver, which needs \
             Broadcom's libbnxt_re; this provider serves the kernel's own driver (ABI 1)"
        ),
        _ => format!("kernel ABI {version} is unknown; this provider serves ABI 1"),
    };
    Err(Error::unsupported("open_device", reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(comp_mask: u64, chip_id0: u32, mode: u32) -> ContextReply {
        ContextReply { cqe_size: 32, comp_mask, chip_id0, mode, ..Default::default() }
    }

    #[test]
    fn fields_count_only_with_their_bit() {
        let found = Capabilities::negotiate(&reply(0, 0x1760, 1)).unwrap();
        assert_eq!((found.chip, found.wqe_mode), (Chip::P4, WqeMode::Static));
        assert!(!found.exact_depths && !found.msn_table);
    }

    #[test]
    fn chip_revision_and_unknown_bits_are_ignored() {
        let found = Capabilities::negotiate(&reply(0xff00_0003, 0x0102_d818, 1)).unwrap();
        assert_eq!((found.chip, found.wqe_mode), (Chip::P7, WqeMode::Variable));
    }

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

    #[test]
    fn unknown_mode_is_refused() {
        let error = Capabilities::negotiate(&reply(3, 0x1760, 2)).unwrap_err();
        assert!(error.to_string().contains("WQE mode 2"), "{error}");
    }
}
