//! The poster's end of a receive queue, a QP's own or a shared one.
//!
//! A post stages one receive or more, and then commits them.
#![expect(unsafe_code, reason = "writes into rings")]

use std::hint::cold_path;
use std::sync::Arc;

use super::barrier;
use super::control::{QpControl, Stopped};
use super::doorbell::Doorbell;
use super::shadow::{Held, Producer};
use super::size::RecvSize;
use crate::abi::hardware::{
    DOORBELL_EPOCH, DoorbellType, HEADER_SLOTS, MAX_SGES, RecvWqe, SLOT_BYTES, Slot,
    doorbell_toggle, wqe_type,
};
use crate::error::{Error, Refused, Result};
use crate::kernel::pages::TogglePage;
use crate::wqe::payload::{Fault, Payload, PayloadLimits, Sge};

/// A ring of receive WQEs, each in an entry of the same size.
#[repr(C)]
pub struct EntryRing {
    index: u32,
    entries: u32,
    entry_bytes: u32,
    limits: PayloadLimits,
    ring: *mut Slot,
    /// The doorbell's value, less the index.
    key_and_epoch: u64,
    doorbell: Doorbell,
}

// SAFETY: whoever made it keeps the ring mapped, and only this handle writes it.
unsafe impl Send for EntryRing {}

impl EntryRing {
    /// # Safety
    /// The ring must have `size.bytes` zeroed bytes, outlive this, and have no other poster.
    pub unsafe fn new(ring: *mut Slot, size: RecvSize, key: u64, doorbell: Doorbell) -> Self {
        let (entries, entry_bytes) = (size.entries, size.entry_slots * SLOT_BYTES);
        let limits = PayloadLimits { sges: size.sges, inline_bytes: 0 };
        Self { index: 0, entries, entry_bytes, limits, ring, key_and_epoch: key, doorbell }
    }

    #[inline(always)]
    fn wqe(&self, index: u32) -> *mut RecvWqe {
        self.ring.wrapping_byte_add((index * self.entry_bytes) as usize).cast()
    }

    /// Writes a receive, all but its tag.
    ///
    /// # Safety
    /// It must be a free entry of this ring, and the list readable.
    #[inline(always)]
    unsafe fn write(&self, wqe: *mut RecvWqe, list: impl Payload) -> Result<(), Fault> {
        // SAFETY: an entry holds what the limits allow.
        unsafe {
            let sges = wqe.cast::<Slot>().add(HEADER_SLOTS as usize);
            let mut count = list.write(sges, &self.limits)?.slots;
            if count == 0 {
                // The NIC needs one SGE, even if it is empty.
                Sge::default().write(sges);
                count = 1;
            }
            // The type and the size in one store. The reserved fields are still zero.
            let slots = HEADER_SLOTS + count as u32;
            wqe.cast::<u32>().write(u32::from(wqe_type::RECEIVE) + (slots << 16));
        }
        Ok(())
    }

    /// Moves past the entry at `index`, which has just been written.
    #[inline(always)]
    fn advance(&mut self, index: u32) {
        self.index = index + 1;
        if index + 1 == self.entries {
            cold_path();
            self.index = 0;
            self.key_and_epoch ^= DOORBELL_EPOCH;
        }
    }

    /// Why a receive was refused. A list that is wrong comes first, or the program would wait for
    /// room in vain.
    ///
    /// # Safety
    /// The list must be readable.
    unsafe fn explain(&self, verb: &'static str, depth: u32, list: impl Payload) -> Error {
        // SAFETY: any list that the limits allow fits the array.
        let written = unsafe { list.write([Slot::default(); MAX_SGES].as_mut_ptr(), &self.limits) };
        written.err().unwrap_or(Fault::NoRoom).into_error(verb, depth)
    }

    #[inline(always)]
    fn doorbell_value(&self) -> u64 {
        self.key_and_epoch | u64::from(self.index)
    }
}

/// What a QP's receive queue and an SRQ have in common.
pub trait PostRecv<T> {
    /// Stages a receive, unless the queue is full or not yet open. It calls nothing.
    ///
    /// # Safety
    /// The list must be readable, and its memory the device's to write until the receive completes.
    unsafe fn stage_fast(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)>;

    /// Stages a receive in any state of the queue, or says why not.
    ///
    /// # Safety
    /// As for [`stage_fast`](Self::stage_fast).
    unsafe fn stage_slow(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), Refused<T>>;

