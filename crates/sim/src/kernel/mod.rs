//! The uverbs core and the bnxt_re driver: commands go in, and the NIC gets its objects.

mod address;
mod attributes;
mod command;
mod context;
mod cq;
mod mapping;
mod method;
mod modify_qp;
mod objects;
mod qp;
mod query;
mod region;
mod srq;
mod state_table;
mod sysfs;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use memmap2::MmapRaw;

use crate::events::Event;
use crate::gid::{self, Gid};
use crate::memory::{Caller, page_size};
use crate::model::Model;
use crate::nic::{ContextId, Nic, Register};
use crate::page::Pages;
use context::Context;
use mapping::PacingPages;
pub use sysfs::{NODE, Sysfs};

/// An error as the kernel gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(EIO, Self)
    }
}

macro_rules! errnos {
    ($($name:ident)*) => {$(const $name: Errno = Errno(libc::$name);)*};
}
errnos!(EBADF EBUSY EEXIST EFAULT EINVAL EIO ENETUNREACH ENODATA ENOENT ENOMEM ENOSPC ENOTTY);
errnos!(EOPNOTSUPP EPERM EPROTONOSUPPORT);

type Result<T = ()> = std::result::Result<T, Errno>;

fn require(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

/// What all contexts share.
pub struct Driver {
    pub model: Model,
    pub gids: Vec<Gid>,
    /// What sysfs gives as the driver's ABI version.
    pub abi_version: u32,
    pub refuses_ioctls: bool,
    /// Why the device node cannot be opened.
    pub open_error: Option<Errno>,
    pub fifo_occupancy: u32,
    pub pacing_alarms: u64,
    /// A QP error is to come during the next move to RESET.
    pub fails_during_reset: bool,
    is_removed: bool,
    pds: BTreeSet<u32>,
    last_id: u32,
    has_flow: bool,
}

/// One command's view of the kernel.
struct Session<'a> {
    driver: &'a mut Driver,
    context: &'a mut Context,
    nic: &'a mut Nic,
    caller: Caller,
}

pub struct Kernel {
    pub driver: Driver,
    /// Commands and mappings so far.
    pub calls: u64,
    /// The number of a call that is to fail, and how.
    pub failure: Option<(u64, Errno)>,
    /// How long the next command that names an object is to stay in flight.
    pub delay: Option<Duration>,
    pub commands_in_flight: usize,
    /// What a removed device's contexts may still have mapped.
    orphaned_pacing: Vec<PacingPages>,
    contexts: BTreeMap<ContextId, Context>,
    last_context: u64,
    /// The address of each mapping of a doorbell page.
    doorbell_pages: BTreeMap<usize, ContextId>,
}

impl Kernel {
    pub fn new(model: Model) -> Self {
        let driver = Driver {
            model,
            gids: gid::local_table(),
            abi_version: bnxt_re::abi::driver::ABI_VERSION,
            refuses_ioctls: false,
            open_error: None,
            fifo_occupancy: 0,
            pacing_alarms: 0,
            fails_during_reset: false,
            is_removed: false,
            pds: BTreeSet::new(),
            last_id: 0,
            has_flow: false,
        };
        Self {
            driver,
            calls: 0,
            failure: None,
            delay: None,
            commands_in_flight: 0,
            orphaned_pacing: Vec::new(),
            contexts: BTreeMap::new(),
            last_context: 0,
            doorbell_pages: BTreeMap::new(),
        }
    }

    /// Opens the device node. Its pages will come from `pages`.
    pub fn open(&mut self, pages: Arc<Pages>) -> Result<ContextId> {
        require(!self.driver.is_removed, ENOENT)?;
        self.driver.open_error.map_or(Ok(()), Err)?;
        self.last_context += 1;
        let id = ContextId(self.last_context);
        self.contexts.insert(id, Context::new(id, pages));
        Ok(id)
    }

    /// Destroys all that a context holds.
    pub fn close(&mut self, id: ContextId, nic: &mut Nic) {
        self.doorbell_pages.retain(|_, owner| *owner != id);
        if let Some(mut context) = self.contexts.remove(&id) {
            for object in context.objects.take_all() {
                self.driver.release(object, &mut context, nic);
            }
        }
    }

