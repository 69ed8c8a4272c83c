//! Serves a device to QEMU over vfio-user.
//!
//! One thread takes QEMU's messages, and does the first round of the work that each brings. A
//! second does the rest, and waits for frames and timers.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};

use crate::config::{BARS, CONFIG_BYTES, MSIX_VECTORS};
use crate::device::{Device, Wait};
use crate::function::CONFIG_REGION;
use crate::memory::Memory;

struct State {
    device: Device,
    /// What the second thread is waiting for.
    wait: Wait,
    has_ended: bool,
}

struct Shared {
    state: Mutex<State>,
    memory: Memory,
    /// An eventfd that makes the second thread look again.
    wake: OwnedFd,
}

/// Returns when QEMU has come and gone.
pub fn serve(socket: &Path, device: Device, memory: Memory) -> Result<()> {
    ensure!(!socket.exists(), "{} exists: remove it, if nothing uses it", socket.display());
    let server = Server::new(socket, true, interrupts(), regions());
    let server = server.with_context(|| format!("cannot listen at {}", socket.display()))?;
    let state = Mutex::new(State { device, wait: Wait::default(), has_ended: false });
    let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let shared = Shared { state, memory, wake };
    thread::scope(|scope| {
        let worker = scope.spawn(|| shared.work());
        let served = server.run(&mut &shared);
        shared.state.lock().has_ended = true;
        shared.wake();
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match served {
            // QEMU was killed between a request and its reply.
            Err(vfio_user::Error::ReceiveWithFd(_) | vfio_user::Error::StreamWrite(_)) => Ok(()),
            served => served.context("QEMU's connection has failed"),
        }
    })
}

fn interrupts() -> Vec<IrqInfo> {
    let info = |index| {
        let count = match index {
            VFIO_PCI_MSIX_IRQ_INDEX => MSIX_VECTORS.into(),
            // It is never raised, but QEMU warns if it is missing.
            VFIO_PCI_ERR_IRQ_INDEX => 1,
            _ => 0,
        };
        IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count }
    };
    (0..VFIO_PCI_NUM_IRQS).map(info).collect()
}

fn regions() -> Vec<ServerRegion> {
    let region = |index| {
        let mut sizes = BARS.into_iter().chain([(CONFIG_REGION, CONFIG_BYTES as u32)]);
        let size = sizes.find(|&(number, _)| number == index).map_or(0, |(_, size)| size.into());
        let flags = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags: if size == 0 { 0 } else { flags },
            index,
            size,
            ..Default::default()
        };
        ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
    };
    (0..VFIO_PCI_NUM_REGIONS).map(region).collect()
}

impl Shared {
    fn wake(&self) {
        _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn work(&self) {
        let mut state = self.state.lock();
        while !state.has_ended {
            if let Err(error) = state.device.receive() {
                eprintln!("bnxt-re: the link stays down: {error:#}");
                state.device.cable = None;
                state.device.function.port.has_carrier = false;
            }
            state.wait = state.device.run();
            let wait = state.wait.clone();
            MutexGuard::unlocked_fair(&mut state, || self.sleep(&wait));
        }
    }

    fn sleep(&self, wait: &Wait) {
        let room = if wait.for_room { PollFlags::OUT } else { PollFlags::empty() };
        let mut files = vec![PollFd::new(&self.wake, PollFlags::IN)];
        files.extend(wait.socket.iter().map(|socket| PollFd::new(socket, PollFlags::IN | room)));
        let left = wait.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        if poll(&mut files, timeout.as_ref()).is_ok() && !files[0].revents().is_empty() {
            _ = rustix::io::read(&self.wake, &mut [0; 8]);
        }
    }
}

impl ServerBackend for &Shared {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.state.lock().device.function.read(region, offset, data);
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        state.device.function.write(region, offset, data);
        let wait = state.device.run();
        if !state.wait.covers(&wait) {
            state.wait = wait;
            self.wake();
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // The rest is ROM and the like, which no driver gives a device.
        match file.filter(|_| flags.contains(DmaMapFlags::READ_WRITE)) {
            Some(file) => self.memory.map(address, size as usize, Some((file, offset))),
            None => Ok(()),
        }
        .map_err(io::Error::other)
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let size = if flags.contains(DmaUnmapFlags::UNMAP_ALL) { u64::MAX } else { size };
        // No round of work may still be using the pages once QEMU has its reply.
        let _state = self.state.lock();
        self.memory.unmap(address, size).map_err(io::Error::other)
    }

    fn reset(&mut self) -> io::Result<()> {
        self.state.lock().device.function.reset();
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        // A count of 0 turns them all off.
        let vectors =
            if count == 0 { 0..MSIX_VECTORS.into() } else { start..start.saturating_add(count) };
        if vectors.end > MSIX_VECTORS.into() {
            return Err(Errno::INVAL.into());
        }
        let interrupts = &mut self.state.lock().device.interrupts;
        interrupts.retain(|vector, _| !vectors.contains(vector));
        interrupts.extend(vectors.zip(eventfds));
        Ok(())
    }
}
