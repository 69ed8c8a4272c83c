//! QPs that come and go: attaching, flushing, and purging on reset and destroy.
//!
//! A request is flushed only when the device has provably stopped with its QP, which a terminal
//! CQE or the kernel shows, and the CQEs in the ring by then have been polled.

use std::collections::BTreeSet;
use std::iter::from_fn;

use super::Poller;
use crate::cq::backlog::Item;
use crate::cq::commands::{Command, flag};
use crate::cq::completion::WorkCompletion;
use crate::cq::work_queue::{QpHandle, State};
use crate::queue::control::{Evidence, Stopped};
use crate::queue::shadow::Held;

impl<T: Held> Poller<T> {
    /// Carries out the commands that are waiting. Returns whether there were any.
    pub fn run_commands(&mut self) -> bool {
        // A peek must find one flag or the other raised until the flushes are in the backlog.
        self.shared.commands.set(flag::BACKLOG, true);
        let commands = self.shared.commands.take();
        let any = !commands.is_empty();
        for command in commands {
            match command {
                Command::AttachSends(queue) => self.queues.attach_sends(queue),
                Command::AttachReceives(queue) => self.queues.attach_receives(queue),
                Command::Flush(qp) => self.plan_flush(&qp),
                Command::Detach(qp) => {
                    drop(self.forget(&qp));
                    self.queues.detach(qp.handle());
                }
            }
        }
        self.note_backlog();
        any
    }

    /// Has a QP stopped. The answer comes as a command, to both its CQs.
    pub(super) fn stop(&mut self, handle: QpHandle, evidence: Evidence) {
        let qp = self.queues.qp(handle).and_then(|qp| qp.upgrade());
        if qp.is_some_and(|qp| !qp.stop(evidence, self.ring.id())) {
            self.unstopped.insert(handle);
            self.shared.commands.set(flag::UNSTOPPED, true);
        }
    }

    /// Asks again where the kernel has refused. Returns whether any QP has stopped now.
    pub(super) fn retry_stops(&mut self) -> bool {
        if !self.shared.commands.has(flag::UNSTOPPED) {
            return false;
        }
        let unstopped = std::mem::take(&mut self.unstopped);
        unstopped.iter().for_each(|&handle| self.stop(handle, Evidence::Failure));
        self.shared.commands.set(flag::UNSTOPPED, !self.unstopped.is_empty());
        self.unstopped.len() < unstopped.len()
    }

    /// Whether the CQ has overflowed. If so, its QPs are stopped, and the next polls flush them.
    ///
    /// An overflow leaves no CQE, and its async event is the program's to read. But it leaves the
    /// ring full, and a QP in ERR with no terminal CQE.
    pub fn has_overflowed(&mut self) -> bool {
        let is_known = self.shared.commands.has(flag::OVERFLOWED);
        if !is_known && !self.ring.may_have_overflowed() {
            return false;
        }
        let handles: BTreeSet<_> = self.queues.handles().collect();
        let mut qps = handles.iter().filter_map(|&handle| self.queues.qp(handle)?.upgrade());
        if !(is_known || qps.any(|qp| qp.has_failed_silently()) && self.ring.may_have_overflowed())
        {
            return false;
        }
        self.shared.commands.set(flag::OVERFLOWED, true);
        handles.iter().for_each(|&handle| self.stop(handle, Evidence::Failure));
        true
    }

    /// Queues a flush of what a QP has outstanding now. Its true completions are in the ring by
    /// now, and come first. Later CQEs come after, so that a busy CQ cannot hold the flush up.
    fn plan_flush(&mut self, qp: &Stopped<QpHandle>) {
        let handle = qp.handle();
        self.save_cqes();
        let sends_end = self.queues.sends(handle).map_or(0, |queue| queue.requests.shadow.end());
        let receives = self.queues.receives(handle).and_then(|queue| queue.own());
        let receives_end = receives.map_or(0, |queue| queue.shadow.end());
        self.backlog.push(Item::Flush { handle, sends_end, receives_end });
    }

    /// Flushes a stopped QP's oldest request before these positions, sends first.
    pub(super) fn flush_one(
        &mut self,
        handle: QpHandle,
        sends_end: u32,
        receives_end: u32,
    ) -> Option<WorkCompletion<T>> {
        let is_before = |position: u32, end: u32| end.wrapping_sub(position).cast_signed() > 0;
        if let Some(queue) = self.queues.sends(handle) {
            queue.state = State::Flushing;
            if is_before(queue.requests.shadow.position(), sends_end) {
                return queue.pop().map(WorkCompletion::flushed);
            }
        }
        let queue = self.queues.receives(handle)?;
        let position = queue.own()?.shadow.position();
        queue.state = State::Flushing;
        is_before(position, receives_end).then(|| queue.pop().map(WorkCompletion::flushed))?
    }

    /// The numbers of the QPs whose last completions have been given out since the last call.
    pub fn take_failed(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.failed)
    }

    /// Forgets the past of a QP that the kernel has reset or destroyed, and returns its outstanding
    /// requests as flushed.
    pub fn purge(&mut self, qp: &Stopped<QpHandle>) -> Vec<WorkCompletion<T>> {
        self.run_commands();
        let outstanding = self.forget(qp);
        self.note_backlog();
        outstanding
    }

    /// [Purges](Self::purge) a QP that the kernel has destroyed, and takes it off the CQ.
    pub fn detach(&mut self, qp: &Stopped<QpHandle>) -> Vec<WorkCompletion<T>> {
        let outstanding = self.purge(qp);
        self.queues.detach(qp.handle());
        outstanding
    }

    fn forget(&mut self, qp: &Stopped<QpHandle>) -> Vec<WorkCompletion<T>> {
        let (handle, mut outstanding) = (qp.handle(), Vec::new());
        let mut items = self.backlog.remove(handle);
        // Left in the ring, the QP's CQEs would take room that the program counts as free.
        self.take_cqes(|backlog, cqe| match cqe.qp_handle() == handle.0 {
            true => items.push(Item::Cqe(cqe)),
            false => backlog.push(Item::Cqe(cqe)),
        });
        self.unstopped.remove(&handle);
        if let Some(queue) = self.queues.sends(handle) {
            outstanding.extend(from_fn(|| queue.pop()));
            queue.requests.rewind();
            queue.state = State::Running;
        }
        if let Some(queue) = self.queues.receives(handle) {
            outstanding.extend(from_fn(|| queue.pop()));
            queue.state = State::Running;
            match queue.own() {
                Some(own) => own.rewind(),
                None => outstanding.extend(items.iter().filter_map(|item| match item {
                    Item::Cqe(cqe) if cqe.is_receive() => queue.retire(cqe, true),
                    _ => None,
                })),
            }
        }
        outstanding.into_iter().map(WorkCompletion::flushed).collect()
    }

    /// Drops the completions that are waiting.
    pub fn discard(&mut self) {
        self.run_commands();
        self.save_cqes();
        while !self.backlog.is_empty() && !matches!(self.poll_slow(true), Ok(None)) {}
        self.note_backlog();
    }

    /// Empties the ring into the backlog, so that a CQE that is no completion cannot overflow it.
    pub fn empty_ring(&mut self) {
        self.save_cqes();
        self.note_backlog();
        self.ring.release();
    }
}
