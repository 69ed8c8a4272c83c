//! Reads fixed-size events from a descriptor of the kernel's.
#![expect(unsafe_code, reason = "system calls")]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use super::uverbs::Reply;

/// A completion channel or the async event queue. It never blocks, so it suits any event loop.
pub struct EventFile {
    #[cfg(feature = "tokio")]
    readiness: super::readiness::Readiness,
    file: File,
}

impl EventFile {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        set_nonblocking(fd.as_fd())?;
        Ok(Self {
            #[cfg(feature = "tokio")]
            readiness: <_>::default(),
            file: fd.into(),
        })
    }

    /// Sleeps until there may be an event. Call it only when [`next`](Self::next) has found none.
    #[cfg(feature = "tokio")]
    pub async fn readable(&self) -> io::Result<()> {
        // SAFETY: the file is the later field, so it is dropped last.
        unsafe { self.readiness.readable(self.as_fd()) }.await
    }

    /// The next event, or `None` once the deadline has passed.
    pub fn next<E: Reply>(&self, deadline: Deadline) -> io::Result<Option<E>> {
        let mut event = E::new_zeroed();
        loop {
            match (&self.file).read_exact(event.as_mut_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // The kernel ends its event files only when it lets go of the device.
                Err(error) if error.raw_os_error().is_none_or(|errno| errno == libc::EIO) => {
                    return Err(io::Error::other("the device has been removed"));
                }
                outcome => return outcome.map(|()| Some(event)),
            }
            if !wait_readable(self.as_fd(), deadline)? {
                return Ok(None);
            }
        }
    }
}

impl AsFd for EventFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// When a wait ends. A time-out too long for the clock never does.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let fd = fd.as_raw_fd();
    // SAFETY: these commands touch no memory.
    let status = unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Sleeps until a read may succeed. Returns false if the deadline has passed.
pub fn wait_readable(fd: BorrowedFd<'_>, deadline: Deadline) -> io::Result<bool> {
    let left = deadline.left();
    if left.is_zero() {
        return Ok(false);
    }
    let milliseconds = left.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX);
    let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the array has the one entry.
    if unsafe { libc::poll(&raw mut watched, 1, milliseconds) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(true)
}
