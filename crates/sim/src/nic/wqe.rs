//! The formats of WQEs.

use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::model::{HEADER_SLOTS, MAX_MESSAGE_BYTES, SLOT_BYTES};
use crate::transport::{Operation, Request};
use crate::wire::{Atomic, Extra, MASK_24, Remote};

const SEND: u8 = 0x00;
const SEND_IMMEDIATE: u8 = 0x01;
const SEND_INVALIDATE: u8 = 0x02;
const WRITE: u8 = 0x04;
const WRITE_IMMEDIATE: u8 = 0x05;
const READ: u8 = 0x06;
const COMPARE_SWAP: u8 = 0x08;
const FETCH_ADD: u8 = 0x0b;
const RECEIVE: u8 = 0x80;

const SIGNALLED: u8 = 0x01;
const READ_FENCE: u8 = 0x02;
const FULL_FENCE: u8 = 0x04;
const SOLICITED: u8 = 0x08;
const INLINE: u8 = 0x10;

const AH_ID_MASK: u32 = 0xf_ffff;

/// Sixteen bytes of a ring.
pub type Slot = [u8; SLOT_BYTES as usize];

/// The buffer that a slot names.
pub fn sge(slot: Slot) -> Remote {
    let [address, rest]: [U64; 2] = transmute!(slot);
    let (key, length) = halves(rest);
    Remote { address: address.get(), key, length }
}

fn halves(word: U64) -> (u32, u32) {
    let [low, high]: [U32; 2] = transmute!(word);
    (low.get(), high.get())
}

/// Where a UD send goes.
#[derive(Clone, Copy, Debug)]
pub struct Addressee {
    pub qkey: u32,
    pub qp: u32,
    pub address_handle: u32,
}

/// The two slots that every WQE starts with.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Header {
    kind: u8,
    flags: u8,
    size: u8,
    reserved: u8,
    /// An immediate, a key to invalidate or an atomic's key.
    value: U32,
    /// What these mean depends on the kind.
    words: [U64; 3],
}

impl Header {
    pub fn slots(&self) -> u32 {
        self.size.into()
    }

    /// The slots after the header.
    pub fn data_slots(&self) -> u32 {
        self.slots().saturating_sub(HEADER_SLOTS)
    }

    pub fn is_receive(&self) -> bool {
        self.kind == RECEIVE
    }

    pub fn is_signalled(&self) -> bool {
        self.flags & SIGNALLED != 0
    }

    pub fn is_inline(&self) -> bool {
        self.flags & INLINE != 0
    }

    /// What a receive's CQE echoes.
    pub fn tag(&self) -> u32 {
        halves(self.words[0]).0
    }

    pub fn addressee(&self) -> Addressee {
        let (qp, address_handle) = halves(self.words[1]);
        Addressee {
            qkey: halves(self.words[0]).1,
            qp: qp & MASK_24,
            address_handle: address_handle & AH_ID_MASK,
        }
    }

    /// What a send WQE asks for, unless its type is unknown.
    pub fn request(&self) -> Option<Request> {
        let (value, length) = (self.value.get(), halves(self.words[0]).0);
        let remote = Remote { address: self.words[1].get(), key: halves(self.words[2]).0, length };
        let [address, operand, compare] = self.words.map(U64::get);
        let atomic = |compare| {
            (Operation::Atomic(Atomic { address, key: value, operand, compare }), Atomic::BYTES)
        };
        let (operation, length) = match self.kind {
            SEND => (Operation::Send(Extra::None), length),
            SEND_IMMEDIATE => (Operation::Send(Extra::Immediate(value)), length),
            SEND_INVALIDATE => (Operation::Send(Extra::Invalidate(value)), length),
            WRITE => (Operation::Write(remote, Extra::None), length),
            WRITE_IMMEDIATE => (Operation::Write(remote, Extra::Immediate(value)), length),
            READ => (Operation::Read(remote), length),
            COMPARE_SWAP => atomic(Some(compare)),
            FETCH_ADD => atomic(None),
            _ => return None,
        };
        let fenced = self.flags & (READ_FENCE | FULL_FENCE) != 0;
        Some(Request { operation, length, solicited: self.flags & SOLICITED != 0, fenced })
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Request { operation, length, .. }) = self.request() else {
            return write!(f, "type {:#04x}", self.kind);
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
