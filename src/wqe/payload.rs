//! What follows a WQE's header: a scatter list, or the data itself.
#![expect(unsafe_code, reason = "writes into rings")]

use crate::abi::hardware::{HEADER_SLOTS, MAX_SGES, SLOT_BYTES, Slot, WqeHeader, WqeSge, wqe_type};
use crate::error::{Error, Result};

/// One entry of a scatter list: a range of registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The region's local key.
    pub lkey: u32,
}

/// What is wrong with a request. Unlike an [`Error`], it costs nothing to make and drop.
#[derive(Clone, Copy)]
pub enum Fault {
    Limit { attribute: &'static str, value: u64, limit: u32 },
    Invalid(&'static str),
}

impl Fault {
    #[inline(always)]
    pub fn unless_at_most(attribute: &'static str, value: u64, limit: u32) -> Result<(), Self> {
        if value <= limit.into() { Ok(()) } else { Err(Self::Limit { attribute, value, limit }) }
    }

    pub fn in_verb(self, verb: &'static str) -> Error {
        match self {
            Self::Limit { attribute, value, limit } => {
                Error::limit(verb, attribute, value, limit.into())
            }
            Self::Invalid(reason) => Error::invalid(verb, reason),
        }
    }
}

/// How much one WQE of a queue may carry.
#[derive(Clone, Copy)]
pub struct PayloadLimits {
    pub sges: u32,
    pub inline_bytes: u32,
}

/// # Safety
/// `write` must fill no more slots than `measure` returned, and that must be within the limits.
pub unsafe trait Payload {
    fn is_inline(&self) -> bool;

    /// Its size in slots, and the message's length in bytes.
    fn measure(&self, limits: PayloadLimits) -> Result<(u32, u64), Fault>;

    /// # Safety
    /// `measure` must have succeeded, `to` have room for as many slots as it returned, and inline
    /// pieces be readable.
    unsafe fn write(&self, to: *mut Slot);
}

// SAFETY: one slot for each entry.
unsafe impl Payload for [Sge] {
    #[inline(always)]
    fn is_inline(&self) -> bool {
        false
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<(u32, u64), Fault> {
        check_sge_count(self.len(), limits.sges)?;
        Ok((self.len() as u32, self.iter().map(|sge| u64::from(sge.length)).sum()))
    }

    #[inline(always)]
    unsafe fn write(&self, to: *mut Slot) {
        for (i, &Sge { address, length, lkey }) in self.iter().enumerate() {
            // SAFETY: the caller has room for every entry.
            unsafe { to.add(i).cast::<WqeSge>().write(WqeSge { address, lkey, length }) };
        }
    }
}

#[inline(always)]
pub fn check_sge_count(count: usize, limit: u32) -> Result<(), Fault> {
    // Every queue takes one entry, so the compiler can drop the check where there is just one.
    if count <= 1 {
        Ok(())
    } else {
        Fault::unless_at_most("the number of SGEs", count as u64, limit)
    }
}

/// A run of bytes to send inline.
///
/// # Safety
/// `length` must give the same answer each time.
pub unsafe trait Piece {
    fn length(&self) -> usize;

    fn start(&self) -> *const u8;
}

// SAFETY: a slice keeps its length.
unsafe impl Piece for &[u8] {
    #[inline(always)]
    fn length(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn start(&self) -> *const u8 {
        self.as_ptr()
    }
}

// SAFETY: the length is a field.
unsafe impl Piece for Sge {
    #[inline(always)]
    fn length(&self) -> usize {
        self.length as usize
    }

    #[inline(always)]
    fn start(&self) -> *const u8 {
        std::ptr::with_exposed_provenance(self.address as usize)
    }
}

/// Pieces that are joined in the WQE itself, with no gaps.
pub struct Inline<'a, P>(pub &'a [P]);

// SAFETY: the pieces' lengths add up to what was measured.
unsafe impl<P: Piece> Payload for Inline<'_, P> {
    #[inline(always)]
    fn is_inline(&self) -> bool {
        true
    }

    #[inline(always)]
    fn measure(&self, limits: PayloadLimits) -> Result<(u32, u64), Fault> {
        let length =
            self.0.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.length() as u64));
        Fault::unless_at_most("the inline length", length, limits.inline_bytes)?;
        Ok((length.div_ceil(SLOT_BYTES.into()) as u32, length))
    }

