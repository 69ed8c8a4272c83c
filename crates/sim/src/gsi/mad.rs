//! The management datagram (MAD): a common header and 232 bytes that belong to its class.

use std::fmt;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The bytes of a MAD after its header.
pub const DATA_SIZE: usize = 232;

const BASE_VERSION: u8 = 1;

/// The status for a method and attribute that nobody serves.
pub const STATUS_UNSUPPORTED: u16 = 0x000c;

/// The methods that every class shares.
pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    /// A message that no response answers.
    pub const SEND: u8 = 0x03;
    pub const TRAP_REPRESS: u8 = 0x07;
    /// The bit that marks a response.
    pub const RESPONSE: u8 = 0x80;
    /// Answers both `GET` and `SET`.
    pub const GET_RESPONSE: u8 = RESPONSE | GET;
}

/// A management class, in one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Class {
    pub number: u8,
    pub version: u8,
}

/// A MAD as it is on the wire.
#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mad {
    base_version: u8,
    pub class: Class,
    pub method: u8,
    pub status: U16,
    class_specific: U16,
    pub transaction: U64,
    pub attribute: U16,
    reserved: U16,
    attribute_modifier: U32,
    pub data: [u8; DATA_SIZE],
}

const _: () = assert!(size_of::<Mad>() == 256);

impl Mad {
    /// A MAD whose data is all zero.
    pub fn new(class: Class, method: u8, transaction: u64, attribute: u16) -> Self {
        Self {
            base_version: BASE_VERSION,
            class,
            method,
            transaction: transaction.into(),
            attribute: attribute.into(),
            ..Self::new_zeroed()
        }
    }

    /// The MAD in a datagram's payload, if it has the right size and base version.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let mad = Self::read_from_bytes(payload).ok()?;
        (mad.base_version == BASE_VERSION).then_some(mad)
    }

    pub fn is_response(&self) -> bool {
        self.method & method::RESPONSE != 0 || self.method == method::TRAP_REPRESS
    }
}

impl fmt::Display for Mad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "class {:#04x} method {:#04x} attribute {:#06x} transaction {:#x}",
            self.class.number, self.method, self.attribute, self.transaction
        )
    }
}
