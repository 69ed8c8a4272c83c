//! A send queue's slow path: opening, the ring's end, push, forced signals, roll-back and reset.

use super::{STALL_PERIOD, SendRing};
use crate::abi::hardware::{
    DOORBELL_EPOCH, MAX_WQE_SLOTS, SLOT_BYTES, STATIC_SLOTS, SendWqe, Slot, wqe_flag,
};
use crate::error::{Error, Refused, Result};
use crate::queue::barrier;
use crate::queue::shadow::Held;
use crate::wqe::header::{Header, SendWr};
use crate::wqe::payload::Payload;

const VERB: &str = "post_send";

impl<T: Held> SendRing<T> {
    /// Stages a request in any state of the queue. Its WQE is built aside, as it may wrap.
    #[cold]
    #[inline(never)]
    #[expect(clippy::too_many_arguments, reason = "the header comes in registers")]
    pub(super) unsafe fn stage_slow<P: Payload>(
        &mut self,
        wr_id: u64,
        a: u64,
        b: u64,
        c: u64,
        d: u64,
        payload: P,
        held: T,
    ) -> Result<(), Refused<T>> {
        let wr = SendWr { wr_id, header: Header([a, b, c, d]) };
        let (credit, mut aside) = (self.take_credit(), [Slot::default(); MAX_WQE_SLOTS]);
        // SAFETY: any WQE fits the array.
        let built =
            match (credit, unsafe { self.build_wqe(aside.as_mut_ptr(), || Ok(wr), payload) }) {
                (Ok(()), Ok(built)) => built,
                // A request that is wrong must say so, or the program would wait for room in vain.
                (Ok(()) | Err(Error::QueueFull { .. }), Err(fault)) => {
                    return Err(Refused::new(fault.into_error(VERB, 0), held));
                }
                (Err(error), _) => return Err(Refused::new(error, held)),
            };
        // SAFETY: there is credit, so the WQE's slots in the ring are free.
        unsafe {
            for (count, &slot) in aside[..built.slots as usize].iter().enumerate() {
                self.slot(self.cursor.index, count).write(slot);
            }
            self.advance::<P>(built, held);
        }
        if self.cursor.index >= self.entries {
            self.cursor.index -= self.entries;
            self.cursor.key_and_epoch ^= DOORBELL_EPOCH;
        }
        Ok(())
    }

    /// Opens the queue if need be, and takes credit up to the next thing that is due.
    fn take_credit(&mut self) -> Result<()> {
        if !self.is_open {
            let settings = self.qp.open_for_sends()?;
            (self.cursor.psn, self.mtu_log2) = (settings.first_psn, settings.mtu.bytes().ilog2());
            (self.max_message, self.is_open) = (settings.max_message.into(), true);
            self.shadow.set_window(if self.stall_due.is_none() { u32::MAX } else { 0 });
        }
        let (position, mut credit) = (self.shadow.position(), self.shadow.room());
        if credit == 0 {
            return Err(Error::QueueFull { verb: VERB, depth: self.shadow.depth() });
        }
        if let Some(due) = &mut self.stall_due {
            if *due == position {
                self.qp.prevent_stall();
                *due = position.wrapping_add(STALL_PERIOD);
            }
            credit = credit.min(due.wrapping_sub(position));
        }
        self.shadow.take_credit(credit);
        Ok(())
    }

    /// How many slots lie before the entry with this index.
    fn slots_before(&self, index: u32) -> usize {
        (index * self.index_bytes / SLOT_BYTES) as usize
    }

    /// The `count`th slot of the WQE at `index`, across the ring's end if need be.
    fn slot(&self, index: u32, count: usize) -> *mut Slot {
        let (slot, slots) = (self.slots_before(index) + count, self.slots_before(self.entries));
        self.ring.wrapping_add(if slot < slots { slot } else { slot - slots })
    }

    /// Changes the header of the request that was staged last, if that is not yet committed.
    pub fn amend_last(&mut self, change: impl FnOnce(Header) -> Header) {
        if self.has_staged() {
            let index = self.shadow.record(self.position().wrapping_sub(1)).start.into();
            let (first, second) = (self.slot(index, 0), self.slot(index, 1));
            // SAFETY: the slots are inside the ring, and the device has not been told of them.
            unsafe {
                let ([a, b], [c, d]) = (*first, *second);
                let Header([a, b, c, d]) = change(Header([a, b, c, d]));
                (*first, *second) = ([a, b], [c, d]);
            }
        }
    }

