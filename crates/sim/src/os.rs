//! The C library's calls that several parts of the adapter need.
#![expect(unsafe_code, reason = "calls the C library")]

use std::ffi::{CString, c_int};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

/// A new file in memory. `name` shows in the process's list of mappings.
pub fn memory_file(name: &str) -> io::Result<File> {
    let name = CString::new(name)?;
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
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

/// Runs `action` with `pthread_cancel` held off.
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
    action()
}
