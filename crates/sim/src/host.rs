//! The adapter behind the kernel boundary's traits.
#![expect(unsafe_code, reason = "commands carry pointers")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bnxt_re::abi::rdma_cm;
use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};
use bnxt_re::kernel::pages::Page;
use bnxt_re_nic::Nic;
use memmap2::MmapRaw;

use crate::cm_file::CmFile;
use crate::device::Device;
use crate::engine::Engine;
use crate::function::Function;
use crate::kernel::{ContextId, Errno, InFlight, Kernel};
use crate::memory::Caller;
use crate::page::Pages;

/// A machine with one adapter in it.
#[derive(Clone)]
pub struct Machine {
    pub engine: Arc<Engine>,
    /// Tells this adapter's mappings from those of others.
    pub pages_name: Arc<str>,
}

impl Machine {
    pub fn new(engine: Engine) -> Self {
        static ADAPTERS: AtomicU64 = AtomicU64::new(0);
        let pages_name = format!("bnxt-re-sim-{}", ADAPTERS.fetch_add(1, Relaxed)).into();
        Self { engine: Arc::new(engine), pages_name }
    }
}

impl Host for Machine {
    fn read_sysfs(&self, path: &str) -> io::Result<String> {
        Ok(self.engine.with(|Device { sysfs, functions, .. }| {
            sysfs
                .read(path, |index, counter| functions[usize::from(index)].hw_counters.get(counter))
        })?)
    }

    fn list_sysfs(&self, path: &str) -> io::Result<Vec<String>> {
        Ok(self.engine.with(|device| device.sysfs.list(path))?)
    }

    fn open(&self, node: &str) -> io::Result<Box<dyn DeviceFile>> {
        if node == rdma_cm::NODE {
            return Ok(Box::new(CmFile::open(self.engine.clone())?));
        }
        let pages = Pages::new(&self.pages_name)?;
        let (function, context) = self.engine.with(|Device { functions, .. }| {
            let index = functions.iter().position(|it| it.kernel.driver.node() == node);
            let index = index.ok_or(Errno(libc::ENOENT))?;
            functions[index].kernel.open(pages.clone()).map(|context| (index, context))
        })?;
        Ok(Box::new(VerbsFile { machine: self.clone(), function, context, pages }))
    }
}

impl DoorbellCallback for Machine {
    fn ring(&self, register: usize, value: u64) {
        self.engine.with(|device| {
            let Function { kernel, nic, .. } = device.doorbell_owner(register);
            kernel.ring(nic, register, value)
        });
    }

    fn idle(&self) {
        self.engine.idle();
    }
}

/// The device's node, open.
struct VerbsFile {
    machine: Machine,
    function: usize,
    context: ContextId,
    pages: Arc<Pages>,
}

impl VerbsFile {
    /// A forked child is refused, as Linux refuses its writes. It shares the parent's pages,
    /// event files and link, and must leave them alone.
    fn call<T>(
        &self,
        call: impl FnOnce(&mut Kernel, &mut Nic) -> Result<T, Errno>,
    ) -> io::Result<T> {
        let engine = &self.machine.engine;
        if engine.is_inherited() {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        Ok(engine.with(|device| {
            let Function { kernel, nic, .. } = &mut device.functions[self.function];
            call(kernel, nic)
        })?)
    }

    /// Does the slow part of a command, if it has one, while the adapter answers its peers.
    fn finish(&self, in_flight: Option<InFlight>) -> io::Result<()> {
        let Some(in_flight) = in_flight else { return Ok(()) };
        let succeeded = in_flight.run();
        self.call(|kernel, nic| kernel.finish(self.context, nic, in_flight, succeeded))
    }
}

// SAFETY: the NIC reaches memory only through regions and queues, which the commands make and end.
unsafe impl DeviceFile for VerbsFile {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        // SAFETY: our caller promises the same.
        let caller = unsafe { Caller::vouch() };
        self.finish(self.call(|kernel, nic| kernel.write(self.context, nic, caller, command))?)
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: our caller promises the same.
        let caller = unsafe { Caller::vouch() };
        self.finish(self.call(|kernel, nic| kernel.ioctl(self.context, nic, caller, request))?)
    }

    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw> {
        self.call(|kernel, _| kernel.mmap(self.context, offset, length, writable, false))
    }

    fn map_locked(&self, offset: u64, length: usize) -> io::Result<Page> {
        self.call(|kernel, _| kernel.mmap(self.context, offset, length, true, true)).map(Page::from)
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        let engine = &self.machine.engine;
        let plain = engine.with(|device| device.plain_doorbells);
        (!plain).then(|| Box::new(self.machine.clone()) as _)
    }
}

impl AsFd for VerbsFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pages.as_fd()
    }
}

impl Drop for VerbsFile {
    fn drop(&mut self) {
        _ = self.call(|kernel, nic| {
            kernel.close(self.context, nic);
            Ok(())
        });
    }
}
