//! `/dev/infiniband/rdma_cm`, open.
#![expect(unsafe_code, reason = "commands carry pointers, and waiting calls recv")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Instant;

use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback};
use memmap2::MmapRaw;

use crate::cm::{ChannelId, UserMemory};
use crate::engine::Engine;
use crate::memory::{Caller, Span};
use crate::reserved::Reserved;

pub struct CmFile {
    engine: Arc<Engine>,
    channel: ChannelId,
    /// Holds one byte while an event waits, so that `poll` and `epoll` work on it.
    socket: Arc<Reserved<UnixDatagram>>,
}

impl CmFile {
    pub fn open(engine: Arc<Engine>) -> io::Result<Self> {
        let (socket, inlet) = UnixDatagram::pair()?;
        let (socket, inlet) = (Arc::new(Reserved::new(socket)), Reserved::new(inlet));
        let outlet = socket.clone();
        let readiness = move |readable| match readable {
            true => _ = inlet.send(&[0]),
            false => _ = receive(&outlet, libc::MSG_DONTWAIT),
        };
        let channel = engine.with(|device| device.management.open(Box::new(readiness)));
        Ok(Self { engine, channel, socket })
    }
}

/// Unlike rustix's, the C library's `recv` is a cancellation point.
fn receive(socket: &UnixDatagram, flags: libc::c_int) -> io::Result<()> {
    let mut byte = 0u8;
    // SAFETY: the buffer has the one byte.
    let length = unsafe { libc::recv(socket.as_raw_fd(), (&raw mut byte).cast(), 1, flags) };
    if length < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

// SAFETY: it touches only the reply and the option that a command names.
unsafe impl DeviceFile for CmFile {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        // SAFETY: our caller promises the same.
        let caller = unsafe { Caller::vouch() };
        loop {
            let outcome = self.engine.with(|device| {
                device.management.write(self.channel, command, &caller, Instant::now())
            });
            match outcome {
                // This heeds `O_NONBLOCK` and `SA_RESTART` just as Linux's wait for an event does,
                // and is the one place where the thread can be cancelled.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    receive(&self.socket, libc::MSG_PEEK)?
                }
                outcome => return outcome,
            }
        }
    }

    unsafe fn ioctl(&self, _: &mut [u8]) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::ENOTTY))
    }

    fn map(&self, _: u64, _: usize, _: bool) -> io::Result<MmapRaw> {
        Err(io::Error::from_raw_os_error(libc::ENODEV))
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        None
    }
}

impl AsFd for CmFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for CmFile {
    fn drop(&mut self) {
        self.engine.with(|device| device.management.close(self.channel, Instant::now()));
    }
}

fn buffer(caller: Caller, address: u64, length: usize) -> io::Result<Span> {
    caller.buffer(address, length).ok_or(io::Error::from_raw_os_error(libc::EFAULT))
}

impl UserMemory for Caller {
    fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        buffer(*self, address, bytes.len()).map(|span| span.read(0, bytes))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        buffer(*self, address, bytes.len()).map(|span| span.write(0, bytes))
    }
}
