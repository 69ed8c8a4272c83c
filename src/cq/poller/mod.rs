//! The poller: the only consumer of a CQ's ring and of the shadow queues that complete on it.
//!
//! It does the work of stock's `bnxt_re_poll_one`. This file is the fast path, which takes every good
//! CQE, and calls nothing. `slow` takes the rest, and both leave a CQE's fields to `cq::completion`.

mod flush;
mod resize;
mod slow;

use std::collections::BTreeSet;
use std::hint::cold_path;
use std::sync::Arc;

use super::backlog::Backlog;
use super::commands::{Commands, flag};
use super::completion::WorkCompletion;
use super::memory::CqMemory;
use super::ring::{CqRing, Cursor};
use super::work_queue::{QpHandle, WorkQueues};
use crate::abi::hardware::{Cqe, DoorbellType, cqe_type};
use crate::kernel::pages::TogglePage;
use crate::queue::shadow::Held;
use crate::queue::size::CqSize;

/// What a CQ's threads share without its lock.
pub struct Shared<T> {
    pub commands: Commands<T>,
    pub memory: CqMemory,
}

impl<T> Shared<T> {
    /// Whether a poll would find nothing to do.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        const WORK: u8 = flag::COMMANDS | flag::BACKLOG | flag::UNSTOPPED | flag::SOFTWARE;
        self.memory.is_empty(|| !self.commands.has(WORK))
    }

    /// Whether the ring has no CQE.
    pub fn is_ring_empty(&self) -> bool {
        self.memory.is_empty(|| true)
    }
}

#[repr(C)]
pub struct Poller<T> {
    queues: WorkQueues<T>,
    shared: Arc<Shared<T>>,
    ring: CqRing,
    backlog: Backlog,
    /// The size of the ring that the device moves to at its cut-off CQE.
    resizing_to: Option<CqSize>,
    /// QPs that have failed, and that the kernel has refused to stop.
    unstopped: BTreeSet<QpHandle>,
    /// The numbers of QPs that have been flushed, if the flag `LISTS_FAILED` is raised.
    failed: Vec<u32>,
    toggle_page: Option<TogglePage>,
}

impl<T: Held> Poller<T> {
    /// `ring` must be the one that was made with the shared memory.
    pub(crate) fn new(
        shared: Arc<Shared<T>>,
        ring: CqRing,
        toggle_page: Option<TogglePage>,
    ) -> Self {
        let (queues, backlog, unstopped, failed) = Default::default();
        Self { queues, shared, ring, backlog, resizing_to: None, unstopped, failed, toggle_page }
    }

    /// Asks for one event, at the next completion or the next solicited or failed one.
    pub fn arm(&mut self, solicited_only: bool) {
        let kind = if solicited_only { DoorbellType::ArmSolicited } else { DoorbellType::ArmAll };
        self.ring.ring(kind, self.toggle_page.as_ref().map_or(0, TogglePage::toggle));
        self.shared.commands.set(flag::ARMED, true);
    }

    /// Gives `deliver` completions from good CQEs, for as long as it says that it has room for more.
    /// If it still has room and the CQ is not [idle](Shared::is_idle), [`poll_slow`](Self::poll_slow)
    /// has more.
    #[inline(always)]
    pub fn poll_fast(&mut self, mut deliver: impl FnMut(WorkCompletion<T>) -> bool) {
        if self.shared.commands.has(flag::COMMANDS | flag::BACKLOG) {
            cold_path();
            return;
        }
        let mut cursor = self.ring.cursor();
        while let Some(cqe) = cursor.peek()
            && self.queues.complete(&cqe, &mut cursor, &mut deliver) == Some(true)
        {}
    }
}

impl<T: Held> WorkQueues<T> {
    /// Delivers the next completion of a good CQE, and steps over the CQE if that is its last, since
    /// one may stand for several sends. Returns whether there is room for more. `None` leaves the CQE
    /// to the slow path.
    ///
    /// Each type of CQE gets its own copy of `deliver`, in which most fields are constants.
    #[inline(always)]
    fn complete(
        &mut self,
        cqe: &Cqe,
        cursor: &mut Cursor<'_>,
        deliver: &mut impl FnMut(WorkCompletion<T>) -> bool,
    ) -> Option<bool> {
        if cqe.is_good(cqe_type::SEND) {
            let queue = self.running_sends(QpHandle(cqe.send().qp_handle))?;
            let (completion, is_last) = queue.retire(queue.last_in_lap(cqe.send().sq_cons_idx))?;
            if is_last {
                cursor.advance();
            } else {
                // A conditional move would make the next CQE's address wait for this one's request.
                cold_path();
            }
            return Some(!completion.is_reported() || deliver(completion));
        }
        let queue = self.running_receives(QpHandle(cqe.recv_rc().qp_handle))?;
        if cqe.is_good(cqe_type::RECEIVE_RC) {
            let completion = queue.retire(cqe, false)?;
            cursor.advance();
            Some(deliver(completion.with_message(cqe)))
        } else if cqe.is_good(cqe_type::RECEIVE_UD) {
            let completion = queue.retire(cqe, false)?;
            cursor.advance();
            Some(deliver(completion.with_datagram(cqe)))
        } else {
            cold_path();
            None
        }
    }
}
