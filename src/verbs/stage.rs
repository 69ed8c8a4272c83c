//! How a request's data gets into a ring: a buffer as a scatter list, and bytes inline.
#![expect(unsafe_code, reason = "gives memory to the device")]

use super::buffer::{Buffer, FrozenBuffer};
use crate::error::{Refused, Result};
use crate::queue::recv::PostRecv;
use crate::queue::send::SendRing;
use crate::wqe::header::SendWr;
use crate::wqe::payload::Inline;

/// What a request holds until it completes. In a send queue it may be [frozen](Buffer::is_frozen).
pub(super) type Loan = Option<Buffer>;

#[inline(always)]
fn give_back(refused: Refused<Loan>) -> Refused<Buffer> {
    refused.map(|loan| loan.expect("a refusal has what was offered"))
}

impl Buffer {
    /// Posts the buffer to a receive queue or an SRQ of the domain `pd`.
    #[inline(always)]
    pub(super) fn post_recv(
        self,
        wr_id: u64,
        ring: &mut impl PostRecv<Loan>,
        pd: usize,
    ) -> Result<(), Refused<Self>> {
        // SAFETY: the list is the buffer's, which the queue keeps until the receive completes.
        unsafe {
            match self.next() {
                None => ring.stage(wr_id, self.sg_list::<true, false>(pd), Some(self)),
                Some(_) => ring.stage(wr_id, self.sg_list::<true, true>(pd), Some(self)),
            }
        }
        .map_err(give_back)?;
        ring.commit();
        Ok(())
    }
}

/// How each kind of [`Data`](crate::Data) gets into the ring.
pub trait Stage: Sized {
    #[doc(hidden)]
    fn stage(self, wr: SendWr, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>>;
}

impl Stage for Buffer {
    #[inline(always)]
    fn stage(self, wr: SendWr, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        // SAFETY: the list is the buffer's, which the queue keeps until the request completes.
        unsafe {
            match self.next() {
                None => ring.stage(wr, self.sg_list::<false, false>(pd), Some(self)),
                Some(_) => ring.stage(wr, self.sg_list::<false, true>(pd), Some(self)),
            }
        }
        .map_err(give_back)
    }
}

impl Stage for FrozenBuffer {
    #[inline(always)]
    fn stage(self, wr: SendWr, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        let refreeze = |buffer| Self::from_posted(buffer).expect("it was frozen");
        self.into_posted().stage(wr, ring, pd).map_err(|refused| refused.map(refreeze))
    }
}

impl Stage for &[u8] {
    #[inline(always)]
    fn stage(self, wr: SendWr, ring: &mut SendRing<Loan>, _: usize) -> Result<(), Refused<Self>> {
        // SAFETY: a slice is readable.
        unsafe { ring.stage(wr, Inline([self]), None) }.map_err(|refused| refused.with(self))
    }
}

impl<const N: usize> Stage for &[u8; N] {
    #[inline(always)]
    fn stage(self, wr: SendWr, ring: &mut SendRing<Loan>, pd: usize) -> Result<(), Refused<Self>> {
        self.as_slice().stage(wr, ring, pd).map_err(|refused| refused.with(self))
    }
}
