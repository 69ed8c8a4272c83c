//! Doorbells: how a queue tells the device where it stands.
#![expect(unsafe_code, reason = "MMIO")]

use std::ptr::null_mut;
use std::sync::Arc;

use super::barrier;
use super::pacing::Pacing;
use crate::abi::hardware::DoorbellType;
use crate::kernel::boundary::DoorbellCallback;
use crate::kernel::pages::Page;

/// A context's doorbell registers.
pub struct DoorbellPage {
    pub page: Page,
    pub pacing: Option<Arc<Pacing>>,
    pub callback: Option<Box<dyn DoorbellCallback>>,
}

impl DoorbellPage {
    /// Lets a software adapter work on this thread, if there is one.
    pub fn idle(&self) {
        self.callback.iter().for_each(|adapter| adapter.idle());
    }
}

/// Where a queue stores each doorbell before it rings it, for the NIC to replay one that it dropped.
pub struct DoorbellCopy {
    pub page: Page,
    /// Of the queue's first 64-bit slot. An SRQ has three slots, and a CQ four.
    pub offset: usize,
    /// Which slots have a CQ's arm and its acknowledgement of a cut-off.
    pub arm_slot: usize,
    pub cut_off_slot: usize,
    /// Bits that are set in the copy alone.
    pub extra_bits: u64,
}

impl DoorbellCopy {
    /// A copy of no doorbell. It lacks the valid bit, and is not 0, which marks a free slot.
    pub const NONE: u64 = 0xff_fffe;

    fn slot(&self, doorbell: u64) -> *mut u64 {
        use DoorbellType::*;
        let slots = [
            (ArmSolicited, self.arm_slot),
            (ArmAll, self.arm_slot),
            (SharedReceiveArm, 2),
            (CutOffAck, self.cut_off_slot),
            (Completion, 3),
        ];
        let slot = slots.iter().find(|(kind, _)| kind.matches(doorbell)).map_or(0, |it| it.1);
        self.page.at(self.offset + slot * size_of::<u64>())
    }
}

/// One queue's use of the doorbell page.
///
/// Each ring has a `serial`, any count that moves on from one to the next. Pacing draws its random
/// number from that and the queue's id, so that queues which keep in step look at different times.
#[derive(Clone)]
pub struct Doorbell {
    register: *mut u64,
    /// Out of 65,536, how many rings take the slow path. One test covers pacing and the callback.
    slow_rings: *const u32,
    queue_id: u32,
    /// The copy of the producer's doorbell, or null.
    producer_copy: *mut u64,
    copy_bits: u64,
    copy: Option<Arc<DoorbellCopy>>,
    page: Arc<DoorbellPage>,
}

// SAFETY: the pointers lead to statics, or into pages that it keeps mapped and that take whole words.
unsafe impl Send for Doorbell {}
// SAFETY: as for `Send`.
unsafe impl Sync for Doorbell {}

/// 16 bits that are evenly spread, whatever steps the serial takes.
#[inline(always)]
fn random(queue_id: u32, serial: u32) -> u32 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    serial.wrapping_add(queue_id).wrapping_mul(GOLDEN_RATIO) >> 16
}

impl Doorbell {
    pub fn new(page: Arc<DoorbellPage>, queue_id: u32) -> Self {
        static NONE: u32 = 0;
        static ALL: u32 = u32::MAX;
        let slow_rings = match (&page.callback, &page.pacing) {
            (Some(_), _) => &raw const ALL,
            (None, Some(pacing)) => pacing.do_pacing(),
            (None, None) => &raw const NONE,
        };
        let (register, producer_copy) = (page.page.at(0), null_mut());
        Self { register, slow_rings, queue_id, producer_copy, copy_bits: 0, copy: None, page }
    }

    /// Keeps copies, if the kernel driver has given a place for them.
    pub fn with_copy(self, copy: Option<DoorbellCopy>) -> Self {
        let Some(copy) = copy else { return self };
        let (producer_copy, copy_bits) = (copy.page.at(copy.offset), copy.extra_bits);
        Self { producer_copy, copy_bits, copy: Some(Arc::new(copy)), ..self }
    }

    /// Rings the register at `offset` in the page, and not the first.
    pub fn at(self, offset: usize) -> Self {
        Self { register: self.page.page.at(offset), ..self }
    }

    pub fn page(&self) -> &Arc<DoorbellPage> {
        &self.page
    }

    /// Rings the doorbell of an SQ, an RQ, an SRQ or a push, unless that needs [`ring`](Self::ring) or
    /// `diverted` is all ones. Returns whether it rang.
    #[inline(always)]
    pub fn ring_fast(&self, value: u64, serial: u32, diverted: u32) -> bool {
        barrier::wqes_before_doorbell();
        // SAFETY: the pages are mapped.
        unsafe {
            if random(self.queue_id, serial) < self.slow_rings.read_volatile() | diverted {
                std::hint::cold_path();
                return false;
            }
            if !self.producer_copy.is_null() {
                self.producer_copy.write_volatile(value | self.copy_bits);
                barrier::copy_before_doorbell();
            }
            self.register.write_volatile(value);
        }
        true
    }

    /// Rings a doorbell of any type. The caller has issued the barrier that the value needs.
    #[inline(never)]
    pub fn ring(&self, value: u64, serial: u32) {
        if let Some(pacing) = &self.page.pacing {
            pacing.wait(random(self.queue_id, serial));
        }
        self.store_copy(value);
        match &self.page.callback {
            Some(callback) => callback.ring(self.register.expose_provenance(), value),
            // SAFETY: the register is mapped.
            None => unsafe { self.register.write_volatile(value) },
        }
    }

    /// Forgets the producer's last doorbell, which must not be replayed after a reset.
    pub fn clear_copy(&self) {
        if !self.producer_copy.is_null() {
            // SAFETY: the page is mapped.
            unsafe { self.producer_copy.write_volatile(DoorbellCopy::NONE) };
        }
    }

    /// Stores a doorbell's copy, if the queue keeps them.
    #[inline]
    pub fn store_copy(&self, value: u64) {
        if let Some(copy) = &self.copy {
            // SAFETY: the slot is aligned, and inside the page.
            unsafe { copy.slot(value).write_volatile(value | copy.extra_bits) };
            barrier::copy_before_doorbell();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pacing_picks_its_share_of_doorbells_for_any_length_of_chain() {
        for chain in [1, 2, 3, 16, 100, 256, 4096] {
            let picked = (0..1 << 16).filter(|nth| random(1, nth * chain) < 127).count();
            assert!((115..140).contains(&picked), "{picked} with chains of {chain}");
        }
    }

    #[test]
    fn pacing_leaves_no_long_gap_among_queues_that_post_in_turn() {
        const P5_FIFO_DEPTH: usize = 11_264;
        for queues in [1, 7, 1024, 50_000] {
            let rings = (0..1 << 20).map(|nth| random(nth % queues, nth / queues));
            let picked: Vec<_> = rings.map(|random| random < 127).collect();
            let longest_gap = picked.split(|&picked| picked).map(<[_]>::len).max().unwrap();
            assert!(longest_gap < P5_FIFO_DEPTH, "{longest_gap} with {queues} queues");
        }
    }
}
