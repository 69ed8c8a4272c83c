//! The control structs of Broadcom's out-of-tree bnxt_re driver, from its `bnxt_re-abi.h`.
//!
//! They are packed, so many fields are not aligned. A key is an mmap offset. The driver copies no
//! more of a struct than either side has, so where ABIs differ only at the end, one struct serves.

use std::ops::RangeInclusive;

use zerocopy::little_endian::{U32, U64};

/// 6 up to release 232. From 233 on it is 8, or 7 on a kernel too old for the ioctl methods.
pub const ABI_VERSIONS: RangeInclusive<u32> = 6..=8;

/// The `comp_mask` bits that ABI 7 renumbered.
pub struct Bits {
    pub request_no_reserved_wqes: u64,
    pub exact_depths: u64,
    pub no_reserved_wqes: u64,
    pub pacing: u64,
    pub msn_table: u64,
    /// In a CQ's request: tell where its doorbell copies are.
    pub request_cq_copies: u64,
    /// In a CQ's request: it has no ring, and polling it raises the pacing alarm.
    pub request_alarm_cq: u64,
}

pub const BITS_6: Bits = Bits {
    request_no_reserved_wqes: 0x2,
    exact_depths: 0x2,
    no_reserved_wqes: 0x4,
    pacing: 0x10,
    msn_table: 0x40,
    request_cq_copies: 0x2,
    request_alarm_cq: 0x1,
};

pub const BITS_7: Bits = Bits {
    request_no_reserved_wqes: 0x4,
    exact_depths: 0x4,
    no_reserved_wqes: 0x10,
    pacing: 0x2,
    msn_table: 0x8,
    request_cq_copies: 0x4,
    request_alarm_cq: 0x2,
};

/// The bit of a context's request that turns off rounding to powers of two.
pub const REQUEST_EXACT_DEPTHS: u64 = 0x1;
/// Bits of [`ContextReply::comp_mask`] in every ABI. The second came with release 230.
pub const HAS_PUSH_PAGE: u64 = 0x1;
pub const HAS_MAX_RQ_WQES: u64 = 0x100;
/// The [`ContextReply::push_mode`] that is Linux's push. P7 has another protocol, ping-pong push.
pub const PUSH_MODE_WCB: u8 = 1;
/// The [`CqRequest::capability`] of the alarm CQ, in ABI 6.
pub const ALARM_CQ: u16 = 0x2;

/// In ABI 6, these pages have fixed mmap offsets, counted in pages.
pub const PUSH_PAGE_6: u64 = 1;
pub const PACING_PAGE_6: u64 = 2;

/// A page of doorbell copies has this size, whatever the processor's pages have.
pub const COPIES_PAGE_BYTES: usize = 4096;
/// What the driver fills a new queue's doorbell copies with (`DBC_VALUE_INIT`).
pub const NEW_COPY: u64 = 0xff_ffff;
/// How many doorbell copies each kind of queue has.
pub const WORK_QUEUE_COPIES: usize = 1;
pub const SRQ_COPIES: usize = 3;
pub const CQ_COPIES: usize = 4;
/// The bit that [`QpReply::debug_trace`] asks for.
pub const DEBUG_TRACE: u64 = 1 << 59;

layout! {
    /// ABI 6 ends at offset 45. ABI 8 gives no key but the doorbell page's.
    struct ContextReply: 88 {
        0 dev_id: u32,
        4 max_qp: u32,
        8 page_size: u32,
        12 cqe_size: u32,
        16 max_cq_depth: u32,
        20 chip_id0: u32,
        24 chip_id1: u32,
        28 mode: u32,
        32 comp_mask: u64,
        40 push_mode: u8,
        41 max_rq_wqes: U32,
        45 pacing_data_key: U64,
        53 doorbell_key: U64,
        61 push_key: U64,
        69 pacing_register_key: U64,
        77 push_dpi: U32,
        81 dpi: U32,
        85 reserved: [u8; 3],
    }

    /// Later ABIs have nothing of use here.
    struct PdReply6: 36 {
        0 pd_id: u32,
        4 dpi: u32,
        8 doorbell_key: U64,
        16 comp_mask: U64,
        24 push_dpi: u32,
        28 pacing_register_address: U64,
    }

    /// The index pointers of each request only feed crash dumps, and stay null.
    struct CqRequest: 48 {
        0 ring: u64,
        8 cq_handle: u64,
        16 comp_mask: u64,
        /// ABI 6 only.
        24 capability: u16,
        26 index_pointers: [u8; 22],
    }

    /// A key that the driver does not give is 0, here and in the other replies.
    struct CqReply6: 56 {
        0 cq_id: u32,
        4 tail: u32,
        8 phase: u32,
        12 reserved: u32,
        16 comp_mask: u64,
        24 dpi: u32,
        28 doorbell_key: U64,
        36 push_dpi: u32,
        40 toggle_key: u64,
        48 copies_key: u64,
    }

    struct CqReply7: 40 {
        0 cq_id: u32,
        4 tail: u32,
        8 phase: u32,
        12 reserved: u32,
        16 comp_mask: u64,
        24 toggle_key: u64,
        32 copies_key: u64,
    }

    struct QpRequest: 64 {
        0 send_ring: u64,
        8 recv_ring: u64,
        16 qp_handle: u64,
        24 index_pointers: [u64; 4],
        /// From release 234.
        56 express_mode: u64,
    }

    struct QpReply: 24 {
        0 qp_id: u32,
        /// The copies of the send doorbell are to have the debug trace bit.
        4 debug_trace: u32,
        8 send_copies_key: u64,
        16 recv_copies_key: u64,
    }

    struct SrqRequest: 32 {
        0 ring: u64,
        8 srq_handle: u64,
        16 index_pointers: [u64; 2],
    }

    /// ABI 6 ends at offset 20.
    struct SrqReply: 32 {
        0 srq_id: u32,
        4 copies_key: U64,
        12 toggle_key: U64,
        20 reserved: u32,
        24 comp_mask: u64,
    }

    /// ABI 6 has none, and uses the shared page as Linux does.
    struct AhReply7: 12 {
        0 ah_id: u32,
        4 comp_mask: U64,
    }

    struct PacingData: 32 {
        0 do_pacing: u32,
        4 pacing_threshold: u32,
        8 dev_err_state: u32,
        12 alarm_threshold: u32,
        16 register_offset: u32,
        20 fifo_max_depth: u32,
        24 fifo_room_mask: u32,
        28 fifo_room_shift: u8,
        29 reserved: [u8; 3],
    }
}
