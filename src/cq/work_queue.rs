//! The poller's end of a send or receive queue, and the `qp_handle` by which CQEs name it.

use std::hint::cold_path;
use std::sync::{Arc, Weak};

use super::completion::WorkCompletion;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{Cqe, wqe_flag};
use crate::queue::control::QpControl;
use crate::queue::lock::{Lock, User};
use crate::queue::recv::SharedRecvRing;
use crate::queue::shadow::{Consumer, Held, SendRecord};

/// What a QP's CQEs carry. It is never an address, so a bad one cannot lead astray.
///
/// It holds the QP's indices in the tables of its two CQs, and a serial number that is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QpHandle(pub u64);

impl QpHandle {
    const INDEX_BITS: u32 = 20;
    /// How many queues a CQ can have.
    pub const INDICES: u32 = 1 << Self::INDEX_BITS;

    pub fn new(send_index: u32, recv_index: u32, serial: u32) -> Self {
        let serial = u64::from(serial % 0xff_ffff + 1);
        Self(u64::from(send_index) | serial << Self::INDEX_BITS | u64::from(recv_index) << 44)
    }

    #[inline]
    fn send_index(self) -> usize {
        (self.0 as u32 % Self::INDICES) as usize
    }

    #[inline]
    fn recv_index(self) -> usize {
        (self.0 >> 44) as usize
    }
}

/// An SRQ, as the pollers of its QPs see it.
pub type SharedRing<T> = Arc<Lock<SharedRecvRing<T>>>;

/// A queue whose requests complete in the order of posting.
pub struct InOrder<R, T> {
    pub(super) shadow: Consumer<R, T>,
    /// The position for which the device's index was last 0. The slow path moves it on.
    lap_start: u32,
    /// Where the device's index wraps.
    entries: u32,
}

impl<R: Copy, T: Held> InOrder<R, T> {
    pub fn new(shadow: Consumer<R, T>, entries: u32) -> Self {
        Self { shadow, lap_start: 0, entries }
    }

    /// The position of the last request before a CQE's index, if that request is outstanding.
    pub(super) fn last_before(&mut self, index: u32) -> Option<u32> {
        let oldest = self.shadow.position();
        let oldest_index = oldest.wrapping_sub(self.lap_start) % self.entries;
        self.lap_start = oldest.wrapping_sub(oldest_index);
        let count = (index + self.entries - oldest_index) % self.entries;
        Some(oldest.wrapping_add(count).wrapping_sub(1)).filter(|&last| self.shadow.has(last))
    }

    /// Expects the device to start again at index 0. The queue must be empty.
    pub(super) fn rewind(&mut self) {
        self.lap_start = self.shadow.position();
    }
}

impl<T: Held> InOrder<u64, T> {
    /// Retires the oldest receive, if it has this tag.
    #[inline(always)]
    fn retire(&mut self, tag: u32) -> Option<(u64, T)> {
        let index = self.shadow.position().wrapping_sub(self.lap_start);
        if tag != index {
            cold_path();
            if index.checked_rem(self.entries)? != tag {
                return None;
            }
            self.lap_start = self.shadow.position().wrapping_sub(tag);
        }
        self.shadow.pop()
    }
}

/// Where a QP's receives come from.
pub enum Receives<T> {
    Own(InOrder<u64, T>),
    Shared(SharedRing<T>),
}

/// How far a work queue has come in failing.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum State {
    Running,
    /// An error CQE has come, so no later request has succeeded.
    Failed,
    /// The library has begun to flush it, so the device's CQEs no longer count.
    Flushing,
}

/// One queue of a QP, in the table of its CQ.
pub struct WorkQueue<Q> {
    handle: QpHandle,
    pub(super) qp_num: u32,
    pub(super) state: State,
    pub(super) requests: Q,
    wqe_mode: WqeMode,
    pub(super) qp: Weak<dyn QpControl>,
}

pub type SendQueue<T> = WorkQueue<InOrder<SendRecord, T>>;
pub type RecvQueue<T> = WorkQueue<Receives<T>>;

impl<Q> WorkQueue<Q> {
    pub fn new(
        handle: QpHandle,
        qp_num: u32,
        wqe_mode: WqeMode,
        requests: Q,
        qp: Weak<dyn QpControl>,
    ) -> Self {
        Self { handle, qp_num, state: State::Running, requests, wqe_mode, qp }
    }
}

impl<T: Held> SendQueue<T> {
    /// The position of the last request before a CQE's index, if that is further on in this lap.
    /// Otherwise it is that of no outstanding request.
    #[inline(always)]
    pub(super) fn last_in_lap(&self, sq_cons_idx: u16) -> u32 {
        self.requests.lap_start.wrapping_add(sq_cons_idx.into()).wrapping_sub(1)
    }

    /// Retires good sends, up to the first that is signalled or holds something, or else through
    /// the position `last`. Returns the final one, and whether that was `last`.
    #[inline(always)]
    pub(super) fn retire(&mut self, last: u32) -> Option<(WorkCompletion<T>, bool)> {
        let is_signaled = |record: &SendRecord| record.flags & wqe_flag::SIGNAL != 0;
        let (request, is_last) = self.requests.shadow.retire(last, is_signaled)?;
        Some((WorkCompletion::of_send(request, self.qp_num), is_last))
    }

    /// Retires the oldest request, whatever became of it.
    pub(super) fn pop(&mut self) -> Option<WorkCompletion<T>> {
        Some(WorkCompletion::of_send(self.requests.shadow.pop()?, self.qp_num))
    }

