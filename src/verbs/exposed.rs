//! Memory that peers may reach.
#![expect(unsafe_code, reason = "views memory that the device writes")]

use std::sync::atomic::{AtomicU64, Ordering};

use super::{MemoryRegion, ProtectionDomain};
use crate::abi::access::Access;
use crate::error::{Error, Refused, Result};
use crate::wqe::operation::Remote;

const WORD: usize = size_of::<u64>();

/// Memory that peers may read, write or use atomics on.
///
/// A peer may write at any moment, so this never yields a slice of bytes: only copies and atomics.
#[derive(Debug)]
pub struct ExposedMemory {
    start: *const AtomicU64,
    length: usize,
    region: MemoryRegion,
}

// SAFETY: the region owns the memory, and all access to it is atomic.
unsafe impl Send for ExposedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for ExposedMemory {}

impl ProtectionDomain {
    /// Allocates `length` zeroed bytes that peers may use as `access` says.
    pub fn expose(&self, length: usize, access: Access) -> Result<ExposedMemory> {
        let (region, start) = self.allocate(length, access)?;
        Ok(ExposedMemory { start: start.cast(), length, region })
    }
}

impl ExposedMemory {
    /// What a peer needs to reach the first byte.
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

    /// Copies bytes out, from `offset` on.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.for_each_word("read_at", offset, into.len(), |word, in_word, in_slice| {
            into[in_slice].copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[in_word]);
        })
    }

    /// Copies bytes in, from `offset` on.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.for_each_word("write_at", offset, from.len(), |word, in_word, in_slice| {
            let part = &from[in_slice];
            if let Ok(whole) = part.try_into() {
                return word.store(u64::from_ne_bytes(whole), Ordering::Release);
            }
            word.update(Ordering::Release, Ordering::Relaxed, |old| {
                let mut bytes = old.to_ne_bytes();
                bytes[in_word.clone()].copy_from_slice(part);
                u64::from_ne_bytes(bytes)
            });
        })
    }

    /// Visits each word of a range, with the part of the word and of the range that they share.
    fn for_each_word(
        &self,
        verb: &'static str,
        offset: usize,
        length: usize,
        mut visit: impl FnMut(&AtomicU64, std::ops::Range<usize>, std::ops::Range<usize>),
    ) -> Result<()> {
        let end = offset.saturating_add(length);
        if end > self.length {
            return Err(Error::limit(verb, "the range's end", end as u64, self.length as u64));
        }
        let mut at = offset;
        while at < end {
            let (skip, done) = (at % WORD, at - offset);
            let count = (WORD - skip).min(end - at);
            visit(&self.words()[at / WORD], skip..skip + count, done..done + count);
            at += count;
        }
        Ok(())
    }

    /// Takes the peers' access away and frees the memory, as dropping does, but reports failure.
    pub fn close(self) -> Result<(), Refused<Self>> {
        self.region.revoke().map_err(|error| Refused::new(error, self))
    }
}
