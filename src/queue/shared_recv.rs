//! A shared receive queue. Its requests complete in any order, so its shadow is a free list.
#![expect(unsafe_code, reason = "writes into rings")]

use super::recv::EntryRing;
use super::shadow::Held;
use super::size::RecvSize;
use crate::abi::hardware::{DoorbellType, doorbell_toggle};
use crate::error::{Error, Refused, Result};
use crate::kernel::pages::TogglePage;
use crate::wqe::payload::Sge;

const VERB: &str = "post_srq_recv";

/// A shadow entry. Its index is the tag of the WQE and the CQE.
struct Entry<T> {
    request: Option<(u64, T)>,
    next_free: u32,
}

pub struct SharedRecvRing<T> {
    ring: EntryRing,
    /// More than `depth`, so that the free list is never empty.
    shadow: Box<[Entry<T>]>,
    first_free: u32,
    last_free: u32,
    outstanding: u32,
    depth: u32,
    srq_id: u32,
    toggle_page: Option<TogglePage>,
}

impl<T: Held> SharedRecvRing<T> {
    pub fn new(
        ring: EntryRing,
        size: RecvSize,
        srq_id: u32,
        toggle_page: Option<TogglePage>,
    ) -> Self {
        Self {
            ring,
            shadow: (1..=size.entries)
                .map(|next_free| Entry { request: None, next_free })
                .collect(),
            first_free: 0,
            last_free: size.entries - 1,
            outstanding: 0,
            depth: size.depth,
            srq_id,
            toggle_page,
        }
    }

    pub fn max_sges(&self) -> u32 {
        self.ring.max_sges()
    }

    pub fn room(&self) -> u32 {
        self.depth - self.outstanding
    }

    /// As [`RecvRing::stage`](super::recv::RecvRing::stage).
    ///
    /// # Safety
    /// Memory in the list must be the device's to write until the request retires.
    #[inline(always)]
    pub unsafe fn stage(&mut self, id: u64, list: &[Sge], held: T) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe { self.stage_routinely(id, list, held) }
            .map_err(|held| Refused::new(self.refusal(list), held))
    }

    #[cold]
    fn refusal(&self, list: &[Sge]) -> Error {
        let full = Error::QueueFull { verb: VERB, depth: self.depth };
        self.ring.check(list).err().map_or(full, |fault| fault.in_verb(VERB))
    }

    /// As [`stage`](Self::stage), but it gives no reason for a refusal.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_routinely(&mut self, id: u64, list: &[Sge], held: T) -> Result<(), T> {
        if self.ring.check(list).is_err() || self.outstanding == self.depth {
            std::hint::cold_path();
            return Err(held);
        }
        let tag = self.first_free;
        let entry = &mut self.shadow[tag as usize];
        entry.request = Some((id, held));
        self.first_free = entry.next_free;
        self.outstanding += 1;
        // SAFETY: the list is checked. The device takes entries in order, each before it frees a
        // tag, so a free tag means a free entry.
        unsafe { self.ring.write(tag, list) };
        Ok(())
    }

    #[inline(always)]
    pub fn commit(&mut self) {
        self.ring.announce();
    }

    /// As [`commit`](Self::commit), but it calls nothing. If it returns false, that must follow.
    #[inline(always)]
    pub fn commit_routinely(&mut self) -> bool {
        self.ring.announce_routinely()
    }

    /// Retires the request with this tag, if there is one.
    #[inline(always)]
    pub fn retire(&mut self, tag: u32) -> Option<(u64, T)> {
        let request = self.shadow.get_mut(tag as usize)?.request.take()?;
        self.shadow[self.last_free as usize].next_free = tag;
        self.last_free = tag;
        self.outstanding -= 1;
        Some(request)
    }

    /// Retires every request, once the kernel has destroyed the SRQ.
    pub fn drain(&mut self) -> Vec<(u64, T)> {
        (0..self.shadow.len() as u32).filter_map(|tag| self.retire(tag)).collect()
    }

    /// Asks for one event when fewer than `limit` receives are left. 0 asks for none.
    pub fn arm(&mut self, limit: u32) {
        let toggle = doorbell_toggle(self.toggle_page.as_ref().map_or(0, TogglePage::toggle));
        let key = DoorbellType::SharedReceiveArm.key(self.srq_id);
        self.ring.doorbell().ring(key | toggle | u64::from(limit));
    }
}
