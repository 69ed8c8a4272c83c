//! What follows a WQE's header: a scatter list, or the data itself.
#![expect(unsafe_code, reason = "writes into rings")]

use crate::abi::hardware::{MAX_SGES, SLOT_BYTES, Slot, WqeSge};
use crate::error::{Error, Result};

/// One entry of a scatter list: a range of registered memory.
///
/// ```
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let mut memory = [0; 64];
/// let address = memory.as_ptr() as u64;
/// // SAFETY: the memory outlives the region, and no request is posted on it.
/// let region = unsafe { pd.register(&mut memory[..], bnxt_re::Access::LOCAL_WRITE) }?;
/// let second_half = bnxt_re::Sge { address: address + 32, length: 32, lkey: region.lkey() };
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_sge")]
#[repr(C)]
pub struct Sge {
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub length: u32,
    /// The region's local key.
    pub lkey: u32,
}

impl Sge {
    /// Writes it to a WQE, whose key comes before its length.
    ///
    /// # Safety
    /// The slot must be writable.
    #[inline(always)]
    pub unsafe fn write(self, to: *mut Slot) {
        let Self { address, length, lkey } = self;
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<WqeSge>().write(WqeSge { address, lkey, length }) };
    }
}

/// Why a request was not written. Unlike an [`Error`], it costs nothing to make and drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The queue is full, or has something to see to that only the slow path does.
    NoRoom,
    Limit {
        attribute: &'static str,
        value: u64,
        limit: u32,
    },
    Invalid(&'static str),
    Unsupported(&'static str),
}

impl Fault {
    #[inline(always)]
    pub fn unless_at_most(attribute: &'static str, value: u64, limit: u32) -> Result<(), Self> {
        if value > limit.into() {
            std::hint::cold_path();
            return Err(Self::Limit { attribute, value, limit });
        }
        Ok(())
    }

    /// The error of a verb on a queue that holds `depth` requests.
    #[cold]
    pub fn into_error(self, verb: &'static str, depth: u32) -> Error {
        match self {
            Self::NoRoom => Error::QueueFull { verb, depth },
            Self::Limit { attribute, value, limit } => {
                Error::limit(verb, attribute, value, limit.into())
            }
            Self::Invalid(reason) => Error::invalid(verb, reason),
            Self::Unsupported(reason) => Error::unsupported(verb, reason),
        }
    }
}

/// How much one WQE of a queue may carry. Every queue takes one SGE.
#[derive(Clone, Copy)]
pub struct PayloadLimits {
    pub sges: u32,
    pub inline_bytes: u32,
}

impl PayloadLimits {
    #[inline(always)]
    pub fn check_sges(&self, count: usize) -> Result<(), Fault> {
        Fault::unless_at_most("the number of SGEs", count as u64, self.sges)
    }
}

/// The size of a payload that has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub slots: usize,
    /// The message's length in bytes.
    pub length: u64,
}

/// # Safety
/// `write` must stay within the limits, and return how many slots it has filled.
pub unsafe trait Payload: Copy {
    const IS_INLINE: bool = false;

    /// Checks the payload as it writes it. A refusal may leave anything in the slots.
    ///
    /// # Safety
    /// `to` must have room for what the limits allow, and what the payload points to be readable.
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault>;
}

/// A scatter list as C gives it, whose count has not been checked.
#[derive(Clone, Copy)]
pub struct SgList {
    pub start: *const Sge,
    pub count: usize,
}

// SAFETY: one slot for each entry.
unsafe impl Payload for SgList {
    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        limits.check_sges(self.count)?;
        let mut written = Written { slots: self.count, length: 0 };
        // Setting up a loop would cost more than the one or two entries that most lists have.
        macro_rules! copy {
            ($($index:literal)*) => {
                const { assert!([$($index),*].len() == MAX_SGES) };
                $(if self.count == $index {
                    return Ok(written);
                }
                // SAFETY: the list has this entry, and the limits allow it.
                unsafe {
                    // In this form, and with the length read again, it is one vector shuffle.
                    let [low, high, length, lkey] = self.start.add($index).cast::<[u32; 4]>().read();
                    to.add($index).cast::<[u32; 4]>().write([low, high, lkey, length]);
                    written.length += u64::from((*self.start.add($index)).length);
                })*
            };
        }
        copy!(0 1 2 3 4 5 6 7 8 9 10 11 12);
        Ok(written)
    }
}

// SAFETY: it is an `SgList`.
unsafe impl Payload for &[Sge] {
    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        // SAFETY: passed on to the caller.
        unsafe { SgList { start: self.as_ptr(), count: self.len() }.write(to, limits) }
    }
}

