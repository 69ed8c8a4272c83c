//! Memory regions: registering memory, and keeping it allocated until it is deregistered.
#![expect(unsafe_code, reason = "gives memory to the device")]

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use super::domain::ProtectionDomain;
use crate::abi::access::Access;
use crate::abi::uverbs::{RegMr, RegMrReply};
use crate::error::{Error, Refused, Result};
use crate::kernel::commands::DmaBuf;
use crate::kernel::object::Object;
use crate::queue::memory::Pages;
use crate::wqe::header::Remote;

/// A registration of memory that the caller manages, for the raw layer. Dropping it deregisters.
///
/// Safe code registers its own memory with [`create_arena`](ProtectionDomain::create_arena).
///
/// ```
/// # use bnxt_re::{Access, Sge};
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let mut memory = [0; 64];
/// // SAFETY: the memory outlives its region.
/// let region = unsafe { pd.register(&raw mut memory, Access::LOCAL_WRITE) }?;
/// let sge = Sge { address: region.remote().address, length: 64, lkey: region.lkey() };
/// assert_eq!(sge.address, memory.as_ptr() as u64);
/// region.close()?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias("ibv_mr", "mr"))]
pub struct MemoryRegion(Registration<()>);

/// A memory region, with the `M` that keeps its memory allocated. If the kernel refuses to
/// deregister the region, `M` is leaked.
pub(super) struct Registration<M> {
    object: Object,
    keys: RegMrReply,
    iova: u64,
    memory: Option<M>,
    pub pd: ProtectionDomain,
}

/// A boxed owner of memory, which nothing moves or uses while the device has that memory.
pub(super) struct Owner(NonNull<dyn Any + Send>);

// SAFETY: the value is `Send`.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no way to the value.
unsafe impl Sync for Owner {}

