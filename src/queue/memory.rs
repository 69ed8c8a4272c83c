//! Memory that the device reads and writes.
#![expect(unsafe_code, reason = "raw pages")]

use std::io;

use memmap2::{MmapOptions, MmapRaw};

use crate::error::{Error, Result};
use crate::kernel::linux::page_size;
use crate::kernel::object::Object;

/// Fails with `ENOMEM` unless the heap has room for an object that holds this many `requests`.
///
/// An allocation that fails in Rust ends the program, so a constructor asks first. It maps as much
/// as the shadow queues, the small allocations and a doubling of every table could take.
pub fn ensure_heap_room(verb: &'static str, requests: u32) -> Result<()> {
    const SMALL_ALLOCATIONS: usize = 2 << 20;
    const PER_REQUEST: usize = 128;
    const PER_OBJECT: usize = 512;
    let bytes = SMALL_ALLOCATIONS + requests as usize * PER_REQUEST + Object::count() * PER_OBJECT;
    // SAFETY: the calls touch only the new mapping, to which nothing refers.
    let fits = unsafe {
        // It is made writable only once it is unlocked, or `mlockall` would have it all faulted in.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
        start != libc::MAP_FAILED && {
            libc::munlock(start, bytes);
            let status = libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_WRITE);
            libc::munmap(start, bytes);
            status == 0
        }
    };
    if fits { Ok(()) } else { Err(Error::from_errno(verb, libc::ENOMEM)) }
}

/// Whether the process has called `mlockall` with `MCL_FUTURE`. Locked pages cannot be discarded.
pub fn locks_new_mappings() -> io::Result<bool> {
    Ok(Pages::map(page_size())?.advise(libc::MADV_DONTNEED).is_err())
}

/// A program's own source of ring memory.
pub trait Allocator: Send + Sync {
    /// That many bytes, which are whole pages. `None` leaves it to the library.
    fn allocate(&self, bytes: usize) -> Option<io::Result<Pages>>;
}

/// Whole zeroed pages. It hands out no reference, since the device may write at any time.
pub struct Pages {
    address: usize,
    bytes: usize,
    source: Source,
}

enum Source {
    Mapped { _mapping: MmapRaw },
    Borrowed { give_back: Box<dyn Fn() + Send + Sync> },
}

impl Pages {
    pub fn new(verb: &'static str, bytes: usize, from: Option<&dyn Allocator>) -> Result<Self> {
        let allocate = || -> io::Result<_> {
            let bytes = bytes.checked_next_multiple_of(page_size());
            let bytes = bytes.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOMEM))?;
            from.and_then(|it| it.allocate(bytes)).unwrap_or_else(|| Self::map(bytes))
        };
        allocate().map_err(Error::kernel(verb))
    }

    fn map(bytes: usize) -> io::Result<Self> {
        let mapping = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        let address = mapping.as_mut_ptr().expose_provenance();
        let pages = Self { address, bytes, source: Source::Mapped { _mapping: mapping } };
        // After a fork, copy-on-write could part the parent from the pages that are pinned.
        pages.advise(libc::MADV_DONTFORK).map(|()| pages)
    }

    /// Takes memory from an [`Allocator`]'s caller, and zeroes it. Forks are that one's concern.
    ///
    /// # Safety
    /// The memory must be writable, and be used for nothing else until `give_back` is called.
    pub unsafe fn borrow(
        start: *mut u8,
        bytes: usize,
        give_back: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let source = Source::Borrowed { give_back: Box::new(give_back) };
        let pages = Self { address: start.expose_provenance(), bytes, source };
        if !pages.address.is_multiple_of(page_size()) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        // SAFETY: passed on to the caller.
        unsafe { pages.discard() };
        Ok(pages)
    }

    fn advise(&self, advice: libc::c_int) -> io::Result<()> {
        // SAFETY: the pages are ours, and no reference leads into them.
        let status = unsafe { libc::madvise(self.start(), self.bytes, advice) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    pub fn round_up(bytes: usize) -> usize {
        bytes.next_multiple_of(page_size())
    }

    pub fn start<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The start as the kernel and the device are told it.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Zeroes the pages. If it can, it does so by giving the memory back and keeping the addresses.
    ///
    /// # Safety
    /// Nothing may hold a reference into the pages.
    pub unsafe fn discard(&self) {
        if matches!(self.source, Source::Borrowed { .. })
            || self.advise(libc::MADV_DONTNEED).is_err()
        {
            // SAFETY: the pages are writable.
            unsafe { self.start::<u8>().write_bytes(0, self.bytes) };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Source::Borrowed { give_back } = &self.source {
            give_back();
        }
    }
}
