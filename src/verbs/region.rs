//! Registered memory that the caller manages, for the raw layer.
#![expect(unsafe_code, reason = "gives memory to the device")]

use std::os::fd::BorrowedFd;

use super::ProtectionDomain;
use crate::abi::access::Access;
use crate::abi::uverbs::{RegMr, RegMrReply};
use crate::error::{Error, Refused, Result};
use crate::kernel::commands::DmaBuf;
use crate::kernel::object::Object;
use crate::queue::memory::Pages;
use crate::wqe::operation::Remote;

/// A registration. Dropping it deregisters the memory.
pub struct MemoryRegion {
    object: Object,
    keys: RegMrReply,
    address: u64,
    /// The memory, where this library allocated it.
    pages: Option<Pages>,
    _pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// Registers the caller's memory, for use with [`Sge`](crate::Sge)s.
    ///
    /// Remote writes and atomics imply [`Access::LOCAL_WRITE`].
    ///
    /// # Safety
    /// The memory must stay allocated until the region is closed or dropped. With remote access, a
    /// peer may use it at any time until then, so no reference to it may exist that forbids that.
    pub unsafe fn register(&self, memory: *mut [u8], access: Access) -> Result<MemoryRegion> {
        if memory.is_empty() {
            return Err(Error::limit("reg_mr", "the length", 0, 1));
        }
        let address = memory.cast::<u8>().expose_provenance() as u64;
        let request = RegMr {
            response: 0,
            start: address,
            length: memory.len() as u64,
            hca_va: address,
            pd_handle: self.object.handle(),
            access_flags: completed(access).bits(),
        };
        // SAFETY: passed on to the caller.
        let registered = unsafe { self.object.uverbs().reg_mr(&request) }?;
        Ok(self.region(registered, address))
    }

    /// Registers `length` bytes of a dma-buf from `offset`. Requests call the first byte `address`,
    /// which must lie as far into a page as `offset` does.
    pub fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        length: u64,
        address: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        let range = DmaBuf { fd, offset, length, iova: address };
        let (uverbs, access) = (self.object.uverbs(), completed(access).bits());
        Ok(self.region(uverbs.reg_dmabuf_mr(self.object.handle(), &range, access)?, address))
    }

    /// Allocates zeroed memory that lives as long as its registration, and returns its start.
    pub(super) fn allocate(
        &self,
        length: usize,
        access: Access,
    ) -> Result<(MemoryRegion, *mut u8)> {
        let pages = Pages::new("reg_mr", length.max(1), None)?;
        let start = pages.start();
        // SAFETY: the region frees the pages only after it is deregistered.
        let mut region =
            unsafe { self.register(std::ptr::slice_from_raw_parts_mut(start, length), access) }?;
        region.pages = Some(pages);
        Ok((region, start))
    }

    fn region(&self, (object, keys): (Object, RegMrReply), address: u64) -> MemoryRegion {
        MemoryRegion { object, keys, address, pages: None, _pd: self.clone() }
    }
}

/// Without bits that have no name here, and with those that the others imply.
fn completed(access: Access) -> Access {
    let access = access & Access::all();
    match access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
        true => access | Access::LOCAL_WRITE,
        false => access,
    }
}

impl MemoryRegion {
    /// The key for this region in a scatter list.
    pub fn lkey(&self) -> u32 {
        self.keys.lkey
    }

    /// What a peer needs to reach the region's first byte.
    pub fn remote(&self) -> Remote {
        Remote { address: self.address, rkey: self.keys.rkey }
    }

    /// Deregisters it. Once this succeeds, neither the adapter nor a peer can reach the memory.
    pub fn close(self) -> Result<(), Refused<Self>> {
        self.revoke().map_err(|error| Refused::new(error, self))
    }

    pub(super) fn revoke(&self) -> Result<()> {
        self.object.destroy().map(drop)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.object.destroy_before(self.pages.take());
    }
}

impl std::fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("MemoryRegion").field(&self.remote()).finish()
    }
}
