//! A file that tokio can wait for. It is registered at the first wait, and then stays so.

pub struct Watched<F> {
    file: F,
    #[cfg(feature = "tokio")]
    duplicate: parking_lot::Mutex<Option<runtime::Duplicate>>,
}

impl<F> Watched<F> {
    pub fn new(file: F) -> Self {
        Self {
            file,
            #[cfg(feature = "tokio")]
            duplicate: <_>::default(),
        }
    }

    pub fn file(&self) -> &F {
        &self.file
    }
}

#[cfg(feature = "tokio")]
#[expect(unsafe_code, reason = "registers descriptors with the runtime")]
mod runtime {
    use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
    use std::sync::Arc;
    use std::{io, process};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::runtime::{Handle, Id};

    /// When a device is removed, Linux gives its event files `POLLERR` alone.
    const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

    /// What is registered, so that the program can still register the file's own descriptor.
    pub struct Duplicate {
        /// It comes first, so that it is dropped while the descriptor is still open.
        registration: Option<Registration>,
        fd: OwnedFd,
    }

    struct Registration {
        fd: Arc<AsyncFd<RawFd>>,
        runtime: Id,
        process: u32,
    }

    impl<F: AsFd> super::Watched<F> {
        /// Sleeps until the file has had new input, or an error. The caller must first read until that
        /// would block.
        pub async fn readable(&self) -> io::Result<()> {
            self.register()?.ready(INTEREST).await?.clear_ready();
            Ok(())
        }

        fn register(&self) -> io::Result<Arc<AsyncFd<RawFd>>> {
            let (mut duplicate, runtime) = (self.duplicate.lock(), Handle::current().id());
            let Duplicate { registration, fd } = match &mut *duplicate {
                Some(duplicate) => duplicate,
                none => {
                    let fd = self.file.as_fd().try_clone_to_owned()?;
                    none.insert(Duplicate { registration: None, fd })
                }
            };
            if let Some(kept) = registration.as_ref().filter(|kept| kept.runtime == runtime) {
                return Ok(kept.fd.clone());
            }
            // SAFETY: the duplicate stays open as long as `self`, which every wait borrows.
            let fd =
                Arc::new(unsafe { AsyncFd::register_with_interest(fd.as_raw_fd(), INTEREST) }?);
            Ok(registration.insert(Registration { fd, runtime, process: process::id() }).fd.clone())
        }
    }

    impl Drop for Registration {
        /// A forked child shares the epoll instance, and must leave its parent's descriptor on that.
        fn drop(&mut self) {
            if self.process != process::id() {
                std::mem::forget(self.fd.clone());
            }
        }
    }
}

#[cfg(all(test, feature = "tokio"))]
mod tests {
    use std::time::Duration;

    /// The writing end of a pipe shows the same once the other is closed.
    #[tokio::test]
    async fn an_error_with_no_input_ends_the_wait() {
        let (reader, writer) = std::io::pipe().unwrap();
        let watched = super::Watched::new(writer);
        let wait = tokio::time::timeout(Duration::from_secs(60), watched.readable());
        let (outcome, ()) = tokio::join!(biased; wait, async { drop(reader) });
        outcome.expect("it never woke").unwrap();
    }
}
