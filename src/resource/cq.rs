//! A completion queue, as its QPs see it.

use std::os::fd::RawFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::Context;
use crate::abi::uverbs::{CreateCq, event};
use crate::cq::commands::{Commands, flag};
use crate::cq::memory::CqMemory;
use crate::cq::poller::{Poller, Shared};
use crate::cq::work_queue::QpHandle;
use crate::error::{Error, Result, within};
use crate::kernel::object::Object;
use crate::queue::doorbell::DoorbellPage;
use crate::queue::lock::Lock;
use crate::queue::memory::Allocator;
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

#[repr(C)]
pub struct Cq<T: Held> {
    pub shared: Arc<Shared<T>>,
    pub poller: Lock<Poller<T>>,
    pub id: u32,
    pub(super) has_channel: bool,
    doorbells: Arc<DoorbellPage>,
    indices: Mutex<Indices>,
}

/// Indices in the poller's tables. Reusing them keeps the tables dense.
#[derive(Default)]
struct Indices {
    vacated: Vec<u32>,
    count: u32,
}

impl<T: Held> Cq<T> {
    pub fn create(context: &Context, wanted: &CqRequirements<'_>) -> Result<Arc<Self>> {
        let size = context.sizer.cq(VERB, wanted.depth)?;
        within(
            VERB,
            "comp_vector",
            wanted.vector,
            0..=context.completion_vectors.saturating_sub(1),
        )?;
        let doorbells = context.doorbells()?.page;
        let request = CreateCq {
            user_handle: wanted.user_handle,
            comp_vector: wanted.vector,
            comp_channel: wanted.channel.unwrap_or(-1),
            ..Default::default()
        };
        let (memory, ring, toggle_page) =
            CqMemory::create(&context.driver, request, size, wanted.allocator, &doorbells)?;
        let id = ring.id();
        let flags = if doorbells.callback.is_some() { flag::SOFTWARE } else { 0 };
        let shared = Arc::new(Shared { commands: Commands::new(flags), memory });
        let poller = Lock::new(Poller::new(shared.clone(), ring, toggle_page));
        let (has_channel, indices) = (wanted.channel.is_some(), Mutex::default());
        Ok(Arc::new(Self { shared, poller, id, has_channel, doorbells, indices }))
    }

    pub fn object(&self) -> &Object {
        &self.shared.memory.object
    }

    /// How many completions it holds.
    pub fn depth(&self) -> u32 {
        self.shared.memory.depth()
    }

    /// Gives a software adapter its turn if the ring is empty. That may yield the processor, so the
    /// caller should not hold the lock.
    #[inline]
    pub fn idle(&self) {
        if self.doorbells.callback.is_some() && self.shared.is_ring_empty() {
            self.doorbells.idle();
        }
    }

    /// Empties the ring before a QP is moved to ERR. Programs leave no room for the terminal CQE,
    /// which is no completion. If the lock is held, somebody is emptying the ring already.
    pub(super) fn empty_ring(&self) {
        if !self.shared.is_ring_empty() {
            self.poller.try_visit(Poller::empty_ring);
        }
    }

    /// Takes note of an async event that the program has read.
    pub fn note_event(&self, event_type: u32) {
        if event_type == event::CQ_ERROR {
            self.shared.commands.set(flag::OVERFLOWED, true);
        }
    }
}

impl<T: Held> Drop for Cq<T> {
    /// A QP that was dropped while the lock was held may still have receives of an SRQ here.
    fn drop(&mut self) {
        if self.shared.commands.has(flag::COMMANDS) && !self.object().is_inherited() {
            self.poller.visit(Poller::run_commands);
        }
    }
}

/// A work queue's index in the tables of its CQ.
pub(super) struct TableIndex<T: Held> {
    pub cq: Arc<Cq<T>>,
    pub index: u32,
    kept: bool,
}

impl<T: Held> TableIndex<T> {
    pub fn take(cq: &Arc<Cq<T>>) -> Result<Self> {
        let mut indices = cq.indices.lock();
        let index = indices.vacated.pop().unwrap_or(indices.count);
        if index == QpHandle::INDICES {
            let (wanted, limit) = (u64::from(index) + 1, index.into());
            return Err(Error::limit("create_qp", "the number of queues on the CQ", wanted, limit));
        }
        indices.count = indices.count.max(index + 1);
        Ok(Self { cq: cq.clone(), index, kept: false })
    }

    /// Never gives the index back.
    pub fn keep(&mut self) {
        self.kept = true;
    }
}

impl<T: Held> Drop for TableIndex<T> {
    fn drop(&mut self) {
        if !self.kept {
            self.cq.indices.lock().vacated.push(self.index);
        }
    }
}
