//! How a request's data gets into a ring: a buffer as a scatter list, and bytes inline.
#![expect(unsafe_code, reason = "gives memory to the device")]

use super::buffer::{Buffer, FrozenBuffer};
use crate::abi::hardware::MAX_SGES;
use crate::error::{Error, Refused, Result};
use crate::queue::send::{Head, SendRing};
use crate::wqe::payload::{Inline, Sge, check_sge_count};

/// What a request holds until it retires. In a send queue it may be [frozen](Buffer::is_frozen).
pub(super) type Loan = Option<Buffer>;

impl Buffer {
    /// Offers `stage` a buffer that has no chain and is of the domain `pd`. If not taken, it comes back.
    #[inline(always)]
    pub(super) fn offer_routinely(
        self,
        pd: usize,
        sge: impl Fn(&Self) -> Sge,
        stage: impl FnOnce(&[Sge], Loan) -> Result<(), Loan>,
    ) -> Option<Self> {
        if self.next().is_some() || self.pd() != pd {
            return Some(self);
        }
        stage(&[sge(&self)], Some(self)).err().flatten()
    }

    /// Gives `stage` the scatter list and the buffer, for a queue of the domain `pd`.
    #[inline(never)]
    pub(super) fn offer(
        self,
        verb: &'static str,
        pd: usize,
        sge: impl Fn(&Self) -> Sge,
        stage: impl FnOnce(&[Sge], Loan) -> Result<(), Refused<Loan>>,
    ) -> Result<(), Refused<Self>> {
        let count = self.segments().count();
        if let Err(fault) = check_sge_count(count, MAX_SGES as u32) {
            return Err(Refused::new(fault.in_verb(verb), self));
        }
        if self.segments().any(|buffer| buffer.pd() != pd) {
            let error = Error::invalid(verb, "a buffer belongs to another protection domain");
            return Err(Refused::new(error, self));
        }
        let mut list = [Sge::default(); MAX_SGES];
        list.iter_mut().zip(self.segments()).for_each(|(entry, buffer)| *entry = sge(buffer));
        stage(&list[..count], Some(self))
            .map_err(|refused| refused.map(|loan| loan.expect("it was offered")))
    }
}

/// How each kind of [`Data`](crate::Data) gets into the ring.
pub trait Stage: Sized {
    #[doc(hidden)]
    const INLINE: bool = true;

    #[doc(hidden)]
    fn stage(self, head: Head, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>>;
}

impl Stage for Buffer {
    const INLINE: bool = false;

    #[inline(always)]
    fn stage(self, head: Head, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        // SAFETY: the list is the buffer's, which the queue keeps until the request retires.
        unsafe {
            let left = self.offer_routinely(
                pd,
                Buffer::send_sge,
                #[inline(always)]
                |list, loan| ring.stage_routinely(head, list, loan),
            );
            let Some(buffer) = left else { return Ok(()) };
            let head = head.copy();
            buffer.offer("post_send", pd, Buffer::send_sge, move |list, loan| {
                ring.stage(head, list, loan)
            })
        }
    }
}

impl Stage for FrozenBuffer {
    const INLINE: bool = false;

    #[inline(always)]
    fn stage(self, head: Head, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        let refreeze = |buffer| Self::from_posted(buffer).expect("it was frozen");
        self.into_posted().stage(head, ring, pd).map_err(|refused| refused.map(refreeze))
    }
}

impl Stage for &[u8] {
    #[inline(always)]
    fn stage(self, head: Head, ring: &mut SendRing<Loan>, _: usize) -> Result<(), Refused<Self>> {
        // SAFETY: a slice is readable.
        unsafe { ring.stage(head, &Inline(&[self]), None) }.map_err(|refused| refused.with(self))
    }
}

impl<const N: usize> Stage for &[u8; N] {
    #[inline(always)]
    fn stage(self, head: Head, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        self.as_slice().stage(head, ring, pd).map_err(|refused| refused.with(self))
    }
}
