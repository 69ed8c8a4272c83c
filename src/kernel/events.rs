//! Reads fixed-size events from a descriptor of the kernel's.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use super::linux::{poll_input, set_nonblocking};
use super::readiness::Watched;
use super::uverbs::Reply;

/// A completion channel or the async event queue. It never blocks, so it suits any event loop.
pub struct EventFile(Watched<File>);

impl EventFile {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        set_nonblocking(fd.as_fd())?;
        Ok(Self(Watched::new(fd.into())))
    }

    /// Sleeps until there may be an event. Call it only when [`next`](Self::next) has found none.
    #[cfg(feature = "tokio")]
    pub async fn readable(&self) -> io::Result<()> {
        self.0.readable().await
    }

    /// The next event, or `None` once the deadline has passed.
    pub fn next<E: Reply>(&self, deadline: Deadline) -> io::Result<Option<E>> {
        let mut event = E::new_zeroed();
        loop {
            match self.0.file().read_exact(event.as_mut_bytes()) {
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
        self.0.file().as_fd()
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

/// Sleeps until a read may succeed. Returns false if the deadline has passed.
pub fn wait_readable(fd: BorrowedFd<'_>, deadline: Deadline) -> io::Result<bool> {
    let left = deadline.left();
    if left.is_zero() {
        return Ok(false);
    }
    poll_input(fd, left).map(|()| true)
}
