//! Stands between the provider and the adapter, to tell what each of them does on this thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bnxt_re::Device;
use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};
use bnxt_re::kernel::pages::Page;
use bnxt_re_sim::{Adapter, Profile};
use memmap2::MmapRaw;

use super::Rig;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static HEAP_BYTES: Cell<isize> = const { Cell::new(0) };
    static COMMANDS: Cell<u64> = const { Cell::new(0) };
}

/// How often this thread has allocated, but for the adapter's work on a spied context.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// What this thread has allocated less what it has freed, with the same exception.
pub fn heap_bytes() -> isize {
    HEAP_BYTES.get()
}

/// How many commands this thread has sent through spied contexts.
pub fn commands() -> u64 {
    COMMANDS.get()
}

pub fn rig(adapter: &Adapter) -> Rig {
    let device = Device::list_on(Arc::new(Spy(super::host(adapter)))).unwrap().remove(0);
    Rig::new(adapter, device.open().unwrap())
}

pub fn on_every_profile(test: impl Fn(&Rig)) {
    super::on(Profile::ALL, |plain| test(&rig(&plain.adapter)));
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the counters need no allocation.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_add_unsigned(layout.size()));
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Leaves the heap's counters as they were.
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let before = (ALLOCATIONS.get(), HEAP_BYTES.get());
    let result = work();
    ALLOCATIONS.set(before.0);
    HEAP_BYTES.set(before.1);
    result
}

struct Spy<T>(T);

impl Host for Spy<Arc<dyn Host>> {
    fn read_sysfs(&self, path: &str) -> io::Result<String> {
        self.0.read_sysfs(path)
    }

    fn list_sysfs(&self, path: &str) -> io::Result<Vec<String>> {
        self.0.list_sysfs(path)
    }

    fn open(&self, node: &str) -> io::Result<Box<dyn DeviceFile>> {
        Ok(Box::new(Spy(self.0.open(node)?)))
    }
}

impl AsFd for Spy<Box<dyn DeviceFile>> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

// SAFETY: a command either reaches the adapter or fails.
unsafe impl DeviceFile for Spy<Box<dyn DeviceFile>> {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        COMMANDS.set(COMMANDS.get() + 1);
        // SAFETY: passed on to the caller.
        uncounted(|| unsafe { self.0.write(command) })
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        COMMANDS.set(COMMANDS.get() + 1);
        // SAFETY: passed on to the caller.
        uncounted(|| unsafe { self.0.ioctl(request) })
    }

    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw> {
        uncounted(|| self.0.map(offset, length, writable))
    }

    fn map_locked(&self, offset: u64, length: usize) -> io::Result<Page> {
        uncounted(|| self.0.map_locked(offset, length))
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        Some(Box::new(Spy(self.0.doorbell_callback()?)))
    }
}

impl DoorbellCallback for Spy<Box<dyn DoorbellCallback>> {
    fn ring(&self, register: usize, value: u64) {
        uncounted(|| self.0.ring(register, value));
    }

    fn idle(&self) {
        uncounted(|| self.0.idle());
    }
}
