//! The uverbs ioctl: a method of an object, called with a list of attributes.

use super::uverbs::QueryPortReply;

/// `RDMA_VERBS_IOCTL`.
pub const REQUEST: u32 = 0xc018_1b01;
/// `RDMA_DRIVER_BNXT_RE`.
pub const DRIVER_BNXT_RE: u32 = 6;
/// Objects, methods and attributes from here up are the driver's own.
pub const DRIVER_NAMESPACE: u16 = 0x1000;

/// Attribute flag: a kernel that does not know the attribute must refuse the call.
pub const MANDATORY: u16 = 1;

/// An object and one of its methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    pub object: u16,
    pub method: u16,
}

/// Carries a command of [`uverbs`](super::uverbs).
pub mod invoke_write {
    pub const METHOD: super::Method = super::Method { object: 0, method: 0 };
    pub const CORE_IN: u16 = 0;
    pub const CORE_OUT: u16 = 1;
    pub const COMMAND: u16 = 2;
    pub const DRIVER_IN: u16 = super::DRIVER_NAMESPACE;
    pub const DRIVER_OUT: u16 = super::DRIVER_NAMESPACE + 1;
}

pub mod query_port {
    pub const METHOD: super::Method = super::Method { object: 0, method: 2 };
    pub const PORT: u16 = 0;
    pub const REPLY: u16 = 1;
}

pub mod reg_dmabuf_mr {
    pub const METHOD: super::Method = super::Method { object: 7, method: 4 };
    pub const HANDLE: u16 = 0;
    pub const PD: u16 = 1;
    pub const OFFSET: u16 = 2;
    pub const LENGTH: u16 = 3;
    pub const IOVA: u16 = 4;
    pub const FD: u16 = 5;
    pub const ACCESS: u16 = 6;
    pub const LKEY: u16 = 7;
    pub const RKEY: u16 = 8;
}

layout! {
    struct Header: 24 {
        0 length: u16,
        2 object_id: u16,
        4 method_id: u16,
        6 num_attrs: u16,
        8 reserved1: u64,
        16 driver_id: u32,
        20 reserved2: u32,
    }

    /// `data` is a handle, an input of up to 8 bytes, or else an address.
    struct Attribute: 16 {
        0 attr_id: u16,
        2 len: u16,
        4 flags: u16,
        6 reserved: u16,
        8 data: u64,
    }

    struct QueryPortReplyEx: 48 {
        0 base: QueryPortReply,
        40 port_cap_flags2: u16,
        42 reserved: u16,
        44 active_speed_ex: u32,
    }
}
