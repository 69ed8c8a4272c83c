//! Moving a CQ to another ring without losing a completion.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Poller;
use crate::abi::hardware::{Cqe, cqe_type};
use crate::cq::mailbox::attention;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::kernel::object::Object;
use crate::queue::memory::Pages;
use crate::queue::shadow::Held;
use crate::queue::size::{CqSize, Sizer};

const VERB: &str = "resize_cq";
const CUT_OFF_PATIENCE: Duration = Duration::from_secs(2);

/// A CQ in the kernel, and the memory of its rings.
///
/// A ring that has been left keeps its addresses, because a C poller may look at it without the
/// lock. Its memory is given back, and a later resize may use it again.
pub struct Backing {
    pub object: Object,
    driver: Arc<dyn Driver>,
    /// The current ring is the last, or the one before that while a resize is under way.
    rings: Mutex<Vec<Arc<Pages>>>,
}

impl Backing {
    pub(crate) fn new(driver: Arc<dyn Driver>, object: Object, ring: Arc<Pages>) -> Self {
        Self { object, driver, rings: Mutex::new(vec![ring]) }
    }
}

impl<T: Held> Poller<T> {
    /// Makes the CQ hold at least `depth` completions.
    pub fn resize(&mut self, sizer: &Sizer, depth: u32) -> Result<()> {
        let size = sizer.cq(VERB, depth)?;
        self.read_mail();
        // An earlier resize may have timed out.
        self.await_cut_off()?;
        self.carry_waiting();
        let waiting = self.carried.len() as u64;
        if u64::from(depth) < waiting {
            return Err(Error::limit(
                VERB,
                "cqe, with completions not polled",
                depth.into(),
                waiting,
            ));
        }
        let same_ring = size.entries == self.ring.size().entries;
        if depth == self.depth() || same_ring && depth < self.depth() {
            return Ok(());
        }
        self.start_resize(size)?;
        self.await_cut_off()
    }

    fn start_resize(&mut self, size: CqSize) -> Result<()> {
        let Backing { object, driver, rings } = &*self.backing;
        let mut rings = rings.lock();
        // Few sizes mean few rings to keep. Pages that the kernel does not pin cost nothing.
        let bytes = (size.entries as usize * size_of::<Cqe>()).next_power_of_two();
        let spare = rings[..rings.len() - 1].iter().position(|ring| ring.bytes() >= bytes);
        let ring = match spare {
            Some(at) => rings.remove(at),
            None => Arc::new(Pages::new(VERB, bytes, None)?),
        };
        // SAFETY: the ring has at least the size that goes with the request.
        let outcome = unsafe { driver.resize_cq(object, size.request, &ring) };
        match outcome {
            Ok(()) => rings.push(ring),
            Err(_) if spare.is_some() => rings.insert(0, ring),
            Err(_) => {}
        }
        outcome.map(|()| self.resizing_to = Some(size))
    }

    /// Carries the old ring's CQEs over, up to the cut-off CQE. If that does not come in time, an
    /// ordinary poll finishes the resize whenever it does.
    fn await_cut_off(&mut self) -> Result<()> {
        let start = Instant::now();
        while self.resizing_to.is_some() {
            if start.elapsed() > CUT_OFF_PATIENCE {
                let reason = "no cut-off CQE came in 2 s; a poll finishes the resize once it does";
                return Err(Error::device(VERB, reason));
            }
            if self.ring.peek().is_none() {
                self.doorbells.idle();
                std::thread::sleep(Duration::from_micros(50));
            }
            self.carry_waiting();
        }
        Ok(())
    }

    /// Takes the CQEs that are waiting out of the ring, and out of the next if a cut-off is among
    /// them. One lap holds them all, so a busy device cannot keep this going.
    pub(super) fn carry_waiting(&mut self) {
        let mut left = self.ring.size().entries;
        while let Some(cqe) = self.ring.peek().filter(|_| left > 0) {
            if self.ends_resize(&cqe) {
                self.finish_resize(&cqe);
                left = self.ring.size().entries;
            } else {
                self.carried.push_back(cqe);
                self.ring.advance();
                left -= 1;
            }
        }
        self.note_backlog();
    }

    pub(super) fn note_backlog(&self) {
        self.mailbox.set(attention::BACKLOG, !self.carried.is_empty() || self.overdue > 0);
    }

    pub(super) fn ends_resize(&self, cqe: &Cqe) -> bool {
        cqe.cqe_type() == cqe_type::CUT_OFF && self.resizing_to.is_some()
    }

    pub(super) fn finish_resize(&mut self, cut_off: &Cqe) {
        let Backing { object, driver, rings } = &*self.backing;
        let rings = rings.lock();
        let (Some(size), [.., old, new]) = (self.resizing_to.take(), &rings[..]) else {
            return;
        };
        // The device has moved whatever the kernel says, and at worst the old ring stays pinned.
        if let Err(error) = driver.finish_resize(object) {
            tracing::warn!(%error, "the kernel keeps a CQ's old ring");
        }
        // SAFETY: the backing keeps the new ring, and no reference leads into the old one.
        unsafe {
            self.ring.switch(new.start(), size, cut_off.cut_off_toggle());
            old.discard();
        }
    }
}
