//! A CQ in the kernel, and the memory of its rings.
#![expect(unsafe_code, reason = "gives rings to the kernel and the poller")]

use std::sync::Arc;

use parking_lot::Mutex;

use super::ring::{CqRing, Head};
use crate::abi::hardware::Cqe;
use crate::abi::uverbs::CreateCq;
use crate::driver::{Driver, NewQueue};
use crate::error::Result;
use crate::kernel::object::Object;
use crate::kernel::pages::TogglePage;
use crate::queue::doorbell::{Doorbell, DoorbellPage};
use crate::queue::memory::{Allocator, Pages, ensure_heap_room};
use crate::queue::size::CqSize;

/// A ring that has been left keeps its addresses, because another thread may peek at it without the
/// lock. Its memory is given back, and a later resize may use it again.
pub struct CqMemory {
    pub object: Object,
    driver: Arc<dyn Driver>,
    head: Arc<Head>,
    /// The current ring is the last, or the one before that while a resize is under way.
    rings: Mutex<Vec<Arc<Pages>>>,
}

impl CqMemory {
    /// Makes the CQ in the kernel, and the ring for its poller.
    pub(crate) fn create(
        driver: &Arc<dyn Driver>,
        request: CreateCq,
        size: CqSize,
        allocator: Option<&dyn Allocator>,
        doorbells: &Arc<DoorbellPage>,
    ) -> Result<(Self, CqRing, Option<TogglePage>)> {
        let bytes = size.entries as usize * size_of::<Cqe>();
        let pages = Arc::new(Pages::new("create_cq", bytes, allocator)?);
        ensure_heap_room("create_cq", 0)?;
        // SAFETY: the ring has the size that goes with the request.
        let NewQueue { object, id, toggle_page, doorbell_copy } =
            unsafe { driver.create_cq(&CreateCq { cqe: size.request, ..request }, &pages) }?;
        let doorbell = Doorbell::new(doorbells.clone(), id).with_copy(doorbell_copy);
        // SAFETY: the pages are the new ring, and the poller keeps this memory.
        let ring = unsafe { CqRing::new(pages.start(), size, id, doorbell) };
        let (driver, head, rings) = (driver.clone(), ring.head().clone(), Mutex::new(vec![pages]));
        Ok((Self { object, driver, head, rings }, ring, toggle_page))
    }

    /// Whether the ring has no CQE, at a moment when `also` was true as well. It takes no lock.
    #[inline(always)]
    pub(super) fn is_empty(&self, also: impl FnOnce() -> bool) -> bool {
        // SAFETY: it keeps every ring.
        unsafe { self.head.is_empty(also) }
    }

    /// How many completions the CQ holds.
    pub fn depth(&self) -> u32 {
        self.head.depth.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Has the device move to a ring of this size, after a cut-off CQE in the present one.
    pub(super) fn start_resize(&self, verb: &'static str, size: CqSize) -> Result<()> {
        let mut rings = self.rings.lock();
        // Few sizes mean few rings to keep. Pages that the kernel does not pin cost nothing.
        let bytes = (size.entries as usize * size_of::<Cqe>()).next_power_of_two();
        let spare = rings[..rings.len() - 1].iter().position(|ring| ring.bytes() >= bytes);
        let ring = match spare {
            Some(at) => rings.remove(at),
            None => Arc::new(Pages::new(verb, bytes, None)?),
        };
        // SAFETY: the ring has at least the size that goes with the request.
        let outcome = unsafe { self.driver.resize_cq(&self.object, size.request, &ring) };
        match outcome {
            Ok(()) => {
                rings.push(ring);
                self.head.depth.fetch_min(size.depth, std::sync::atomic::Ordering::Relaxed);
            }
            Err(_) if spare.is_some() => rings.insert(0, ring),
            Err(_) => {}
        }
        outcome
    }

    /// Follows the device to the ring that [`start_resize`](Self::start_resize) made for `size`.
    pub(super) fn finish_resize(&self, ring: &mut CqRing, size: CqSize, cut_off: &Cqe) {
        let rings = self.rings.lock();
        let [.., old, new] = &rings[..] else { return };
        assert!(new.bytes() >= size.entries as usize * size_of::<Cqe>());
        // The device has moved whatever the kernel says, and at worst the old ring stays pinned.
        if let Err(error) = self.driver.finish_resize(&self.object) {
            tracing::warn!(%error, "the kernel keeps a CQ's old ring");
        }
        // SAFETY: it keeps the new ring, and no reference leads into the old one.
        unsafe {
            ring.switch(new.start(), size, cut_off.cut_off_toggle());
            old.discard();
        }
    }
}
