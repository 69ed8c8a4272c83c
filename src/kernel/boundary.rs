//! The byte-level boundary to the kernel. Linux stands behind it, or the software adapter.
#![expect(unsafe_code, reason = "commands carry pointers")]

use std::io;
use std::os::fd::AsFd;

use memmap2::MmapRaw;

use super::pages::Page;

/// A machine's RDMA devices, as sysfs and `/dev/infiniband` show them.
pub trait Host: Send + Sync {
    /// Reads the file at `path` below `/sys`, such as `class/infiniband_verbs/abi_version`.
    fn read_sysfs(&self, path: &str) -> io::Result<String>;

    /// Names the entries of the directory at `path` below `/sys`.
    fn list_sysfs(&self, path: &str) -> io::Result<Vec<String>>;

    /// Opens `node` in `/dev/infiniband`, such as `uverbs0` or `rdma_cm`.
    fn open(&self, node: &str) -> io::Result<Box<dyn DeviceFile>>;
}

/// An open device node. Errors carry the kernel's errno, and dropping it is `close`.
///
/// The descriptor is for `poll` and `O_NONBLOCK` only: commands go through the methods.
///
/// # Safety
/// It must act as the kernel and the NIC do, since the library lends it memory on its word. It may
/// touch only what a command names, and leave that alone once it has said that the object is stopped
/// or destroyed. A descriptor in a reply must be newly opened, and a mapping as long as was asked.
pub unsafe trait DeviceFile: AsFd + Send + Sync {
    /// `write(2)` of one whole command.
    ///
    /// # Safety
    /// Every address in the command must be valid for what the command does with it.
    unsafe fn write(&self, command: &[u8]) -> io::Result<()>;

    /// `ioctl(2)` with `RDMA_VERBS_IOCTL`. `request` is a header and its attributes.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()>;

    /// A shared `mmap(2)`.
    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw>;

    /// A writable `mmap(2)` with `MAP_LOCKED`, by which Broadcom's driver knows a page of doorbell
    /// copies. To other drivers the flag means nothing.
    fn map_locked(&self, offset: u64, length: usize) -> io::Result<Page> {
        self.map(offset, length, true).map(Page::from)
    }

    /// The software adapter's stand-in for doorbell stores. Hardware has none.
    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>>;
}

/// Takes the place of the store to the doorbell page, which plain memory cannot notice.
pub trait DoorbellCallback: Send + Sync {
    /// `value` is meant for the address `register`, in a page from [`DeviceFile::map`].
    fn ring(&self, register: usize, value: u64);

    /// A poll found nothing, so its thread is free to do the adapter's work.
    fn idle(&self);
}

/// The symbol through which a preloaded shim offers its [`DoorbellCallback`].
///
/// Its type is `extern "C" fn(register: usize, value: u64)`, and register 0 means `idle`.
pub const DOORBELL_SYMBOL: &std::ffi::CStr = c"bnxt_re_software_doorbell";
