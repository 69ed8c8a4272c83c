//! Functions that the shim replaces, and that glibc lacks before 2.33 or 2.34.
//!
//! A program that looks for one with `dlsym`, as Java does, finds the shim's on any glibc.
#![expect(unsafe_code, reason = "makes system calls")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, syscall};

/// What stands in for the C library's function `name`, or null.
pub fn substitute(name: &CStr) -> *mut c_void {
    match name.to_bytes() {
        b"stat" | b"stat64" => stat as _,
        b"lstat" | b"lstat64" => lstat as _,
        b"fstat" | b"fstat64" => fstat as _,
        b"fstatat" | b"fstatat64" => fstatat as _,
        b"close_range" => close_range as _,
        b"closefrom" => closefrom as _,
        _ => ptr::null_mut(),
    }
}

type Path = *const c_char;
type Status = *mut libc::stat;

unsafe extern "C" fn fstatat(at: c_int, path: Path, status: Status, flags: c_int) -> c_int {
    // SAFETY: the caller vouches for the pointers, and glibc's struct is the kernel's.
    unsafe { syscall(libc::SYS_newfstatat, at, path, status, flags) as c_int }
}

unsafe extern "C" fn stat(path: Path, status: Status) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe { fstatat(AT_FDCWD, path, status, 0) }
}

unsafe extern "C" fn lstat(path: Path, status: Status) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe { fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW) }
}

unsafe extern "C" fn fstat(fd: c_int, status: Status) -> c_int {
    // SAFETY: the caller vouches for the pointer, and glibc's struct is the kernel's.
    unsafe { syscall(libc::SYS_fstat, fd, status) as c_int }
}

unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: the caller has asked for these to be closed.
    unsafe { syscall(libc::SYS_close_range, first, last, flags) as c_int }
}

unsafe extern "C" fn closefrom(first: c_int) {
    // SAFETY: the caller has asked for these to be closed.
    unsafe {
        if close_range(first as c_uint, c_uint::MAX, 0) != 0 {
            (first..libc::getdtablesize()).for_each(|fd| _ = libc::close(fd));
        }
    }
}
