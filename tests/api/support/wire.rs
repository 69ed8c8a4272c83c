//! The bytes that cross to and from the adapter, laid out here and not by the provider's structs.

use bnxt_re_sim::{Trace, Traced};

pub const SLOT: usize = 16;
pub const CQE_BYTES: usize = 32;
pub const CQE_TYPE_BYTE: usize = 24;

/// A CQE to inject.
#[derive(Clone, Copy)]
pub struct Cqe(pub [u8; CQE_BYTES]);

impl Cqe {
    pub fn of_type(cqe_type: u8) -> Self {
        Self([0; CQE_BYTES]).with(CQE_TYPE_BYTE, [cqe_type << 1])
    }

    pub fn with<const N: usize>(mut self, offset: usize, field: [u8; N]) -> Self {
        self.0[offset..][..N].copy_from_slice(&field);
        self
    }

    fn with_index(self, handle: u64, index: u16) -> Self {
        self.with(0, handle.to_le_bytes()).with(8, index.to_le_bytes())
    }

    pub fn send(handle: u64, index: u16) -> Self {
        Self::of_type(0).with_index(handle, index)
    }

    pub fn terminal(handle: u64, index: u16) -> Self {
        Self::of_type(0xe).with_index(handle, index)
    }

    pub fn cut_off(toggle: u8) -> Self {
        Self::of_type(0).with(CQE_TYPE_BYTE, [0xf << 1 | toggle << 5])
    }

    pub fn receive(handle: u64, tag: u32, length: u32) -> Self {
        Self::of_type(1)
            .with(0, length.to_le_bytes())
            .with(8, handle.to_le_bytes())
            .with(28, tag.to_le_bytes())
    }

    pub fn datagram(handle: u64, tag: u32, length: u32, source_qp: u32) -> Self {
        let [low, middle, high, _] = source_qp.to_le_bytes();
        Self::receive(handle, tag, length)
            .with(CQE_TYPE_BYTE, [2 << 1])
            .with(22, [low, middle])
            .with(31, [high])
    }

    pub fn status(self, status: u8) -> Self {
        self.with(25, [status])
    }
}

/// The little-endian number in the `length` bytes at `offset`.
pub fn number(bytes: &[u8], offset: usize, length: usize) -> u64 {
    bytes[offset..][..length].iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// The send WQEs that the NIC has fetched since the last look.
pub fn sends(trace: &Trace) -> Vec<Vec<u8>> {
    let wqe = |traced| match traced {
        Traced::Send { bytes, .. } => Some(bytes),
        _ => None,
    };
    trace.take().into_iter().filter_map(wqe).collect()
}

/// The receive WQEs that messages have taken since the last look.
pub fn receives(trace: &Trace) -> Vec<Vec<u8>> {
    let wqe = |traced| match traced {
        Traced::Receive { bytes, .. } => Some(bytes),
        _ => None,
    };
    trace.take().into_iter().filter_map(wqe).collect()
}

/// The types of the doorbells since the last look.
pub fn doorbells(trace: &Trace) -> Vec<u64> {
    let kind = |traced| match traced {
        Traced::Doorbell { value, .. } => Some(value >> 60),
        _ => None,
    };
    trace.take().into_iter().filter_map(kind).collect()
}

/// The driver's part of each command of one kind since the last look.
pub fn commands(trace: &Trace, command: u32) -> Vec<Vec<u8>> {
    let part = |traced| match traced {
        Traced::Command { number, driver, .. } if number == command => Some(driver),
        _ => None,
    };
    trace.take().into_iter().filter_map(part).collect()
}
