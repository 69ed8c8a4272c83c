//! The real kernel, reached through the C library.
#![expect(unsafe_code, reason = "system calls")]

use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use super::boundary::{DOORBELL_SYMBOL, DeviceFile, DoorbellCallback, Host};
use super::pages::Page;
use crate::abi::ioctl;

/// This machine.
pub struct Linux;

impl Host for Linux {
    fn read_sysfs(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(Path::new("/sys").join(path))
    }

    fn list_sysfs(&self, path: &str) -> io::Result<Vec<String>> {
        fs::read_dir(Path::new("/sys").join(path))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn open(&self, node: &str) -> io::Result<Box<dyn DeviceFile>> {
        let path = Path::new("/dev/infiniband").join(node);
        Ok(Box::new(Node(OpenOptions::new().read(true).write(true).open(path)?)))
    }
}

/// An open node of `/dev/infiniband`.
pub struct Node<F>(pub F);

impl<F: AsFd> AsFd for Node<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

// SAFETY: it is the kernel.
unsafe impl<F: AsFd + Send + Sync> DeviceFile for Node<F> {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        let fd = self.as_fd().as_raw_fd();
        // SAFETY: the slice is readable, and the caller vouches for the addresses in it.
        let written = unsafe { libc::write(fd, command.as_ptr().cast(), command.len()) };
        if written < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        let fd = self.as_fd().as_raw_fd();
        // SAFETY: the slice is writable, and the caller vouches for the addresses in it.
        let status = unsafe { libc::ioctl(fd, ioctl::REQUEST as _, request.as_mut_ptr()) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw> {
        let fd = self.as_fd().as_raw_fd();
        let mut options = MmapOptions::new();
        options.offset(offset).len(length);
        if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) }
    }

    fn map_locked(&self, offset: u64, length: usize) -> io::Result<Page> {
        Page::map_locked(self.as_fd(), offset, length)
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        // SAFETY: the name is a C string.
        let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, DOORBELL_SYMBOL.as_ptr()) };
        // SAFETY: the symbol's contract fixes its type, and null becomes `None`.
        let function = unsafe { std::mem::transmute::<*mut libc::c_void, Option<ShimFn>>(symbol) }?;
        Some(Box::new(Shim(function)))
    }
}

type ShimFn = extern "C" fn(register: usize, value: u64);

struct Shim(ShimFn);

impl DoorbellCallback for Shim {
    fn ring(&self, register: usize, value: u64) {
        self.0(register, value);
    }

    fn idle(&self) {
        self.0(0, 0);
    }
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` touches no memory of ours.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let fd = fd.as_raw_fd();
    // SAFETY: these commands touch no memory.
    let status = unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Sleeps until `fd` has input, a signal comes, or the time is up.
pub fn poll_input(fd: BorrowedFd<'_>, timeout: Duration) -> io::Result<()> {
    let milliseconds = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX);
    let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the array has the one entry.
    let failed = unsafe { libc::poll(&raw mut watched, 1, milliseconds) } < 0;
    match failed.then(io::Error::last_os_error) {
        Some(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}
