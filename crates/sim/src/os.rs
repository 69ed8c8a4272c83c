//! The C library's calls that several parts of the adapter need.
#![expect(unsafe_code, reason = "calls the C library")]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::{io, mem};

use rustix::fs::MemfdFlags;

/// A new file in memory. `name` shows in the process's list of mappings.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// Reserves the space now, so that a full file system is an error and not a later `SIGBUS`.
pub fn allocate(file: &File, offset: u64, length: usize) -> io::Result<()> {
    loop {
        // SAFETY: no memory is passed.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset as _, length as _) } {
            0 => return Ok(()),
            libc::EINTR => {}
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

/// Runs `action` on one of the program's descriptors, which need not be open.
pub fn with_descriptor<T>(
    descriptor: RawFd,
    action: impl FnOnce(BorrowedFd) -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    if descriptor < 0 {
        return Err(rustix::io::Errno::BADF);
    }
    // SAFETY: it is only passed to system calls, which fail if it is not open.
    action(unsafe { BorrowedFd::borrow_raw(descriptor) })
}

/// A reference of our own to the file behind a descriptor that a command names.
pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    Ok(with_descriptor(descriptor, |file| rustix::io::fcntl_dupfd_cloexec(file, 0))?.into())
}

/// Tells this thread's network namespace from earlier ones, whose inode Linux reuses. It is 0
/// before Linux 5.14.
pub fn network_cookie() -> u64 {
    let (mut cookie, mut size) = (0u64, size_of::<u64>() as libc::socklen_t);
    if let Ok(socket) = UnixDatagram::unbound() {
        let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
        // SAFETY: the value has room for `size` bytes.
        unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, value, &raw mut size)
        };
    }
    cookie
}

/// The effective user ID.
pub fn user() -> u32 {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// Whether the program may do what only root may.
pub fn is_privileged() -> bool {
    user() == 0
}

/// Runs `action` with `pthread_cancel` held off, and hidden from ThreadSanitizer.
///
/// The adapter works on the program's threads, and calls `write`, `close` and the like where a real
/// one has no cancellation point. Unwinding from there would abort the process.
pub fn uncancellable<T>(action: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    }
    struct Restore(c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut self.0);
        }
    }
    let mut restore = Restore(0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut restore.0);
    unobserved(action)
}

/// ThreadSanitizer would see the adapter's copies but not its locks. Suppressing each race that it
/// then finds makes a program a hundred times slower.
fn unobserved<T>(action: impl FnOnce() -> T) -> T {
    type Annotation = extern "C" fn(file: &u8, line: c_int);
    static ANNOTATIONS: LazyLock<[Option<Annotation>; 2]> = LazyLock::new(|| {
        // SAFETY: the names are C strings, and the functions have this type.
        [c"AnnotateIgnoreWritesBegin", c"AnnotateIgnoreWritesEnd"].map(|name| unsafe {
            mem::transmute::<*mut c_void, Option<Annotation>>(libc::dlsym(
                libc::RTLD_DEFAULT,
                name.as_ptr(),
            ))
        })
    });
    let [Some(begin), Some(end)] = *ANNOTATIONS else { return action() };
    begin(&0, 0);
    let result = action();
    end(&0, 0);
    result
}
