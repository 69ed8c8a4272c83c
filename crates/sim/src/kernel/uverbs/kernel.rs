//! The system calls on the device node, and the device's own life.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bnxt_re_nic::{Fault, Nic};
use memmap2::MmapRaw;

use super::events::EventFiles;
use super::objects::Kind;
use super::session::{InFlight, Session, UverbsFile};
use super::{command, method};
use crate::kernel::driver::{
    Abi, AsyncEvent, Call, ContextId, Driver, Element, Model, Notice, Ucontext, abi,
};
use crate::kernel::errno::{EFAULT, EIO, ENOENT, ENOTTY, Errno, Result, require};
use crate::link::Station;
use crate::log::Traced;
use crate::memory::{Caller, page_size};
use crate::page::Pages;

const PUSH_BUFFER_BYTES: usize = 256;

/// How tests make the kernel misbehave.
#[derive(Default)]
pub struct Faults {
    /// The numbers of the calls that are to fail, and how.
    pub failure: Option<(RangeInclusive<u64>, Errno)>,
    /// How long the next command that names an object is to stay in flight.
    pub delay: Option<Duration>,
    pub refuses_ioctls: bool,
    /// Why the device node cannot be opened.
    pub open_error: Option<Errno>,
}

pub struct Kernel {
    pub driver: Driver,
    pub events: Arc<EventFiles>,
    /// What sysfs gives as the driver's ABI version.
    pub abi_version: u32,
    pub faults: Faults,
    /// Commands and mappings so far.
    pub calls: u64,
    pub delayed_commands: usize,
    abi: &'static dyn Abi,
    /// The files of a removed device stay, with no objects, since their pages are still mapped.
    files: BTreeMap<ContextId, (UverbsFile, Ucontext)>,
    last_context: u32,
    /// The address of each mapping of a doorbell page.
    doorbell_pages: BTreeMap<usize, ContextId>,
}

impl Kernel {
    pub fn new(model: Model, station: Arc<Station>, events: Arc<EventFiles>) -> Self {
        let abi_version = model.release.abi_version;
        Self {
            driver: Driver::new(model, station),
            events,
            abi_version,
            faults: Faults::default(),
            calls: 0,
            delayed_commands: 0,
            abi: abi(abi_version),
            files: BTreeMap::new(),
            last_context: 0,
            doorbell_pages: BTreeMap::new(),
        }
    }

    /// Opens the device node. Its pages will come from `pages`.
    pub fn open(&mut self, pages: Arc<Pages>) -> Result<ContextId> {
        require(!self.driver.is_removed, ENOENT)?;
        self.faults.open_error.map_or(Ok(()), Err)?;
        self.last_context += 1;
        let id = ContextId(self.last_context);
        self.files.insert(id, (UverbsFile::default(), Ucontext::new(id, pages)));
        Ok(id)
    }

    /// Closes the device node, which destroys all that its context holds.
    pub fn close(&mut self, id: ContextId, nic: &mut Nic) {
        self.destroy_objects(id, nic);
        self.doorbell_pages.retain(|_, owner| *owner != id);
        self.files.remove(&id);
    }

    fn destroy_objects(&mut self, id: ContextId, nic: &mut Nic) {
        if let Ok(mut session) = self.session(id, nic, Caller::NONE) {
            session.file.objects.take_all().for_each(|object| _ = session.free(object));
        }
        self.events.close_all(id);
    }

    /// Counts a command or mapping, and fails it if the device is gone or a test says so.
    fn begin_call(&mut self) -> Result {
        self.calls += 1;
        let failure = self.faults.failure.clone().filter(|(calls, _)| calls.contains(&self.calls));
        self.faults.failure.take_if(|(calls, _)| *calls.end() == self.calls);
        failure.map_or(Ok(()), |(_, errno)| Err(errno))?;
        require(!self.driver.is_removed, EIO)
    }

