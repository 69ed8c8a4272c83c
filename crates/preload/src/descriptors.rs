//! Which of the program's descriptors are the shim's.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bnxt_re::kernel::boundary::DeviceFile;
use bnxt_re_sim::reserved::{MAX_DESCRIPTORS, Reserved};
use bnxt_re_sim::uncancellable;
use parking_lot::Mutex;

use crate::process::PerProcess;

const WORD_BITS: usize = u64::BITS as usize;

/// A bit for each of ours, so that calls on all others take no lock. A forked child keeps it.
static OURS: [AtomicU64; MAX_DESCRIPTORS / WORD_BITS] = [const { AtomicU64::new(0) }; _];
/// No descriptor from here on has ever been ours.
static END: AtomicUsize = AtomicUsize::new(0);
static OBJECTS: PerProcess<Mutex<BTreeMap<RawFd, Arc<Object>>>> = PerProcess::new();

pub enum Object {
    Node(Node),
    /// The kernel's end of a netlink socket.
    Netlink(Reserved<UnixDatagram>),
}

pub struct Node {
    pub file: Box<dyn DeviceFile>,
    pub number: libc::dev_t,
}

fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((OURS.get(fd / WORD_BITS)?, 1 << (fd % WORD_BITS)))
}

fn is_ours(fd: RawFd) -> bool {
    bit(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

/// The lock is released before the object is used, since a command may block.
fn object(fd: RawFd) -> Option<Arc<Object>> {
    OBJECTS.get()?.lock().get(&fd).cloned()
}

pub fn insert(fd: RawFd, object: Arc<Object>) -> io::Result<()> {
    let (word, bit) = bit(fd).ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
    let _replaced = OBJECTS.get_or_init(Mutex::default).lock().insert(fd, object);
    END.fetch_max(fd as usize + 1, Relaxed);
    word.fetch_or(bit, Relaxed);
    Ok(())
}

/// Runs `action` if `fd` is a device node. One inherited over `fork` is refused, as Linux
/// refuses commands written from another process.
pub fn with_node<T>(
    fd: RawFd,
    action: impl FnOnce(&Node) -> io::Result<T>,
) -> Option<io::Result<T>> {
    match is_ours(fd).then(|| object(fd))?.as_deref() {
        Some(Object::Node(node)) => Some(action(node)),
        Some(Object::Netlink(_)) => None,
        None => Some(Err(io::Error::from_raw_os_error(libc::EACCES))),
    }
}

/// Runs `action` if `fd` is a netlink socket.
pub fn with_netlink<T>(fd: RawFd, action: impl FnOnce(&UnixDatagram) -> T) -> Option<T> {
    match &*is_ours(fd).then(|| object(fd))?? {
        Object::Netlink(kernel) => Some(action(kernel)),
        Object::Node(_) => None,
    }
}

/// `fd` is being closed.
pub fn remove(fd: RawFd) {
    if let Some((word, bit)) = bit(fd)
        && is_ours(fd)
        && !OBJECTS.is_borrowed()
    {
        word.fetch_and(!bit, Relaxed);
        // Dropping the object closes descriptors of its own, so it waits for the lock's release.
        let object = OBJECTS.get().and_then(|objects| objects.lock().remove(&fd));
        uncancellable(|| drop(object));
    }
}

pub fn remove_range(first: u32, last: u32) {
    let end = END.load(Relaxed).min(last as usize + 1);
    (first as usize..end).for_each(|fd| remove(fd as RawFd));
}

/// `copy` is the result of a call that duplicates `fd`, and is returned.
pub fn duplicated(fd: RawFd, copy: RawFd) -> RawFd {
    if copy >= 0 && copy != fd {
        remove(copy);
        if is_ours(fd)
            && !OBJECTS.is_borrowed()
            && let Some(object) = object(fd)
        {
            // A copy above the ceiling stays a plain descriptor.
            _ = insert(copy, object);
        }
    }
    copy
}
