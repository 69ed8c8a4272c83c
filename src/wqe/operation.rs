//! The header of a send WQE, with one builder for each operation.

use crate::abi::hardware::{MAX_20_BITS, MAX_24_BITS, Slot, WqeHeader, wqe_type};
use crate::abi::outcome::Opcode;

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer registered it.
    pub address: u64,
    /// The region's remote key.
    pub rkey: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    #[inline]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// All of a header that does not depend on the payload.
///
/// The operands lie apart so that they are never copied as one vector. That would stall wherever
/// they have just been stored singly, as between the `ibv_wr_*` calls.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Operation {
    first: u64,
    key: u32,
    pub wqe_type: u8,
    pub opcode: Opcode,
    second: u64,
    extent: u64,
}

impl Operation {
    #[inline(always)]
    fn new(wqe_type: u8, opcode: Opcode, key: u32, [first, second]: Slot) -> Self {
        Self { wqe_type, opcode, key, extent: 0, first, second }
    }

    #[inline(always)]
    pub fn send() -> Self {
        Self::new(wqe_type::SEND, Opcode::Send, 0, [0; 2])
    }

    #[inline(always)]
    pub fn send_with_immediate(immediate: u32) -> Self {
        Self::new(wqe_type::SEND_IMMEDIATE, Opcode::Send, immediate, [0; 2])
    }

    #[inline(always)]
    pub fn send_with_invalidate(rkey: u32) -> Self {
        Self::new(wqe_type::SEND_INVALIDATE, Opcode::Send, rkey, [0; 2])
    }

    #[inline(always)]
    pub fn write(to: Remote) -> Self {
        Self::new(wqe_type::WRITE, Opcode::Write, 0, [to.address, to.rkey.into()])
    }

    #[inline(always)]
    pub fn write_with_immediate(to: Remote, immediate: u32) -> Self {
        Self { wqe_type: wqe_type::WRITE_IMMEDIATE, key: immediate, ..Self::write(to) }
    }

    #[inline(always)]
    pub fn read(from: Remote) -> Self {
        Self::new(wqe_type::READ, Opcode::Read, 0, [from.address, from.rkey.into()])
    }

    #[inline(always)]
    pub fn compare_swap(at: Remote, compare: u64, swap: u64) -> Self {
        let atomic =
            Self::new(wqe_type::COMPARE_SWAP, Opcode::CompareSwap, at.rkey, [swap, compare]);
        Self { extent: at.address, ..atomic }
    }

    #[inline(always)]
    pub fn fetch_add(at: Remote, addend: u64) -> Self {
        let atomic = Self::new(wqe_type::FETCH_ADD, Opcode::FetchAdd, at.rkey, [addend, 0]);
        Self { extent: at.address, ..atomic }
    }

    /// Makes a datagram of a send.
    #[inline(always)]
    pub fn addressed(self, ah_id: u32, qp_number: u32, qkey: u32) -> Self {
        let destination = u64::from(qp_number & MAX_24_BITS) | u64::from(ah_id & MAX_20_BITS) << 32;
        Self { extent: u64::from(qkey) << 32, first: destination, ..self }
    }

    #[inline(always)]
    pub fn suits_datagrams(&self) -> bool {
        self.wqe_type <= wqe_type::SEND_IMMEDIATE
    }

    /// Whether the device writes to the payload, which then cannot be inline.
    #[inline(always)]
    pub fn fetches(&self) -> bool {
        self.wqe_type >= wqe_type::READ
    }

    #[inline(always)]
    pub fn is_atomic(&self) -> bool {
        self.wqe_type >= wqe_type::COMPARE_SWAP
    }

    #[inline(always)]
    pub fn header(&self, flags: u8, slots: u32, length: u32) -> WqeHeader {
        WqeHeader {
            control: WqeHeader::control(self.wqe_type, flags, slots),
            key: self.key,
            extent: if self.is_atomic() { self.extent } else { self.extent | u64::from(length) },
            operands: [self.first, self.second],
        }
    }
}