impl Owner {
    fn new<M: Send + 'static>(value: M) -> (Self, NonNull<M>) {
        let value = NonNull::from(Box::leak(Box::new(value)));
        (Self(value), value)
    }

    /// The value that it was made from, which must have been an `M`.
    pub fn into_inner<M: 'static>(self) -> M {
        let value = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the pointer came from a box, and this is its last use.
        *unsafe { Box::from_raw(value.as_ptr()) }.downcast().expect("the type is the owner's")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl ProtectionDomain {
    /// Registers the caller's memory, for use with [`Sge`](crate::Sge)s.
    ///
    /// Remote writes and atomics imply [`Access::LOCAL_WRITE`].
    ///
    /// # Safety
    /// The memory must stay allocated until the region is closed or dropped. With remote access, a
    /// peer may use it at any time until then, so no reference to it may exist that forbids that.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(&self, memory: *mut [u8], access: Access) -> Result<MemoryRegion> {
        // SAFETY: passed on to the caller.
        Ok(MemoryRegion(unsafe { self.reg_mr((), memory, memory.addr() as u64, access) }?))
    }

    /// Registers `length` bytes of a dma-buf from `offset`. Requests call the first byte `address`,
    /// which must lie as far into a page as `offset` does.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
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
        let registered = uverbs.reg_dmabuf_mr(self.object.handle(), &range, access)?;
        Ok(MemoryRegion(self.registration(registered, address, ())))
    }

    /// Allocates and registers whole zeroed pages, and returns their start too.
    pub(super) fn allocate(
        &self,
        length: usize,
        access: Access,
    ) -> Result<(Registration<Owner>, *mut u8)> {
        let pages = Pages::new("reg_mr", length.max(1), None)?;
        let bytes = std::ptr::slice_from_raw_parts_mut(pages.start(), length);
        // SAFETY: the pages are new, and the registration owns them.
        let region =
            unsafe { self.reg_mr(Owner::new(pages).0, bytes, bytes.addr() as u64, access) };
        Ok((region?, bytes.cast()))
    }

    /// Registers the bytes that `memory` owns, and returns their place too.
    pub(super) fn adopt<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<(Registration<Owner>, *mut [u8]), Refused<M>> {
        let (owner, mut value) = Owner::new(memory);
        // SAFETY: the value stays where it is, unused, until the owner gives it back or drops it.
        // So this borrow lasts as long as the registration, whatever `as_mut` does.
        unsafe {
            let bytes: *mut [u8] = value.as_mut().as_mut();
            match self.reg_mr(owner, bytes, bytes.addr() as u64, access) {
                Ok(region) => Ok((region, bytes)),
                Err(refused) => Err(refused.map(Owner::into_inner)),
            }
        }
    }

    /// Registers `bytes`, whose first byte requests will call `iova`.
    ///
    /// # Safety
    /// As for [`register`](Self::register). It is enough that `memory` keeps the bytes allocated.
    pub(super) unsafe fn reg_mr<M>(
        &self,
        memory: M,
        bytes: *mut [u8],
        iova: u64,
        access: Access,
    ) -> Result<Registration<M>, Refused<M>> {
        if bytes.is_empty() {
            return Err(Refused::new(Error::limit("reg_mr", "the length", 0, 1), memory));
        }
        let ask = |access: Access| {
            let request = RegMr {
                response: 0,
                start: bytes.cast::<u8>().expose_provenance() as u64,
                length: bytes.len() as u64,
                hca_va: iova,
                pd_handle: self.object.handle(),
                access_flags: completed(access).bits(),
            };
            // SAFETY: passed on to the caller.
            unsafe { self.object.uverbs().reg_mr(&request) }
        };
        // Linux before 5.6 refuses relaxed ordering, which is only a hint.
        let is_hinted = access.contains(Access::RELAXED_ORDERING);
        let outcome = match ask(access) {
            Err(error) if is_hinted && error.errno() == libc::EINVAL => ask(access & Access::all()),
            outcome => outcome,
        };
        match outcome {
            Ok(registered) => Ok(self.registration(registered, iova, memory)),
            Err(error) => Err(Refused::new(error, memory)),
        }
    }

    fn registration<M>(&self, mr: (Object, RegMrReply), iova: u64, memory: M) -> Registration<M> {
        Registration { object: mr.0, keys: mr.1, iova, memory: Some(memory), pd: self.clone() }
    }
}

/// The access flags without bits that have no name here, and with those that the others imply.
fn completed(access: Access) -> Access {
    let access = access & (Access::all() | Access::RELAXED_ORDERING);
    match access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
        true => access | Access::LOCAL_WRITE,
        false => access,
    }
}

impl<M> Registration<M> {
    pub fn lkey(&self) -> u32 {
        self.keys.lkey
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.iova, rkey: self.keys.rkey }
    }

    /// Once this succeeds, neither the adapter nor a peer can reach the memory by this region.
    pub fn deregister(&self) -> Result<()> {
        self.object.destroy().map(drop)
    }

    /// Deregisters the memory, and gives back what owns it.
    pub fn close(mut self) -> Result<M, Refused<Self>> {
        match self.deregister() {
            Ok(()) => Ok(self.memory.take().expect("only closing and dropping take it")),
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}

impl<M> Drop for Registration<M> {
    fn drop(&mut self) {
        self.object.destroy_before(self.memory.take());
    }
}

impl<M> std::fmt::Debug for Registration<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("MemoryRegion").field(&self.remote()).finish()
    }
}

impl MemoryRegion {
    /// The key for this region in a scatter list.
    pub fn lkey(&self) -> u32 {
        self.0.lkey()
    }

    /// The address and the rkey by which a peer reaches the region's first byte.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> Remote {
        self.0.remote()
    }

    /// Deregisters the region. Once this succeeds, neither the adapter nor a peer can reach the
    /// memory.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn close(self) -> Result<(), Refused<Self>> {
        self.0.close().map_err(|refused| refused.map(Self))
    }
}

impl std::fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