    fn count_call(&mut self) -> Result {
        self.calls += 1;
        self.failure
            .take_if(|(call, _)| *call == self.calls)
            .map_or(Ok(()), |(_, errno)| Err(errno))
    }

    fn session<'a>(
        &'a mut self,
        id: ContextId,
        nic: &'a mut Nic,
        caller: Caller,
    ) -> Result<Session<'a>> {
        self.count_call()?;
        let context = self.contexts.get_mut(&id).ok_or(EIO)?;
        Ok(Session { driver: &mut self.driver, context, nic, caller })
    }

    /// Keeps the objects that the latest command named in use, if it is the one to be delayed.
    pub fn begin_delay(&mut self, id: ContextId) -> Option<(Duration, Vec<u32>)> {
        let objects = &mut self.contexts.get_mut(&id)?.objects;
        let named = std::mem::take(&mut objects.named);
        let delay = self.delay.take_if(|_| !named.is_empty())?;
        objects.set_in_use(&named, true);
        self.commands_in_flight += 1;
        Some((delay, named))
    }

    pub fn end_delay(&mut self, id: ContextId, named: &[u32]) {
        self.commands_in_flight -= 1;
        self.contexts.entry(id).and_modify(|context| context.objects.set_in_use(named, false));
    }

    pub fn write(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        caller: Caller,
        command: &[u8],
    ) -> Result {
        self.session(id, nic, caller)?.write(command)
    }

    pub fn ioctl(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        caller: Caller,
        request: &mut [u8],
    ) -> Result {
        require(!self.driver.refuses_ioctls, ENOTTY)?;
        let alarms = self.driver.pacing_alarms;
        self.session(id, nic, caller)?.ioctl(request)?;
        if self.driver.pacing_alarms != alarms {
            self.set_fifo_occupancy(0)?;
        }
        Ok(())
    }

    pub fn map(
        &mut self,
        id: ContextId,
        offset: u64,
        length: usize,
        writable: bool,
    ) -> Result<MmapRaw> {
        self.count_call()?;
        let (mapping, is_doorbell) =
            self.contexts.get(&id).ok_or(EIO)?.map(offset, length, writable)?;
        let address = mapping.as_ptr().addr();
        // The address may be that of a doorbell page which has since been unmapped.
        self.doorbell_pages.remove(&address);
        self.doorbell_pages.extend(is_doorbell.then_some((address, id)));
        Ok(mapping)
    }

    /// The doorbell register at `address`, if there is one.
    pub fn register(&self, address: usize) -> Option<Register<'_>> {
        let offset = address % page_size();
        let context = *self.doorbell_pages.get(&(address - offset))?;
        let push_page =
            self.contexts.get(&context)?.push_page.as_ref().map(|(page, dpi)| (&**page, *dpi));
        Some(Register { context, offset, push_page })
    }

    /// Shows every context how full the doorbell FIFO is.
    pub fn set_fifo_occupancy(&mut self, occupancy: u32) -> Result {
        self.driver.fifo_occupancy = occupancy;
        self.contexts.values().try_for_each(|context| context.publish_pacing(&self.driver))
    }

    /// Raises an event about the device or its port in every context.
    pub fn broadcast(&self, event: Event, element: u64) {
        self.contexts.values().for_each(|context| context.broadcast(event, element));
    }

    /// Unplugs the device. Every context loses its objects, and its commands fail from now on.
    pub fn remove_device(&mut self, nic: &mut Nic) {
        self.broadcast(Event::DeviceFatal, 0);
        self.driver.is_removed = true;
        for context in self.contexts.values_mut() {
            _ = context.publish_pacing(&self.driver);
            self.orphaned_pacing.extend(context.pacing.take());
        }
        while let Some(&id) = self.contexts.keys().next() {
            self.close(id, nic);
        }
    }

    pub fn is_removed(&self) -> bool {
        self.driver.is_removed
    }

    /// How many contexts, completion channels and objects with a handle there are.
    pub fn live_objects(&mut self) -> usize {
        self.contexts
            .values_mut()
            .map(|context| 1 + context.open_channels() + context.objects.len())
            .sum()
    }

    /// The rate limit of a QP, in kbit/s.
    pub fn rate_limit(&self, qp: u32) -> Option<u32> {
        self.contexts.values().find_map(|context| context.objects.rate_limit(qp))
    }
}
