//! The formats of CQEs.

use crate::model::{CQE_BYTES, MAC};
use crate::transport::Arrival;
use crate::wire::Extra;

/// The byte with the phase and the type, which is written last.
pub const TYPE_BYTE: usize = 24;
pub const PHASE: u8 = 1;

const TYPE_SHIFT: u8 = 1;
const SEND: u8 = 0x0;
const RECEIVE_RC: u8 = 0x1;
const RECEIVE_UD: u8 = 0x2;
const NO_OP: u8 = 0xd;
const TERMINAL: u8 = 0xe;
const CUT_OFF: u8 = 0xf;
const CUT_OFF_TOGGLE_SHIFT: u8 = 5;

const STATUS: usize = 25;
const FLAGS: usize = 26;
const TAG: usize = 28;
const SEND_HANDLE: usize = 0;
const SEND_INDEX: usize = 8;
const TERMINAL_RECEIVE_INDEX: usize = 10;
const LENGTH: usize = 0;
const EXTRA: usize = 4;
const RECEIVE_HANDLE: usize = 8;
const SOURCE_MAC: usize = 16;
const SOURCE_QP_LOW: usize = 22;
const SOURCE_QP_HIGH: usize = 31;

const FROM_SRQ: u16 = 0x1;
const WITH_IMMEDIATE: u16 = 0x2;
const WITH_INVALIDATE: u16 = 0x4;
const WRITTEN: u16 = 0x8;
const OVER_IPV4: u16 = 0x20;
const OVER_IPV6: u16 = 0x30;
const TAG_MASK: u32 = 0xf_ffff;
const SKIP_QUEUE: u16 = 0xffff;

/// How a receive ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveStatus {
    Ok = 0,
    LocalAccess = 1,
    LocalLength = 2,
    LocalProtection = 3,
    LocalOperation = 4,
    MemoryOperation = 5,
    RemoteInvalidRequest = 6,
    Flushed = 7,
}

/// Who sent a datagram.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub qp: u32,
    pub ipv4: bool,
}

/// What a receive CQE says.
pub struct Received {
    pub qp_handle: u64,
    pub tag: u32,
    pub from_srq: bool,
    pub status: ReceiveStatus,
    pub arrival: Arrival,
    /// Present on a UD QP.
    pub sender: Option<Sender>,
}

/// A CQE, less its phase.
#[derive(Clone, Copy)]
pub struct Cqe(pub [u8; CQE_BYTES as usize]);

impl Cqe {
    fn new(kind: u8, status: u8) -> Self {
        Self(Default::default()).with(TYPE_BYTE, [kind << TYPE_SHIFT]).with(STATUS, [status])
    }

    fn with<const N: usize>(mut self, offset: usize, field: [u8; N]) -> Self {
        self.0[offset..][..N].copy_from_slice(&field);
        self
    }

    pub fn send(qp_handle: u64, index: u32, status: u8) -> Self {
        Self::new(SEND, status)
            .with(SEND_HANDLE, qp_handle.to_le_bytes())
            .with(SEND_INDEX, (index as u16).to_le_bytes())
    }

    pub fn terminal(qp_handle: u64, send_index: Option<u32>, receive_index: Option<u32>) -> Self {
        let field =
            |index: Option<u32>| index.map_or(SKIP_QUEUE, |index| index as u16).to_le_bytes();
        Self::new(TERMINAL, 0)
            .with(SEND_HANDLE, qp_handle.to_le_bytes())
            .with(SEND_INDEX, field(send_index))
            .with(TERMINAL_RECEIVE_INDEX, field(receive_index))
    }

    pub fn no_op() -> Self {
        Self::new(NO_OP, 0)
    }

    pub fn cut_off(toggle: u8) -> Self {
        let mut cqe = Self::new(CUT_OFF, 0);
        cqe.0[TYPE_BYTE] |= toggle << CUT_OFF_TOGGLE_SHIFT;
        cqe
    }

    pub fn receive(received: &Received) -> Self {
        let Received { arrival, sender, .. } = *received;
        let kind = if sender.is_some() { RECEIVE_UD } else { RECEIVE_RC };
        let cqe = Self::new(kind, received.status as u8)
            .with(LENGTH, arrival.length.to_le_bytes())
            .with(EXTRA, arrival.extra.value().unwrap_or(0).to_le_bytes())
            .with(RECEIVE_HANDLE, received.qp_handle.to_le_bytes())
            .with(FLAGS, received.flags().to_le_bytes())
            .with(TAG, (received.tag & TAG_MASK).to_le_bytes());
        sender.map_or(cqe, |sender| {
            let [low, middle, high, _] = sender.qp.to_le_bytes();
            cqe.with(SOURCE_MAC, MAC)
                .with(SOURCE_QP_LOW, [low, middle])
                .with(SOURCE_QP_HIGH, [high])
        })
    }
}

impl Received {
    fn flags(&self) -> u16 {
        let extra = match self.arrival.extra {
            Extra::None => 0,
            Extra::Immediate(_) => WITH_IMMEDIATE,
            Extra::Invalidate(_) => WITH_INVALIDATE,
        };
        let network =
            self.sender.map_or(0, |sender| if sender.ipv4 { OVER_IPV4 } else { OVER_IPV6 });
        let srq = if self.from_srq { FROM_SRQ } else { 0 };
        let written = if self.arrival.written { WRITTEN } else { 0 };
        extra | network | srq | written
    }
}
