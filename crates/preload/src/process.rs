//! This process's adapter. A forked child starts one of its own.
#![expect(unsafe_code, reason = "handles fork")]

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::{io, panic, process, ptr};

use bnxt_re::kernel::boundary::{DoorbellCallback, Host};
use bnxt_re::kernel::stderr::warn;
use bnxt_re_sim::{Adapter, Environment, uncancellable};
use parking_lot::Mutex;

use crate::tree::Tree;
use crate::{controls, last_thread};

/// How many forks lie between the process that loaded the shim and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A static that starts empty again in a forked child.
///
/// The parent's value is leaked there, as its locks may be held by threads that the child lacks.
pub struct PerProcess<T>(AtomicPtr<Slot<T>>);

struct Slot<T> {
    generation: u32,
    process: u32,
    value: OnceLock<T>,
    /// The parent's, so that a leak checker still finds it.
    _inherited: AtomicPtr<Self>,
}

impl<T: Send + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    fn current(slot: *mut Slot<T>) -> Option<&'static Slot<T>> {
        // SAFETY: a slot is never freed once it is published.
        unsafe { slot.as_ref() }.filter(|slot| slot.generation == GENERATION.load(Relaxed))
    }

    pub fn get(&self) -> Option<&'static T> {
        Self::current(self.0.load(Acquire))?.value.get()
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &'static T {
        count_forks();
        loop {
            let old = self.0.load(Acquire);
            if let Some(slot) = Self::current(old) {
                return slot.value.get_or_init(make);
            }
            let generation = GENERATION.load(Relaxed);
            let slot = Slot {
                generation,
                process: process::id(),
                value: OnceLock::new(),
                _inherited: old.into(),
            };
            // A thread that loses this race leaks an empty slot.
            _ = self.0.compare_exchange(old, Box::into_raw(Box::new(slot)), AcqRel, Acquire);
        }
    }

    /// True in a child of `vfork`, which runs in its parent's memory and must change nothing.
    pub fn is_borrowed(&self) -> bool {
        Self::current(self.0.load(Acquire)).is_some_and(|slot| slot.process != process::id())
    }
}

fn count_forks() {
    static COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    if !COUNTING.swap(true, Relaxed) {
        // SAFETY: the handler only touches an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

static PROCESS: PerProcess<Option<Process>> = PerProcess::new();

pub struct Process {
    pub adapter: Adapter,
    pub host: Arc<dyn Host>,
    pub doorbell: Box<dyn DoorbellCallback>,
    tree: Mutex<Tree>,
}

impl Process {
    /// The adapter, if it has been started.
    pub fn running() -> Option<&'static Self> {
        PROCESS.get()?.as_ref()
    }

    /// The adapter, which starts on first use. A failure is explained once.
    pub fn start() -> io::Result<&'static Self> {
        let explain = |error: &_| warn(format_args!("the software adapter cannot start: {error}"));
        let process =
            PROCESS.get_or_init(|| uncancellable(|| Self::new().inspect_err(explain).ok()));
        process.as_ref().ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    }

    fn new() -> io::Result<Self> {
        // The shim has a standard library of its own, so a Rust program's hook is not touched.
        panic::set_hook(Box::new(|panic| {
            warn(format_args!("the software adapter {panic}"));
            process::abort();
        }));
        let environment = Environment::read()?;
        let adapter = environment.start()?;
        last_thread::note_adapter_runs();
        controls::apply_variable(&adapter)?;
        let host = adapter.host();
        let tree = Tree::new(&environment.directory)?.into();
        Ok(Self { doorbell: adapter.doorbell(), adapter, host, tree })
    }

    /// Where the file in `/sys` or `/dev` that a program calls `path` really is.
    pub fn locate(&self, path: &str) -> io::Result<CString> {
        let place = uncancellable(|| self.tree.lock().locate(self.adapter.sysfs(), path))
            .inspect_err(|error| warn(format_args!("cannot show {path}: {error}")))?;
        Ok(CString::new(place.into_os_string().into_vec())?)
    }
}
