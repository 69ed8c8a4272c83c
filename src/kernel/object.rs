//! Owns an object in the kernel, and destroys it exactly once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::uverbs::Uverbs;
use crate::abi::ioctl::Method;
use crate::abi::uverbs::{command::*, *};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Pd,
    Mr,
    Cq,
    Qp,
    Srq,
    Ah,
    Flow,
    /// One of the driver's own, with the method that destroys it.
    Driver(Method),
}

/// How many events the kernel handed out for an object that is now destroyed.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventCounts {
    pub completion: u32,
    pub asynchronous: u32,
}

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct Object {
    uverbs: Arc<Uverbs>,
    kind: Kind,
    handle: u32,
    /// The process that made it.
    process: u32,
    alive: Mutex<bool>,
    /// Memory that the device uses until the object is destroyed.
    pinned: Mutex<Vec<Arc<dyn Send + Sync>>>,
}

impl Object {
    pub(super) fn new(uverbs: Arc<Uverbs>, kind: Kind, handle: u32) -> Self {
        COUNT.fetch_add(1, Ordering::Relaxed);
        let (process, alive) = (std::process::id(), Mutex::new(true));
        Self { uverbs, kind, handle, process, alive, pinned: Mutex::default() }
    }

    /// Owns an object of the driver's own, which the method `destroy` destroys.
    pub(crate) fn of_driver(uverbs: Arc<Uverbs>, destroy: Method, handle: u32) -> Self {
        Self::new(uverbs, Kind::Driver(destroy), handle)
    }

    /// Keeps `memory` until the object is dropped, and for ever if the kernel will not destroy it.
    pub(crate) fn pin(&self, memory: &Arc<impl Send + Sync + 'static>) {
        let (memory, mut pinned) = (memory.clone() as Arc<_>, self.pinned.lock());
        if !pinned.iter().any(|other| Arc::ptr_eq(other, &memory)) {
            pinned.push(memory);
        }
    }

    /// How many objects the process has.
    pub fn count() -> usize {
        COUNT.load(Ordering::Relaxed)
    }

    pub fn handle(&self) -> u32 {
        self.handle
    }

    pub fn uverbs(&self) -> &Arc<Uverbs> {
        &self.uverbs
    }

    /// Gives `command` the handle, unless the object is destroyed and another may have that by now.
    ///
    /// A destroy waits for it, since the kernel says `EBUSY` while a command uses the object.
    pub fn while_alive<R>(
        &self,
        verb: &'static str,
        command: impl FnOnce(&Uverbs, u32) -> Result<R>,
    ) -> Result<R> {
        match self.alive.lock() {
            alive if *alive => command(&self.uverbs, self.handle),
            _ => Err(Error::invalid(verb, "the object is destroyed")),
        }
    }

    /// Once this succeeds, the device no longer uses the object or its memory.
    pub fn destroy(&self) -> Result<EventCounts> {
        let mut alive = self.alive.lock();
        let counts = match alive.then(|| self.ask_kernel()) {
            Some(Err(error)) if !self.uverbs.is_removal(&error) => return Err(error),
            Some(Ok(counts)) => counts,
            _ => EventCounts::default(),
        };
        *alive = false;
        Ok(counts)
    }

    /// Whether this process is a forked child of the one that made it, and so lacks its rings.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// For `Drop`: destroys the object, or else leaks the `memory` that the device still uses.
    pub fn destroy_before<M>(&self, memory: M) -> bool {
        // The kernel would let a forked child destroy what its parent is using.
        if self.is_inherited() {
            std::mem::forget(memory);
            return false;
        }
        let outcome = self.destroy();
        if let Err(error) = &outcome {
            tracing::warn!(%error, kind = ?self.kind, "leaking what the kernel will not destroy");
            std::mem::forget(memory);
        }
        outcome.is_ok()
    }

    fn ask_kernel(&self) -> Result<EventCounts> {
        let (uverbs, handle) = (&self.uverbs, self.handle);
        let without_events = |outcome: Result<()>| outcome.map(|()| EventCounts::default());
        let silent =
            |verb, command| without_events(uverbs.plain(verb, command, &Handle { handle }));
        let with_reply = HandleWithReply { handle, ..Default::default() };
        let counted = |verb, command| {
            let Destroyed { events_reported } = uverbs.plain(verb, command, &with_reply)?;
            Ok(EventCounts { completion: 0, asynchronous: events_reported })
        };
        match self.kind {
            Kind::Pd => silent("dealloc_pd", DEALLOC_PD),
            Kind::Mr => silent("dereg_mr", DEREG_MR),
            Kind::Ah => silent("destroy_ah", DESTROY_AH),
            Kind::Qp => counted("destroy_qp", DESTROY_QP),
            Kind::Srq => counted("destroy_srq", DESTROY_SRQ),
            Kind::Cq => {
                let reply: DestroyCqReply = uverbs.plain("destroy_cq", DESTROY_CQ, &with_reply)?;
                Ok(EventCounts {
                    completion: reply.comp_events_reported,
                    asynchronous: reply.async_events_reported,
                })
            }
            Kind::Flow => {
                let request = Flow { comp_mask: 0, flow_handle: handle };
                without_events(uverbs.plain("destroy_flow", EX_DESTROY_FLOW, &request))
            }
            Kind::Driver(destroy) => without_events(uverbs.destroy_by_method(destroy, handle)),
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Ordering::Relaxed);
        let pinned = std::mem::take(self.pinned.get_mut());
        self.destroy_before(pinned);
    }
}

impl Uverbs {
    /// Whether `error` came because the device is gone, and all its objects with it.
    ///
    /// Firmware failures give `EIO` too, so the errno alone does not tell.
    pub fn is_removal(&self, error: &Error) -> bool {
        error.errno() == libc::EIO && self.is_removed()
    }

    /// Whether the device is gone, by a command that needs no firmware.
    pub fn is_removed(&self) -> bool {
        let outcome =
            self.plain::<QueryDeviceReply>("query_device", QUERY_DEVICE, &Bare::default());
        outcome.is_err_and(|error| error.errno() == libc::EIO)
    }
}
