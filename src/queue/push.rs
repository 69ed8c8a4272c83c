//! Low-latency push: writing a small WQE to the NIC, which then need not fetch it.
#![expect(unsafe_code, reason = "MMIO")]

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use super::barrier;
use super::doorbell::{Doorbell, DoorbellPage};
use crate::abi::hardware::{DoorbellType, STATIC_SLOTS, Slot, doorbell_push_page};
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
        Self { page, dpi, taken: AtomicU16::new(1) }
    }

    /// A buffer for one QP, while there are any.
    pub fn claim(self: &Arc<Self>, doorbells: &Arc<DoorbellPage>, qp_id: u32) -> Option<Pusher> {
        let take_lowest = |taken: u16| Some(taken | taken.checked_add(1)?);
        let before = self.taken.fetch_update(Ordering::Acquire, Ordering::Relaxed, take_lowest);
        let index = before.ok()?.trailing_ones() as usize;
        let doorbell = Doorbell::new(doorbells.clone(), qp_id).at((index + 1) * size_of::<u64>());
        Some(Pusher {
            page: self.clone(),
            index,
            buffer: self.page.at::<u64>(index * BUFFER_BYTES).expose_provenance(),
            doorbell,
            start_key: DoorbellType::PushStart.key(qp_id) | doorbell_push_page(self.dpi),
            end_key: DoorbellType::PushEnd.key(qp_id) | doorbell_push_page(self.dpi),
        })
    }
}

pub struct Pusher {
    page: Arc<PushPage>,
    index: usize,
    buffer: usize,
    doorbell: Doorbell,
    start_key: u64,
    end_key: u64,
}

impl Pusher {
    /// Pushes the WQE that lies between two producer indices. This stands in for its doorbell.
    ///
    /// The WQE comes in two parts, of which the second is empty unless it crosses the ring's end.
    #[inline]
    pub fn push(&mut self, start: u32, wqe: [&[Slot]; 2], end: u32, serial: u32) {
        assert!(wqe[0].len() + wqe[1].len() <= STATIC_SLOTS as usize);
        self.ring(self.start_key | u64::from(start), serial);
        barrier::flush_write_combining();
        let mut to = std::ptr::with_exposed_provenance_mut::<u64>(self.buffer);
        for part in wqe {
            for &[low, high] in part {
                // SAFETY: eight slots fit the buffer, which is ours alone.
                unsafe {
                    to.write_volatile(low);
                    to.add(1).write_volatile(high);
                    to = to.add(2);
                }
            }
        }
        barrier::flush_write_combining();
        self.ring(self.end_key | u64::from(end), !serial);
    }

    #[inline(always)]
    fn ring(&self, value: u64, serial: u32) {
        if !self.doorbell.ring_fast(value, serial, 0) {
            self.doorbell.ring(value, serial);
        }
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        self.page.taken.fetch_and(!(1 << self.index), Ordering::Release);
    }
}
