//! Low-latency push: writing a small WQE to the NIC, which then need not fetch it.
#![expect(unsafe_code, reason = "MMIO")]

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use super::barrier;
use super::doorbell::{Doorbell, DoorbellPage};
use crate::abi::hardware::{
    DoorbellType, STATIC_SLOTS, Slot, WqeHeader, doorbell_push_page, wqe_flag,
};
use crate::kernel::pages::Page;

const BUFFER_BYTES: usize = 256;

/// A context's write-combining page, with buffers 1 to 15.
pub struct PushPage {
    page: Page,
    dpi: u32,
    taken: AtomicU16,
}

impl PushPage {
    pub fn new(page: Page, dpi: u32) -> Self {
        Self {
            page,
            dpi,
            taken: AtomicU16::new(1),
        }
    }

    /// A buffer for one QP, while there are any.
    pub fn claim(self: &Arc<Self>, doorbells: &Arc<DoorbellPage>, qp_id: u32) -> Option<Pusher> {
        let take_lowest = |taken: u16| Some(taken | taken.checked_add(1)?);
        let before = self
            .taken
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, take_lowest);
        let index = before.ok()?.trailing_ones() as usize;
        let doorbell = Doorbell::new(doorbells.clone(), qp_id).at((index + 1) * size_of::<u64>());
        Some(Pusher {
            page: self.clone(),
            index,
            doorbell,
            qp_id,
        })
    }
}

pub struct Pusher {
    page: Arc<PushPage>,
    index: usize,
    doorbell: Doorbell,
    qp_id: u32,
}

impl Pusher {
    /// The size in slots of the WQE with this control word, if it may be pushed.
    pub fn takes(control: u32) -> Option<u32> {
        let (flags, slots) = WqeHeader::flags_and_slots(control);
        (flags & wqe_flag::INLINE != 0 && slots <= STATIC_SLOTS).then_some(slots)
    }

    /// Pushes the WQE that lies between two producer indices. This stands in for its doorbell.
    pub fn push(&mut self, start: u32, wqe: impl Iterator<Item = Slot>, end: u32) {
        let (qp_id, page) = (self.qp_id, doorbell_push_page(self.page.dpi));
        let value = |kind: DoorbellType, index: u32| kind.key(qp_id) | page | u64::from(index);
        self.doorbell.ring(value(DoorbellType::PushStart, start));
        barrier::flush_write_combining();
        let buffer = self.page.page.at::<u64>(self.index * BUFFER_BYTES);
        for (i, word) in wqe.take(STATIC_SLOTS as usize).flatten().enumerate() {
            // SAFETY: eight slots fit the buffer, which is ours alone.
            unsafe { buffer.add(i).write_volatile(word) };
        }
        barrier::flush_write_combining();
        self.doorbell.ring(value(DoorbellType::PushEnd, end));
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        self.page
            .taken
            .fetch_and(!(1 << self.index), Ordering::Release);
    }
}
