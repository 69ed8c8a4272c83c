//! Calls that take a path. Those into RDMA's parts of `/sys` and `/dev` go to the adapter's tree.
//! Processes share that, so none may write to it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use bnxt_re_sim::{is_counter_name, uncancellable};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::descriptors::{self, Node, Object};
use crate::glue::{Failure, errno, interpose, to_c};
use crate::process::Process;
use crate::tree;

type Path = *const c_char;
type Pointer = *mut c_void;

/// The path, if it is one that the adapter serves.
unsafe fn served<'a>(path: Path) -> Option<&'a str> {
    // SAFETY: a path is null or a C string.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    path.to_str().ok().filter(|path| tree::serves(path))
}

/// Calls `next` with the path, or with its place in the tree.
unsafe fn redirect<T: Failure>(path: Path, next: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller passes a path.
    match unsafe { served(path) } {
        Some(path) => {
            let place = Process::start().and_then(|process| process.locate(path));
            to_c(place.map(|place| next(place.as_ptr())))
        }
        None => next(path),
    }
}

unsafe fn open_path(path: Path, flags: c_int, next: impl FnOnce(Path) -> c_int) -> c_int {
    // SAFETY: the caller passes a path.
    let inside = unsafe { served(path) };
    let writes = flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != libc::O_RDONLY;
    match inside.and_then(tree::node_name) {
        Some(name) => to_c(uncancellable(|| open_node(name, flags))),
        None if writes && inside.is_some() => to_c(Err(errno(libc::EACCES))),
        // SAFETY: likewise.
        None => unsafe {
            let fd = redirect(path, next);
            if fd >= 0 && !writes {
                fill_counter(path, fd);
            }
            fd
        },
    }
}

unsafe fn open_stream(path: Path, mode: Path, next: impl FnOnce(Path) -> Pointer) -> Pointer {
    let writes = |mode: &[u8]| !mode.starts_with(b"r") || mode.contains(&b'+');
    // SAFETY: the caller passes a path, and a mode that is a C string.
    unsafe {
        if served(path).is_some() && writes(CStr::from_ptr(mode).to_bytes()) {
            return to_c(Err(errno(libc::EACCES)));
        }
        let stream = redirect(path, next);
        if !stream.is_null() {
            fill_counter(path, libc::fileno(stream.cast()));
        }
        stream
    }
}

/// If `fd`, just opened as `path`, is one of the `hw_counters`, replaces it by a file with the value.
///
/// It goes by where the file is, since `grep -r` and `find` open relative paths.
unsafe fn fill_counter(path: Path, fd: c_int) {
    let fill = || {
        let place = fs::read_link(format!("/proc/self/fd/{fd}")).ok()?;
        let path = tree::original_path(place.as_os_str().as_bytes())?.strip_prefix("/sys/")?;
        let value = Process::start().ok()?.host.read_sysfs(path).ok()?;
        let file = File::from(memfd_create("counter", MemfdFlags::CLOEXEC).ok()?);
        file.write_all_at(value.as_bytes(), 0).ok()?;
        // SAFETY: no memory is passed, and the program has not been given `fd` yet.
        unsafe {
            let flags = if libc::fcntl(fd, libc::F_GETFD) == 0 { 0 } else { libc::O_CLOEXEC };
            Some(libc::dup3(file.as_raw_fd(), fd, flags))
        }
    };
    // SAFETY: the caller has opened this path.
    let name = unsafe { CStr::from_ptr(path) }.to_bytes().rsplit(|&byte| byte == b'/').next();
    if name.and_then(|name| str::from_utf8(name).ok()).is_some_and(is_counter_name) {
        uncancellable(fill);
    }
}

/// Calls a kind of `realpath`, and takes the tree's own place off the front of its result.
unsafe fn real_path(path: Path, next: impl FnOnce(Path) -> *mut c_char) -> *mut c_char {
    // SAFETY: the caller passes a path. The result is a C string, which is only made shorter.
    unsafe {
        let result = redirect(path, next);
        if !result.is_null()
            && served(path).is_some()
            && let Some(original) = tree::original_path(CStr::from_ptr(result).to_bytes())
        {
            let length = original.len() + 1;
            result.copy_from(result.add(libc::strlen(result) + 1 - length), length);
        }
        result
    }
}