// SAFETY: every queue takes one SGE.
unsafe impl Payload for Sge {
    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, _: &PayloadLimits) -> Result<Written, Fault> {
        // SAFETY: passed on to the caller.
        unsafe { Sge::write(self, to) };
        Ok(Written { slots: 1, length: self.length.into() })
    }
}

/// Runs of bytes that are joined in the WQE itself, with no gaps.
#[derive(Clone, Copy)]
pub struct Inline<Pieces>(pub Pieces);

// SAFETY: each piece is checked against the limit before it is copied.
unsafe impl<P: IntoIterator<Item: Into<Piece>> + Copy> Payload for Inline<P> {
    const IS_INLINE: bool = true;

    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        let mut length = 0;
        for Piece { start, bytes } in self.0.into_iter().map(Into::into) {
            if bytes > limits.inline_bytes as usize - length {
                std::hint::cold_path();
                let lengths = self.0.into_iter().map(|piece| piece.into().bytes as u64);
                let (value, limit) = (lengths.fold(0, u64::saturating_add), limits.inline_bytes);
                return Err(Fault::Limit { attribute: "the inline length", value, limit });
            }
            // SAFETY: the piece fits, and no limit is above 256 bytes.
            unsafe { copy_short(start, to.cast::<u8>().add(length), bytes) };
            length += bytes;
        }
        #[expect(clippy::manual_div_ceil, reason = "that takes three instructions more")]
        let slots = length.next_multiple_of(SLOT_BYTES as usize) / SLOT_BYTES as usize;
        Ok(Written { slots, length: length as u64 })
    }
}

// SAFETY: it is a list of pieces, once its count has been checked.
unsafe impl Payload for Inline<SgList> {
    const IS_INLINE: bool = true;

    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        limits.check_sges(self.0.count)?;
        // SAFETY: passed on to the caller.
        unsafe { Inline(c_list(self.0.start, self.0.count)).write(to, limits) }
    }
}

/// A list from C, where an empty one may be null.
///
/// # Safety
/// There must be that many.
#[inline(always)]
pub unsafe fn c_list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: passed on to the caller.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// A run of bytes to send inline, laid out as `ibv_data_buf` is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Piece {
    pub start: *const u8,
    pub bytes: usize,
}

impl From<&Piece> for Piece {
    #[inline]
    fn from(piece: &Piece) -> Self {
        *piece
    }
}

impl From<&[u8]> for Piece {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr(), bytes: bytes.len() }
    }
}

impl From<&Sge> for Piece {
    #[inline]
    fn from(sge: &Sge) -> Self {
        let start = std::ptr::with_exposed_provenance(sge.address as usize);
        Self { start, bytes: sge.length as usize }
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

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    const UNTOUCHED: Slot = [u64::MAX; 2];

    fn write(payload: impl Payload, sges: u32) -> (Result<Written, Fault>, [Slot; 14]) {
        let mut slots = [UNTOUCHED; MAX_SGES + 1];
        let limits = PayloadLimits { sges, inline_bytes: sges * SLOT_BYTES };
        // SAFETY: there is room for the largest payload.
        (unsafe { payload.write(slots.as_mut_ptr(), &limits) }, slots)
    }

    #[test]
    fn a_list_of_any_length_fills_its_slots_and_no_more() {
        let list: Vec<_> = (0..13).map(|it| Sge { address: it, length: !0, lkey: 7 }).collect();
        for count in 0..=MAX_SGES {
            let (written, slots) = write(&list[..count], 13);
            let length = count as u64 * u64::from(u32::MAX);
            assert_eq!(written, Ok(Written { slots: count, length }));
            assert!((0..).zip(&slots[..count]).all(|(it, slot)| *slot == [it, !0 << 32 | 7]));
            assert_eq!(slots[count], UNTOUCHED);
        }
        assert!(matches!(write(&list[..3], 2).0, Err(Fault::Limit { value: 3, limit: 2, .. })));
    }

    #[test]
    fn inline_pieces_are_joined_and_a_refusal_names_their_whole_length() {
        let pieces: [&[u8]; 4] = [b"hello", b"", b", wide world", b"!"];
        let (written, slots) = write(Inline(pieces), 2);
        assert_eq!(written, Ok(Written { slots: 2, length: 18 }));
        assert_eq!(&slots.as_bytes()[..19], b"hello, wide world!\xff");
        let (refused, slots) = write(Inline(pieces), 1);
        assert!(matches!(refused, Err(Fault::Limit { value: 18, limit: 16, .. })));
        assert_eq!(slots[1], UNTOUCHED);
    }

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
