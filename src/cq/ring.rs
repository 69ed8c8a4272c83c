//! The ring of CQEs, and its doorbell.
#![expect(unsafe_code, reason = "reads rings")]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};

use crate::abi::hardware::{Cqe, DOORBELL_EPOCH, DoorbellType, doorbell_toggle};
use crate::queue::barrier;
use crate::queue::doorbell::Doorbell;
use crate::queue::size::CqSize;

/// A CQE's address, with the phase that makes it new in the low bit.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Position(usize);

impl Position {
    #[inline(always)]
    fn next(self) -> Self {
        Self(self.0 + size_of::<Cqe>())
    }

    /// The CQE, if the device has written it.
    ///
    /// # Safety
    /// The ring must be mapped.
    #[inline(always)]
    unsafe fn read(self) -> Option<Cqe> {
        let cqe = std::ptr::with_exposed_provenance_mut::<Cqe>(self.0 & !1);
        // SAFETY: the device writes the trailer whole. Once the phase shows, it leaves the CQE be.
        unsafe {
            let trailer = AtomicU64::from_ptr(&raw mut (*cqe).trailer).load(Relaxed);
            ((trailer ^ self.0 as u64) & Cqe::PHASE == 0).then(|| {
                barrier::phase_before_body();
                Cqe { body: (*cqe).body, trailer }
            })
        }
    }
}

/// Where a CQ's next CQE will appear. Any thread may peek there, with no lock.
pub struct Head {
    position: AtomicUsize,
    /// How many completions the CQ holds.
    pub depth: AtomicU32,
}

impl Head {
    /// Whether there is no CQE, at a moment when `also` was true as well.
    ///
    /// # Safety
    /// Every ring that the CQ has had must be mapped.
    #[inline(always)]
    pub(super) unsafe fn is_empty(&self, also: impl FnOnce() -> bool) -> bool {
        let position = self.position.load(Acquire);
        // SAFETY: passed on to the caller.
        unsafe { Position(position).read() }.is_none() && {
            // If the head has moved meanwhile, the entry may be of another lap or of a ring left.
            fence(Acquire);
            also() && self.position.load(Relaxed) == position
        }
    }
}

/// Walks over the CQEs that need neither a new lap nor a doorbell. Dropping it moves the head.
pub struct Cursor<'a> {
    ring: &'a CqRing,
    position: Position,
}

impl Cursor<'_> {
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        // SAFETY: the position is inside the ring, since it never passes `next_stop`.
        (self.position != self.ring.next_stop).then(|| unsafe { self.position.read() })?
    }

    /// Steps over the CQE that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.position = self.position.next();
    }
}

impl Drop for Cursor<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.head.position.store(self.position.0, Release);
    }
}

/// The consumer's end of a CQ. Its counts are of the CQEs of the present ring, over all laps.
pub struct CqRing {
    head: Arc<Head>,
    /// The next CQE that ends a lap or is due a doorbell.
    next_stop: Position,
    start: usize,
    size: CqSize,
    /// The count at index 0 of this lap.
    lap_start: u64,
    /// The count that the last doorbell gave.
    released: u64,
    /// The count at which the device last had no more room.
    full_at: Option<u64>,
    epoch: u64,
    doorbells_rung: u32,
    cq_id: u32,
    doorbell: Doorbell,
}

impl CqRing {
    /// # Safety
    /// The ring must have `size.entries` zeroed entries, outlive this, and have no other consumer.
    pub unsafe fn new(start: *mut Cqe, size: CqSize, cq_id: u32, doorbell: Doorbell) -> Self {
        let mut ring = Self {
            head: Arc::new(Head { position: 0.into(), depth: size.depth.into() }),
            next_stop: Position(0),
            start: start.expose_provenance(),
            size,
            lap_start: 0,
            released: 0,
            full_at: None,
            epoch: 0,
            doorbells_rung: 0,
            cq_id,
            doorbell,
        };
        ring.move_to(0);
        ring
    }

