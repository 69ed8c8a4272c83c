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
    pub const IMMEDIATE: u8 = 0x2;
    pub const INVALIDATE: u8 = 0x4;
    pub const WRITE: u8 = 0x8;
    /// UD only: 0 is RoCE v1, 2 is IPv4 and 3 is IPv6.
    pub const IP_VERSION: u8 = 0x30;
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

pub const DOORBELL_INDEX: u64 = MAX_24_BITS as u64;
/// Flips whenever a doorbell's index wraps.
pub const DOORBELL_EPOCH: u64 = 1 << 24;

impl DoorbellType {
    /// The bits of a doorbell value that name the queue. The index goes in the low 24.
    pub fn key(self, queue_id: u32) -> u64 {
        const VALID: u64 = 1 << 58;
        (self as u64) << 60 | VALID | u64::from(queue_id & MAX_20_BITS) << 32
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

layout! {
    struct WqeHeader: 32 {
        /// Type, flags and size in slots, a byte each.
        0 control: u32,
        /// The immediate, the key to invalidate, or an atomic's remote key.
        4 key: u32,
        /// The length with a datagram's Q_Key above it, an atomic's address, or a receive's tag.
        8 extent: u64,
        16 operands: Slot,
    }

    struct WqeSge: 16 {
        0 address: u64,
        8 lkey: u32,
        12 length: u32,
    }

    struct Cqe: 32 {
        0 body: [u64; 3],
        /// Phase, type, status, flags and tag. The NIC writes it last.
        24 trailer: u64,
    }
}

impl WqeHeader {
    /// The same bytes as whole words, so that no store straddles two.
    #[inline]
    pub fn slots(self) -> [Slot; 2] {
        [[u64::from(self.control) | u64::from(self.key) << 32, self.extent], self.operands]
    }

    #[inline]
    pub fn control(wqe_type: u8, flags: u8, slots: u32) -> u32 {
        u32::from(wqe_type) | u32::from(flags) << 8 | slots << 16
    }

    /// The flags and the size in slots.
    #[inline]
    pub fn flags_and_slots(control: u32) -> (u8, u32) {
        ((control >> 8) as u8, control >> 16 & 0xff)
    }
}

impl Cqe {
    pub const PHASE: u64 = 1;

    #[inline]
    pub fn cqe_type(&self) -> u8 {
        (self.trailer >> 1) as u8 & 0xf
    }

    #[inline]
    pub fn status(&self) -> u8 {
        (self.trailer >> 8) as u8
    }

    /// Whether it has this type and no error, in one comparison.
    #[inline]
    pub fn is_good(&self, cqe_type: u8) -> bool {
        self.trailer as u32 & 0xff1e == u32::from(cqe_type) << 1
    }

    #[inline]
    pub fn is_receive(&self) -> bool {
        (cqe_type::RECEIVE_RC..=cqe_type::RECEIVE_RAW).contains(&self.cqe_type())
    }

    /// The handle that the QP was created with.
    #[inline]
    pub fn handle(&self) -> u64 {
        self.body[usize::from(self.is_receive())]
    }

    /// Of a send or terminal CQE: the WQEs before this index are done.
    #[inline]
    pub fn send_index(&self) -> u32 {
        (self.body[1] as u16).into()
    }

    #[inline]
    pub fn flags(&self) -> u8 {
        (self.trailer >> 16) as u8
    }

    #[inline]
    pub fn tag(&self) -> u32 {
        (self.trailer >> 32) as u32 & MAX_20_BITS
    }

    #[inline]
    pub fn message_length(&self) -> u32 {
        self.body[0] as u32
    }

    #[inline]
    pub fn datagram_length(&self) -> u32 {
        self.message_length() & 0x3fff
    }

    #[inline]
    pub fn immediate_or_key(&self) -> u32 {
        (self.body[0] >> 32) as u32
    }

    #[inline]
    pub fn source_qp(&self) -> u32 {
        ((self.trailer >> 56 << 16) | self.body[2] >> 48) as u32
    }

    pub fn cut_off_toggle(&self) -> u32 {
        self.trailer as u32 >> 5 & 3
    }
}
