//! What each chip and each kernel release can do.

use crate::Profile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    P4,
    P5,
    P7,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linux {
    V5_10,
    V6_1,
    V6_11,
    V6_12,
    Of2026,
}

pub const DEVICE_NAME: &str = "bnxt_re0";
/// Its `hca_type` in sysfs, which tells it from hardware.
pub const DESCRIPTION: &str = "Broadcom NetXtreme-C/E RoCE Driver HCA (software adapter)";
pub const PORT: u8 = 1;
/// The code of the port's MTU.
pub const MTU_4096: u8 = 5;
/// The longest that an acknowledgement is held back, as an exponent.
pub const ACK_DELAY: u8 = 16;
/// A locally administered address.
pub const MAC: [u8; 6] = [0x02, 0x14, 0xe4, 0x00, 0x00, 0x01];
/// The EUI-64 of [`MAC`].
pub const GUID: [u8; 8] = [0x00, 0x14, 0xe4, 0xff, 0xfe, 0x00, 0x00, 0x01];
pub const VENDOR: u16 = 0x14e4;
pub const FIRMWARE: [u8; 4] = [230, 0, 0, 0];
pub const COMPLETION_VECTORS: u32 = 8;
pub const GID_TABLE_LENGTH: u32 = 256;

/// How many PDs, CQs, QPs, SRQs or AHs there may be.
pub const MAX_OBJECTS: u32 = 1 << 16;
pub const MAX_REGIONS: u32 = 1 << 18;
pub const MAX_REGION_BYTES: u64 = 1 << 39;
pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;
pub const MAX_CQES: u32 = 0xf_ffff;
pub const MAX_SRQ_REQUESTS: u32 = 0x7fff;
pub const MAX_FETCHES: u8 = 126;

pub const SLOT_BYTES: u32 = 16;
pub const CQE_BYTES: u32 = 32;
/// The slots of a WQE's header.
pub const HEADER_SLOTS: u32 = 2;
pub const STATIC_SGES: u32 = 6;
pub const VARIABLE_SGES: u32 = 13;
pub const STATIC_SLOTS: u32 = HEADER_SLOTS + STATIC_SGES;
/// Entries of a static send queue that must stay unused.
pub const RESERVED_WQES: u32 = 128;

/// A chip under a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub chip: Chip,
    pub linux: Linux,
    /// The chip's number, which is also its PCI device ID.
    pub chip_number: u16,
    /// The most inline data that the driver lets a QP have.
    pub max_inline_data: u32,
    /// Whether the context reply says that there is an MSN table.
    pub announces_msn_table: bool,
}

impl From<Profile> for Model {
    fn from(profile: Profile) -> Self {
        let (chip, linux) = match profile {
            Profile::P4 => (Chip::P4, Linux::V6_12),
            Profile::P5 => (Chip::P5, Linux::V6_12),
            Profile::P7 => (Chip::P7, Linux::V6_12),
            Profile::P4Linux5_10 => (Chip::P4, Linux::V5_10),
            Profile::P5Linux6_1 => (Chip::P5, Linux::V6_1),
            Profile::P7Linux2026 => (Chip::P7, Linux::Of2026),
            Profile::P7Linux6_11 => (Chip::P7, Linux::V6_11),
        };
        let chip_number = match chip {
            Chip::P4 => 0x16d7,
            Chip::P5 => 0x1750,
            Chip::P7 => 0x1760,
        };
        let announces_msn_table = chip == Chip::P7;
        let model = Self { chip, linux, chip_number, max_inline_data: 0, announces_msn_table };
        Self { max_inline_data: model.max_sges() * SLOT_BYTES, ..model }
    }
}

impl Model {
    /// Whether the driver has its own ioctl methods, exact depths and CQ resizing.
    pub fn is_modern(self) -> bool {
        self.linux >= Linux::V6_11
    }

    pub fn is_newest(self) -> bool {
        self.linux == Linux::Of2026
    }

    /// P7 alone has variable WQEs, the MSN table and toggles, and heeds epochs.
    pub fn is_p7(self) -> bool {
        self.chip == Chip::P7
    }

    pub fn has_variable_wqes(self) -> bool {
        self.is_p7() && self.linux >= Linux::V6_12
    }

    pub fn max_queue_requests(self) -> u32 {
        const FIRMWARE_LIMIT: u32 = 0x8000;
        const P7_LIMIT: u32 = 4351;
        match self.chip {
            Chip::P7 if self.has_variable_wqes() => P7_LIMIT,
            Chip::P5 if self.is_modern() => FIRMWARE_LIMIT - 1,
            _ => FIRMWARE_LIMIT - RESERVED_WQES - 2,
        }
    }

    pub fn max_sges(self) -> u32 {
        if self.has_variable_wqes() { VARIABLE_SGES } else { STATIC_SGES }
    }

    pub fn has_atomics(self) -> bool {
        self.chip != Chip::P4
    }

    pub fn has_push(self) -> bool {
        self.chip == Chip::P5 && self.is_modern()
    }

    /// The depth of the doorbell FIFO, if doorbells are paced.
    pub fn pacing_fifo_depth(self) -> Option<u32> {
        match self.chip {
            Chip::P5 if self.is_modern() => Some(0x2c00),
            Chip::P7 => Some(0x8000),
            _ => None,
        }
    }
}
