//! Calls that close and copy descriptors. They spare those that the adapter has reserved.

use std::ffi::{c_int, c_uint};

use bnxt_re_sim::{reserved, uncancellable};

use crate::descriptors;
use crate::glue::{errno, interpose, to_c};
use crate::process::Process;

/// To the program, a reserved descriptor is not open.
pub fn close_with(fd: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if reserved::contains(fd) {
        return to_c(Err(errno(libc::EBADF)));
    }
    descriptors::remove(fd);
    let was_event_file = reserved::take_event_file(fd);
    let result = next();
    if was_event_file
        && result == 0
        && let Some(process) = Process::running()
    {
        uncancellable(|| process.adapter.reap_event_files());
    }
    result
}

/// Closes one by one as far as any is reserved. `next` closes the rest, from the number it is given.
pub fn close_range_with(first: c_uint, last: c_uint, next: impl FnOnce(c_uint) -> c_int) -> c_int {
    descriptors::remove_range(first, last);
    let rest = reserved::end().max(first);
    let among_reserved = (first..rest).take_while(|&fd| fd <= last);
    // SAFETY: the program has asked for these to be closed, and `close` spares the reserved.
    uncancellable(|| among_reserved.for_each(|fd| _ = unsafe { close(fd as c_int) }));
    if (first..rest).contains(&last) { 0 } else { next(rest) }
}

fn copy_onto(fd: c_int, copy: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if reserved::contains(copy) {
        return to_c(Err(errno(libc::EBUSY)));
    }
    descriptors::duplicated(fd, next())
}

interpose! {
    fn close(fd: c_int) -> c_int = |next| close_with(fd, || next(fd));
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = |next| match flags {
        0 => close_range_with(first, last, |rest| next(rest, last, flags)),
        _ => next(first, last, flags),
    };
    fn closefrom(first: c_int) -> () = |next| {
        close_range_with(first.max(0) as c_uint, c_uint::MAX, |rest| {
            next(rest as c_int);
            0
        });
    };
    fn dup(fd: c_int) -> c_int = |next| descriptors::duplicated(fd, next(fd));
    fn dup2(fd: c_int, copy: c_int) -> c_int = |next| copy_onto(fd, copy, || next(fd, copy));
    fn dup3(fd: c_int, copy: c_int, flags: c_int) -> c_int =
        |next| copy_onto(fd, copy, || next(fd, copy, flags));
    fn fcntl | fcntl64 (fd: c_int, command: c_int, argument: usize) -> c_int = |next| {
        let result = next(fd, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => descriptors::duplicated(fd, result),
            _ => result,
        }
    };
}
