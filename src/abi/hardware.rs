//! What the NIC reads and writes: WQEs, CQEs and doorbell values. All are little-endian.

/// The unit in which send and receive rings are indexed.
pub type Slot = [u64; 2];
pub const SLOT_BYTES: u32 = 16;
/// Every WQE starts with a header of this many slots.
pub const HEADER_SLOTS: u32 = 2;
/// A static WQE takes this many slots, however many it uses.
pub const STATIC_SLOTS: u32 = 8;
/// The most SGEs that any chip takes in one WQE.
pub const MAX_SGES: usize = 13;
pub const MAX_WQE_SLOTS: usize = HEADER_SLOTS as usize + MAX_SGES;
/// PSNs and QP numbers have 24 bits.
pub const MAX_24_BITS: u32 = 0xff_ffff;
/// The ids of queues and address handles, and receive tags, have 20 bits.
pub const MAX_20_BITS: u32 = 0xf_ffff;
/// The longest message that InfiniBand allows.
pub const MAX_MESSAGE: u32 = 1 << 31;

/// The first byte of a WQE.
pub mod wqe_type {
    pub const SEND: u8 = 0;
    pub const SEND_IMMEDIATE: u8 = 1;
    pub const SEND_INVALIDATE: u8 = 2;
    pub const WRITE: u8 = 4;
    pub const WRITE_IMMEDIATE: u8 = 5;
    pub const READ: u8 = 6;
    pub const COMPARE_SWAP: u8 = 8;
    pub const FETCH_ADD: u8 = 0xb;
    pub const RECEIVE: u8 = 0x80;

    /// The bit that writes and reads have.
    pub const RDMA: u8 = 4;
    /// The bit that atomics have.
    pub const ATOMIC: u8 = 8;
    /// The bit that gives a send or a write an immediate.
    pub const WITH_IMMEDIATE: u8 = 1;
}

/// The second byte of a WQE.
pub mod wqe_flag {
    pub const SIGNAL: u8 = 0x1;
    pub const FENCE: u8 = 0x4;
    pub const SOLICITED: u8 = 0x8;
    pub const INLINE: u8 = 0x10;
}

pub mod cqe_type {
    pub const SEND: u8 = 0;
    pub const RECEIVE_RC: u8 = 1;
    pub const RECEIVE_UD: u8 = 2;
    pub const RECEIVE_RAW: u8 = 3;
    pub const TERMINAL: u8 = 0xe;
    pub const CUT_OFF: u8 = 0xf;
}

/// The flags of an RC or UD receive CQE.
pub mod cqe_flag {
    pub const IMMEDIATE: u16 = 0x2;
    pub const INVALIDATE: u16 = 0x4;
    pub const WRITE: u16 = 0x8;
    /// UD only: 0 is RoCE v1, 2 is IPv4 and 3 is IPv6.
    pub const IP_VERSION: u16 = 0x30;
}

/// A terminal CQE's index when it says nothing about that queue.
pub const NO_INDEX: u32 = 0xffff;
/// The receive status of a datagram that was too long. It alone leaves the QP running.
pub const RECEIVE_LENGTH_ERROR: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub enum DoorbellType {
    Send = 0,
    Receive = 1,
    SharedReceive = 2,
    SharedReceiveArm = 3,
    Completion = 4,
    ArmSolicited = 5,
    ArmAll = 6,
    CutOffAck = 9,
    PushStart = 0xc,
    PushEnd = 0xd,
}

/// Flips whenever a doorbell's index wraps.
pub const DOORBELL_EPOCH: u64 = 1 << 24;

impl DoorbellType {
    /// The bits of a doorbell value that name the queue. The index goes in the low 24.
    pub fn key(self, queue_id: u32) -> u64 {
        const VALID: u64 = 1 << 58;
        (self as u64) << 60 | VALID | u64::from(queue_id & MAX_20_BITS) << 32
    }

    /// Whether a doorbell value is of this type.
    pub fn matches(self, doorbell: u64) -> bool {
        doorbell >> 60 == self as u64
    }
}

/// The bits of an arm or an acknowledgement that say which event it follows.
pub fn doorbell_toggle(toggle: u32) -> u64 {
    u64::from(toggle & 3) << 25
}

/// The bits of a push doorbell that name the write-combining page.
pub fn doorbell_push_page(dpi: u32) -> u64 {
    u64::from(dpi & 0xff) << 24 | u64::from(dpi >> 8 & 0xf) << 52
}

