//! The pages that the bnxt_re driver shares with a context, and its own ioctl methods.
#![expect(unsafe_code, reason = "device pages")]

use std::sync::Arc;

use memmap2::MmapRaw;
use zerocopy::IntoBytes;

use super::call::Call;
use super::linux::page_size;
use super::object::{Kind, Object};
use super::uverbs::Uverbs;
use crate::abi::driver::{NOTIFY_DRIVER, alloc_page, toggle_page};
use crate::error::{Error, Result};

/// One mapped page of the kernel or the device.
pub struct Page(MmapRaw);

impl Page {
    /// The address of the `T` at `offset`, taken modulo the page size and aligned down.
    pub fn at<T>(&self, offset: usize) -> *mut T {
        let offset = offset % self.0.len() / size_of::<T>() * size_of::<T>();
        self.0.as_mut_ptr().wrapping_add(offset).cast()
    }

    /// One 32-bit read, as registers need.
    pub fn read(&self, offset: usize) -> u32 {
        // SAFETY: `at` stays inside the mapping and aligned.
        unsafe { self.at::<u32>(offset).read_volatile() }
    }
}

/// Where the kernel counts a queue's events, so that the NIC can tell a stale arm.
pub struct TogglePage {
    page: Page,
    offset: usize,
    _handle: Object,
}

impl TogglePage {
    pub fn toggle(&self) -> u32 {
        self.page.read(self.offset)
    }
}

impl Uverbs {
    pub fn map_page(&self, verb: &'static str, offset: u64, writable: bool) -> Result<Page> {
        self.file().map(offset, page_size(), writable).map(Page).map_err(Error::kernel(verb))
    }

    /// Allocates and maps a page that lasts as long as the context. Returns its DPI too.
    pub fn alloc_page(&self, verb: &'static str, page_type: u64) -> Result<(Page, u32)> {
        use alloc_page::*;
        let (mut offset, mut length, mut dpi) = (0u64, 0u32, 0u32);
        let call = Call::new(METHOD)
            .creates(HANDLE)
            .constant(TYPE, page_type)
            .output(MMAP_OFFSET, offset.as_mut_bytes())
            .output(MMAP_LENGTH, length.as_mut_bytes())
            .output(DPI, dpi.as_mut_bytes());
        // SAFETY: the inputs hold no address.
        unsafe { self.call(verb, call) }?;
        Ok((self.map_page(verb, offset, page_type != TYPE_PACING_DATA)?, dpi))
    }

    pub fn toggle_page(
        self: &Arc<Self>,
        verb: &'static str,
        queue_type: u64,
        queue_id: u32,
    ) -> Result<TogglePage> {
        use toggle_page::*;
        let (mut page, mut offset, mut length) = (0u64, 0u32, 0u32);
        let call = Call::new(GET)
            .creates(HANDLE)
            .constant(TYPE, queue_type)
            .input(QUEUE_ID, queue_id.as_bytes())
            .output(MMAP_PAGE, page.as_mut_bytes())
            .output(MMAP_LENGTH, length.as_mut_bytes())
            .output(OFFSET_IN_PAGE, offset.as_mut_bytes());
        // SAFETY: the inputs hold no address.
        let handle = unsafe { self.call(verb, call) }?;
        let handle = Object::new(self.clone(), Kind::TogglePage, handle);
        let page = self.map_page(verb, page, false)?;
        Ok(TogglePage { page, offset: offset as usize, _handle: handle })
    }

    /// Tells the driver that the doorbell FIFO is nearly full.
    pub fn raise_pacing_alarm(&self) -> Result<()> {
        // SAFETY: the call holds no address.
        unsafe { self.call("notify_driver", Call::new(NOTIFY_DRIVER)) }.map(drop)
    }
}