    /// Finds the last signalled request, and signals the newest if that one is too far back or the
    /// queue is full.
    #[cold]
    #[inline(never)]
    pub(super) fn end_unsignaled_run(&mut self) {
        let end = self.shadow.position();
        let is_signaled =
            |age| self.shadow.record(end.wrapping_sub(age + 1)).flags & wqe_flag::SIGNAL != 0;
        let longest_run = if self.shadow.room() == 0 { 1 } else { self.longest_run };
        let unseen = end.wrapping_sub(self.signaled_until);
        let run = (0..longest_run).find(|&age| age == unseen || is_signaled(age));
        if run.is_none() {
            self.amend_last(|header| header.with(wqe_flag::SIGNAL));
        }
        self.signaled_until = end.wrapping_sub(run.unwrap_or(0));
    }

    /// Commits by whatever the doorbell needs: the QP, a push, pacing or the software adapter.
    #[inline(never)]
    pub(super) fn commit_slow(&mut self) {
        let (doorbell, end) = (self.doorbell_value(), self.shadow.position());
        let wants_push = std::mem::take(&mut self.wants_push) != 0;
        if self.shadow.publish() != 0 && self.qp.take_doorbell(doorbell) {
            return;
        }
        barrier::wqes_before_doorbell();
        // A push announces the WQEs before it too, so a doorbell is needed only for those after.
        if !(wants_push && self.push(self.first_inline, end)) {
            self.doorbell.ring(doorbell, end);
        }
    }

    /// Pushes the small inline WQEs between two positions. Returns whether the last was one.
    fn push(&mut self, mut position: u32, end: u32) -> bool {
        // SAFETY: the device only reads the ring, and nothing writes it while this lasts.
        let ring =
            unsafe { std::slice::from_raw_parts(self.ring, self.slots_before(self.entries)) };
        self.doorbell.store_copy(self.doorbell_value());
        let mut pushed = false;
        while position != end {
            let index = self.shadow.record(position).start.into();
            position = position.wrapping_add(1);
            let next = if position == end {
                self.cursor.index
            } else {
                self.shadow.record(position).start.into()
            };
            let rest = &ring[self.slots_before(index)..];
            // Both are in the first word, and the rest of the header may lie past the ring's end.
            let SendWqe { flags, wqe_size, .. } = Header([rest[0][0], 0, 0, 0]).fields();
            pushed = flags & wqe_flag::INLINE != 0 && u32::from(wqe_size) <= STATIC_SLOTS;
            if let Some(pusher) = self.pusher.as_mut().filter(|_| pushed) {
                let before_end = rest.len().min(wqe_size.into());
                let wqe = [&rest[..before_end], &ring[..usize::from(wqe_size) - before_end]];
                pusher.push(index, wqe, next, position);
            }
        }
        pushed
    }

    /// Takes back what was staged from `position` on, PSNs included. Returns what it held, in order.
    pub fn roll_back(&mut self, position: u32) -> Vec<T> {
        let mut all_held = Vec::new();
        while self.position() != position
            && let Some(held) = self.shadow.pop()
        {
            let record = self.shadow.record(self.position());
            if u32::from(record.start) > self.cursor.index {
                self.cursor.key_and_epoch ^= DOORBELL_EPOCH;
            }
            self.cursor.index = record.start.into();
            self.cursor.psn = self.cursor.psn.wrapping_sub(self.packets(record.byte_len));
            all_held.push(held);
        }
        self.wants_push = 0;
        all_held.reverse();
        all_held
    }

    /// Goes back to the ring's start, once the kernel has reset the QP.
    ///
    /// The epoch and the MSN counter carry on, as they do in the kernel driver.
    pub fn rewind(&mut self) {
        self.shadow.publish();
        (self.cursor.index, self.wants_push, self.signaled_until) = (0, 0, self.shadow.position());
        self.is_open = false;
        self.shadow.set_window(0);
    }
}
