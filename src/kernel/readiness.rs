//! A file that tokio can wait for. It is registered at the first wait, and then stays so.

pub struct Watched<F> {
    /// It comes first, so that it is dropped while the file is still open.
    #[cfg(feature = "tokio")]
    registration: parking_lot::Mutex<Option<runtime::Registration>>,
    file: F,
}

impl<F> Watched<F> {
    pub fn new(file: F) -> Self {
        Self {
            #[cfg(feature = "tokio")]
            registration: <_>::default(),
            file,
        }
    }

    pub fn file(&self) -> &F {
        &self.file
    }
}

#[cfg(feature = "tokio")]
#[expect(unsafe_code, reason = "registers descriptors with the runtime")]
mod runtime {
    use std::os::fd::{AsFd, AsRawFd, RawFd};
    use std::sync::Arc;
    use std::{io, process};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::runtime::{Handle, Id};

    pub struct Registration {
        fd: Arc<AsyncFd<RawFd>>,
        runtime: Id,
        process: u32,
    }

    impl<F: AsFd> super::Watched<F> {
        /// Sleeps until the file has had new input. The caller must first read until that would block.
        pub async fn readable(&self) -> io::Result<()> {
            self.register()?.readable().await?.clear_ready();
            Ok(())
        }

        fn register(&self) -> io::Result<Arc<AsyncFd<RawFd>>> {
            let (mut kept, runtime) = (self.registration.lock(), Handle::current().id());
            if let Some(kept) = kept.as_ref().filter(|kept| kept.runtime == runtime) {
                return Ok(kept.fd.clone());
            }
            let fd = self.file.as_fd().as_raw_fd();
            // SAFETY: the file outlives the registration, and every wait borrows it.
            let fd = Arc::new(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?);
            Ok(kept.insert(Registration { fd, runtime, process: process::id() }).fd.clone())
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
