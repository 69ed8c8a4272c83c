//! An open device, and the pages that its queues share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::abi::capabilities::Capabilities;
use crate::abi::driver::{self, ContextReply, PdReply, alloc_page};
use crate::abi::ioctl::DRIVER_BNXT_RE;
use crate::abi::uverbs::{AhAttr, QueryDeviceReply};
use crate::error::{Error, Result};
use crate::kernel::boundary::DeviceFile;
use crate::kernel::commands::Opened;
use crate::kernel::object::Object;
use crate::kernel::pages::{Page, TogglePage};
use crate::kernel::uverbs::Uverbs;
use crate::queue::doorbell::DoorbellPage;
use crate::queue::pacing::Pacing;
use crate::queue::push::PushPage;
use crate::queue::size::Sizer;

/// The adapter's only port.
pub const PORT: u8 = 1;

pub struct Context {
    pub uverbs: Arc<Uverbs>,
    pub sizer: Sizer,
    pub device: QueryDeviceReply,
    pub completion_vectors: u32,
    shared_page: Mutex<Page>,
    pacing: Option<Arc<Pacing>>,
    doorbells: Mutex<Option<Doorbells>>,
    qp_serial: AtomicU32,
}

#[derive(Clone)]
pub(super) struct Doorbells {
    pub page: Arc<DoorbellPage>,
    pub push: Option<Arc<PushPage>>,
}

impl Context {
    /// Returns the async event descriptor too.
    pub fn open(file: Box<dyn DeviceFile>) -> Result<(Arc<Self>, std::os::fd::OwnedFd)> {
        let uverbs = Arc::new(Uverbs::new(file, DRIVER_BNXT_RE));
        let opened: Opened<ContextReply> = uverbs.get_context(&Capabilities::REQUEST)?;
        let capabilities = Capabilities::negotiate(&opened.driver)?;
        tracing::debug!(?capabilities, "opened a device");
        let shared_page = uverbs.map_page("open_device", driver::SHARED_PAGE, true)?;
        let pacing = capabilities.pacing.then(|| Pacing::new(&uverbs)).transpose()?;
        let device = uverbs.query_device()?;
        let context = Self {
            sizer: Sizer::new(capabilities, &device),
            uverbs,
            device,
            completion_vectors: opened.completion_vectors,
            shared_page: Mutex::new(shared_page),
            pacing: pacing.map(Arc::new),
            doorbells: Mutex::default(),
            qp_serial: AtomicU32::default(),
        };
        Ok((Arc::new(context), opened.async_events))
    }

    pub fn alloc_pd(&self) -> Result<Object> {
        self.pd_and_doorbells().map(|(pd, _)| pd)
    }

    fn pd_and_doorbells(&self) -> Result<(Object, Doorbells)> {
        let mut doorbells = self.doorbells.lock();
        let (pd, reply): (_, PdReply) = self.uverbs.alloc_pd()?;
        let mapped = match doorbells.take() {
            Some(mapped) => mapped,
            None => self.map_doorbells(u64::from_ne_bytes(reply.doorbell_offset))?,
        };
        Ok((pd, doorbells.insert(mapped).clone()))
    }

    fn map_doorbells(&self, offset: u64) -> Result<Doorbells> {
        let page = DoorbellPage {
            page: self.uverbs.map_page("alloc_pd", offset, true)?,
            pacing: self.pacing.clone(),
            callback: self.uverbs.file().doorbell_callback(),
        };
        // Push only saves time, and the adapter has few such pages: do without if need be.
        let push = (self.sizer.capabilities.push)
            .then(|| self.uverbs.alloc_page("alloc_pd", alloc_page::TYPE_PUSH).ok())
            .flatten()
            .filter(|(_, dpi)| *dpi != 0)
            .map(|(page, dpi)| Arc::new(PushPage::new(page, dpi)));
        Ok(Doorbells { page: Arc::new(page), push })
    }

    /// The kernel gives a context its doorbell page with the first PD. A CQ made before that
    /// would be tied to no page, so a PD is made for the purpose.
    pub(super) fn doorbells(&self) -> Result<Doorbells> {
        let mapped = self.doorbells.lock().clone();
        mapped.map_or_else(|| self.pd_and_doorbells().map(|(_, mapped)| mapped), Ok)
    }

    /// The toggle page of a new CQ or SRQ, if its `comp_mask` says that it has one.
    pub(super) fn toggle_page(
        &self,
        verb: &'static str,
        comp_mask: u64,
        queue_type: u64,
        queue_id: u32,
    ) -> Result<Option<TogglePage>> {
        let has_one = comp_mask & driver::HAS_TOGGLE_PAGE != 0;
        has_one.then(|| self.uverbs.toggle_page(verb, queue_type, queue_id)).transpose()
    }

    pub(super) fn next_qp_serial(&self) -> u32 {
        self.qp_serial.fetch_add(1, Ordering::Relaxed)
    }

    /// Returns the id by which WQEs name the address handle too.
    pub fn create_ah(&self, pd: &Object, attr: AhAttr) -> Result<(Object, u32)> {
        if attr.is_global == 0 {
            return Err(Error::invalid("create_ah", "RoCE needs a global route (is_global)"));
        }
        // The kernel leaves the id in the one shared page, so hold that until it is read.
        let shared_page = self.shared_page.lock();
        let ah = self.uverbs.create_ah(pd.handle(), attr)?;
        Ok((ah, shared_page.read(driver::AH_ID_OFFSET)))
    }

    /// Refuses an object of another context, whose handle would mean something else here.
    pub(super) fn check_owns(&self, verb: &'static str, what: &str, object: &Object) -> Result<()> {
        match Arc::ptr_eq(&self.uverbs, object.uverbs()) {
            true => Ok(()),
            false => Err(Error::invalid(verb, format!("the {what} belongs to another context"))),
        }
    }
}