// The names are those of the kernel driver's roce_hsi.h.
layout! {
    /// The header of a send, with or without an immediate or a key to invalidate (`sq_send`).
    struct SendWqe: 32 {
        0 wqe_type: u8,
        1 flags: u8,
        /// In slots, with the header.
        2 wqe_size: u16,
        4 inv_key_or_imm_data: u32,
        8 length: u32,
        12 q_key: u32,
        16 dst_qp: u32,
        /// The address handle's id.
        20 avid: u32,
        24 reserved: u64,
    }

    /// The header of an RDMA write or read (`sq_rdma`).
    struct RdmaWqe: 32 {
        0 wqe_type: u8,
        1 flags: u8,
        2 wqe_size: u16,
        4 imm_data: u32,
        8 length: u32,
        12 reserved_1: u32,
        16 remote_va: u64,
        24 remote_key: u32,
        28 reserved_2: u32,
    }

    /// The header of a compare and swap, or of a fetch and add (`sq_atomic`).
    struct AtomicWqe: 32 {
        0 wqe_type: u8,
        1 flags: u8,
        2 wqe_size: u16,
        4 remote_key: u32,
        8 remote_va: u64,
        /// Or the addend.
        16 swap_data: u64,
        24 cmp_data: u64,
    }

    /// The header of a receive, in an RQ or an SRQ (`rq_wqe`). Its second slot is reserved.
    struct RecvWqe: 16 {
        0 wqe_type: u8,
        1 flags: u8,
        2 wqe_size: u16,
        4 reserved_1: u32,
        /// What the receive's CQE will carry. The hardware calls it `wr_id`, but it has 20 bits.
        8 tag: u32,
        12 reserved_2: u32,
    }

    struct WqeSge: 16 {
        0 address: u64,
        8 lkey: u32,
        12 length: u32,
    }

    /// A CQE of any type (`cq_base`).
    struct Cqe: 32 {
        0 body: [u64; 3],
        /// Phase, type and status, and more by type. The NIC writes it last.
        24 trailer: u64,
    }

    /// The completion of sends (`cq_req`), or a QP's last CQE (`cq_terminal`).
    struct SendCqe: 32 {
        0 qp_handle: u64,
        /// The WQEs before this index are done.
        8 sq_cons_idx: u16,
        /// Of a terminal CQE only.
        10 rq_cons_idx: u16,
        12 reserved_1: [u32; 3],
        24 cqe_type_toggle: u8,
        25 status: u8,
        26 reserved_2: [u16; 3],
    }

    /// The completion of a receive on an RC QP (`cq_res_rc`).
    struct RecvRcCqe: 32 {
        0 length: u32,
        4 imm_data_or_inv_r_key: u32,
        8 qp_handle: u64,
        16 mr_handle: u64,
        24 cqe_type_toggle: u8,
        25 status: u8,
        26 flags: u16,
        /// The tag, in the low 20 bits.
        28 srq_or_rq_wr_id: u32,
    }

    /// The completion of a receive on a UD QP (`cq_res_ud`).
    struct RecvUdCqe: 32 {
        /// In the low 14 bits.
        0 length: u16,
        2 cfa_metadata: u16,
        4 imm_data: u32,
        8 qp_handle: u64,
        16 src_mac: [u16; 3],
        22 src_qp_low: u16,
        24 cqe_type_toggle: u8,
        25 status: u8,
        26 flags: u16,
        28 src_qp_high_srq_or_rq_wr_id: u32,
    }
}

impl Cqe {
    pub const PHASE: u64 = 1;

    pub fn cqe_type(&self) -> u8 {
        self.send().cqe_type_toggle >> 1 & 0xf
    }

    pub fn status(&self) -> u8 {
        self.send().status
    }

    /// Whether it has this type and no error, in one comparison.
    #[inline]
    pub fn is_good(&self, cqe_type: u8) -> bool {
        self.trailer as u32 & 0xff1e == u32::from(cqe_type) << 1
    }

    pub fn is_receive(&self) -> bool {
        (cqe_type::RECEIVE_RC..=cqe_type::RECEIVE_RAW).contains(&self.cqe_type())
    }

    /// The handle that the QP was created with, wherever this type of CQE has it.
    pub fn qp_handle(&self) -> u64 {
        if self.is_receive() { self.recv_rc().qp_handle } else { self.send().qp_handle }
    }

    /// The tag of the WQE that a receive CQE of any type completes.
    #[inline]
    pub fn tag(&self) -> u32 {
        self.recv_rc().srq_or_rq_wr_id & MAX_20_BITS
    }

    pub fn cut_off_toggle(&self) -> u32 {
        (self.send().cqe_type_toggle >> 5 & 3).into()
    }

    #[inline]
    pub fn send(&self) -> SendCqe {
        zerocopy::transmute!(*self)
    }

    #[inline]
    pub fn recv_rc(&self) -> RecvRcCqe {
        zerocopy::transmute!(*self)
    }

    #[inline]
    pub fn recv_ud(&self) -> RecvUdCqe {
        zerocopy::transmute!(*self)
    }
}
