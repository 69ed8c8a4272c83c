//! The poller: the only consumer of a CQ's ring and of the shadow queues that complete on it.
//!
//! This file is the fast path, which takes every good CQE, and calls nothing.

mod flush;
mod resize;
mod slow;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backlog::Backlog;
use super::commands::{Commands, flag};
use super::completion::WorkCompletion;
use super::memory::CqMemory;
use super::ring::CqRing;
use super::work_queue::{QpHandle, State, WorkQueues};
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
        const WORK: u8 = flag::COMMANDS | flag::BACKLOG | flag::RETRY | flag::SOFTWARE;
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
    toggle_page: Option<TogglePage>,
}

impl<T: Held> Poller<T> {
    /// `ring` must be the one that was made with the shared memory.
    pub(crate) fn new(
        shared: Arc<Shared<T>>,
        ring: CqRing,
        toggle_page: Option<TogglePage>,
    ) -> Self {
        let (queues, backlog, unstopped) = Default::default();
        Self { queues, shared, ring, backlog, resizing_to: None, unstopped, toggle_page }
    }

    /// Asks for one event, at the next completion or the next solicited or failed one.
    pub fn arm(&mut self, solicited_only: bool) {
        let kind = if solicited_only { DoorbellType::ArmSolicited } else { DoorbellType::ArmAll };
        self.ring.ring(kind, self.toggle_page.as_ref().map_or(0, TogglePage::toggle));
        self.shared.commands.set(flag::ARMED, true);
    }

    /// Gives `deliver` up to `room` completions from good CQEs, and returns how many. If that is
    /// fewer and the CQ is not [idle](Shared::is_idle), [`poll_slow`](Self::poll_slow) has more.
    #[inline(always)]
    pub fn poll_fast(&mut self, room: usize, mut deliver: impl FnMut(WorkCompletion<T>)) -> usize {
        if self.shared.commands.has(flag::COMMANDS | flag::BACKLOG) {
            return 0;
        }
        let (mut cursor, mut left) = (self.ring.cursor(), room);
        while left > 0
            && let Some(cqe) = cursor.peek()
            && let Some(is_spent) = self.queues.complete(&cqe, &mut deliver, &mut left)
        {
            if is_spent {
                cursor.advance();
            }
        }
        room - left
    }
}

impl<T: Held> WorkQueues<T> {
    /// Delivers the next completion of a good CQE, and counts it off `left`. Returns whether the CQE
    /// is spent, since one may stand for several sends. `None` leaves it to the slow path.
    ///
    /// Each type of CQE gets its own copy of `deliver`, in which most fields are constants.
    #[inline(always)]
    fn complete(
        &mut self,
        cqe: &Cqe,
        deliver: &mut impl FnMut(WorkCompletion<T>),
        left: &mut usize,
    ) -> Option<bool> {
        if cqe.is_good(cqe_type::SEND) {
            let cqe = cqe.send();
            let queue =
                self.sends(QpHandle(cqe.qp_handle)).filter(|it| it.state == State::Running)?;
            let (completion, is_last) = queue.retire(queue.last_in_lap(cqe.sq_cons_idx))?;
            if completion.signaled || !completion.held.is_nothing() {
                deliver(completion);
                *left -= 1;
            }
            return Some(is_last);
        }
        let handle = QpHandle(cqe.recv_rc().qp_handle);
        let queue = self.receives(handle).filter(|it| it.state == State::Running)?;
        if cqe.is_good(cqe_type::RECEIVE_RC) {
            deliver(queue.retire(cqe, false)?.with_message(cqe));
        } else if cqe.is_good(cqe_type::RECEIVE_UD) {
            deliver(queue.retire(cqe, false)?.with_datagram(cqe));
        } else {
            return None;
        }
        *left -= 1;
        Some(true)
    }
}
