//! Proof that a station's process lives: a file lock, which the kernel drops however it dies.
#![expect(unsafe_code, reason = "calls fcntl")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::reserved::Reserved;

/// Keeps the lock on one slot's byte.
#[expect(dead_code, reason = "the fields are held, not read")]
pub enum Presence {
    /// A mapping keeps the lock's open file alive, and can be kept from forked children, which
    /// would otherwise make a dead parent look alive.
    Mapping(MmapRaw),
    /// For stacked file systems, where a mapping holds the file underneath.
    Descriptor(Reserved<File>),
}

impl Presence {
    /// `observer` is another opening of the file at `path`.
    pub fn hold(path: &Path, observer: &File, slot: usize) -> io::Result<Self> {
        let lock = || -> io::Result<File> {
            let file = File::options().read(true).write(true).open(path)?;
            lock_command(&file, libc::F_OFD_SETLK, slot)?;
            Ok(file)
        };
        let mapping = MmapOptions::new().len(1).map_raw(&lock()?)?;
        mapping.advise(Advice::DontFork)?;
        if is_held(observer, slot) {
            Ok(Self::Mapping(mapping))
        } else {
            lock().map(Reserved::new).map(Self::Descriptor)
        }
    }
}

/// When in doubt the slot counts as held, so that it is never given out twice.
pub fn is_held(file: &File, slot: usize) -> bool {
    !lock_command(file, libc::F_OFD_GETLK, slot).is_ok_and(|kind| kind == libc::F_UNLCK)
}

fn lock_command(file: &File, command: libc::c_int, slot: usize) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: slot as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
