//! Posting to a send queue, safely or raw.
#![expect(unsafe_code, reason = "gives memory to the device")]

use std::marker::PhantomData;
use std::sync::Arc;

use super::buffer::Extent;
use super::{Buffer, Data, Loan, ProtectionDomain, Request};
use crate::abi::qp_state::QpState;
use crate::error::{Refused, Result};
use crate::queue::send::{Head, Mark, SendRing};
use crate::resource::qp_control::{Qp, move_to};
use crate::wqe::payload::{Inline, Sge};

/// The sending half of a queue pair. It has one owner, so posting takes no lock.
pub struct SendQueue<K> {
    pub(super) ring: SendRing<Loan>,
    pub(super) qp: Arc<Qp<Loan>>,
    pub(super) pd: ProtectionDomain,
    /// Makes this QP's first PSNs hard to guess.
    pub(super) psn_seed: u32,
    pub(super) transport: PhantomData<K>,
}

impl<K> SendQueue<K> {
    /// The number of its QP.
    pub fn qp_number(&self) -> u32 {
        self.qp.number
    }

    /// Moves its QP to the error state, which flushes the requests of both halves.
    pub fn abort(&self) -> Result<()> {
        self.qp.modify(&move_to(QpState::Error))
    }

    /// How many more requests fit.
    pub fn room(&self) -> u32 {
        self.ring.room()
    }

    /// Posts a request. A buffer comes back with the completion, or at once with the error.
    ///
    /// If the queue would fill with unsignalled requests alone, the adapter is asked for a CQE, so
    /// polling always makes room.
    #[inline(always)]
    pub fn post<D: Data>(&mut self, request: Request<K, D>) -> Result<(), Refused<D>> {
        request.data.stage(request.head, &mut self.ring, self.pd.identity())?;
        if D::INLINE {
            self.ring.commit()
        } else {
            self.ring.commit_by_doorbell()
        }
        Ok(())
    }

    /// Posts a request on memory that the caller manages.
    ///
    /// # Safety
    /// Until the request has retired, the memory must stay registered and allocated, nothing may
    /// write to it, and for a read or an atomic nothing may refer to it. A request has retired when
    /// its completion or a later one of this queue has been polled, or the QP is reset or closed.
    #[inline(always)]
    pub unsafe fn post_raw(&mut self, request: Request<K, &[Sge]>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.ring.stage_list(request.head, request.data, None) }?;
        self.ring.commit_by_doorbell();
        Ok(())
    }

    /// Starts a batch of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, K> {
        Batch { start: self.ring.mark(), queue: self }
    }
}

/// Requests that go out together, or not at all. Dropping it takes them back and frees their buffers.
///
/// The requests of a batch that is forgotten go out with the queue's next post.
#[must_use = "a batch goes out only when it is committed"]
pub struct Batch<'a, K> {
    queue: &'a mut SendQueue<K>,
    start: Mark,
}

impl<K> Batch<'_, K> {
    /// Adds a request, as [`SendQueue::post`] would. After a refusal the batch is as it was.
    #[inline(always)]
    pub fn add<D: Data>(&mut self, request: Request<K, D>) -> Result<(), Refused<D>> {
        request.data.stage(request.head, &mut self.queue.ring, self.queue.pd.identity())
    }

    /// Adds a request on memory that the caller manages.
    ///
    /// # Safety
    /// As for [`SendQueue::post_raw`].
    #[inline(always)]
    pub unsafe fn add_raw(&mut self, request: Request<K, &[Sge]>) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.queue.ring.stage_list(request.head, request.data, None) }?)
    }

    /// Hands the requests to the adapter.
    #[inline(always)]
    pub fn commit(self) {
        if self.queue.ring.staged_since(&self.start) > 0 {
            self.queue.ring.commit();
        }
        std::mem::forget(self);
    }

    /// Takes the requests back, and returns their buffers in order.
    pub fn abort(self) -> Vec<Buffer> {
        self.queue.ring.roll_back(&self.start).into_iter().flatten().collect()
    }
}

impl<K> Drop for Batch<'_, K> {
    fn drop(&mut self) {
        self.queue.ring.roll_back(&self.start);
    }
}

/// How each kind of [`Data`] gets into the ring.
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
            let left = self.lend_routinely(
                pd,
                Extent::Length,
                #[inline(always)]
                |list, loan| ring.stage_routinely(head, list, loan),
            );
            let Some(buffer) = left else { return Ok(()) };
            let head = head.copy();
            buffer.lend("post_send", pd, Extent::Length, move |list, loan| {
                ring.stage(head, list, loan)
            })
        }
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

impl<K> std::fmt::Debug for SendQueue<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SendQueue").field(&self.qp.number).finish()
    }
}

impl<K> std::fmt::Debug for Batch<'_, K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Batch").field(&self.queue).finish()
    }
}
