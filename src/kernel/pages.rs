//! Pages that the kernel driver or the device shares with a context.
#![expect(unsafe_code, reason = "device pages")]

use memmap2::MmapRaw;

/// One mapped page of the kernel or the device.
pub struct Page(pub(super) MmapRaw);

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
