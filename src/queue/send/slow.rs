//! A send queue's slow path: opening, the ring's end, push, forced signals, roll-back and reset.

use super::{Begun, STALL_PERIOD, SendRing};
use crate::abi::hardware::{
    DOORBELL_EPOCH, MAX_WQE_SLOTS, SLOT_BYTES, STATIC_SLOTS, SendWqe, Slot, wqe_flag,
};
use crate::error::{Error, Refused, Result};
use crate::queue::barrier;
use crate::queue::shadow::Held;
use crate::wqe::header::{Header, SendWr};
use crate::wqe::payload::{Fault, Payload};

const VERB: &str = "post_send";

impl<T: Held> SendRing<T> {
    /// Stages a request in any state of the queue.
    #[cold]
    #[inline(never)]
    #[expect(clippy::too_many_arguments, reason = "the header comes in registers")]
    pub(super) unsafe fn stage_slow(
        &mut self,
        wr_id: u64,
        a: u64,
        b: u64,
        c: u64,
        d: u64,
        payload: impl Payload,
        held: T,
    ) -> Result<(), Refused<T>> {
        let header = Header([a, b, c, d]);
        let Err(error) = self.begin_slow(SendWr { wr_id, header }) else {
            // SAFETY: it has just been begun.
            return unsafe { self.finish_slow(payload, held) };
        };
        let (wants_push, mut aside) = (self.wants_push, [Slot::default(); MAX_WQE_SLOTS]);
        let (wqe, wqe_type) = (aside.as_mut_ptr().cast(), header.wqe_type());
        // SAFETY: any WQE fits the array.
        let checked = unsafe { self.write_payload(wqe, wqe_type, payload) };
        self.wants_push = wants_push;
        // A request that is wrong must say so, or the program would wait for room in vain.
        Err(match (error, checked) {
            (Error::QueueFull { .. }, Err(fault)) => refusal((fault, held)),
            (error, _) => Refused::new(error, held),
        })
    }

    /// [Begins](Self::begin) a request in any state of the queue.
    pub fn begin_slow(&mut self, wr: SendWr) -> Result<()> {
        self.take_credit()?;
        let mut aside = wr.header;
        // SAFETY: there is credit, so the record and the slots are free.
        unsafe {
            self.begin_at((&raw mut aside).cast(), wr);
            self.write_header(self.cursor.index, aside);
        }
        Ok(())
    }

    /// [Finishes](Self::finish) the request that has been begun. It is built aside, as it may wrap.
    ///
    /// # Safety
    /// There must be one, and the payload be as for [`stage`](Self::stage).
    #[cold]
    #[inline(never)]
    pub unsafe fn finish_slow(&mut self, payload: impl Payload, held: T) -> Result<(), Refused<T>> {
        let (mut aside, index) = ([Slot::default(); MAX_WQE_SLOTS], self.cursor.index);
        let (wqe, entry) = (aside.as_mut_ptr().cast::<SendWqe>(), self.shadow.vacant());
        // SAFETY: the request has credit, so its slots in the ring are free. Any WQE fits the array.
        unsafe {
            wqe.write(self.read_header(index).fields());
            let begun = Begun { wqe, entry, wqe_type: (*wqe).wqe_type };
            self.finish(begun, payload, held).map_err(refusal)?;
            let slots = usize::from((*wqe).wqe_size);
            for (count, &slot) in aside[..slots].iter().enumerate() {
                self.slot(index, count).write(slot);
            }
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

    fn read_header(&self, index: u32) -> Header {
        // SAFETY: the slots are inside the ring, which the device only reads.
        let [[a, b], [c, d]] = [0, 1].map(|count| unsafe { self.slot(index, count).read() });
        Header([a, b, c, d])
    }

    /// # Safety
    /// The device must not have been told of the WQE at `index`.
    unsafe fn write_header(&mut self, index: u32, Header([a, b, c, d]): Header) {
        // SAFETY: the slots are inside the ring.
        unsafe {
            self.slot(index, 0).write([a, b]);
            self.slot(index, 1).write([c, d]);
        }
    }

    /// Changes the header of the request that has been begun.
    ///
    /// # Safety
    /// There must be one that is not finished.
    pub unsafe fn amend_begun(&mut self, change: impl FnOnce(Header) -> Header) {
        let index = self.cursor.index;
        // SAFETY: passed on to the caller.
        unsafe { self.write_header(index, change(self.read_header(index))) };
    }

    /// Changes the header of the request that was staged last, if that is not yet committed.
    pub fn amend_last(&mut self, change: impl FnOnce(Header) -> Header) {
        if self.has_staged() {
            let index = self.shadow.record(self.position().wrapping_sub(1)).start.into();
            // SAFETY: it is not committed.
            unsafe { self.write_header(index, change(self.read_header(index))) };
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

fn refusal<T>((fault, held): (Fault, T)) -> Refused<T> {
    Refused::new(fault.into_error(VERB, 0), held)
}
