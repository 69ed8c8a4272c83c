//! Seeing that a CQ is empty without taking its lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bnxt_re::abi::hardware::Cqe;
use bnxt_re::cq::mailbox::Mailbox;
use bnxt_re::cq::poller::Poller;
use bnxt_re::cq::ring::Place;
use bnxt_re::queue::doorbell::DoorbellPage;

pub struct Lookout {
    place: AtomicUsize,
    mailbox: Arc<Mailbox<()>>,
    doorbells: Arc<DoorbellPage>,
}

impl Lookout {
    pub fn new(poller: &Poller<()>) -> Self {
        Self {
            place: poller.place().0.into(),
            mailbox: poller.mailbox().clone(),
            doorbells: poller.doorbells().clone(),
        }
    }

    /// The lock's holder calls this before it unlocks.
    #[inline(always)]
    pub fn follow(&self, poller: &Poller<()>) {
        self.place.store(poller.place().0, Ordering::Release);
    }

    /// Whether it has followed. That holds whenever the lock is free.
    pub fn is_with(&self, poller: &Poller<()>) -> bool {
        self.place.load(Ordering::Relaxed) == poller.place().0
    }

    /// Sends every poll to the lock, until the next [`follow`](Self::follow).
    pub fn suspend(&self) {
        static FILLED: Cqe = Cqe { body: [0; 3], trailer: 0 };
        self.place.store((&raw const FILLED).expose_provenance(), Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn look(&self) -> Sight {
        let place = self.place.load(Ordering::Acquire);
        // SAFETY: a CQ's rings stay mapped as long as it exists.
        if unsafe { Place(place).is_filled() } {
            // Most polls find nothing.
            std::hint::cold_path();
            return Sight::Cqe;
        }
        // If the place has changed meanwhile, the ring may have been left in a resize.
        std::sync::atomic::fence(Ordering::Acquire);
        match self.mailbox.attention() == 0 && self.place.load(Ordering::Relaxed) == place {
            true => Sight::Nothing,
            false => Sight::Unclear,
        }
    }

    /// Gives a software adapter its turn. That may yield the processor, so it needs no lock.
    #[cold]
    pub fn idle(&self) {
        self.doorbells.idle();
    }
}

pub enum Sight {
    Nothing,
    Cqe,
    /// The ring seems empty, but the poller has other things to see to.
    Unclear,
}