/// The program gets a copy of the node's descriptor, so that `poll` and `O_NONBLOCK` just work.
fn open_node(name: &str, flags: c_int) -> io::Result<c_int> {
    let process = Process::start()?;
    let sysfs = process.adapter.sysfs();
    let (_, number) =
        sysfs.nodes().find(|&(node, _)| node == name).ok_or(io::ErrorKind::NotFound)?;
    let file = process.host.open(name)?;
    // Nothing of the adapter survives `exec`, so the copy is always closed then.
    let fd = file.as_fd().try_clone_to_owned()?;
    if flags & libc::O_NONBLOCK != 0 {
        // SAFETY: no memory is passed.
        unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) };
    }
    descriptors::insert(fd.as_raw_fd(), Object::Node(Node { file, number }).into())?;
    Ok(fd.into_raw_fd())
}

unsafe extern "C" {
    fn canonicalize_file_name(path: Path) -> *mut c_char;
}

interpose! {
    fn open | open64 (path: Path, flags: c_int, mode: c_uint) -> c_int =
        |next| open_path(path, flags, |path| next(path, flags, mode));
    fn __open_2 | __open64_2 (path: Path, flags: c_int) -> c_int =
        |next| open_path(path, flags, |path| next(path, flags));
    fn openat | openat64 (at: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int =
        |next| open_path(path, flags, |path| next(at, path, flags, mode));
    fn __openat_2 | __openat64_2 (at: c_int, path: Path, flags: c_int) -> c_int =
        |next| open_path(path, flags, |path| next(at, path, flags));
    fn fopen | fopen64 (path: Path, mode: Path) -> Pointer =
        |next| open_stream(path, mode, |path| next(path, mode));

    fn opendir(path: Path) -> Pointer = |next| redirect(path, |path| next(path));
    fn chdir(path: Path) -> c_int = |next| redirect(path, |path| next(path));
    fn scandir | scandir64 (path: Path, list: Pointer, filter: Pointer, order: Pointer) -> c_int =
        |next| redirect(path, |path| next(path, list, filter, order));

    fn stat | stat64 | lstat | lstat64 (path: Path, status: Pointer) -> c_int =
        |next| redirect(path, |path| next(path, status));
    fn __xstat | __xstat64 | __lxstat | __lxstat64
        (version: c_int, path: Path, status: Pointer) -> c_int =
        |next| redirect(path, |path| next(version, path, status));
    fn fstatat | fstatat64 (at: c_int, path: Path, status: Pointer, flags: c_int) -> c_int =
        |next| redirect(path, |path| next(at, path, status, flags));
    fn __fxstatat | __fxstatat64
        (version: c_int, at: c_int, path: Path, status: Pointer, flags: c_int) -> c_int =
        |next| redirect(path, |path| next(version, at, path, status, flags));
    fn statx(at: c_int, path: Path, flags: c_int, mask: c_uint, status: Pointer) -> c_int =
        |next| redirect(path, |path| next(at, path, flags, mask, status));
    fn getxattr | lgetxattr (path: Path, name: Path, value: Pointer, size: usize) -> isize =
        |next| redirect(path, |path| next(path, name, value, size));

    fn access | eaccess | euidaccess (path: Path, mode: c_int) -> c_int =
        |next| redirect(path, |path| next(path, mode));
    fn faccessat(at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int =
        |next| redirect(path, |path| next(at, path, mode, flags));

    fn readlink(path: Path, target: Pointer, size: usize) -> isize =
        |next| redirect(path, |path| next(path, target, size));
    // `dlsym` may find the first version of `realpath`, which cannot allocate.
    fn realpath(path: Path, result: *mut c_char) -> *mut c_char = |next| real_path(path, |path| {
        if result.is_null() { canonicalize_file_name(path) } else { next(path, result) }
    });
    fn __realpath_chk(path: Path, result: Pointer, size: usize) -> *mut c_char =
        |next| real_path(path, |path| next(path, result, size));
}
