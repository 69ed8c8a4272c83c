//! Calls on a descriptor that may be one of the adapter's device nodes.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem, slice};

use bnxt_re::abi;

use crate::descriptors::{self, Node};
use crate::exports::{doorbells_are_plain, traps_all_doorbells};
use crate::glue::{Hidden, errno, interpose, set_errno, to_c};
use crate::process::Process;
use crate::thread_sanitizer;

/// `_IOC_TYPE` of the requests that every file takes, such as `FIONBIO`.
const GENERIC_IOCTL_TYPE: u8 = b'T';

unsafe fn write_command(node: &Node, command: *const u8, length: usize) -> io::Result<isize> {
    if command.is_null() {
        return Err(errno(libc::EFAULT));
    }
    // rdma_cm's requests, and the waits for their events, are all commands.
    thread_sanitizer::release();
    // SAFETY: the program vouches for the command and the addresses in it.
    unsafe { node.file.write(slice::from_raw_parts(command, length)) }?;
    thread_sanitizer::acquire();
    Ok(length as isize)
}

unsafe fn verbs_ioctl(node: &Node, request: c_ulong, header: *mut u8) -> io::Result<c_int> {
    // The kernel ignores a request's upper half.
    if request as u32 != abi::ioctl::REQUEST {
        return Err(errno(libc::ENOTTY));
    }
    if header.is_null() {
        return Err(errno(libc::EFAULT));
    }
    // SAFETY: the program vouches for the header, which starts with its whole length, and for
    // the addresses in it.
    unsafe {
        let length = header.cast::<u16>().read_unaligned();
        node.file.ioctl(slice::from_raw_parts_mut(header, length.into())).map(|()| 0)
    }
}

fn map(
    node: &Node,
    length: usize,
    protection: c_int,
    flags: c_int,
    offset: i64,
) -> io::Result<*mut c_void> {
    if flags & libc::MAP_SHARED == 0 || flags & libc::MAP_FIXED != 0 {
        return Err(errno(libc::EINVAL));
    }
    if flags & libc::MAP_LOCKED != 0 && protection & libc::PROT_WRITE != 0 {
        let page = node.file.map_locked(offset as u64, length)?;
        return Ok(mem::ManuallyDrop::new(page).at::<u8>(0).cast());
    }
    let mapping = node.file.map(offset as u64, length, protection & libc::PROT_WRITE != 0)?;
    // Stock maps its doorbells write-only. Our provider never does, and needs no trap.
    let is_trapped = protection == libc::PROT_WRITE && !doorbells_are_plain();
    if (is_trapped || traps_all_doorbells())
        && Process::start()?.adapter.is_doorbell(mapping.as_ptr().addr())
    {
        #[cfg(target_arch = "x86_64")]
        crate::trap::watch(mapping.as_mut_ptr(), length)?;
        #[cfg(not(target_arch = "x86_64"))]
        {
            bnxt_re::kernel::stderr::warn(
                "the stock provider runs on the software adapter on x86-64 only",
            );
            return Err(errno(libc::EOPNOTSUPP));
        }
    }
    // The program unmaps it.
    Ok(mem::ManuallyDrop::new(mapping).as_mut_ptr().cast())
}

/// What `mmap` returns, if `fd` is a device node.
pub fn map_if_ours(
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> Option<*mut c_void> {
    if flags & libc::MAP_ANONYMOUS != 0 {
        return None;
    }
    let result = descriptors::with_node(fd, |node| map(node, length, protection, flags, offset))?;
    Some(result.inspect_err(set_errno).unwrap_or(libc::MAP_FAILED))
}

/// A replacement allocator maps memory before `dlsym`, which may allocate, can be called.
static LOADED: AtomicBool = AtomicBool::new(false);
static MMAP: Hidden = Hidden::new("mmap\0");

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        MMAP.address();
        LOADED.store(true, Relaxed);
    }
    on_load
};

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, i64) -> *mut c_void;

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: they are one function on 64-bit systems.
    unsafe { mmap64(at, length, protection, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    if let Some(mapping) = map_if_ours(length, protection, flags, fd, offset) {
        return mapping;
    }
    // SAFETY: the caller's arguments go on to the function that it meant, or to its system call.
    unsafe {
        if LOADED.load(Relaxed) {
            mem::transmute::<*mut c_void, Mmap>(MMAP.address())(
                at, length, protection, flags, fd, offset,
            )
        } else {
            libc::syscall(libc::SYS_mmap, at, length, protection, flags, fd, offset) as *mut c_void
        }
    }
}

/// libibverbs checks that what it opened is the character device that it asked for.
unsafe fn describe(fd: c_int, status: *mut libc::stat, result: c_int) -> c_int {
    if result == 0
        && let Some(Ok(number)) = descriptors::with_node(fd, |node| Ok(node.number))
    {
        // SAFETY: the C library has just filled it.
        let status = unsafe { &mut *status };
        status.st_mode = libc::S_IFCHR | 0o666;
        status.st_rdev = number;
    }
    result
}

interpose! {
    fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize = |next| {
        descriptors::with_node(fd, |node| write_command(node, bytes.cast(), length))
            .map_or_else(|| next(fd, bytes, length), to_c)
    };
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut u8) -> c_int = |next| {
        let specific = (request >> u8::BITS) as u8 != GENERIC_IOCTL_TYPE;
        let serve = || descriptors::with_node(fd, |node| verbs_ioctl(node, request, argument));
        specific.then(serve).flatten().map_or_else(|| next(fd, request, argument), to_c)
    };
    fn fstat | fstat64 (fd: c_int, status: *mut libc::stat) -> c_int =
        |next| describe(fd, status, next(fd, status));
    fn __fxstat | __fxstat64 (version: c_int, fd: c_int, status: *mut libc::stat) -> c_int =
        |next| describe(fd, status, next(version, fd, status));
}
