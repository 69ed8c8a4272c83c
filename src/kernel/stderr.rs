//! Messages on the standard error of a program that is not ours.
#![expect(unsafe_code, reason = "holds off a signal")]

use std::fmt::Display;
use std::io::{self, Write};
use std::{mem, ptr};

/// Prints one line. If nobody reads it, the program gets neither a panic nor `SIGPIPE`.
pub fn warn(message: impl Display) {
    let line = format!("bnxt-re: {message}\n");
    // SAFETY: zero is the empty set of signals, and a time of zero.
    unsafe {
        let (mut pipe, mut mask) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&raw mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const pipe, &raw mut mask);
        let written = io::stderr().write_all(line.as_bytes());
        if written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            libc::sigtimedwait(&raw const pipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
    }
}
