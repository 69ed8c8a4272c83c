//! An open device, and the pages that its queues share.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::abi::ioctl::DRIVER_BNXT_RE;
pub use crate::abi::uverbs::PORT;
use crate::abi::uverbs::{AhAttr, QueryDeviceReply};
use crate::driver::{self, Doorbells, Driver, Opened};
use crate::error::{Error, Result};
use crate::kernel::boundary::DeviceFile;
use crate::kernel::object::Object;
use crate::kernel::uverbs::Uverbs;
use crate::queue::size::Sizer;

pub struct Context {
    pub uverbs: Arc<Uverbs>,
    pub driver: Arc<dyn Driver>,
    pub sizer: Sizer,
    pub device: QueryDeviceReply,
    pub completion_vectors: u32,
    doorbells: Mutex<Option<Doorbells>>,
    qp_serial: AtomicU32,
}

impl Context {
    /// Opens a context on a device whose `abi_version` is `abi`. Returns its async events too.
    pub fn open(file: Box<dyn DeviceFile>, abi: u32) -> Result<(Arc<Self>, OwnedFd)> {
        let uverbs = Arc::new(Uverbs::new(file, DRIVER_BNXT_RE));
        let Opened { driver, capabilities, async_events, completion_vectors } =
            driver::open(&uverbs, abi)?;
        tracing::debug!(abi, ?capabilities, "opened a device");
        let device = uverbs.query_device()?;
        let context = Self {
            uverbs,
            driver,
            sizer: Sizer::new(capabilities, &device),
            device,
            completion_vectors,
            doorbells: Mutex::default(),
            qp_serial: AtomicU32::default(),
        };
        Ok((Arc::new(context), async_events))
    }

    pub fn alloc_pd(&self) -> Result<Object> {
        self.driver.alloc_pd(&mut self.doorbells.lock())
    }

    /// The kernel gives a context its doorbell page with the first PD. A CQ made before that
    /// would be tied to no page, so a PD is made for the purpose.
    pub(super) fn doorbells(&self) -> Result<Doorbells> {
        let mut doorbells = self.doorbells.lock();
        if doorbells.is_none() {
            self.driver.alloc_pd(&mut doorbells)?;
        }
        Ok(doorbells.clone().expect("a PD brings the doorbells"))
    }

    pub(super) fn next_qp_serial(&self) -> u32 {
        self.qp_serial.fetch_add(1, Ordering::Relaxed)
    }

    /// Returns the id by which WQEs name the address handle too.
    pub fn create_ah(&self, pd: &Object, attr: AhAttr) -> Result<(Object, u32)> {
        if attr.is_global == 0 {
            return Err(Error::invalid("create_ah", "RoCE needs a global route (is_global)"));
        }
        self.driver.create_ah(pd, attr)
    }

    /// Refuses an object of another context, whose handle would mean something else here.
    pub(super) fn check_owns(&self, verb: &'static str, what: &str, object: &Object) -> Result<()> {
        match Arc::ptr_eq(&self.uverbs, object.uverbs()) {
            true => Ok(()),
            false => Err(Error::invalid(verb, format!("the {what} belongs to another context"))),
        }
    }
}
