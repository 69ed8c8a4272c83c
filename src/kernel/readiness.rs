//! A descriptor's registration with tokio, which is made at the first wait and then kept.
#![expect(unsafe_code, reason = "registers descriptors with the runtime")]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{io, process};

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

#[derive(Default)]
pub struct Readiness(Mutex<Option<Registration>>);

struct Registration {
    watched: Arc<AsyncFd<RawFd>>,
    runtime: Id,
    process: u32,
}

impl Readiness {
    /// Sleeps until `fd` has had new input. The caller must first read until that would block.
    ///
    /// # Safety
    /// `fd` must be the same at each call, and stay open until `self` is dropped.
    pub async unsafe fn readable(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let watched = {
            let (mut kept, runtime) = (self.0.lock(), Handle::current().id());
            match kept.as_ref().filter(|kept| kept.runtime == runtime) {
                Some(kept) => kept.watched.clone(),
                None => {
                    // SAFETY: passed on to the caller.
                    let watched = Arc::new(unsafe {
                        AsyncFd::register_with_interest(fd.as_raw_fd(), Interest::READABLE)
                    }?);
                    kept.insert(Registration { watched, runtime, process: process::id() })
                        .watched
                        .clone()
                }
            }
        };
        watched.readable().await?.clear_ready();
        Ok(())
    }
}

impl Drop for Registration {
    /// A forked child shares the epoll instance, and must not take its parent's descriptor off that.
    fn drop(&mut self) {
        if self.process != process::id() {
            std::mem::forget(self.watched.clone());
        }
    }
}
