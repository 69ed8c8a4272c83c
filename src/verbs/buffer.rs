//! Buffers: registered memory that moves into a queue and comes back with its completion.
#![expect(unsafe_code, reason = "views memory that the device writes")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{MemoryRegion, ProtectionDomain};
use crate::abi::access::Access;
use crate::abi::hardware::{MAX_MESSAGE, MAX_SGES};
use crate::error::{Error, Refused, Result, within};
use crate::wqe::payload::{Sge, check_sge_count};

/// What a request holds until it retires.
pub(super) type Loan = Option<Buffer>;

/// Buffers of one region start this far apart at least, so that none shares a cache line.
const ALIGNMENT: usize = 64;

/// Registered memory that only its owner can reach. It derefs to its first `len()` bytes.
///
/// Sends, writes and reads use those bytes. A receive offers the whole capacity, and sets the
/// length to what arrived. Buffers can be chained into a scatter list.
pub struct Buffer(ManuallyDrop<Box<Segment>>);

struct Segment {
    start: *mut u8,
    length: u32,
    lkey: u32,
    capacity: u32,
    pd: usize,
    next: Option<Buffer>,
    _region: Arc<MemoryRegion>,
}

// SAFETY: a buffer is the only way to its part of the region, as a `Box<[u8]>` is to its memory.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl ProtectionDomain {
    /// Allocates and registers one zeroed buffer. Its length starts at its capacity.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.buffers(1, capacity)?.remove(0))
    }

    /// As [`buffer`](Self::buffer), for many that share one registration.
    pub fn buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        within("reg_mr", "a buffer's capacity", capacity as u64, 1..=MAX_MESSAGE)?;
        within("reg_mr", "the number of buffers", count as u64, 1..=u32::MAX)?;
        let stride = capacity.next_multiple_of(ALIGNMENT);
        let (region, start) = self.allocate(count * stride, Access::LOCAL_WRITE)?;
        let (region, capacity) = (Arc::new(region), capacity as u32);
        let segment = |index| Segment {
            start: start.wrapping_add(index * stride),
            length: capacity,
            lkey: region.lkey(),
            capacity,
            pd: self.identity(),
            next: None,
            _region: region.clone(),
        };
        Ok((0..count).map(|index| Buffer(ManuallyDrop::new(Box::new(segment(index))))).collect())
    }
}

/// Which of a buffer's bytes a request uses.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Length,
    Capacity,
}

impl Buffer {
    /// The most that its length can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Sets the length. Bytes that come into view are as they were left.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        if length > self.capacity() {
            return Err(Error::limit(
                "set_len",
                "the length",
                length as u64,
                self.0.capacity.into(),
            ));
        }
        self.0.length = length as u32;
        Ok(())
    }

    /// Replaces the contents, and the length, with `bytes`.
    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Puts `next` at the end of this buffer's scatter list.
    #[must_use]
    pub fn chain(mut self, next: Buffer) -> Self {
        let mut end = &mut self.0.next;
        while let Some(buffer) = end {
            end = &mut buffer.0.next;
        }
        *end = Some(next);
        self
    }

    /// Takes off the rest of the scatter list.
    #[inline]
    pub fn unchain(&mut self) -> Option<Buffer> {
        self.0.next.take()
    }

    /// This buffer and those chained to it.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &Buffer> {
        std::iter::successors(Some(self), |buffer| buffer.0.next.as_ref())
    }

    #[inline(always)]
    fn sge(&self, extent: Extent) -> Sge {
        let length = match extent {
            Extent::Length => self.0.length,
            Extent::Capacity => self.0.capacity,
        };
        Sge { address: self.0.start.addr() as u64, length, lkey: self.0.lkey }
    }

    /// Offers `stage` a buffer that has no chain and is of the domain `pd`. If not taken, it comes back.
    #[inline(always)]
    pub(super) fn lend_routinely(
        self,
        pd: usize,
        extent: Extent,
        stage: impl FnOnce(&[Sge], Loan) -> Result<(), Loan>,
    ) -> Option<Self> {
        if self.0.next.is_some() || self.0.pd != pd {
            return Some(self);
        }
        stage(&[self.sge(extent)], Some(self)).err().flatten()
    }

    /// Gives `stage` the scatter list and the buffer, for a queue of the domain `pd`.
    #[inline(never)]
    pub(super) fn lend(
        self,
        verb: &'static str,
        pd: usize,
        extent: Extent,
        stage: impl FnOnce(&[Sge], Loan) -> Result<(), Refused<Loan>>,
    ) -> Result<(), Refused<Self>> {
        let count = self.segments().count();
        if let Err(fault) = check_sge_count(count, MAX_SGES as u32) {
            return Err(Refused::new(fault.in_verb(verb), self));
        }
        if self.segments().any(|buffer| buffer.0.pd != pd) {
            let error = Error::invalid(verb, "a buffer belongs to another protection domain");
            return Err(Refused::new(error, self));
        }
        let mut list = [Sge::default(); MAX_SGES];
        list.iter_mut().zip(self.segments()).for_each(|(sge, buffer)| *sge = buffer.sge(extent));
        stage(&list[..count], Some(self))
            .map_err(|Refused { error, value }| Refused::new(error, value.expect("it was lent")))
    }

    /// Sets the lengths along the chain to what a receive of `length` bytes filled.
    /// Returns whether that fits.
    #[inline(always)]
    pub(super) fn note_received(&mut self, mut length: u32) -> bool {
        let mut segment = &mut **self.0;
        if length <= segment.capacity && segment.next.is_none() {
            segment.length = length;
            return true;
        }
        std::hint::cold_path();
        loop {
            segment.length = length.min(segment.capacity);
            length -= segment.length;
            match &mut segment.next {
                Some(next) => segment = &mut next.0,
                None => return length == 0,
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is this buffer's alone, and the device has it only while a queue does.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.length as usize) }
    }
}

impl Drop for Buffer {
    /// Passing the pointer on by value lets whatever holds a buffer stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// A loop, so that a long chain cannot overflow the stack.
#[inline(never)]
#[expect(clippy::boxed_local, reason = "it is to free the box")]
fn free(mut first: Box<Segment>) {
    while let Some(mut next) = first.next.take() {
        first.next = next.unchain();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.segments().map(|buffer| format!("{}/{}", buffer.len(), buffer.capacity()));
        write!(f, "Buffer({})", sizes.collect::<Vec<_>>().join(" + "))
    }
}
