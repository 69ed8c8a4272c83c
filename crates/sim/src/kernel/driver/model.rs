//! The limits and features of a chip under a kernel.

use bnxt_re_nic::Chip;
use bnxt_re_nic::limits::{RESERVED_WQES, SLOT_BYTES, STATIC_SGES, VARIABLE_SGES};

use crate::kernel::release::*;
use crate::profile::Profile;

pub const MAX_MR_BYTES: u64 = 1 << 39;
pub const MAX_CQES: u32 = 0xf_ffff;
pub const MAX_SRQ_WR: u32 = 0x7fff;
pub const MAX_RD_ATOMIC: u8 = 126;
const FIRMWARE_MAX_QP_WR: u32 = 0x8000;
const VARIABLE_MAX_QP_WR: u32 = 4351;
const BROADCOM_MAX_RQ_WQES: u32 = 0x1_0000;

/// What the driver has worked out from the firmware's answers.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub chip: Chip,
    pub release: Release,
    /// The chip's number, which is also its PCI device ID.
    pub chip_number: u16,
    /// A context can have variable WQEs.
    pub variable_wqes: bool,
    pub max_qp_wr: u32,
    /// Broadcom's driver allows a receive queue more than the `max_qp_wr` that it reports.
    pub max_recv_wr: u32,
    pub max_sge: u32,
    pub max_inline_data: u32,
    /// The context reply says that there is an MSN table.
    pub announces_msn_table: bool,
    pub push: bool,
    /// The depth of the doorbell FIFO, if doorbells are paced.
    pub fifo_depth: Option<u32>,
    pub doorbell_copies: bool,
}

impl From<Profile> for Model {
    fn from(profile: Profile) -> Self {
        match profile {
            Profile::P4 => Self::new(Chip::P4, LINUX_6_12),
            Profile::P5 => Self::new(Chip::P5, LINUX_6_12),
            Profile::P7 => Self::new(Chip::P7, LINUX_6_12),
            Profile::P4Linux5_10 => Self::new(Chip::P4, LINUX_5_10),
            Profile::P5Linux6_1 => Self::new(Chip::P5, LINUX_6_1),
            Profile::P7Linux6_11 => Self::new(Chip::P7, LINUX_6_11),
            Profile::P7Linux2026 => Self::new(Chip::P7, LINUX_7_3),
            Profile::P5Vendor6 => Self::new(Chip::P5, BROADCOM_230),
            Profile::P7Vendor6 => Self::new(Chip::P7, BROADCOM_230),
            Profile::P7Vendor7 => Self::new(Chip::P7, BROADCOM_233_ABI_7),
            Profile::P7Vendor8 => Self::new(Chip::P7, BROADCOM_233),
        }
    }
}

impl Model {
    fn new(chip: Chip, release: Release) -> Self {
        let (chip_number, fifo_depth) = match chip {
            Chip::P4 => (0x16d7, None),
            Chip::P5 => (0x1750, Some(0x2c00)),
            Chip::P7 => (0x1760, Some(0x8000)),
        };
        let is_broadcom = release.is_broadcom();
        let variable_wqes =
            chip == Chip::P7 && (is_broadcom || release.wqe_mode == ModeReport::OnRequest);
        let has_push_and_pacing = is_broadcom || release.driver_methods;
        let (max_qp_wr, max_sge) = if variable_wqes {
            (VARIABLE_MAX_QP_WR, VARIABLE_SGES)
        } else if chip == Chip::P4 || release.reserves_wqes_on_every_chip {
            (FIRMWARE_MAX_QP_WR - RESERVED_WQES - 2, STATIC_SGES)
        } else {
            (FIRMWARE_MAX_QP_WR - 1, STATIC_SGES)
        };
        Self {
            chip,
            release,
            chip_number,
            variable_wqes,
            max_qp_wr,
            max_recv_wr: if is_broadcom { BROADCOM_MAX_RQ_WQES } else { max_qp_wr },
            max_sge,
            max_inline_data: max_sge * SLOT_BYTES,
            announces_msn_table: chip == Chip::P7,
            push: chip == Chip::P5 && has_push_and_pacing,
            fifo_depth: fifo_depth.filter(|_| has_push_and_pacing),
            doorbell_copies: is_broadcom && chip == Chip::P7,
        }
    }
}
