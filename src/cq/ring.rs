//! The ring of CQEs, and its doorbell.
#![expect(unsafe_code, reason = "reads rings")]

use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::hardware::{Cqe, DOORBELL_EPOCH, DoorbellType, doorbell_toggle};
use crate::queue::barrier;
use crate::queue::doorbell::Doorbell;
use crate::queue::size::CqSize;

/// A place in a ring: a CQE's address, with the phase that makes it new in the low bit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(pub usize);

impl Place {
    /// Whether the device has written the CQE.
    ///
    /// # Safety
    /// The ring must still be mapped.
    #[inline(always)]
    pub unsafe fn is_filled(self) -> bool {
        let cqe = std::ptr::with_exposed_provenance_mut(self.0 & !1);
        // SAFETY: passed on to the caller.
        unsafe { (trailer(cqe) ^ self.0 as u64) & Cqe::PHASE == 0 }
    }
}

#[inline(always)]
unsafe fn trailer(cqe: *mut Cqe) -> u64 {
    // SAFETY: the caller keeps the ring mapped, and the device writes this word whole.
    unsafe { AtomicU64::from_ptr(&raw mut (*cqe).trailer).load(Ordering::Relaxed) }
}

/// A step over the oldest CQE, which needs neither a new lap nor a doorbell.
pub struct Step<'a> {
    head: &'a mut *mut Cqe,
    next: *mut Cqe,
}

impl Step<'_> {
    #[inline(always)]
    pub fn take(self) {
        *self.head = self.next;
    }
}

pub struct CqRing {
    head: *mut Cqe,
    /// Where the head next needs attention: for the ring's end, or for a doorbell.
    stop: *mut Cqe,
    phase: u64,
    start: *mut Cqe,
    size: CqSize,
    /// How many CQEs will have been read since the last doorbell when the head reaches `stop`.
    unreleased_at_stop: u32,
    epoch: u64,
    cq_id: u32,
    doorbell: Doorbell,
}

// SAFETY: whoever made it keeps the ring mapped, and only this handle consumes from it.
unsafe impl Send for CqRing {}

impl CqRing {
    /// # Safety
    /// The ring must have `size.entries` entries, outlive this, and have no other consumer.
    pub unsafe fn new(start: *mut Cqe, size: CqSize, cq_id: u32, doorbell: Doorbell) -> Self {
        let mut ring = Self {
            head: start,
            stop: start,
            phase: Cqe::PHASE,
            start,
            size,
            unreleased_at_stop: 0,
            epoch: 0,
            cq_id,
            doorbell,
        };
        ring.plan_stop(0);
        ring
    }

    pub fn size(&self) -> CqSize {
        self.size
    }

    #[inline(always)]
    pub fn place(&self) -> Place {
        Place(self.head.expose_provenance() | self.phase as usize)
    }

    fn index(&self) -> u32 {
        ((self.head.addr() - self.start.addr()) / size_of::<Cqe>()) as u32
    }

    #[inline(always)]
    unsafe fn read(cqe: *mut Cqe, phase: u64) -> Option<Cqe> {
        // SAFETY: the caller keeps to the ring. Once the phase shows, the device leaves the CQE be.
        unsafe {
            let trailer = trailer(cqe);
            ((trailer ^ phase) & Cqe::PHASE == 0).then(|| {
                barrier::phase_before_body();
                Cqe { body: (*cqe).body, trailer }
            })
        }
    }

    /// The oldest CQE, which stays in the ring.
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        // SAFETY: the head is inside the ring.
        unsafe { Self::read(self.head, self.phase) }
    }

    /// The oldest CQE, unless stepping over it needs a call.
    #[inline(always)]
    pub fn peek_routinely(&mut self) -> Option<(Cqe, Step<'_>)> {
        let next = self.head.wrapping_add(1);
        let cqe = self.peek().filter(|_| next != self.stop)?;
        Some((cqe, Step { head: &mut self.head, next }))
    }

    /// Steps over the CQE that [`peek`](Self::peek) gave.
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
        if self.head == self.stop {
            self.reach_stop();
        }
    }

    #[cold]
    #[inline(never)]
    fn reach_stop(&mut self) {
        if self.index() == self.size.entries {
            self.head = self.start;
            self.phase ^= Cqe::PHASE;
            self.epoch ^= DOORBELL_EPOCH;
        }
        let unreleased = self.unreleased_at_stop % self.size.release_every;
        if unreleased == 0 {
            self.tell(DoorbellType::Completion, 0);
        }
        self.plan_stop(unreleased);
    }

    fn plan_stop(&mut self, unreleased: u32) {
        let distance = (self.size.release_every - unreleased).min(self.size.entries - self.index());
        self.stop = self.head.wrapping_add(distance as usize);
        self.unreleased_at_stop = unreleased + distance;
    }

    /// Rings a doorbell that carries the consumer index.
    pub fn tell(&mut self, kind: DoorbellType, toggle: u32) {
        let index = self.index();
        barrier::cqes_before_release();
        self.doorbell
            .ring(kind.key(self.cq_id) | doorbell_toggle(toggle) | self.epoch | u64::from(index));
    }

    /// Moves to a new ring at the cut-off CQE, and acknowledges that.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn switch(&mut self, start: *mut Cqe, size: CqSize, toggle: u32) {
        // The NIC's check on doorbell order knows nothing of resizes: a lower index is a new lap.
        if self.index() > 0 {
            self.epoch ^= DOORBELL_EPOCH;
        }
        (self.start, self.head, self.phase, self.size) = (start, start, Cqe::PHASE, size);
        self.plan_stop(0);
        self.tell(DoorbellType::CutOffAck, toggle);
    }
}