    fn session<'a>(
        &'a mut self,
        id: ContextId,
        nic: &'a mut Nic,
        caller: Caller,
    ) -> Result<Session<'a>> {
        let (file, context) = self.files.get_mut(&id).ok_or(EIO)?;
        file.objects.looked_up.clear();
        Ok(Session {
            file,
            events: &self.events,
            abi: self.abi,
            refuses_contexts: self.abi_version != self.driver.model.release.abi_version,
            call: Call { driver: &mut self.driver, context, nic, caller },
            in_flight: InFlight::default(),
        })
    }

    /// Runs a command. What it returns must be run with the adapter unlocked, and then given to
    /// [`finish`](Self::finish).
    fn command(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        caller: Caller,
        command: impl FnOnce(&mut Session) -> Result,
    ) -> Result<Option<InFlight>> {
        self.begin_call()?;
        self.events.reap();
        let (alarms, delay) = (self.driver.pacing_alarms, self.faults.delay);
        let mut session = self.session(id, nic, caller)?;
        command(&mut session)?;
        let Session { file, mut in_flight, .. } = session;
        in_flight.delay = delay.filter(|_| !file.objects.looked_up.is_empty());
        let is_slow = in_flight.delay.is_some() || in_flight.mr.is_some();
        if is_slow {
            in_flight.held = std::mem::take(&mut file.objects.looked_up);
            file.objects.hold(&in_flight.held);
        }
        if in_flight.delay.is_some() {
            (self.faults.delay, self.delayed_commands) = (None, self.delayed_commands + 1);
        }
        if self.driver.pacing_alarms != alarms {
            self.set_fifo_occupancy(0)?;
        }
        Ok(is_slow.then_some(in_flight))
    }

    /// Ends a command whose slow part has been run, and has `succeeded` or not.
    pub fn finish(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        in_flight: InFlight,
        succeeded: bool,
    ) -> Result {
        self.delayed_commands -= usize::from(in_flight.delay.is_some());
        let mut session = self.session(id, nic, Caller::NONE)?;
        session.file.objects.release(&in_flight.held);
        if let Some((handle, ..)) = in_flight.mr.filter(|_| !succeeded) {
            session.destroy(handle, Kind::Mr)?;
        }
        require(succeeded, EFAULT)
    }

    pub fn write(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        caller: Caller,
        bytes: &[u8],
    ) -> Result<Option<InFlight>> {
        self.command(id, nic, caller, |session| command::write(session, bytes))
    }

    pub fn ioctl(
        &mut self,
        id: ContextId,
        nic: &mut Nic,
        caller: Caller,
        request: &mut [u8],
    ) -> Result<Option<InFlight>> {
        require(!self.faults.refuses_ioctls, ENOTTY)?;
        self.command(id, nic, caller, |session| method::ioctl(session, request))
    }

    pub fn mmap(
        &mut self,
        id: ContextId,
        offset: u64,
        length: usize,
        writable: bool,
        map_locked: bool,
    ) -> Result<MmapRaw> {
        self.begin_call()?;
        let (_, context) = self.files.get(&id).ok_or(EIO)?;
        self.abi.check_mmap(&mut self.driver.log, offset, context.entry(offset), map_locked)?;
        let (mapping, is_doorbell) = context.mmap(offset, length, writable)?;
        let address = mapping.as_ptr().addr();
        // The address may be that of a doorbell page which has since been unmapped.
        self.doorbell_pages.remove(&address);
        self.doorbell_pages.extend(is_doorbell.then_some((address, id)));
        Ok(mapping)
    }

    /// The context that has its doorbell page mapped at `address`, if any.
    pub fn doorbell_owner(&self, address: usize) -> Option<&Ucontext> {
        let id = self.doorbell_pages.get(&(address - address % page_size()))?;
        self.files.get(id).map(|(_, context)| context)
    }

    /// Takes a store of `value` at `address` to the NIC, as the page tables and the bus would.
    pub fn ring(&mut self, nic: &mut Nic, address: usize, value: u64) {
        if self.driver.is_removed {
            return;
        }
        let Some(context) = self.doorbell_owner(address) else {
            let message = format!("doorbell {value:#018x}: {address:#x} is in no doorbell page");
            return self.driver.log.report(Fault::Provider, message);
        };
        let offset = address % page_size();
        // Stores to a push buffer land in plain memory, so they are passed on with its doorbell.
        if let Some((page, buffer)) =
            context.push_page().zip((offset / size_of::<u64>()).checked_sub(1))
        {
            let (mut bytes, start) = ([0; PUSH_BUFFER_BYTES], buffer * PUSH_BUFFER_BYTES);
            _ = page.read(start, &mut bytes);
            nic.write_push_buffer(context.push_dpi(), start, &bytes);
        }
        nic.ring(context.dpi(), offset, value);
        self.driver.check_doorbell(value);
        self.driver.log.trace(|| Traced::Doorbell { offset, value });
    }

    /// Takes the NIC's events to the driver, and from there to the event files.
    pub fn handle_events(&mut self, nic: &mut Nic) {
        while let Some(event) = nic.next_event() {
            if let Some(notice) = self.driver.handle(event, nic) {
                self.events.raise(notice);
            }
        }
    }

    /// Raises an event that the NIC has not caused.
    pub fn raise(&self, element: Element, event: AsyncEvent) {
        self.events.raise(Notice::Async(element, event));
    }

    /// Shows every context how full the doorbell FIFO is.
    pub fn set_fifo_occupancy(&mut self, occupancy: u32) -> Result {
        self.driver.fifo_occupancy = occupancy;
        self.files.values().try_for_each(|(_, context)| self.driver.publish_pacing(context))
    }

    /// Unplugs the device. Every context loses its objects, and its commands fail from now on.
    pub fn remove_device(&mut self, nic: &mut Nic) {
        self.driver.is_removed = true;
        _ = self.set_fifo_occupancy(self.driver.fifo_occupancy);
        self.events.broadcast(AsyncEvent::DeviceFatal, 0);
        for id in self.files.keys().copied().collect::<Vec<_>>() {
            self.destroy_objects(id, nic);
        }
    }

    /// How many contexts, completion channels and objects with a handle there are.
    pub fn live_objects(&self) -> usize {
        let contexts = if self.driver.is_removed { 0 } else { self.files.len() };
        let objects: usize = self.files.values().map(|(file, _)| file.objects.len()).sum();
        contexts + self.events.channels() + objects
    }
}
