//! The formats of CQEs.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{IntoBytes, transmute};

use crate::chip::limits::CQE_BYTES;
use crate::transport::Message;
use crate::wire::ImmOrInv;

/// The offset of `cqe_type_toggle`, which holds the phase and is written last.
pub const TYPE_BYTE: usize = 24;
pub const PHASE: u8 = 1;

const TYPE_SHIFT: u8 = 1;
const REQ: u8 = 0x0;
const RES_RC: u8 = 0x1 << TYPE_SHIFT;
const RES_UD: u8 = 0x2 << TYPE_SHIFT;
const NO_OP: u8 = 0xd << TYPE_SHIFT;
const TERMINAL: u8 = 0xe << TYPE_SHIFT;
const CUT_OFF: u8 = 0xf << TYPE_SHIFT;
const RESIZE_TOGGLE_SHIFT: u8 = 5;

const FLAG_SRQ: u16 = 0x1;
const FLAG_IMM: u16 = 0x2;
const FLAG_INV: u16 = 0x4;
const FLAG_RDMA: u16 = 0x8;
const FLAG_IPV4: u16 = 0x20;
const FLAG_IPV6: u16 = 0x30;
const WR_ID_MASK: u32 = 0xf_ffff;
const SRC_QP_HIGH_SHIFT: u32 = 24;
/// The index by which a terminal CQE says that a queue is not on this CQ.
pub const NO_INDEX: u16 = 0xffff;

/// `cq_req`, and `cq_terminal`, which alone has the RQ's index.
#[derive(Default, IntoBytes)]
#[repr(C)]
struct CqReq {
    qp_handle: U64,
    sq_cons_idx: U16,
    rq_cons_idx: U16,
    reserved1: [u8; 12],
    cqe_type_toggle: u8,
    status: u8,
    reserved2: [u8; 6],
}

/// `cq_res_rc`, and `cq_res_ud`, which alone has the sender.
#[derive(Default, IntoBytes)]
#[repr(C)]
struct CqRes {
    length: U32,
    imm_data_or_inv_r_key: U32,
    qp_handle: U64,
    src_mac: [u8; 6],
    src_qp_low: U16,
    cqe_type_toggle: u8,
    status: u8,
    flags: U16,
    src_qp_high_srq_or_rq_wr_id: U32,
}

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
#[derive(Clone, Copy, Debug, Default)]
pub struct Sender {
    pub qp: u32,
    pub mac: [u8; 6],
    pub ipv6: bool,
}

/// What a receive CQE says.
pub struct Received {
    pub qp_handle: u64,
    pub wr_id: u32,
    pub from_srq: bool,
    pub status: ReceiveStatus,
    pub message: Message,
    /// Present on a UD QP.
    pub sender: Option<Sender>,
}

/// A CQE, less its phase.
#[derive(Clone, Copy)]
pub struct Cqe(pub [u8; CQE_BYTES as usize]);

impl Cqe {
    pub fn send(qp_handle: u64, sq_cons_idx: u16, status: u8) -> Self {
        let (qp_handle, sq_cons_idx) = (qp_handle.into(), sq_cons_idx.into());
        let cqe =
            CqReq { qp_handle, sq_cons_idx, cqe_type_toggle: REQ, status, ..CqReq::default() };
        Self(transmute!(cqe))
    }

    pub fn terminal(qp_handle: u64, sq_cons_idx: u16, rq_cons_idx: u16) -> Self {
        Self(transmute!(CqReq {
            qp_handle: qp_handle.into(),
            sq_cons_idx: sq_cons_idx.into(),
            rq_cons_idx: rq_cons_idx.into(),
            cqe_type_toggle: TERMINAL,
            ..CqReq::default()
        }))
    }

    pub fn no_op() -> Self {
        Self(transmute!(CqReq { cqe_type_toggle: NO_OP, ..CqReq::default() }))
    }

    pub fn cut_off(toggle: u8) -> Self {
        let cqe_type_toggle = CUT_OFF | toggle << RESIZE_TOGGLE_SHIFT;
        Self(transmute!(CqReq { cqe_type_toggle, ..CqReq::default() }))
    }

    pub fn receive(received: &Received) -> Self {
        let (message, sender) = (received.message, received.sender.unwrap_or_default());
        let src_qp_high = sender.qp >> u16::BITS << SRC_QP_HIGH_SHIFT;
        Self(transmute!(CqRes {
            length: message.length.into(),
            imm_data_or_inv_r_key: message.imm_or_inv.value().unwrap_or(0).into(),
            qp_handle: received.qp_handle.into(),
            src_mac: sender.mac,
            src_qp_low: (sender.qp as u16).into(),
            cqe_type_toggle: if received.sender.is_some() { RES_UD } else { RES_RC },
            status: received.status as u8,
            flags: received.flags().into(),
            src_qp_high_srq_or_rq_wr_id: (src_qp_high | received.wr_id & WR_ID_MASK).into(),
        }))
    }
}

impl Received {
    fn flags(&self) -> u16 {
        let imm_or_inv = match self.message.imm_or_inv {
            ImmOrInv::None => 0,
            ImmOrInv::Immediate(_) => FLAG_IMM,
            ImmOrInv::Invalidate(_) => FLAG_INV,
        };
        let ip = self.sender.map_or(0, |sender| if sender.ipv6 { FLAG_IPV6 } else { FLAG_IPV4 });
        let srq = if self.from_srq { FLAG_SRQ } else { 0 };
        let rdma = if self.message.is_write { FLAG_RDMA } else { 0 };
        imm_or_inv | ip | srq | rdma
    }
}

const _: () = {
    assert!(std::mem::offset_of!(CqReq, cqe_type_toggle) == TYPE_BYTE);
    assert!(std::mem::offset_of!(CqRes, cqe_type_toggle) == TYPE_BYTE);
};
