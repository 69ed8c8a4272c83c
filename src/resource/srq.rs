//! A shared receive queue.
#![expect(unsafe_code, reason = "gives a ring to the kernel")]

use std::sync::Arc;

use super::context::Context;
use crate::abi::hardware::DoorbellType;
use crate::abi::uverbs::CreateSrq;
use crate::cq::completion::WorkCompletion;
use crate::cq::work_queue::SharedRing;
use crate::driver::NewQueue;
use crate::error::{Error, Result, within};
use crate::kernel::object::Object;
use crate::queue::control::Stopped;
use crate::queue::doorbell::Doorbell;
use crate::queue::lock::{Lock, User};
use crate::queue::memory::{Allocator, Pages, ensure_heap_room};
use crate::queue::recv::{EntryRing, SharedRecvRing};
use crate::queue::shadow::Held;
use crate::queue::size::RecvSize;

const VERB: &str = "create_srq";

pub struct SrqRequirements<'a> {
    pub pd: &'a Arc<Object>,
    pub depth: u32,
    pub sges: u32,
    /// What the kernel puts in this SRQ's events.
    pub user_handle: u64,
    pub allocator: Option<&'a dyn Allocator>,
}

pub struct Srq<T> {
    /// Only posting writes to the pages, so pollers may keep this for longer than the SRQ.
    pub ring: SharedRing<T>,
    pub size: RecvSize,
    pub id: u32,
    pub object: Object,
    pub pd: Arc<Object>,
}

impl<T: Held> Srq<T> {
    pub fn create(context: &Context, wanted: &SrqRequirements<'_>) -> Result<Arc<Self>> {
        let &SrqRequirements { pd, depth, sges, user_handle, allocator } = wanted;
        let size = context.sizer.shared_recv(depth, sges)?;
        let doorbells = context.doorbells()?.page;
        let pages = Arc::new(Pages::new(VERB, size.bytes, allocator)?);
        ensure_heap_room(VERB, size.depth)?;
        let request = CreateSrq {
            user_handle,
            pd_handle: pd.handle(),
            max_wr: depth,
            max_sge: size.sges,
            // This arms nothing, but without it Linux 6.1 and 6.16 never enable arming.
            srq_limit: 1,
            response: 0,
        };
        // SAFETY: the ring has the size that goes with the request.
        let NewQueue { object, id, toggle_page, doorbell_copy } =
            unsafe { context.driver.create_srq(&request, &pages) }?;
        let (key, doorbell) = (
            DoorbellType::SharedReceive.key(id),
            Doorbell::new(doorbells, id).with_copy(doorbell_copy),
        );
        // SAFETY: the pages are new, and posting needs the SRQ that owns them.
        let entries = unsafe { EntryRing::new(pages.start(), size, key, doorbell) };
        let ring = Arc::new(Lock::new(SharedRecvRing::new(entries, size.depth, id, toggle_page)));
        Ok(Arc::new(Self { ring, size, id, object, pd: pd.clone() }))
    }

    /// Asks for one event when fewer than `limit` receives are left. 0 asks for none.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        within("modify_srq", "srq_limit", limit, 0..=self.size.depth)?;
        // MODIFY_SRQ would at best ring the same doorbell. In Linux 6.1 it rings some QP's instead.
        self.ring.lock(User::this_thread()).arm(limit);
        Ok(())
    }

    pub fn limit(&self) -> Result<u32> {
        Ok(self.object.uverbs().query_srq(self.object.handle())?.srq_limit)
    }

    /// Destroys it in the kernel, unless there is another way to post to it. Returns the receives
    /// that are left, as flushed.
    pub fn destroy_if_unshared(self: &Arc<Self>) -> Result<Vec<WorkCompletion<T>>> {
        if Arc::strong_count(self) > 1 {
            let reason = "a QP, a QP's configuration or a clone still has the SRQ";
            return Err(Error::invalid("destroy_srq", reason));
        }
        self.object.destroy()?;
        // SAFETY: the kernel has destroyed it.
        let left = self.ring.visit(|ring| ring.drain(unsafe { Stopped::new(()) }));
        Ok(left.into_iter().map(WorkCompletion::never_received).collect())
    }
}

impl<T> Drop for Srq<T> {
    fn drop(&mut self) {
        self.object.destroy_before(self.ring.clone());
    }
}