    /// The position of the request that an error CQE is about.
    pub(super) fn failed_request(&mut self, sq_cons_idx: u16) -> Option<u32> {
        if self.wqe_mode == WqeMode::Static {
            return self.requests.last_before(sq_cons_idx.into());
        }
        // An erratum: the index is then the start slot of the WQE that failed.
        let shadow = &mut self.requests.shadow;
        let mut position = shadow.position();
        while shadow.get(position)?.start != sq_cons_idx {
            position = position.wrapping_add(1);
        }
        Some(position)
    }
}

impl<T: Held> RecvQueue<T> {
    /// Retires the receive that a CQE names, if there is such a one. Unless it may `wait`, it gives
    /// up on an SRQ whose lock it cannot have at once.
    #[inline(always)]
    pub(super) fn retire(&mut self, cqe: &Cqe, wait: bool) -> Option<WorkCompletion<T>> {
        let request = match &mut self.requests {
            Receives::Own(queue) => queue.retire(cqe.tag()),
            Receives::Shared(srq) if wait => srq.lock(User::this_thread()).retire(cqe.tag()),
            Receives::Shared(srq) => srq.lock_fast(User::this_thread())?.retire(cqe.tag()),
        };
        Some(WorkCompletion::of_receive(request?, self.qp_num))
    }

    /// The QP's own receives. Those of an SRQ are not the QP's to flush.
    pub(super) fn own(&mut self) -> Option<&mut InOrder<u64, T>> {
        match &mut self.requests {
            Receives::Own(queue) => Some(queue),
            Receives::Shared(_) => None,
        }
    }

    /// Retires the oldest of the QP's own receives, whatever became of it.
    pub(super) fn pop(&mut self) -> Option<WorkCompletion<T>> {
        Some(WorkCompletion::of_receive(self.own()?.shadow.pop()?, self.qp_num))
    }
}

/// The work queues that complete on a CQ, by the indices in their handles.
pub(super) struct WorkQueues<T> {
    sends: Vec<Option<SendQueue<T>>>,
    receives: Vec<Option<RecvQueue<T>>>,
}

impl<T> Default for WorkQueues<T> {
    fn default() -> Self {
        Self { sends: Vec::new(), receives: Vec::new() }
    }
}

impl<T> WorkQueues<T> {
    pub fn sends(&mut self, handle: QpHandle) -> Option<&mut SendQueue<T>> {
        self.sends.get_mut(handle.send_index())?.as_mut().filter(|queue| queue.handle == handle)
    }

    pub fn receives(&mut self, handle: QpHandle) -> Option<&mut RecvQueue<T>> {
        self.receives.get_mut(handle.recv_index())?.as_mut().filter(|queue| queue.handle == handle)
    }

    #[inline(always)]
    pub fn running_sends(&mut self, handle: QpHandle) -> Option<&mut SendQueue<T>> {
        running(&mut self.sends, handle.send_index(), handle)
    }

    #[inline(always)]
    pub fn running_receives(&mut self, handle: QpHandle) -> Option<&mut RecvQueue<T>> {
        running(&mut self.receives, handle.recv_index(), handle)
    }

    /// The QP with this handle, if either of its queues is here.
    pub fn qp(&mut self, handle: QpHandle) -> Option<Weak<dyn QpControl>> {
        let sender = self.sends(handle).map(|queue| queue.qp.clone());
        sender.or_else(|| Some(self.receives(handle)?.qp.clone()))
    }

    /// The handle of each queue.
    pub fn handles(&self) -> impl Iterator<Item = QpHandle> {
        let sends = self.sends.iter().flatten().map(|queue| queue.handle);
        sends.chain(self.receives.iter().flatten().map(|queue| queue.handle))
    }

    pub fn attach_sends(&mut self, queue: SendQueue<T>) {
        insert(&mut self.sends, queue.handle.send_index(), queue);
    }

    pub fn attach_receives(&mut self, queue: RecvQueue<T>) {
        insert(&mut self.receives, queue.handle.recv_index(), queue);
    }

    pub fn detach(&mut self, handle: QpHandle) {
        if self.sends(handle).is_some() {
            self.sends[handle.send_index()] = None;
        }
        if self.receives(handle).is_some() {
            self.receives[handle.recv_index()] = None;
        }
    }
}

/// The queue with this handle, unless it has begun to fail.
#[inline(always)]
fn running<Q>(
    table: &mut [Option<WorkQueue<Q>>],
    index: usize,
    handle: QpHandle,
) -> Option<&mut WorkQueue<Q>> {
    match table.get_mut(index) {
        Some(Some(queue @ WorkQueue { state: State::Running, .. })) if queue.handle == handle => {
            Some(queue)
        }
        _ => {
            cold_path();
            None
        }
    }
}

fn insert<Q>(table: &mut Vec<Option<Q>>, index: usize, queue: Q) {
    table.resize_with(table.len().max(index + 1), || None);
    table[index] = Some(queue);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_keeps_both_indices_and_is_never_0() {
        let most = QpHandle::INDICES - 1;
        for (send, recv, serial) in
            [(0, 0, 0), (0, 0, 0xff_ffff), (most, 1, !0), (1, most, 0xff_fffe)]
        {
            let handle = QpHandle::new(send, recv, serial);
            assert_eq!((handle.send_index(), handle.recv_index()), (send as usize, recv as usize));
            assert_ne!(handle.0, 0);
        }
    }
}