    /// Whether there are receives that no commit has been tried for.
    fn has_staged(&self) -> bool;

    /// Commits by a plain doorbell store. If it returns false, [`commit`](Self::commit) must follow.
    fn commit_fast(&mut self) -> bool;

    /// Commits by whatever the doorbell needs.
    fn commit_slow(&mut self);

    /// Writes one receive to the ring. The device learns of it at the next [`commit`](Self::commit).
    ///
    /// # Safety
    /// As for [`stage_fast`](Self::stage_fast).
    #[inline(always)]
    unsafe fn stage(&mut self, wr_id: u64, list: impl Payload, held: T) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_fast(wr_id, list, held)
                .or_else(|(_, held)| self.stage_slow(wr_id, list, held))
        }
    }

    /// Hands the staged receives to the device, with one doorbell.
    #[inline(always)]
    fn commit(&mut self) {
        if !self.commit_fast() {
            self.commit_slow();
        }
    }
}

/// A QP's own receive queue. A receive's tag is its index in the ring.
#[repr(C)]
pub struct RecvRing<T> {
    shadow: Producer<u64, T>,
    ring: EntryRing,
    qp: Arc<dyn QpControl>,
}

// SAFETY: a shared reference reaches only the positions.
unsafe impl<T: Send> Sync for RecvRing<T> {}

impl<T: Held> RecvRing<T> {
    /// # Safety
    /// The QP must keep the ring mapped, and the shadow queue be shallower than the ring.
    pub unsafe fn new(qp: Arc<dyn QpControl>, ring: EntryRing, shadow: Producer<u64, T>) -> Self {
        // SAFETY: each entry is inside the ring. The device only reads it, so its tag stays.
        (0..ring.entries).for_each(|index| unsafe { (*ring.wqe(index)).tag = index });
        Self { ring, shadow, qp }
    }

    /// How many more receives fit.
    pub fn room(&self) -> u32 {
        self.shadow.room()
    }

    /// Goes back to the ring's start, once the kernel has reset the QP. The epoch carries on.
    pub fn rewind(&mut self) {
        self.shadow.publish();
        self.shadow.set_window(0);
        self.ring.index = 0;
    }
}

impl<T: Held> PostRecv<T> for RecvRing<T> {
    #[inline(always)]
    unsafe fn stage_fast(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)> {
        if !self.shadow.has_credit() {
            return Err((Fault::NoRoom, held));
        }
        // SAFETY: there is credit, so the entries of the shadow queue and the ring are free.
        unsafe {
            let (vacant, index) = (self.shadow.vacant(), self.ring.index);
            vacant.record().write(wr_id);
            if let Err(fault) = self.ring.write(self.ring.wqe(index), list) {
                return Err((fault, held));
            }
            self.shadow.push(vacant, held);
            self.ring.advance(index);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    unsafe fn stage_slow(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), Refused<T>> {
        if self.shadow.window() == 0 {
            if let Err(error) = self.qp.open_for_receives() {
                return Err(Refused::new(error, held));
            }
            self.shadow.set_window(u32::MAX);
        }
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_fast(wr_id, list, held).map_err(|(_, held)| {
                Refused::new(self.ring.explain("post_recv", self.shadow.depth(), list), held)
            })
        }
    }

    fn has_staged(&self) -> bool {
        self.shadow.position() != self.shadow.published()
    }

    #[inline(always)]
    fn commit_fast(&mut self) -> bool {
        let (doorbell, position) = (self.ring.doorbell_value(), self.shadow.position());
        // The poller must know of a request before its CQE can come.
        let diverted = self.shadow.publish();
        self.ring.doorbell.ring_fast(doorbell, position, diverted)
    }

    #[inline(never)]
    fn commit_slow(&mut self) {
        let (doorbell, diverted) = (self.ring.doorbell_value(), self.shadow.publish());
        barrier::wqes_before_doorbell();
        if diverted == 0 || !self.qp.take_doorbell(doorbell) {
            self.ring.doorbell.ring(doorbell, self.shadow.position());
        }
    }
}

/// Where an SRQ keeps a `wr_id`. Its index is the tag of the WQE and the CQE.
#[derive(Default)]
struct SharedEntry<T> {
    wr_id: u64,
    held: T,
    /// The next tag in the free list, or [`POSTED`].
    next_free: u32,
}

const POSTED: u32 = u32::MAX;

/// A shared receive queue. Its receives complete in any order, so its shadow is a free list.
#[repr(C)]
pub struct SharedRecvRing<T> {
    /// More than the depth, so that the free list is never empty.
    shadow: Box<[SharedEntry<T>]>,
    first_free: u32,
    last_free: u32,
    posted: u32,
    committed: u32,
    /// What `posted` will be when the SRQ is full.
    full_at: u32,
    ring: EntryRing,
    depth: u32,
    srq_id: u32,
    toggle_page: Option<TogglePage>,
}

impl<T: Held> SharedRecvRing<T> {
    pub fn new(ring: EntryRing, depth: u32, srq_id: u32, toggle_page: Option<TogglePage>) -> Self {
        assert!(depth < ring.entries);
        let entry = |next| SharedEntry { next_free: next % ring.entries, ..Default::default() };
        let (shadow, last_free) = ((1..=ring.entries).map(entry).collect(), ring.entries - 1);
        let (first_free, posted, committed, full_at) = (0, 0, 0, depth);
        Self {
            shadow,
            first_free,
            last_free,
            posted,
            committed,
            full_at,
            ring,
            depth,
            srq_id,
            toggle_page,
        }
    }

