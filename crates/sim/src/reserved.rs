//! The adapter's own descriptors, which the shim keeps the program from closing.
//!
//! A program that closes all descriptors would otherwise get their numbers for its next files, and
//! the adapter would write to those.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Above the numbers that shells and programs pick for `dup2`.
const FLOOR: RawFd = 256;
/// Linux's usual ceiling, `fs.nr_open`.
pub const MAX_DESCRIPTORS: usize = 1 << 20;
const NOBODY: u32 = 0;
/// With an owner, this marks the program's end of an event file, which it may close.
const EVENT_FILE: u32 = 1 << 31;

/// The process that reserved each. A forked child has no use for its parent's, and may close them.
static OWNERS: [AtomicU32; MAX_DESCRIPTORS] = [const { AtomicU32::new(NOBODY) }; _];
static END: AtomicU32 = AtomicU32::new(0);

/// A file whose descriptor is reserved until this is dropped.
#[derive(Debug)]
pub struct Reserved<T: AsRawFd>(T);

impl<T: AsFd + AsRawFd + From<OwnedFd>> Reserved<T> {
    /// Moves `file` out of the program's way, if the limit on descriptors allows.
    pub fn new(mut file: T) -> Self {
        if let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(&file, FLOOR) {
            file = copy.into();
        }
        if let Some(owner) = owner(file.as_raw_fd()) {
            owner.store(process::id(), Relaxed);
            END.fetch_max(file.as_raw_fd() as u32 + 1, Relaxed);
        }
        Self(file)
    }
}

impl<T: AsRawFd> Deref for Reserved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Reserved<T> {
    fn drop(&mut self) {
        if let Some(owner) = owner(self.0.as_raw_fd()) {
            owner.store(NOBODY, Relaxed);
        }
    }
}

fn owner(fd: RawFd) -> Option<&'static AtomicU32> {
    OWNERS.get(usize::try_from(fd).ok()?)
}

/// Whether this process has reserved `fd`. For all others it takes no lock or system call.
pub fn contains(fd: RawFd) -> bool {
    let owner = owner(fd).map_or(NOBODY, |owner| owner.load(Relaxed));
    owner != NOBODY && owner & EVENT_FILE == 0 && owner == process::id()
}

pub(crate) fn mark_event_file(fd: RawFd) {
    owner(fd).inspect(|owner| owner.store(process::id() | EVENT_FILE, Relaxed));
}

/// Whether `fd`, which is being closed, was handed to this process as an event file.
pub fn take_event_file(fd: RawFd) -> bool {
    owner(fd).filter(|owner| owner.load(Relaxed) & EVENT_FILE != 0).is_some_and(|owner| {
        owner.compare_exchange(process::id() | EVENT_FILE, NOBODY, Relaxed, Relaxed).is_ok()
    })
}

/// No descriptor from here on has ever been reserved.
pub fn end() -> u32 {
    END.load(Relaxed)
}
