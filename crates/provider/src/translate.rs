//! Tables, made with a QP, that turn a work request's opcode and flags into a WQE's.

use bnxt_re::abi::hardware::{wqe_flag, wqe_type};

use crate::c::*;

/// What it takes to read one QP's `ibv_send_wr`.
pub struct SendTables {
    pub is_ud: bool,
    pub opcodes: OpcodeTable,
    pub flags: FlagTable,
}

impl SendTables {
    pub fn new(is_ud: bool, signal_all: bool) -> Self {
        Self { is_ud, opcodes: OpcodeTable::new(is_ud), flags: FlagTable::new(signal_all, is_ud) }
    }
}

/// The WQE type for each of verbs' opcodes.
pub struct OpcodeTable([u8; 10]);

impl OpcodeTable {
    /// Stands for an opcode that the QP does not take. No send WQE has its bit.
    const REFUSED: u8 = wqe_type::RECEIVE;

    pub fn new(is_ud: bool) -> Self {
        Self(std::array::from_fn(|opcode| match opcode as u32 {
            IBV_WR_SEND => wqe_type::SEND,
            IBV_WR_SEND_WITH_IMM => wqe_type::SEND_IMMEDIATE,
            _ if is_ud => Self::REFUSED,
            IBV_WR_SEND_WITH_INV => wqe_type::SEND_INVALIDATE,
            IBV_WR_RDMA_WRITE => wqe_type::WRITE,
            IBV_WR_RDMA_WRITE_WITH_IMM => wqe_type::WRITE_IMMEDIATE,
            IBV_WR_RDMA_READ => wqe_type::READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => wqe_type::COMPARE_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => wqe_type::FETCH_ADD,
            _ => Self::REFUSED,
        }))
    }

    #[inline(always)]
    pub fn translate(&self, opcode: u32) -> u8 {
        self.0.get(opcode as usize).copied().unwrap_or(Self::REFUSED)
    }
}

/// The WQE flags for each combination of verbs' fence, signal and solicit flags.
pub struct FlagTable([u8; 8]);

impl FlagTable {
    /// A datagram has nothing to wait for, and its WQE must not have a fence.
    pub fn new(signal_all: bool, is_ud: bool) -> Self {
        Self(std::array::from_fn(|send_flags| {
            let given = send_flags as u32 | if signal_all { IBV_SEND_SIGNALED } else { 0 };
            let flag = |theirs, ours| if given & theirs != 0 { ours } else { 0 };
            flag(IBV_SEND_FENCE, if is_ud { 0 } else { wqe_flag::FENCE })
                | flag(IBV_SEND_SIGNALED, wqe_flag::SIGNAL)
                | flag(IBV_SEND_SOLICITED, wqe_flag::SOLICITED)
        }))
    }

    #[inline(always)]
    pub fn translate(&self, send_flags: u32) -> u8 {
        self.0[send_flags as usize % self.0.len()]
    }
}
