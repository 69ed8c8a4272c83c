//! Posting to a send queue, safely or raw.
#![expect(unsafe_code, reason = "gives memory to the device")]

use std::marker::PhantomData;
use std::sync::Arc;

use super::buffer::Buffer;
use super::domain::ProtectionDomain;
use super::options::ConnectOptions;
use super::request::{Data, Request};
use super::stage::Loan;
use crate::abi::qp_state::QpState;
use crate::error::{Refused, Result};
use crate::queue::send::SendRing;
use crate::resource::qp_control::{Qp, move_to};
use crate::wqe::header::Header;
use crate::wqe::payload::Sge;

/// The sending half of a queue pair. It has one owner, so posting takes no lock.
pub struct SendQueue<K> {
    pub(super) ring: SendRing<Loan>,
    pub(super) qp: Arc<Qp<Loan>>,
    pub(super) pd: ProtectionDomain,
    pub(super) pd_identity: usize,
    /// Makes this QP's first PSNs hard to guess.
    pub(super) psn_seed: u32,
    pub(super) options: ConnectOptions,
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
    /// A long run of unsignalled requests gets a CQE all the same. So polling always makes room for
    /// half the queue, and for a batch as long as any before it.
    #[inline(always)]
    pub fn post<D: Data>(&mut self, request: Request<K, D>) -> Result<(), Refused<D>> {
        request.data.stage(request.wr, &mut self.ring, self.pd_identity)?;
        self.commit_one(request.wr.header);
        Ok(())
    }

    /// Posts a request as [`post`](Self::post) does, but a refusal holds the whole request, which can
    /// be posted again when there is room.
    #[inline(always)]
    pub fn try_post<D: Data>(
        &mut self,
        request: Request<K, D>,
    ) -> Result<(), Refused<Request<K, D>>> {
        request.keep_if_refused(|request| self.post(request))
    }

    /// Posts a request of inline bytes as [`post`](Self::post) does, but the error does not borrow
    /// them, so `?` turns it into any boxed error.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_INLINE")]
    pub fn post_inline(&mut self, request: Request<K, impl Data + Copy>) -> Result<()> {
        Ok(self.post(request)?)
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
        unsafe { self.ring.stage(request.wr, request.data, None) }?;
        self.commit_one(request.wr.header);
        Ok(())
    }

    #[inline(always)]
    fn commit_one(&mut self, header: Header) {
        if !header.is_signaled() {
            self.ring.signal_if_due(1);
        }
        self.ring.commit();
    }

    /// Starts a batch of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, K> {
        Batch { start: self.ring.position(), queue: self }
    }
}

/// Requests that go out together, or not at all. Dropping it takes them back and frees their buffers.
///
/// The requests of a batch that is forgotten go out with the queue's next post.
#[must_use = "a batch goes out only when it is committed"]
pub struct Batch<'a, K> {
    queue: &'a mut SendQueue<K>,
    start: u32,
}

impl<K> Batch<'_, K> {
    /// Adds a request, as [`SendQueue::post`] would. After a refusal the batch is as it was.
    #[inline(always)]
    pub fn add<D: Data>(&mut self, request: Request<K, D>) -> Result<(), Refused<D>> {
        request.data.stage(request.wr, &mut self.queue.ring, self.queue.pd_identity)
    }

    /// Adds a request. A refusal holds the whole request, as that of [`SendQueue::try_post`] does.
    #[inline(always)]
    pub fn try_add<D: Data>(
        &mut self,
        request: Request<K, D>,
    ) -> Result<(), Refused<Request<K, D>>> {
        request.keep_if_refused(|request| self.add(request))
    }

    /// Adds a request of inline bytes. The error does not borrow them, so `?` can box it.
    #[inline(always)]
    pub fn add_inline(&mut self, request: Request<K, impl Data + Copy>) -> Result<()> {
        Ok(self.add(request)?)
    }

    /// Adds a request on memory that the caller manages.
    ///
    /// # Safety
    /// As for [`SendQueue::post_raw`].
    #[inline(always)]
    pub unsafe fn add_raw(&mut self, request: Request<K, &[Sge]>) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.queue.ring.stage(request.wr, request.data, None) }?)
    }

    /// Hands the requests to the adapter.
    #[inline(always)]
    pub fn commit(self) {
        if let length @ 1.. = self.queue.ring.position().wrapping_sub(self.start) {
            self.queue.ring.signal_if_due(length);
            self.queue.ring.commit();
        }
        std::mem::forget(self);
    }

    /// Takes the requests back, and returns their buffers in order. Frozen ones are dropped.
    pub fn abort(self) -> Vec<Buffer> {
        let buffers = self.queue.ring.roll_back(self.start).into_iter().flatten();
        buffers.filter(|buffer| !buffer.is_frozen()).collect()
    }
}

impl<K> Drop for Batch<'_, K> {
    fn drop(&mut self) {
        self.queue.ring.roll_back(self.start);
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
