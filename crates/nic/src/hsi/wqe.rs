//! The formats of WQEs.

use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::chip::limits::{HEADER_SLOTS, MAX_MESSAGE_BYTES, SLOT_BYTES};
use crate::transport::{Operation, Request};
use crate::wire::{Atomic, ImmOrInv, MASK_24, Sge};

const SEND: u8 = 0x00;
const SEND_WITH_IMM: u8 = 0x01;
const SEND_WITH_INV: u8 = 0x02;
const WRITE: u8 = 0x04;
const WRITE_WITH_IMM: u8 = 0x05;
const READ: u8 = 0x06;
const ATOMIC_CS: u8 = 0x08;
const ATOMIC_FA: u8 = 0x0b;
const RECEIVE: u8 = 0x80;

const SIGNAL_COMP: u8 = 0x01;
const RD_OR_ATOMIC_FENCE: u8 = 0x02;
const UC_FENCE: u8 = 0x04;
const SOLICITED: u8 = 0x08;
const INLINE: u8 = 0x10;

const AVID_MASK: u32 = 0xf_ffff;

/// Sixteen bytes of a ring.
pub type Slot = [u8; SLOT_BYTES as usize];

#[derive(FromBytes)]
#[repr(C)]
struct SqSge {
    va: U64,
    l_key: U32,
    size: U32,
}

/// The buffer that a slot names.
pub fn sge(slot: Slot) -> Sge {
    let SqSge { va, l_key, size } = transmute!(slot);
    Sge { address: va.get(), key: l_key.get(), length: size.get() }
}

/// The two slots that every WQE starts with.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    wqe_type: u8,
    flags: u8,
    wqe_size: u8,
    reserved: u8,
    /// One of the structs below, by `wqe_type`.
    body: [u8; 28],
}

#[derive(FromBytes)]
#[repr(C)]
struct SqSend {
    inv_key_or_imm_data: U32,
    length: U32,
    q_key: U32,
    dst_qp: U32,
    avid: U32,
    _reserved: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct SqRdma {
    imm_data: U32,
    length: U32,
    _reserved1: U32,
    remote_va: U64,
    remote_key: U32,
    _reserved2: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct SqAtomic {
    remote_key: U32,
    remote_va: U64,
    swap_data: U64,
    cmp_data: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct RqWqe {
    _reserved1: U32,
    wr_id: U32,
    _reserved2: [U32; 5],
}

/// Where a UD send goes.
#[derive(Clone, Copy, Debug)]
pub struct UdAddress {
    pub qkey: u32,
    pub qp: u32,
    /// The ID of the address handle.
    pub avid: u32,
}

impl Header {
    pub fn slots(&self) -> u32 {
        self.wqe_size.into()
    }

    /// The slots after the header.
    pub fn data_slots(&self) -> u32 {
        self.slots().saturating_sub(HEADER_SLOTS)
    }

    pub fn is_receive(&self) -> bool {
        self.wqe_type == RECEIVE
    }

    pub fn is_signaled(&self) -> bool {
        self.flags & SIGNAL_COMP != 0
    }

    pub fn is_inline(&self) -> bool {
        self.flags & INLINE != 0
    }

    /// What a receive's CQE echoes. Providers put an index there, not the program's `wr_id`.
    pub fn wr_id(&self) -> u32 {
        let receive: RqWqe = transmute!(self.body);
        receive.wr_id.get()
    }

    pub fn ud_address(&self) -> UdAddress {
        let SqSend { q_key, dst_qp, avid, .. } = transmute!(self.body);
        UdAddress { qkey: q_key.get(), qp: dst_qp.get() & MASK_24, avid: avid.get() & AVID_MASK }
    }

    /// What a send WQE asks for, unless its type is unknown.
    pub fn request(&self) -> Option<Request> {
        let (operation, length) = match self.wqe_type {
            SEND | SEND_WITH_IMM | SEND_WITH_INV => self.send(),
            WRITE | WRITE_WITH_IMM | READ => self.rdma(),
            ATOMIC_CS | ATOMIC_FA => (self.atomic(), Atomic::BYTES),
            _ => return None,
        };
        let fenced = self.flags & (RD_OR_ATOMIC_FENCE | UC_FENCE) != 0;
        Some(Request { operation, length, solicited: self.flags & SOLICITED != 0, fenced })
    }

    fn send(&self) -> (Operation, u32) {
        let SqSend { inv_key_or_imm_data, length, .. } = transmute!(self.body);
        let imm_or_inv = match self.wqe_type {
            SEND_WITH_IMM => ImmOrInv::Immediate(inv_key_or_imm_data.get()),
            SEND_WITH_INV => ImmOrInv::Invalidate(inv_key_or_imm_data.get()),
            _ => ImmOrInv::None,
        };
        (Operation::Send(imm_or_inv), length.get())
    }

    fn rdma(&self) -> (Operation, u32) {
        let SqRdma { imm_data, length, remote_va, remote_key, .. } = transmute!(self.body);
        let remote = Sge { address: remote_va.get(), key: remote_key.get(), length: length.get() };
        let operation = match self.wqe_type {
            READ => Operation::Read(remote),
            WRITE_WITH_IMM => Operation::Write(remote, ImmOrInv::Immediate(imm_data.get())),
            _ => Operation::Write(remote, ImmOrInv::None),
        };
        (operation, remote.length)
    }

    fn atomic(&self) -> Operation {
        let SqAtomic { remote_key, remote_va, swap_data, cmp_data } = transmute!(self.body);
        Operation::Atomic(Atomic {
            address: remote_va.get(),
            key: remote_key.get(),
            operand: swap_data.get(),
            compare: (self.wqe_type == ATOMIC_CS).then_some(cmp_data.get()),
        })
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Request { operation, length, .. }) = self.request() else {
            return write!(f, "type {:#04x}", self.wqe_type);
        };
        let name = match operation {
            Operation::Send(_) => "send",
            Operation::Write(..) => "write",
            Operation::Read(_) => "read",
            Operation::Atomic(_) => "atomic",
        };
        write!(f, "{name} of {length} bytes")
    }
}

const _: () = {
    assert!(size_of::<Header>() == (HEADER_SLOTS * SLOT_BYTES) as usize);
    // The longest message at the smallest MTU leaves most PSNs unused.
    assert!(MAX_MESSAGE_BYTES / 256 < MASK_24 / 2);
};