    #[inline(always)]
    unsafe fn write(&self, to: *mut Slot) {
        let mut to = to.cast::<u8>();
        for piece in self.0 {
            // SAFETY: the caller has room for all pieces, which is less than 256 bytes.
            unsafe {
                copy_short(piece.start(), to, piece.length());
                to = to.add(piece.length());
            }
        }
    }
}

/// A payload that has been written out already, to be posted later to the same queue.
#[derive(Clone, Copy, Default)]
pub struct Captured {
    slots: [Slot; MAX_SGES],
    size: (u32, u64),
    is_inline: bool,
}

impl Captured {
    /// # Safety
    /// Inline pieces must be readable, and the limits those of the queue that it will be posted to.
    pub unsafe fn new(
        limits: PayloadLimits,
        payload: &(impl Payload + ?Sized),
    ) -> Result<Self, Fault> {
        let (size, is_inline) = (payload.measure(limits)?, payload.is_inline());
        let mut captured = Self { size, is_inline, ..Self::default() };
        // SAFETY: no queue's limits allow more slots.
        unsafe { payload.write(captured.slots.as_mut_ptr()) };
        Ok(captured)
    }
}

// SAFETY: it was measured against the same limits when it was made.
unsafe impl Payload for Captured {
    fn is_inline(&self) -> bool {
        self.is_inline
    }

    fn measure(&self, _: PayloadLimits) -> Result<(u32, u64), Fault> {
        Ok(self.size)
    }

    unsafe fn write(&self, to: *mut Slot) {
        // SAFETY: the caller has room for that many.
        unsafe { to.copy_from_nonoverlapping(self.slots.as_ptr(), self.size.0 as usize) };
    }
}

/// Copies up to 256 bytes as two blocks that may overlap, which is cheaper than calling `memcpy`.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, length: usize) {
    let both_ends = |block: usize| {
        // SAFETY: each arm below has `block <= length`.
        unsafe {
            to.copy_from_nonoverlapping(from, block);
            to.add(length - block).copy_from_nonoverlapping(from.add(length - block), block);
        }
    };
    match length {
        33..=64 => both_ends(32),
        16..=32 => both_ends(16),
        8..=15 => both_ends(8),
        65..=128 => both_ends(64),
        129.. => both_ends(128),
        4..=7 => both_ends(4),
        2..=3 => both_ends(2),
        1 => both_ends(1),
        0 => {}
    }
}

/// Writes a receive WQE, whose completion will carry `tag`.
///
/// # Safety
/// `to` must have room for the header and the list, and for one SGE if the list is empty.
#[inline(always)]
pub unsafe fn write_receive(to: *mut Slot, tag: u32, list: &[Sge]) {
    // The NIC needs one SGE, even if it is empty.
    const EMPTY: &[Sge] = &[Sge { address: 0, length: 0, lkey: 0 }];
    let list = if list.is_empty() { EMPTY } else { list };
    let control = WqeHeader::control(wqe_type::RECEIVE, 0, HEADER_SLOTS + list.len() as u32);
    // SAFETY: the caller has room. The header's second slot is never anything but zero.
    unsafe {
        to.write([control.into(), tag.into()]);
        list.write(to.add(HEADER_SLOTS as usize));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_copies_move_exactly_their_bytes() {
        let source: Vec<u8> = (0..=255).map(|byte| byte | 1).collect();
        for length in 0..=256 {
            let mut target = [0u8; 258];
            // SAFETY: both have room.
            unsafe { copy_short(source.as_ptr(), target[1..].as_mut_ptr(), length) };
            assert_eq!(target[1..=length], source[..length]);
            assert!(target[0] == 0 && target[length + 1..].iter().all(|&byte| byte == 0));
        }
    }
}
