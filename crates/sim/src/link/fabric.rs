//! The file through which stations meet.
#![expect(unsafe_code, reason = "maps shared memory")]

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::directory::make_private_directory;
use super::presence::{self, Presence};
use super::ring::{RING_BYTES, Ring};
use super::table::{FORMAT_VERSION, Table};
use super::totals::Totals;
use crate::log::warn_once;
use crate::os::{self, allocate};
use crate::reserved::Reserved;

/// Rings start on a boundary that suits every page size.
const TABLE_BYTES: usize = size_of::<Table>().next_multiple_of(1 << 16);
/// The lock is held for microseconds, unless its holder is stopped or starved.
const LOCK_PATIENCE: Duration = Duration::from_secs(20);
const LOCK_PERIOD: Duration = Duration::from_micros(200);

/// A network that stations can join. Clones are the same network.
#[derive(Clone, Debug)]
pub struct Fabric(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    file: Reserved<File>,
    /// Absent when no other process can join.
    path: Option<PathBuf>,
    table: MmapRaw,
    /// Within the process, where a private fabric has no file lock.
    threads: Mutex<()>,
}

impl Fabric {
    /// A new network within this process.
    pub fn private() -> io::Result<Self> {
        let file = os::memory_file("bnxt-re-fabric")?;
        file.set_len(TABLE_BYTES as u64)?;
        Self::map(file, None)
    }

    /// The network of all processes that name `directory`, which is made if missing.
    pub fn shared(directory: &Path) -> io::Result<Self> {
        make_private_directory(directory)?;
        let path = std::path::absolute(directory)?.join(format!("fabric.v{FORMAT_VERSION}"));
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(&path)?;
        allocate(&file, 0, TABLE_BYTES)?;
        Self::map(file, Some(path))
    }

    fn map(file: File, path: Option<PathBuf>) -> io::Result<Self> {
        let table = MmapOptions::new().len(TABLE_BYTES).map_raw(&file)?;
        let threads = Mutex::new(());
        Ok(Self(Arc::new(Shared { file: Reserved::new(file), path, table, threads })))
    }

    pub(super) fn table(&self) -> &Table {
        // SAFETY: the mapping is aligned, large enough and lives as long as `self`, and a table
        // is all atomics, for which any bytes are valid.
        unsafe { &*self.0.table.as_ptr().cast() }
    }

    /// Maps the ring between two slots. Without it, their frames are lost.
    pub(super) fn ring(&self, from: usize, to: usize) -> Option<Ring> {
        static TOLD: AtomicBool = AtomicBool::new(false);
        let explain = |error: &io::Error| {
            let remedy = match &self.0.path {
                Some(path) => format!("; make room for {}, or set BNXT_RE_DIR", path.display()),
                None => String::new(),
            };
            warn_once(
                &TOLD,
                format_args!("packets are lost for want of shared memory: {error}{remedy}"),
            );
        };
        self.map_ring(from, to).inspect_err(explain).ok()
    }

    /// Rings of low slots come first, so the file stays short.
    fn map_ring(&self, from: usize, to: usize) -> io::Result<Ring> {
        let index = if from >= to { from * from + to } else { to * to + to + 1 + from };
        let offset = (TABLE_BYTES + index * RING_BYTES) as u64;
        allocate(&self.0.file, offset, RING_BYTES)?;
        let mut options = MmapOptions::new();
        Ok(Ring::new(options.offset(offset).len(RING_BYTES).map_raw(&*self.0.file)?))
    }

    /// The counters that all stations know by `name`.
    pub(super) fn totals(&self, name: &str) -> io::Result<Totals> {
        let Some(path) = &self.0.path else { return Totals::private() };
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        Totals::map(&options.open(path.with_file_name(name))?)
    }

    /// Gives back the rings' memory. No station may be left.
    pub(super) fn discard_rings(&self) -> io::Result<()> {
        self.0.file.set_len(TABLE_BYTES as u64)
    }

    /// Runs `action` while no other thread or process runs one.
    pub(super) fn exclusively<T>(&self, action: impl FnOnce() -> T) -> io::Result<T> {
        let _threads = self.0.threads.lock();
        let Some(path) = &self.0.path else {
            return Ok(action());
        };
        // Most callers can pass on no more than an errno.
        static TOLD: AtomicBool = AtomicBool::new(false);
        let file = lock(path, LOCK_PATIENCE)
            .inspect_err(|error| warn_once(&TOLD, format_args!("{error}")))?;
        let result = action();
        // Closing is not enough, if a child has been forked meanwhile.
        file.unlock().map(|()| result)
    }

    /// Marks `slot` as held by this process for as long as the result lives.
    pub(super) fn hold(&self, slot: usize) -> io::Result<Option<Presence>> {
        let hold = |path: &PathBuf| Presence::hold(path, &self.0.file, slot);
        self.0.path.as_ref().map(hold).transpose()
    }

    /// Whether the process that took `slot` still runs.
    pub(super) fn is_held(&self, slot: usize) -> bool {
        self.0.path.is_none() || presence::is_held(&self.0.file, slot)
    }
}

/// Locks a new opening of the file. A lasting one would be shared with forked children, and they
/// would keep the lock of a parent that is killed.
pub(super) fn lock(path: &Path, patience: Duration) -> io::Result<File> {
    let failed = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot lock {}: {error}", path.display()))
    };
    let file = File::options().write(true).open(path).map_err(failed)?;
    let deadline = Instant::now() + patience;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(LOCK_PERIOD)
            }
            Err(TryLockError::WouldBlock) => {
                let reason =
                    format!("another process has held it for {patience:?}; is one stopped?");
                return Err(failed(io::Error::new(io::ErrorKind::TimedOut, reason)));
            }
        }
    }
}
