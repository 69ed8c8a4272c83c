//! Doorbells as hardware gets them: plain stores, from the provider's fast path.
//!
//! The provider is given no callback. Its doorbell page is made read-only, and the fault rings.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::{io, mem, ptr};

use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};
use bnxt_re::kernel::pages::Page;
use bnxt_re_sim::{Adapter, store};
use memmap2::MmapRaw;

use super::spy;

/// When this is set, every test's doorbells are plain stores.
pub const VARIABLE: &str = "BNXT_RE_TEST_PLAIN_STORES";

/// The length and the adapter of each doorbell mapping. None is removed, since a forked child that
/// drops its contexts could find the lock held.
static PAGES: Mutex<BTreeMap<usize, (usize, Weak<Adapter>)>> = Mutex::new(BTreeMap::new());

pub fn host(adapter: &Adapter) -> Arc<dyn Host> {
    // SAFETY: zero is valid for every field, and the handler has the type that its flags say.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGSEGV, &raw const action, ptr::null_mut()), 0);
    }
    Arc::new(Trap(adapter.host(), adapter.clone().into()))
}

/// A doorbell's fault is in effect a call from the provider, so it may lock and allocate.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler with `SA_SIGINFO`.
    unsafe {
        let register = (*info).si_addr().addr();
        match owner(register).and_then(|it| Some((it, store::step_over(&mut *context.cast())?))) {
            Some((adapter, value)) => spy::uncounted(|| adapter.doorbell().ring(register, value)),
            // A real fault happens again on return.
            None => _ = libc::signal(signal, libc::SIG_DFL),
        }
    }
}

fn owner(address: usize) -> Option<Arc<Adapter>> {
    let pages = PAGES.lock().ok()?;
    let (start, (length, adapter)) = pages.range(..=address).next_back()?;
    adapter.upgrade().filter(|_| address - start < *length)
}

struct Trap<T>(T, Arc<Adapter>);

impl Host for Trap<Arc<dyn Host>> {
    fn read_sysfs(&self, path: &str) -> io::Result<String> {
        self.0.read_sysfs(path)
    }

    fn list_sysfs(&self, path: &str) -> io::Result<Vec<String>> {
        self.0.list_sysfs(path)
    }

    fn open(&self, node: &str) -> io::Result<Box<dyn DeviceFile>> {
        Ok(Box::new(Trap(self.0.open(node)?, self.1.clone())))
    }
}

impl AsFd for Trap<Box<dyn DeviceFile>> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

// SAFETY: every command reaches the adapter.
unsafe impl DeviceFile for Trap<Box<dyn DeviceFile>> {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.0.write(command) }
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.0.ioctl(request) }
    }

    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw> {
        let mapping = self.0.map(offset, length, writable)?;
        let start = mapping.as_mut_ptr();
        if self.1.is_doorbell(start.addr()) {
            PAGES.lock().unwrap().insert(start.addr(), (length, Arc::downgrade(&self.1)));
            // SAFETY: the mapping is new, and only the provider will store to it.
            assert_eq!(unsafe { libc::mprotect(start.cast(), length, libc::PROT_READ) }, 0);
        }
        Ok(mapping)
    }

    fn map_locked(&self, offset: u64, length: usize) -> io::Result<Page> {
        self.0.map_locked(offset, length)
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        None
    }
}
