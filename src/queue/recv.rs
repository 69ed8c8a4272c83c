//! The poster's end of a receive queue.
#![expect(unsafe_code, reason = "writes into rings")]

use std::sync::Arc;

use super::barrier;
use super::doorbell::Doorbell;
use super::owner::Owner;
use super::shadow::{Held, Producer, Record};
use super::size::RecvSize;
use crate::abi::hardware::{DOORBELL_EPOCH, Slot, wqe_flag};
use crate::abi::outcome::Opcode;
use crate::error::{Error, Refused, Result};
use crate::wqe::payload::{Fault, Sge, check_sge_count, write_receive};

const VERB: &str = "post_recv";

/// A ring of receive WQEs, each in an entry of the same size. An SRQ has one too.
pub struct EntryRing {
    ring: *mut Slot,
    entry_slots: u32,
    entries: u32,
    sges: u32,
    index: u32,
    key_and_epoch: u64,
    doorbell: Doorbell,
}

// SAFETY: whoever made it keeps the ring mapped, and only this handle writes it.
unsafe impl Send for EntryRing {}

impl EntryRing {
    /// # Safety
    /// The ring must have `size.bytes` zeroed bytes, outlive this, and have no other poster.
    pub unsafe fn new(ring: *mut Slot, size: RecvSize, key: u64, doorbell: Doorbell) -> Self {
        let RecvSize { entry_slots, entries, sges, .. } = size;
        Self { ring, entry_slots, entries, sges, index: 0, key_and_epoch: key, doorbell }
    }

    #[inline(always)]
    pub fn check(&self, list: &[Sge]) -> Result<(), Fault> {
        check_sge_count(list.len(), self.sges)
    }

    /// # Safety
    /// The list must have passed [`check`](Self::check), and the next entry be free.
    #[inline(always)]
    pub unsafe fn write(&mut self, tag: u32, list: &[Sge]) {
        let index = self.index;
        // SAFETY: the index is inside the ring, and a checked list fits an entry.
        unsafe { write_receive(self.ring.add((index * self.entry_slots) as usize), tag, list) };
        self.index = index + 1;
        if self.index == self.entries {
            std::hint::cold_path();
            self.index = 0;
            self.key_and_epoch ^= DOORBELL_EPOCH;
        }
    }

    #[inline(always)]
    pub fn announce(&mut self) {
        let doorbell = self.prepare_doorbell();
        self.doorbell.ring(doorbell);
    }

    /// The same, unless that takes a call. Returns whether it did.
    #[inline(always)]
    pub fn announce_routinely(&mut self) -> bool {
        let doorbell = self.prepare_doorbell();
        self.doorbell.ring_routinely(doorbell)
    }

    #[inline(always)]
    fn prepare_doorbell(&self) -> u64 {
        let doorbell = self.key_and_epoch | u64::from(self.index);
        barrier::wqes_before_doorbell();
        doorbell
    }

    pub fn max_sges(&self) -> u32 {
        self.sges
    }

    pub fn doorbell(&mut self) -> &mut Doorbell {
        &mut self.doorbell
    }
}

pub struct RecvRing<T> {
    ring: EntryRing,
    shadow: Producer<T>,
    owner: Arc<dyn Owner>,
}

impl<T: Held> RecvRing<T> {
    /// # Safety
    /// The owner must keep the ring mapped, and the shadow queue be shallower than the ring.
    pub unsafe fn new(owner: Arc<dyn Owner>, ring: EntryRing, shadow: Producer<T>) -> Self {
        Self { ring, shadow, owner }
    }

    pub fn max_sges(&self) -> u32 {
        self.ring.max_sges()
    }

    /// How many more requests fit.
    pub fn room(&self) -> u32 {
        self.shadow.room()
    }

    /// Writes one receive to the ring. The device learns of it at the next [`commit`](Self::commit).
    ///
    /// # Safety
    /// Memory in the list must be the device's to write until the request retires.
    #[inline(always)]
    pub unsafe fn stage(&mut self, id: u64, list: &[Sge], held: T) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_routinely(id, list, held)
                .or_else(|held| self.stage_carefully(id, list, held))
        }
    }

    /// As [`stage`](Self::stage), but it calls nothing, and leaves all that is unusual to that.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_routinely(&mut self, id: u64, list: &[Sge], held: T) -> Result<(), T> {
        if self.ring.check(list).is_err() || !self.shadow.has_credit() {
            std::hint::cold_path();
            return Err(held);
        }
        // SAFETY: the list is checked, and there is credit.
        unsafe {
            self.shadow.push(
                Record {
                    id,
                    opcode: Opcode::Receive,
                    flags: wqe_flag::SIGNAL,
                    ..Record::default()
                },
                held,
            );
            self.ring.write(self.ring.index, list);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    unsafe fn stage_carefully(&mut self, id: u64, list: &[Sge], held: T) -> Result<(), Refused<T>> {
        let admitted =
            if self.shadow.window() > 0 { Ok(()) } else { self.owner.open_for_receives() };
        if let Err(error) = admitted.and(self.ring.check(list).map_err(|fault| fault.in_verb(VERB)))
        {
            return Err(Refused::new(error, held));
        }
        self.shadow.set_window(u32::MAX);
        let full = Error::QueueFull { verb: VERB, depth: self.shadow.depth() };
        // SAFETY: passed on to the caller.
        unsafe { self.stage_routinely(id, list, held) }.map_err(|held| Refused::new(full, held))
    }

    /// Hands the staged receives to the device, with one doorbell.
    #[inline(always)]
    pub fn commit(&mut self) {
        // The poller must know of a request before its CQE can come.
        self.shadow.publish();
        self.ring.announce();
    }

    /// As [`commit`](Self::commit), but it calls nothing. If it returns false, that must follow.
    #[inline(always)]
    pub fn commit_routinely(&mut self) -> bool {
        self.shadow.publish();
        self.ring.announce_routinely()
    }

    /// Goes back to the ring's start, once the kernel has reset the QP. The epoch carries on.
    pub fn rewind(&mut self) {
        self.shadow.publish();
        self.shadow.set_window(0);
        self.ring.index = 0;
    }
}