    pub fn id(&self) -> u32 {
        self.cq_id
    }

    pub fn size(&self) -> CqSize {
        self.size
    }

    pub fn head(&self) -> &Arc<Head> {
        &self.head
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// Where the CQE is that has `count` others before it.
    fn position(&self, count: u64) -> Position {
        let (lap, index) =
            (count / u64::from(self.size.entries), count % u64::from(self.size.entries));
        Position(self.start + index as usize * size_of::<Cqe>() + (!lap & Cqe::PHASE) as usize)
    }

    fn index(&self) -> u64 {
        ((self.head.position.load(Relaxed) - self.start) / size_of::<Cqe>()) as u64
    }

    fn consumed(&self) -> u64 {
        self.lap_start + self.index()
    }

    fn move_to(&mut self, count: u64) {
        let (entries, period) = (u64::from(self.size.entries), self.size.release_every.into());
        self.lap_start = count - count % entries;
        let stop = (count + 1).next_multiple_of(period).min(self.lap_start + entries);
        self.next_stop = self.position(stop - 1);
        self.head.position.store(self.position(count).0, Release);
    }

    #[inline(always)]
    pub fn cursor(&mut self) -> Cursor<'_> {
        Cursor { position: Position(self.head.position.load(Relaxed)), ring: self }
    }

    /// The oldest CQE, which stays in the ring.
    pub fn peek(&self) -> Option<Cqe> {
        // SAFETY: the head is inside the ring.
        unsafe { Position(self.head.position.load(Relaxed)).read() }
    }

    /// Steps over the CQE that [`peek`](Self::peek) gave.
    pub fn advance(&mut self) {
        if self.head.position.load(Relaxed) != self.next_stop.0 {
            return self.cursor().advance();
        }
        let count = self.consumed() + 1;
        self.move_to(count);
        if count == self.lap_start {
            self.epoch ^= DOORBELL_EPOCH;
        }
        if count.is_multiple_of(self.size.release_every.into()) {
            self.ring(DoorbellType::Completion, 0);
        }
    }

    /// Lets the device reuse the entries that have been read.
    pub fn release(&mut self) {
        if self.released != self.consumed() {
            self.ring(DoorbellType::Completion, 0);
        }
    }

    /// Rings a doorbell that carries the consumer index.
    pub fn ring(&mut self, kind: DoorbellType, toggle: u32) {
        let value = kind.key(self.cq_id) | doorbell_toggle(toggle) | self.epoch | self.index();
        self.doorbells_rung = self.doorbells_rung.wrapping_add(1);
        barrier::cqes_before_release();
        self.doorbell.ring(value, self.doorbells_rung);
        // One entry always stays empty.
        let (limit, consumed) = (self.released + u64::from(self.size.entries) - 1, self.consumed());
        // SAFETY: the position is inside the ring.
        if consumed >= limit || unsafe { self.position(limit - 1).read() }.is_some() {
            self.full_at = Some(limit);
        }
        self.released = consumed;
    }

    /// Whether the device has filled the ring, and has written nothing since.
    pub fn may_have_overflowed(&self) -> bool {
        self.full_at == Some(self.consumed()) && self.peek().is_none()
    }

    /// Moves to a new ring at the cut-off CQE, and acknowledges that.
    ///
    /// # Safety
    /// As for [`new`](Self::new), but the device may have begun to write.
    pub unsafe fn switch(&mut self, start: *mut Cqe, size: CqSize, toggle: u32) {
        // The NIC's check on doorbell order knows nothing of resizes: a lower index is a new lap.
        if self.index() > 0 {
            self.epoch ^= DOORBELL_EPOCH;
        }
        (self.start, self.size) = (start.expose_provenance(), size);
        (self.released, self.full_at) = (0, None);
        self.move_to(0);
        self.head.depth.store(size.depth, Relaxed);
        self.ring(DoorbellType::CutOffAck, toggle);
    }
}
