//! Ring memory from a parent domain's allocator.

use std::io;

use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;
use bnxt_re::kernel::linux::page_size;
use bnxt_re::queue::memory::{Allocator, Pages};
use libc::c_void;

use crate::c::{AllocFn, FreeFn, ibv_pd};

/// The driver's id, and its only kind of resource: a ring.
const RESOURCE_TYPE: u64 = (DRIVER_BNXT_RE as u64) << 32;
/// `IBV_ALLOCATOR_USE_DEFAULT`.
const USE_DEFAULT: usize = usize::MAX;

#[derive(Clone, Copy)]
pub struct ProgramAllocator {
    pub alloc: AllocFn,
    pub free: FreeFn,
    pub pd: *mut ibv_pd,
    pub pd_context: *mut c_void,
}

// SAFETY: verbs may be called from any thread, and so may these callbacks.
unsafe impl Send for ProgramAllocator {}
// SAFETY: as for `Send`.
unsafe impl Sync for ProgramAllocator {}

impl Allocator for ProgramAllocator {
    fn allocate(&self, bytes: usize) -> Option<io::Result<Pages>> {
        // SAFETY: the program gave us the function for this.
        let start =
            unsafe { (self.alloc)(self.pd, self.pd_context, bytes, page_size(), RESOURCE_TYPE) };
        match start.expose_provenance() {
            USE_DEFAULT => None,
            0 => Some(Err(io::Error::from_raw_os_error(libc::ENOMEM))),
            address => {
                let allocator = *self;
                // SAFETY: the memory is ours until this gives it back.
                Some(unsafe {
                    Pages::borrow(start.cast(), bytes, move || allocator.give_back(address))
                })
            }
        }
    }
}

impl ProgramAllocator {
    fn give_back(self, address: usize) {
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: `alloc` returned the address, and the ring is no longer used.
        unsafe { (self.free)(self.pd, self.pd_context, start, RESOURCE_TYPE) };
    }
}
