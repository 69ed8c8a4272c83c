//! Memory that peers may reach.
#![expect(unsafe_code, reason = "views memory that the device writes")]

use std::arch::asm;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::domain::ProtectionDomain;
use super::region::{Owner, Registration};
use crate::abi::access::Access;
use crate::error::{Error, Refused, Result};
use crate::wqe::header::Remote;

const WORD: usize = size_of::<u64>();
/// What [`copy_blocks`] moves at a time.
const BLOCK: usize = 4 * WORD;

/// Memory that peers may read, write or use atomics on.
///
/// A peer may write at any moment, so this never yields a slice of bytes: only copies and atomics.
/// To have a peer's data with no copy, [lend](crate::Buffer::lend) it a buffer instead.
///
/// ```
/// # use bnxt_re::Access;
/// # use std::sync::atomic::Ordering;
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let counters = pd.expose(4096, Access::REMOTE_READ | Access::REMOTE_ATOMIC)?;
/// let for_peers = counters.remote().offset(8);
/// counters.write_at(8, &41_u64.to_ne_bytes())?;
/// assert_eq!(counters.words()[1].load(Ordering::Acquire), 41);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "ibv_mr")]
pub struct ExposedMemory {
    start: *const AtomicU64,
    length: usize,
    region: Registration<Owner>,
}

// SAFETY: the region owns the memory, and all access to it is atomic.
unsafe impl Send for ExposedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for ExposedMemory {}

impl ProtectionDomain {
    /// Allocates `length` zeroed bytes that peers may use as `access` says.
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose(&self, length: usize, access: Access) -> Result<ExposedMemory> {
        let (region, start) = self.allocate(length, access)?;
        Ok(ExposedMemory { start: start.cast(), length, region })
    }
}

impl ExposedMemory {
    /// The address and the rkey by which a peer reaches the first byte.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> Remote {
        self.region.remote()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.length
    }

    /// The memory as 64-bit words, of which the last may reach past what peers see.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory is whole pages, so it is aligned and has that last word.
        unsafe { std::slice::from_raw_parts(self.start, self.length.div_ceil(WORD)) }
    }

    /// Copies bytes out, from `offset` on. Each aligned word is read in one piece.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let [head, blocks, tail] = self.parts("read_at", offset, into.len())?;
        let read_words = |part, into: &mut [u8]| {
            self.for_each_word(offset, part, |word, in_word, in_slice| {
                into[in_slice]
                    .copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[in_word]);
            })
        };
        read_words(head, into);
        let (from, to) = (self.address(offset + blocks.start), &mut into[blocks]);
        // SAFETY: `parts` has checked the range.
        unsafe { copy_blocks(from, to.as_mut_ptr(), to.len()) };
        fence(Ordering::Acquire);
        read_words(tail, into);
        Ok(())
    }

    /// Copies bytes in, from `offset` on. Each aligned word is written in one piece.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<()> {
        let [head, blocks, tail] = self.parts("write_at", offset, from.len())?;
        let write_word = |word: &AtomicU64, in_word: Range<usize>, in_slice: Range<usize>| {
            let part = &from[in_slice];
            if let Ok(whole) = part.try_into() {
                return word.store(u64::from_ne_bytes(whole), Ordering::Release);
            }
            word.update(Ordering::Release, Ordering::Relaxed, |old| {
                let mut bytes = old.to_ne_bytes();
                bytes[in_word.clone()].copy_from_slice(part);
                u64::from_ne_bytes(bytes)
            });
        };
        self.for_each_word(offset, head, write_word);
        fence(Ordering::Release);
        let (to, from) = (self.address(offset + blocks.start), &from[blocks]);
        // SAFETY: `parts` has checked the range.
        unsafe { copy_blocks(from.as_ptr(), to, from.len()) };
        self.for_each_word(offset, tail, write_word);
        Ok(())
    }

    fn address(&self, offset: usize) -> *mut u8 {
        self.start.cast::<u8>().cast_mut().wrapping_add(offset)
    }

    /// Cuts a copy of `length` bytes into a head, aligned blocks and a tail. The first and the last
    /// word are never in a block, so that a flag at either end is ordered with the rest.
    fn parts(&self, verb: &'static str, offset: usize, length: usize) -> Result<[Range<usize>; 3]> {
        let end = offset.saturating_add(length);
        if end > self.length {
            return Err(Error::limit(verb, "the range's end", end as u64, self.length as u64));
        }
        let head = length.min(BLOCK - offset % BLOCK);
        let tail = head + (length - head).saturating_sub(1) / BLOCK * BLOCK;
        Ok([0..head, head..tail, tail..length])
    }

    /// Visits each word under `part` of a copy that starts at `offset`, with the bytes of the word
    /// and of the copy that they share.
    fn for_each_word(
        &self,
        offset: usize,
        mut part: Range<usize>,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, Range<usize>),
    ) {
        while !part.is_empty() {
            let at = offset + part.start;
            let (skip, count) = (at % WORD, part.len().min(WORD - at % WORD));
            visit(&self.words()[at / WORD], skip..skip + count, part.start..part.start + count);
            part.start += count;
        }
    }

    /// Takes the peers' access away and frees the memory, as dropping does, but reports failure.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn close(self) -> Result<(), Refused<Self>> {
        self.region.deregister().map_err(|error| Refused::new(error, self))
    }
}

/// Copies whole blocks as relaxed atomic loads and stores of words would. Unlike a loop of those it
/// is fast in an unoptimised build too, and unlike `memcpy` it may race with other atomics.
///
/// # Safety
/// Both sides must have `length` bytes, which is a multiple of [`BLOCK`].
unsafe fn copy_blocks(from: *const u8, to: *mut u8, length: usize) {
    if length == 0 {
        return;
    }
    // SAFETY: the loop stays within the caller's ranges.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "2:",
            ".irp at, 0, 8, 16, 24",
            "mov {word}, [{from} + {left} + \\at]",
            "mov [{to} + {left} + \\at], {word}",
            ".endr",
            "add {left}, 32",
            "jnz 2b",
            from = in(reg) from.add(length),
            to = in(reg) to.add(length),
            left = inout(reg) length.wrapping_neg() => _,
            word = out(reg) _,
            options(nostack),
        );
    }
    // SAFETY: the loop stays within the caller's ranges.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "2:",
            "ldp {a}, {b}, [{from}], #16",
            "stp {a}, {b}, [{to}], #16",
            "subs {left}, {left}, #16",
            "b.ne 2b",
            from = inout(reg) from => _,
            to = inout(reg) to => _,
            left = inout(reg) length => _,
            a = out(reg) _,
            b = out(reg) _,
            options(nostack),
        );
    }
}
