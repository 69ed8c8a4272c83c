//! The poller: the only consumer of a CQ's ring and of the shadow queues that complete on it.
//!
//! This file is the common case, a good CQE. The rest is out of line.
#![expect(unsafe_code, reason = "its submodules retire from the shadow queue and switch rings")]

mod exceptions;
mod flush;
mod resize;

use std::collections::VecDeque;
use std::sync::Arc;

use super::link::{Handle, InOrder, Receives, Table};
use super::mailbox::{Mailbox, attention};
use super::retired::Retired;
use super::ring::{CqRing, Place};
use crate::abi::hardware::{Cqe, DoorbellType, cqe_type};
use crate::kernel::pages::TogglePage;
use crate::queue::doorbell::DoorbellPage;
use crate::queue::shadow::Held;
use crate::queue::size::CqSize;
pub use resize::Backing;

pub struct Poller<T> {
    ring: CqRing,
    sends: Table<InOrder<T>>,
    receives: Table<Receives<T>>,
    mailbox: Arc<Mailbox<T>>,
    /// CQEs that a resize, a stop or a purge has taken out of the ring.
    carried: VecDeque<Cqe>,
    /// The size of the ring that the device moves to at its cut-off CQE.
    resizing_to: Option<CqSize>,
    /// QPs that have failed, and that the kernel has refused to stop.
    unstopped: Vec<Handle>,
    /// QPs that the device has stopped. They stay here, since they can still be posted to.
    stopped: Vec<Handle>,
    /// How many flushes come before the ring.
    overdue: u64,
    toggle_page: Option<TogglePage>,
    doorbells: Arc<DoorbellPage>,
    backing: Arc<Backing>,
}

impl<T: Held> Poller<T> {
    /// `ring` must be the current one of `backing`.
    pub(crate) fn new(
        ring: CqRing,
        backing: Arc<Backing>,
        toggle_page: Option<TogglePage>,
        doorbells: Arc<DoorbellPage>,
    ) -> Self {
        let attention = if doorbells.callback.is_some() { attention::SOFTWARE } else { 0 };
        Self {
            ring,
            sends: Table::default(),
            receives: Table::default(),
            mailbox: Arc::new(Mailbox::new(attention)),
            carried: VecDeque::new(),
            resizing_to: None,
            unstopped: Vec::new(),
            overdue: 0,
            stopped: Vec::new(),
            toggle_page,
            doorbells,
            backing,
        }
    }

    pub fn mailbox(&self) -> &Arc<Mailbox<T>> {
        &self.mailbox
    }

    pub fn doorbells(&self) -> &Arc<DoorbellPage> {
        &self.doorbells
    }

    /// How many completions it holds.
    pub fn depth(&self) -> u32 {
        let now = self.ring.size().depth;
        self.resizing_to.map_or(now, |next| next.depth.min(now))
    }

    /// Where the next CQE will appear. Every ring stays mapped as long as the CQ exists.
    #[inline(always)]
    pub fn place(&self) -> Place {
        self.ring.place()
    }

    /// Asks for one event, at the next completion or the next solicited or failed one.
    pub fn arm(&mut self, solicited_only: bool) {
        let kind = if solicited_only { DoorbellType::ArmSolicited } else { DoorbellType::ArmAll };
        self.ring.tell(kind, self.toggle_page.as_ref().map_or(0, TogglePage::toggle));
    }

    /// Whether [`poll_routinely`](Self::poll_routinely) may be used.
    #[inline(always)]
    pub fn ring_comes_first(&self) -> bool {
        self.mailbox.attention() & (attention::MAIL | attention::BACKLOG) == 0
    }

    /// Whether a poll would find nothing to do.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.mailbox.attention() == 0 && self.ring.peek().is_none()
    }

    /// Gives `deliver` a completion from a good CQE at the ring's head. `None` leaves the rest to a
    /// thorough poll.
    ///
    /// Each kind of CQE gets its own copy of `deliver`, in which most fields are constants.
    #[inline(always)]
    pub fn poll_routinely<R>(&mut self, deliver: impl FnOnce(Retired<T>) -> R) -> Option<R> {
        let (cqe, step) = self.ring.peek_routinely()?;
        if cqe.is_good(cqe_type::SEND) {
            let handle = Handle(cqe.body[0]);
            let link = self.sends.find(handle.send_seat(), handle).filter(|link| !link.flushing)?;
            let (request, spent) = link.queue.retire_sends_routinely(cqe.send_index())?;
            let qp_number = link.qp_number;
            // One CQE may stand for several completions. It stays until the last is out.
            if spent {
                step.take();
            }
            Some(deliver(Retired::sent(request, qp_number)))
        } else if cqe.is_good(cqe_type::RECEIVE_RC) {
            let (request, qp_number) = self.receives.take_routinely(&cqe)?;
            step.take();
            Some(deliver(Retired::message(request, qp_number, &cqe)))
        } else if cqe.is_good(cqe_type::RECEIVE_UD) {
            let (request, qp_number) = self.receives.take_routinely(&cqe)?;
            step.take();
            Some(deliver(Retired::datagram(request, qp_number, &cqe)))
        } else {
            std::hint::cold_path();
            None
        }
    }
}
