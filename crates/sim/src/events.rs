//! Event files. Each is a pipe, so that plain `read`, `poll` and `epoll` work on it.
#![expect(unsafe_code, reason = "calls fcntl, poll and splice")]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr;
use std::sync::{Arc, Weak};

use bnxt_re::abi::uverbs;
use zerocopy::IntoBytes;

use crate::reserved::Reserved;

/// An asynchronous event, numbered as in `enum ibv_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqError = 14,
    SrqLimitReached = 15,
    LastWqeReached = 16,
}

/// The kernel's end of an event file.
pub struct EventFile {
    writer: Reserved<File>,
    queue: Weak<EventQueue>,
}

impl EventFile {
    /// Returns the program's end too.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        // SAFETY: it takes no pointer.
        if unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((
            Self { writer: Reserved::new(OwnedFd::from(writer).into()), queue: Weak::new() },
            reader.into(),
        ))
    }

    /// Whether the program, or a queue of its, still has the file open.
    pub fn is_open(&self) -> bool {
        let mut query = libc::pollfd { fd: self.writer.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: the pointer is to one entry.
        unsafe { libc::poll(&raw mut query, 1, 0) <= 0 }
    }

    /// Whether `reader` is the program's end of this file.
    pub fn is_read_by(&self, reader: &File) -> bool {
        let identity = |file: &File| file.metadata().ok().map(|data| (data.dev(), data.ino()));
        identity(&self.writer) == identity(reader)
    }

    /// Keeps the file open for raising events. `reader` is the program's end.
    pub fn attach(&mut self, reader: File) -> io::Result<Arc<EventQueue>> {
        if let Some(queue) = self.queue.upgrade() {
            return Ok(queue);
        }
        let queue = Arc::new(EventQueue {
            writer: Reserved::new(self.writer.try_clone()?),
            reader: Reserved::new(reader),
        });
        self.queue = Arc::downgrade(&queue);
        Ok(queue)
    }
}

/// A reference of our own to the file behind a descriptor that a command names.
pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: it takes no pointer, and fails for a bad descriptor.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(copy) })
}

/// Both ends of an event file. With the reader held, no write can raise `SIGPIPE`.
pub struct EventQueue {
    writer: Reserved<File>,
    reader: Reserved<File>,
}

impl EventQueue {
    /// False if the pipe is full, with thousands of events that nobody reads.
    fn push(&self, record: &[u8]) -> bool {
        (&*self.writer).write(record).is_ok()
    }

    /// Takes out all unread events. Unlike `read`, `splice` can be told not to block.
    fn drain(&self) -> io::Result<Vec<u8>> {
        let (mut spare, inlet) = io::pipe()?;
        let (from, to) = (self.reader.as_raw_fd(), inlet.as_raw_fd());
        // SAFETY: the only pointers are the offsets, which must be null for pipes.
        unsafe {
            libc::splice(
                from,
                ptr::null_mut(),
                to,
                ptr::null_mut(),
                i32::MAX as usize,
                libc::SPLICE_F_NONBLOCK,
            )
        };
        // A child that is being forked may hold the inlet open, so this cannot wait for the end.
        let mut unread = vec![0; unread_bytes(&spare)];
        spare.read_exact(&mut unread)?;
        Ok(unread)
    }
}

fn unread_bytes(pipe: &impl AsRawFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD stores one int.
    unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) };
    count as usize
}

/// One object's way to an event file, which it may lack.
#[derive(Default)]
pub struct EventSource {
    queue: Option<Arc<EventQueue>>,
    user_handle: u64,
    raised: u32,
    record_bytes: usize,
}

impl EventSource {
    pub fn new(queue: Option<Arc<EventQueue>>, user_handle: u64) -> Self {
        Self { queue, user_handle, ..Self::default() }
    }

    pub fn raise(&mut self, event: Event) {
        let record =
            uverbs::AsyncEvent { element: self.user_handle, event_type: event as u32, reserved: 0 };
        self.push(record.as_bytes());
    }

    pub fn raise_completion(&mut self) {
        self.push(uverbs::CompletionEvent { user_handle: self.user_handle }.as_bytes());
    }

    fn push(&mut self, record: &[u8]) {
        if self.queue.as_ref().is_some_and(|queue| queue.push(record)) {
            self.raised = self.raised.wrapping_add(1);
            self.record_bytes = record.len();
        }
    }

    /// Withdraws the object's unread events, and returns how many the program has read.
    pub fn retire(self) -> u32 {
        let mut read = self.raised;
        if let Some(queue) = self.queue.filter(|_| self.record_bytes > 0) {
            for record in queue.drain().unwrap_or_default().chunks(self.record_bytes) {
                if read > 0 && record.starts_with(self.user_handle.as_bytes()) {
                    read -= 1;
                } else {
                    queue.push(record);
                }
            }
        }
        read
    }
}
