//! Doorbells: how a queue tells the device where it stands.
#![expect(unsafe_code, reason = "MMIO")]

use std::sync::Arc;

use super::pacing::Pacing;
use crate::kernel::boundary::DoorbellCallback;
use crate::kernel::pages::Page;

/// A context's doorbell registers.
pub struct DoorbellPage {
    pub page: Page,
    pub pacing: Option<Arc<Pacing>>,
    pub callback: Option<Box<dyn DoorbellCallback>>,
}

impl DoorbellPage {
    /// Lets a software adapter work on this thread. Returns whether there is one.
    pub fn idle(&self) -> bool {
        self.callback.as_ref().inspect(|adapter| adapter.idle()).is_some()
    }
}

/// One queue's use of the doorbell page.
pub struct Doorbell {
    register: *mut u64,
    /// Out of 65,536, how often a ring takes the slow way. One test covers pacing and callback.
    detour_odds: *const u32,
    /// Only 16 bits count, but a `u16` is loaded wider than it was stored, which stalls.
    dice: u32,
    page: Arc<DoorbellPage>,
}

// SAFETY: the pointers lead into pages that `page` keeps mapped, or to statics.
unsafe impl Send for Doorbell {}

impl Doorbell {
    pub fn new(page: Arc<DoorbellPage>, queue_id: u32) -> Self {
        static NEVER: u32 = 0;
        static ALWAYS: u32 = u32::MAX;
        let detour_odds = match (&page.callback, &page.pacing) {
            (Some(_), _) => &raw const ALWAYS,
            (None, Some(pacing)) => pacing.odds(),
            (None, None) => &raw const NEVER,
        };
        Self { register: page.page.at(0), detour_odds, dice: queue_id, page }
    }

    /// The same, for another register of the page.
    pub fn at(mut self, offset: usize) -> Self {
        self.register = self.page.page.at(offset);
        self
    }

    /// The caller has issued the barrier that the value needs.
    #[inline(always)]
    pub fn ring(&mut self, value: u64) {
        if !self.ring_routinely(value) {
            self.ring_by_detour(value);
        }
    }

    /// The same, unless this ring must take the slow way. Returns whether it rang.
    #[inline(always)]
    pub fn ring_routinely(&mut self, value: u64) -> bool {
        let dice = self.next_dice();
        // SAFETY: `page` keeps the odds mapped.
        if dice < unsafe { self.detour_odds.read_volatile() } {
            std::hint::cold_path();
            return false;
        }
        self.dice = dice;
        self.store(value);
        true
    }

    /// An odd step near the golden ratio visits every value, evenly spread.
    #[inline(always)]
    fn next_dice(&self) -> u32 {
        self.dice.wrapping_add(0x9e37) & 0xffff
    }

    #[inline(always)]
    fn store(&self, value: u64) {
        // SAFETY: `page` keeps the register mapped, and it takes whole 64-bit stores.
        unsafe { self.register.write_volatile(value) };
    }

    #[cold]
    #[inline(never)]
    fn ring_by_detour(&mut self, value: u64) {
        self.dice = self.next_dice();
        if let Some(pacing) = &self.page.pacing {
            pacing.wait(self.dice);
        }
        match &self.page.callback {
            Some(callback) => callback.ring(self.register.expose_provenance(), value),
            None => self.store(value),
        }
    }
}
