//! QPs that come and go: attaching, flushing, and purging on reset and destroy.
//!
//! A request is flushed only when the device has provably stopped with its QP, which a terminal
//! CQE or the kernel shows, and the CQEs in the ring by then have been polled.

use std::sync::Weak;

use super::Poller;
use crate::cq::link::{Handle, Receives};
use crate::cq::mailbox::{Mail, attention};
use crate::cq::retired::Retired;
use crate::queue::owner::{Evidence, Owner};
use crate::queue::shadow::Held;

impl<T: Held> Poller<T> {
    /// Returns whether there was any.
    pub(super) fn read_mail(&mut self) -> bool {
        let mail = self.mailbox.collect();
        let any = !mail.is_empty();
        for letter in mail {
            match letter {
                Mail::AttachSends(link) => self.sends.insert(link.handle.send_seat(), link),
                Mail::AttachReceives(link) => self.receives.insert(link.handle.recv_seat(), link),
                Mail::Stopped(handle) => self.note_stopped(handle),
                Mail::Detach(handle) => self.detach_known(handle),
            }
        }
        any
    }

    /// Forgets a QP that the kernel has destroyed, and frees what it held.
    pub fn detach(&mut self, handle: Handle) {
        self.read_mail();
        self.detach_known(handle);
    }

    fn detach_known(&mut self, handle: Handle) {
        if self.owner(handle).is_some() {
            drop(self.purge_known(handle));
            self.sends.remove(handle.send_seat(), handle);
            self.receives.remove(handle.recv_seat(), handle);
        }
    }

    pub(super) fn owner(&mut self, handle: Handle) -> Option<Weak<dyn Owner>> {
        let sender = self.sends.find(handle.send_seat(), handle).map(|link| &link.owner);
        sender.or_else(|| Some(&self.receives.find(handle.recv_seat(), handle)?.owner)).cloned()
    }

    /// Has a QP stopped. The answer comes by mail, to both its CQs.
    pub(super) fn stop(&mut self, handle: Handle, evidence: Evidence) {
        let owner = self.owner(handle).and_then(|owner| owner.upgrade());
        if owner.is_some_and(|owner| !owner.stop(evidence)) && !self.unstopped.contains(&handle) {
            self.unstopped.push(handle);
            self.mailbox.set(attention::FAILED, true);
        }
    }

    /// Asks again where the kernel has refused. Returns whether any QP has stopped now.
    pub(super) fn retry_stops(&mut self) -> bool {
        let unstopped = std::mem::take(&mut self.unstopped);
        unstopped.iter().for_each(|&handle| self.stop(handle, Evidence::Failure));
        self.unstopped.len() < unstopped.len()
    }

    /// Any true completions of the QP are in the ring by now, and come first.
    fn note_stopped(&mut self, handle: Handle) {
        let sends = self.sends.find(handle.send_seat(), handle);
        self.overdue += sends.map_or(0, |link| u64::from(link.queue.outstanding()));
        if let Some(Receives::Own(queue)) =
            self.receives.find(handle.recv_seat(), handle).map(|link| &mut link.queue)
        {
            self.overdue += u64::from(queue.outstanding());
        }
        self.stopped.push(handle);
        self.mailbox.set(attention::FAILED, true);
        self.carry_waiting();
    }

    /// What was outstanding at a stop goes before the ring, so that a busy CQ cannot hold it up.
    /// Later posts go after the ring, so that they cannot hold that up.
    pub(super) fn flush_overdue(&mut self) -> Option<Retired<T>> {
        let left = self.overdue.checked_sub(1)?;
        let flushed = self.flush_one();
        self.overdue = if flushed.is_some() { left } else { 0 };
        self.note_backlog();
        flushed
    }

    /// Flushes the oldest request of a stopped QP. An SRQ's receives are not the QP's to flush.
    pub(super) fn flush_one(&mut self) -> Option<Retired<T>> {
        let Self { stopped, sends, receives, .. } = self;
        let mut oldest_of = |handle: Handle| {
            let send = sends.find(handle.send_seat(), handle).and_then(|link| {
                link.flushing = true;
                link.queue.retire_oldest(link.qp_number)
            });
            send.or_else(|| {
                let link = receives.find(handle.recv_seat(), handle)?;
                let Receives::Own(queue) = &mut link.queue else {
                    return None;
                };
                link.flushing = true;
                queue.retire_oldest(link.qp_number)
            })
        };
        let (at, retired) =
            stopped.iter().enumerate().rev().find_map(|(at, qp)| Some((at, oldest_of(*qp)?)))?;
        // The next call starts with this QP, and not with the empty ones that were passed over.
        stopped.rotate_left(at + 1);
        Some(retired.flushed())
    }

    /// Forgets a QP's past, once the kernel has reset or destroyed it, at a cost that goes by the
    /// CQEs waiting. Returns its outstanding requests as flushed.
    pub fn purge(&mut self, handle: Handle) -> Vec<Retired<T>> {
        self.read_mail();
        self.purge_known(handle)
    }

    fn purge_known(&mut self, handle: Handle) -> Vec<Retired<T>> {
        // Left in the ring, the QP's CQEs would take room that the program counts as free.
        self.carry_waiting();
        let mut outstanding = Vec::new();
        if let Some(link) = self.sends.find(handle.send_seat(), handle) {
            link.queue.drain(link.qp_number, &mut outstanding);
            (link.flushing, link.failed) = (false, false);
        }
        let mut shared = None;
        if let Some(link) = self.receives.find(handle.recv_seat(), handle) {
            link.flushing = false;
            match &mut link.queue {
                Receives::Own(queue) => queue.drain(link.qp_number, &mut outstanding),
                Receives::Shared(_) => shared = Some(link),
            }
        }
        self.carried.retain(|cqe| {
            let ours = cqe.handle() == handle.0;
            if let Some(link) = shared.as_mut().filter(|_| ours && cqe.is_receive()) {
                outstanding.extend(link.queue.retire(cqe, link.qp_number).map(Retired::flushed));
            }
            !ours
        });
        self.note_backlog();
        self.unstopped.retain(|other| *other != handle);
        self.stopped.retain(|other| *other != handle);
        self.mailbox
            .set(attention::FAILED, !(self.unstopped.is_empty() && self.stopped.is_empty()));
        outstanding
    }
}
