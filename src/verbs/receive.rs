//! Posting receives, to a QP's own queue or to a shared one.
#![expect(unsafe_code, reason = "gives memory to the device")]

use std::fmt;
use std::sync::Arc;

use super::buffer::Buffer;
use super::completion::Completion;
use super::domain::ProtectionDomain;
use super::stage::Loan;
use crate::abi::qp_state::QpState;
use crate::error::{Refused, Result};
use crate::queue::lock::User;
use crate::queue::recv::{PostRecv, RecvRing};
use crate::resource::qp_control::{Qp, move_to};
use crate::resource::srq::{Srq, SrqRequirements};
use crate::wqe::payload::Sge;

/// The receiving half of a queue pair. It has one owner, so posting takes no lock.
///
/// If the QP has an SRQ, this refuses every receive.
pub struct RecvQueue {
    pub(super) ring: RecvRing<Loan>,
    pub(super) qp: Arc<Qp<Loan>>,
    pub(super) pd: usize,
}

impl RecvQueue {
    /// The number of its QP.
    pub fn qp_number(&self) -> u32 {
        self.qp.number
    }

    /// As [`SendQueue::abort`](super::SendQueue::abort).
    pub fn abort(&self) -> Result<()> {
        self.qp.modify(&move_to(QpState::Error))
    }

    /// How many more receives fit.
    pub fn room(&self) -> u32 {
        self.ring.room()
    }

    /// Offers a buffer for one message. It comes back with the completion, or at once with the error.
    #[inline(always)]
    pub fn post(&mut self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        buffer.post_recv(id, &mut self.ring, self.pd)
    }

    /// Posts a receive with no buffer, for a write with an immediate or a send of no bytes.
    #[inline(always)]
    pub fn post_empty(&mut self, id: u64) -> Result<()> {
        // SAFETY: there is no memory.
        unsafe { self.post_raw(id, &[]) }
    }

    /// Offers memory that the caller manages. The list may be empty.
    ///
    /// # Safety
    /// Until its completion is polled, or the QP is reset or closed, the memory must stay
    /// registered and allocated, and nothing may refer to it.
    #[inline(always)]
    pub unsafe fn post_raw(&mut self, id: u64, list: &[Sge]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.ring.stage(id, list, None) }?;
        self.ring.commit();
        Ok(())
    }
}

/// Receives that several QPs draw on. Clones share it, behind a lock.
#[derive(Clone)]
pub struct SharedRecvQueue {
    pub(super) srq: Arc<Srq<Loan>>,
    pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes an SRQ for at least `depth` receives, each of up to `sges` chained buffers.
    pub fn create_srq(&self, depth: u32, sges: u32) -> Result<SharedRecvQueue> {
        let events = self.context().async_events();
        let user_handle = events.new_handle();
        let wanted =
            SrqRequirements { pd: &self.object, depth, sges, user_handle, allocator: None };
        let srq = Srq::create(self.context().resources(), &wanted)?;
        events.watch(user_handle, &srq);
        Ok(SharedRecvQueue { srq, pd: self.clone() })
    }
}

impl SharedRecvQueue {
    /// The number by which events name it.
    pub fn id(&self) -> u32 {
        self.srq.id
    }

    /// How many receives it holds.
    pub fn depth(&self) -> u32 {
        self.srq.size.depth
    }

    /// How many more receives fit.
    pub fn room(&self) -> u32 {
        self.srq.ring.lock(User::this_thread()).room()
    }

    /// As [`RecvQueue::post`].
    #[inline(always)]
    pub fn post(&self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        buffer.post_recv(id, &mut *self.srq.ring.lock(User::this_thread()), self.pd.identity())
    }

    /// Posts a receive with no buffer, for a write with an immediate or a send of no bytes.
    #[inline(always)]
    pub fn post_empty(&self, id: u64) -> Result<()> {
        // SAFETY: there is no memory.
        unsafe { self.post_raw(id, &[]) }
    }

    /// As [`RecvQueue::post_raw`].
    ///
    /// # Safety
    /// Until its completion is polled or the SRQ is closed, the memory must stay registered and
    /// allocated, and nothing may refer to it.
    #[inline(always)]
    pub unsafe fn post_raw(&self, id: u64, list: &[Sge]) -> Result<()> {
        let mut ring = self.srq.ring.lock(User::this_thread());
        // SAFETY: passed on to the caller.
        unsafe { ring.stage(id, list, None) }?;
        ring.commit();
        Ok(())
    }

    /// Asks for one [`SrqLimitReached`](crate::AsyncEvent::SrqLimitReached), when fewer than `limit`
    /// receives are left. 0 asks for none.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.srq.set_limit(limit)
    }

    /// The limit that it is armed for.
    pub fn limit(&self) -> Result<u32> {
        self.srq.limit()
    }

    /// Destroys it, and returns the receives that are left as flushed.
    ///
    /// This fails while a QP uses it or it has a clone.
    pub fn close(self) -> Result<Vec<Completion>, Refused<Self>> {
        match self.srq.destroy_if_unshared() {
            Ok(left) => Ok(left.into_iter().map(Completion::new).collect()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}

impl fmt::Debug for RecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvQueue").field(&self.qp.number).finish()
    }
}

impl fmt::Debug for SharedRecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedRecvQueue").field(&self.id()).finish()
    }
}
