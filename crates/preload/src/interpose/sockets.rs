//! A `NETLINK_RDMA` socket, played by one end of a socket pair.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixDatagram;
use std::{io, mem, ptr, slice};

use libc::{msghdr, sockaddr_nl, socklen_t};

use bnxt_re_ibverbs::library::{Library, REGISTER_SYMBOL};
use bnxt_re_sim::reserved::Reserved;
use bnxt_re_sim::uncancellable;

use crate::descriptors::{self, Object};
use crate::glue::{interpose, to_c};
use crate::process::Process;

fn open_netlink(kind: c_int) -> io::Result<c_int> {
    Process::start()?;
    register_provider();
    let (program, kernel) = UnixDatagram::pair()?;
    program.set_nonblocking(kind & libc::SOCK_NONBLOCK != 0)?;
    kernel.set_nonblocking(true)?;
    let kernel = uncancellable(|| Reserved::new(kernel));
    descriptors::insert(program.as_raw_fd(), Object::Netlink(kernel).into())?;
    Ok(program.into_raw_fd())
}

/// Each libibverbs asks netlink for the devices just before it offers them to its providers.
fn register_provider() {
    for provider in Library::loaded("libbnxt_re_rs") {
        // SAFETY: the function has this type.
        unsafe { provider.function::<extern "C" fn()>(REGISTER_SYMBOL) }
            .inspect(|register| register());
    }
}

fn answer(kernel: &UnixDatagram, request: &[u8]) -> io::Result<isize> {
    for reply in Process::start()?.adapter.netlink(request) {
        uncancellable(|| kernel.send(&reply))?;
    }
    Ok(request.len() as isize)
}

unsafe fn gather(message: &msghdr) -> Vec<u8> {
    let mut bytes = Vec::new();
    for index in 0..message.msg_iovlen {
        // SAFETY: the caller vouches for the vector and its parts.
        let part = unsafe { *message.msg_iov.add(index) };
        // SAFETY: likewise.
        bytes.extend_from_slice(unsafe { view(part.iov_base, part.iov_len) });
    }
    bytes
}

unsafe fn view<'a>(bytes: *const c_void, length: usize) -> &'a [u8] {
    if bytes.is_null() {
        return &[];
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { slice::from_raw_parts(bytes.cast(), length) }
}

/// Gives port 0, which is the kernel's, and as good as any for the program's own end.
unsafe fn give_address(address: *mut c_void, room: socklen_t, length: *mut socklen_t) {
    // SAFETY: zero is valid for every field, and the caller vouches for `room` and `length`.
    unsafe {
        let mut source: sockaddr_nl = mem::zeroed();
        source.nl_family = libc::AF_NETLINK as _;
        let size = size_of_val(&source);
        if !address.is_null() {
            let source = (&raw const source).cast::<u8>();
            ptr::copy_nonoverlapping(source, address.cast(), size.min(room as usize));
            *length = size as socklen_t;
        }
    }
}

fn is_netlink(fd: c_int) -> bool {
    descriptors::with_netlink(fd, |_| ()).is_some()
}

interpose! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        match (family, protocol) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA) => to_c(open_netlink(kind)),
            _ => next(family, kind, protocol),
        }
    };
    fn bind(fd: c_int, address: *const c_void, length: socklen_t) -> c_int =
        |next| if is_netlink(fd) { 0 } else { next(fd, address, length) };
    fn getsockname(fd: c_int, address: *mut c_void, length: *mut socklen_t) -> c_int = |next| {
        if !is_netlink(fd) {
            return next(fd, address, length);
        }
        give_address(address, *length, length);
        0
    };
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |next| {
        descriptors::with_netlink(fd, |kernel| answer(kernel, &gather(&*message)))
            .map_or_else(|| next(fd, message, flags), to_c)
    };
    fn sendto(fd: c_int, bytes: *const c_void, length: usize, flags: c_int, to: *const c_void, to_length: socklen_t) -> isize = |next| {
        descriptors::with_netlink(fd, |kernel| answer(kernel, view(bytes, length)))
            .map_or_else(|| next(fd, bytes, length, flags, to, to_length), to_c)
    };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |next| {
        if !is_netlink(fd) {
            return next(fd, message, flags);
        }
        let room = (*message).msg_namelen;
        let result = next(fd, message, flags);
        give_address((*message).msg_name, room, &raw mut (*message).msg_namelen);
        result
    };
}
