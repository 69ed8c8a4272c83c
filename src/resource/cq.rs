//! A completion queue, as its QPs see it.
#![expect(unsafe_code, reason = "gives a ring to the kernel")]

use std::os::fd::RawFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::Context;
use crate::abi::hardware::Cqe;
use crate::abi::uverbs::CreateCq;
use crate::cq::link::Handle;
use crate::cq::mailbox::Mailbox;
use crate::cq::poller::{Backing, Poller};
use crate::cq::ring::CqRing;
use crate::driver::NewQueue;
use crate::error::{Error, Result, within};
use crate::kernel::object::Object;
use crate::queue::doorbell::Doorbell;
use crate::queue::memory::{Allocator, Pages, ensure_heap_room};
use crate::queue::shadow::Held;

const VERB: &str = "create_cq";

pub struct CqRequirements<'a> {
    pub depth: u32,
    pub channel: Option<RawFd>,
    pub vector: u32,
    /// What the kernel puts in this CQ's events.
    pub user_handle: u64,
    pub allocator: Option<&'a dyn Allocator>,
}

pub struct Cq<T> {
    pub id: u32,
    pub mailbox: Arc<Mailbox<T>>,
    backing: Arc<Backing>,
    seats: Mutex<Seats>,
}

/// Places in the poller's tables. Reusing them keeps the tables dense.
#[derive(Default)]
struct Seats {
    vacated: Vec<u32>,
    count: u32,
}

impl<T: Held> Cq<T> {
    pub fn create(
        context: &Context,
        wanted: &CqRequirements<'_>,
    ) -> Result<(Arc<Self>, Poller<T>)> {
        let size = context.sizer.cq(VERB, wanted.depth)?;
        within(
            VERB,
            "comp_vector",
            wanted.vector,
            0..=context.completion_vectors.saturating_sub(1),
        )?;
        let doorbells = context.doorbells()?.page;
        let bytes = size.entries as usize * size_of::<Cqe>();
        let pages = Arc::new(Pages::new(VERB, bytes, wanted.allocator)?);
        ensure_heap_room(VERB, 0)?;
        let request = CreateCq {
            user_handle: wanted.user_handle,
            cqe: size.request,
            comp_vector: wanted.vector,
            comp_channel: wanted.channel.unwrap_or(-1),
            ..Default::default()
        };
        // SAFETY: the ring has the size that goes with the request.
        let NewQueue { object, id, toggle_page } =
            unsafe { context.driver.create_cq(&request, &pages) }?;
        let start = pages.start();
        let backing = Arc::new(Backing::new(context.driver.clone(), object, pages));
        // SAFETY: the poller keeps the backing, and is the only consumer.
        let ring = unsafe { CqRing::new(start, size, id, Doorbell::new(doorbells.clone(), id)) };
        let poller = Poller::new(ring, backing.clone(), toggle_page, doorbells);
        let cq = Self { id, mailbox: poller.mailbox().clone(), backing, seats: Mutex::default() };
        Ok((Arc::new(cq), poller))
    }

    pub fn object(&self) -> &Object {
        &self.backing.object
    }
}

/// A queue's place on a CQ.
pub(super) struct Seat<T> {
    pub cq: Arc<Cq<T>>,
    pub index: u32,
    kept: bool,
}

impl<T> Seat<T> {
    pub fn take(cq: &Arc<Cq<T>>) -> Result<Self> {
        let mut seats = cq.seats.lock();
        let index = seats.vacated.pop().unwrap_or(seats.count);
        if index == Handle::SEATS {
            let (wanted, limit) = (u64::from(index) + 1, index.into());
            return Err(Error::limit("create_qp", "the number of queues on the CQ", wanted, limit));
        }
        seats.count = seats.count.max(index + 1);
        Ok(Self { cq: cq.clone(), index, kept: false })
    }

    /// Never gives the seat back.
    pub fn keep(&mut self) {
        self.kept = true;
    }
}

impl<T> Drop for Seat<T> {
    fn drop(&mut self) {
        if !self.kept {
            self.cq.seats.lock().vacated.push(self.index);
        }
    }
}
