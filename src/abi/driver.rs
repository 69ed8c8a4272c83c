//! The control structs of the kernel's own bnxt_re driver, from `<rdma/bnxt_re-abi.h>`.
//!
//! Each follows the shared part of a command or reply. Broadcom's out-of-tree driver has the same
//! rings but other structs, in [`vendor`](super::vendor).

use super::ioctl::{DRIVER_NAMESPACE as FIRST, Method};

pub const ABI_VERSION: u32 = 1;

/// Bits of [`ContextRequest::comp_mask`].
pub mod request_mask {
    pub const EXACT_DEPTHS: u64 = 0x1;
    pub const VARIABLE_WQES: u64 = 0x2;
}

/// Bits of [`ContextReply::comp_mask`].
pub mod reply_mask {
    pub const CHIP_ID: u64 = 0x1;
    pub const WQE_MODE: u64 = 0x2;
    pub const PUSH: u64 = 0x4;
    pub const PACING: u64 = 0x8;
    pub const EXACT_DEPTHS: u64 = 0x10;
    pub const MSN_TABLE: u64 = 0x40;
    pub const RATE_LIMIT: u64 = 0x80;
    /// The driver is Broadcom's, of release 238 or later, whose structs start as Linux's do.
    pub const BROADCOM: u64 = 1 << 63;
}

/// Values of [`ContextReply::mode`].
pub const MODE_STATIC: u32 = 0;
pub const MODE_VARIABLE: u32 = 1;
/// The bit of a CQ's or SRQ's `comp_mask` that says it has a toggle page.
pub const HAS_TOGGLE_PAGE: u64 = 0x1;
/// The mmap offset of the page that the kernel shares with a context.
pub const SHARED_PAGE: u64 = 0;
/// Where in the shared page CREATE_AH leaves the new id.
pub const AH_ID_OFFSET: usize = 0x10;

pub mod alloc_page {
    use super::{FIRST, Method};

    pub const METHOD: Method = Method { object: FIRST, method: FIRST };
    pub const HANDLE: u16 = FIRST;
    pub const TYPE: u16 = FIRST + 1;
    pub const DPI: u16 = FIRST + 2;
    pub const MMAP_OFFSET: u16 = FIRST + 3;
    pub const MMAP_LENGTH: u16 = FIRST + 4;

    pub const TYPE_PUSH: u64 = 0;
    pub const TYPE_PACING_REGISTERS: u64 = 1;
    pub const TYPE_PACING_DATA: u64 = 2;
}

/// Tells the driver that the doorbell FIFO is over its alarm threshold.
pub const NOTIFY_DRIVER: Method = Method { object: FIRST + 1, method: FIRST };

pub mod toggle_page {
    use super::{FIRST, Method};

    pub const GET: Method = Method { object: FIRST + 2, method: FIRST };
    pub const RELEASE: Method = Method { object: FIRST + 2, method: FIRST + 1 };
    pub const HANDLE: u16 = FIRST;
    pub const TYPE: u16 = FIRST + 1;
    pub const QUEUE_ID: u16 = FIRST + 2;
    pub const MMAP_PAGE: u16 = FIRST + 3;
    pub const OFFSET_IN_PAGE: u16 = FIRST + 4;
    pub const MMAP_LENGTH: u16 = FIRST + 5;

    pub const TYPE_CQ: u64 = 0;
    pub const TYPE_SRQ: u64 = 1;
}

layout! {
    struct ContextRequest: 8 {
        0 comp_mask: u64,
    }

    /// Old kernels fill only its start.
    struct ContextReply: 48 {
        0 dev_id: u32,
        4 max_qp: u32,
        8 page_size: u32,
        12 cqe_size: u32,
        16 max_cq_depth: u32,
        20 reserved: u32,
        24 comp_mask: u64,
        32 chip_id0: u32,
        36 chip_id1: u32,
        40 mode: u32,
        44 reserved1: u32,
    }

    /// Rates are in kbit/s.
    struct DeviceReply: 16 {
        0 rate_limit_min: u32,
        4 rate_limit_max: u32,
        8 rate_limit_qp_types: u32,
        12 reserved: u32,
    }

    /// Packed behind a 4-byte reply, so the offset is not aligned.
    struct PdReply: 16 {
        0 pd_id: u32,
        4 dpi: u32,
        8 doorbell_offset: [u8; 8],
    }

    struct CqRequest: 24 {
        0 ring: u64,
        8 cq_handle: u64,
        16 comp_mask: u64,
    }

    struct CqReply: 24 {
        0 cq_id: u32,
        4 tail: u32,
        8 phase: u32,
        12 reserved: u32,
        16 comp_mask: u64,
    }

    struct ResizeCqRequest: 8 {
        0 ring: u64,
    }

    struct QpRequest: 40 {
        0 send_ring: u64,
        8 recv_ring: u64,
        16 qp_handle: u64,
        24 comp_mask: u64,
        32 sq_slots: u32,
        36 sq_npsn: u32,
    }

    struct QpReply: 8 {
        0 qp_id: u32,
        4 reserved: u32,
    }

    struct SrqRequest: 16 {
        0 ring: u64,
        8 srq_handle: u64,
    }

    struct SrqReply: 16 {
        0 srq_id: u32,
        4 reserved: u32,
        8 comp_mask: u64,
    }

    /// The page through which the driver steers doorbell pacing.
    struct PacingData: 32 {
        0 do_pacing: u32,
        4 pacing_threshold: u32,
        8 alarm_threshold: u32,
        12 fifo_max_depth: u32,
        16 fifo_room_mask: u32,
        20 fifo_room_shift: u32,
        24 register_offset: u32,
        28 dev_err_state: u32,
    }
}
