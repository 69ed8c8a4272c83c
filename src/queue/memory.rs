//! Memory that the device reads and writes.

use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Error, Result};
use crate::kernel::linux::page_size;

/// Whole zeroed pages. It hands out no reference, since the device may write at any time.
pub struct Pages(MmapRaw);

impl Pages {
    pub fn new(verb: &'static str, bytes: usize) -> Result<Self> {
        let map = || -> io::Result<_> {
            let length = bytes.checked_next_multiple_of(page_size());
            let length = length.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOMEM))?;
            let pages = MmapRaw::from(MmapOptions::new().len(length).map_anon()?);
            // After a fork, copy-on-write could part the parent from the pages that are pinned.
            pages.advise(Advice::DontFork)?;
            Ok(pages)
        };
        map().map(Self).map_err(Error::kernel(verb))
    }

    pub fn round_up(bytes: usize) -> usize {
        bytes.next_multiple_of(page_size())
    }

    pub fn start<T>(&self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }

    /// The start as the kernel and the device are told it.
    pub fn address(&self) -> u64 {
        self.0.as_mut_ptr().expose_provenance() as u64
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Gives the memory back but keeps the addresses, which read as zero from now on.
    ///
    /// # Safety
    /// Nothing may hold a reference into the pages.
    #[expect(unsafe_code, reason = "changes the contents")]
    pub unsafe fn discard(&self) {
        // SAFETY: passed on to the caller.
        if unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.is_err() {
            // SAFETY: the mapping is writable. Locked memory cannot be given back.
            unsafe { self.start::<u8>().write_bytes(0, self.bytes()) };
        }
    }
}