    /// How many more receives fit.
    pub fn room(&self) -> u32 {
        self.full_at.wrapping_sub(self.posted)
    }

    /// Retires the receive with this tag, if there is one, and returns its `wr_id` and buffer.
    #[inline(always)]
    pub fn retire(&mut self, tag: u32) -> Option<(u64, T)> {
        let entry = self.shadow.get_mut(tag as usize).filter(|entry| entry.next_free == POSTED)?;
        entry.next_free = 0;
        let request = (entry.wr_id, std::mem::take(&mut entry.held));
        // SAFETY: the free list has only tags of the shadow.
        unsafe { self.shadow.get_unchecked_mut(self.last_free as usize).next_free = tag };
        (self.last_free, self.full_at) = (tag, self.full_at.wrapping_add(1));
        Some(request)
    }

    /// Retires every receive of an SRQ that the kernel has destroyed.
    pub fn drain(&mut self, _: Stopped<()>) -> Vec<(u64, T)> {
        (0..self.shadow.len() as u32).filter_map(|tag| self.retire(tag)).collect()
    }

    /// Asks for one event when fewer than `limit` receives are left. 0 asks for none.
    pub fn arm(&mut self, limit: u32) {
        let toggle = doorbell_toggle(self.toggle_page.as_ref().map_or(0, TogglePage::toggle));
        let key = DoorbellType::SharedReceiveArm.key(self.srq_id);
        self.ring.doorbell.ring(key | toggle | u64::from(limit), self.posted);
    }
}

impl<T: Held> PostRecv<T> for SharedRecvRing<T> {
    #[inline(always)]
    unsafe fn stage_fast(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)> {
        let (tag, posted) = (self.first_free, self.posted);
        if posted == self.full_at {
            cold_path();
            return Err((Fault::NoRoom, held));
        }
        // SAFETY: the free list has only tags of the shadow. The device takes the ring's entries in
        // order, each before it frees a tag, so a free tag means a free entry.
        unsafe {
            let entry = self.shadow.get_unchecked_mut(tag as usize);
            let (index, wqe) = (self.ring.index, self.ring.wqe(self.ring.index));
            (entry.wr_id, (*wqe).tag) = (wr_id, tag);
            if let Err(fault) = self.ring.write(wqe, list) {
                return Err((fault, held));
            }
            // A free entry holds nothing, so there is nothing to drop.
            std::mem::forget(std::mem::replace(&mut entry.held, held));
            self.first_free = std::mem::replace(&mut entry.next_free, POSTED);
            self.ring.advance(index);
        }
        self.posted = posted.wrapping_add(1);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    unsafe fn stage_slow(
        &mut self,
        wr_id: u64,
        list: impl Payload,
        held: T,
    ) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_fast(wr_id, list, held).map_err(|(_, held)| {
                Refused::new(self.ring.explain("post_srq_recv", self.depth, list), held)
            })
        }
    }

    fn has_staged(&self) -> bool {
        self.posted != self.committed
    }

    #[inline(always)]
    fn commit_fast(&mut self) -> bool {
        self.committed = self.posted;
        self.ring.doorbell.ring_fast(self.ring.doorbell_value(), self.posted, 0)
    }

    fn commit_slow(&mut self) {
        barrier::wqes_before_doorbell();
        self.ring.doorbell.ring(self.ring.doorbell_value(), self.posted);
    }
}
