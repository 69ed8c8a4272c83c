//! Pages that the kernel driver or the device shares with a context.
#![expect(unsafe_code, reason = "device pages")]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

/// One mapped page of the kernel or the device.
pub struct Page {
    address: usize,
    bytes: usize,
}

impl From<MmapRaw> for Page {
    /// The mapping must start at a page boundary.
    fn from(mapping: MmapRaw) -> Self {
        let mapping = ManuallyDrop::new(mapping);
        Self { address: mapping.as_mut_ptr().expose_provenance(), bytes: mapping.len() }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever has a pointer into it keeps the page.
        unsafe { libc::munmap(self.at::<u8>(0).cast(), self.bytes) };
    }
}

impl Page {
    /// A shared, writable mapping with `MAP_LOCKED`, which memmap2 does not offer.
    pub(super) fn map_locked(fd: BorrowedFd<'_>, offset: u64, bytes: usize) -> io::Result<Self> {
        use libc::{MAP_FAILED, MAP_LOCKED, MAP_SHARED, PROT_READ, PROT_WRITE};
        let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_LOCKED);
        let (fd, offset) = (fd.as_raw_fd(), offset.cast_signed());
        // SAFETY: the kernel chooses a free address.
        match unsafe { libc::mmap(std::ptr::null_mut(), bytes, protection, flags, fd, offset) } {
            MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { address: start.expose_provenance(), bytes }),
        }
    }

    /// The address of the `T` at `offset`, taken modulo the page size and aligned down.
    pub fn at<T>(&self, offset: usize) -> *mut T {
        let step = size_of::<T>();
        std::ptr::with_exposed_provenance_mut(self.address + offset % self.bytes / step * step)
    }

    /// One 32-bit read, as registers need.
    pub fn read(&self, offset: usize) -> u32 {
        // SAFETY: `at` stays inside the mapping and aligned.
        unsafe { self.at::<u32>(offset).read_volatile() }
    }

    /// Sets a 64-bit word of a writable page to `new` if it is `old`. Returns whether it was.
    pub fn replace(&self, offset: usize, old: u64, new: u64) -> bool {
        // SAFETY: `at` stays inside the mapping and aligned.
        let word = unsafe { AtomicU64::from_ptr(self.at(offset)) };
        word.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }
}

/// Where the kernel counts a queue's events, so that the NIC can tell a stale arm.
pub struct TogglePage {
    page: Page,
    offset: usize,
    _handle: Box<dyn Send + Sync>,
}

impl TogglePage {
    /// `handle` is the kernel's object for the page, where there is one to release.
    pub fn new(page: Page, offset: usize, handle: impl Send + Sync + 'static) -> Self {
        Self { page, offset, _handle: Box::new(handle) }
    }

    pub fn toggle(&self) -> u32 {
        self.page.read(self.offset)
    }
}
