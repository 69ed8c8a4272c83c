//! The pages that the driver shares with a context.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::FallocateFlags;

use crate::memory::page_size;
use crate::os;
use crate::reserved::Reserved;

/// The memory behind one open device node. No page of it is used twice.
pub struct Pages {
    file: Reserved<File>,
    length: AtomicU64,
}

impl Pages {
    /// `name` shows in the process's list of mappings.
    pub fn new(name: &str) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            file: Reserved::new(os::memory_file(name)?),
            length: AtomicU64::new(0),
        }))
    }

    /// A new page of zeros.
    pub fn allocate(self: &Arc<Self>) -> io::Result<Arc<Page>> {
        let size = page_size() as u64;
        let offset = self.length.fetch_add(size, Relaxed);
        self.file.set_len(offset + size)?;
        Ok(Arc::new(Page { pages: self.clone(), offset }))
    }

    /// How many pages with this `name` the process has mapped.
    pub fn count_mapped(name: &str) -> io::Result<usize> {
        const HEXADECIMAL: u32 = 16;
        let pages_in = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] =
                [start, end].map(|text| usize::from_str_radix(text, HEXADECIMAL).ok());
            Some((end? - start?) / page_size())
        };
        let path = format!("/memfd:{name} ");
        let mappings = fs::read_to_string("/proc/self/maps")?;
        Ok(mappings.lines().filter(|line| line.contains(&path)).filter_map(pages_in).sum())
    }
}

impl AsFd for Pages {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// One page. The adapter goes through the file, so a mapping's protection never stops it.
pub struct Page {
    pages: Arc<Pages>,
    offset: u64,
}

impl Page {
    pub fn map(&self, writable: bool) -> io::Result<MmapRaw> {
        let mut options = MmapOptions::new();
        options.offset(self.offset).len(page_size());
        if writable {
            options.map_raw(&*self.pages.file)
        } else {
            options.map_raw_read_only(&*self.pages.file)
        }
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.pages.file.read_exact_at(out, self.offset + offset as u64)
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.pages.file.write_all_at(data, self.offset + offset as u64)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = rustix::fs::fallocate(&*self.pages.file, mode, self.offset, page_size() as u64);
    }
}
