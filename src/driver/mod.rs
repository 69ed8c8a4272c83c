//! Kernel drivers. Whatever differs between them, or between their versions, is in this module.
//!
//! Each driver is one file here, with its layouts in [`abi`](crate::abi). The rings are the same
//! under all of them, so the data path gets [`Capabilities`] and mapped pages, and never asks which
//! driver it has.
#![expect(unsafe_code, reason = "gives rings to the kernel")]

pub mod methods;
mod upstream;
mod vendor;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::abi;
use crate::abi::capabilities::Capabilities;
use crate::abi::driver::ResizeCqRequest;
use crate::abi::hardware::Cqe;
use crate::abi::qp_state::{QpMask, QpState};
use crate::abi::uverbs::{AhAttr, CreateCq, CreateQp, CreateSrq, ExModifyQp};
use crate::error::{Error, Result};
use crate::kernel::object::Object;
use crate::kernel::pages::{Page, TogglePage};
use crate::kernel::uverbs::Uverbs;
use crate::queue::doorbell::{DoorbellCopy, DoorbellPage};
use crate::queue::memory::Pages;
use crate::queue::pacing::Pacing;
use crate::queue::push::PushPage;

/// The commands that have a driver's own part, on one context.
///
/// An object keeps the rings that it is made with until the kernel has destroyed it.
pub trait Driver: Send + Sync {
    /// Makes a PD. A context's first one brings its `doorbells`, if that is still `None`.
    fn alloc_pd(&self, doorbells: &mut Option<Doorbells>) -> Result<Object>;

    /// # Safety
    /// The ring must be as large as [`Sizer`](crate::queue::size::Sizer) says for this command.
    unsafe fn create_cq(&self, command: &CreateCq, ring: &Arc<Pages>) -> Result<NewQueue>;

    /// Has the device move to another ring, after a cut-off CQE in the old one.
    ///
    /// # Safety
    /// As for [`create_cq`](Self::create_cq).
    unsafe fn resize_cq(&self, cq: &Object, cqe: u32, ring: &Arc<Pages>) -> Result<()> {
        let request = ResizeCqRequest { ring: ring.address() };
        // SAFETY: the CQ keeps the ring, and the caller vouches for its size.
        unsafe { cq.uverbs().resize_cq::<()>(cq.handle(), cqe, &request) }?;
        cq.pin(ring);
        Ok(())
    }

    /// Lets the kernel unpin the old ring, once that is drained. The drivers take a poll for this.
    fn finish_resize(&self, cq: &Object) -> Result<()> {
        cq.uverbs().poll_cq(cq.handle()).map(drop)
    }

    /// # Safety
    /// As for [`create_cq`](Self::create_cq).
    unsafe fn create_qp(&self, command: &CreateQp, rings: &QpRings<'_>) -> Result<NewQueuePair>;

    /// Modifies a QP that is in `state`.
    fn modify_qp(&self, command: &ExModifyQp, state: QpState) -> Result<()>;

    /// # Safety
    /// As for [`create_cq`](Self::create_cq).
    unsafe fn create_srq(&self, command: &CreateSrq, ring: &Arc<Pages>) -> Result<NewQueue>;

    /// Returns the id by which WQEs name the address handle too.
    fn create_ah(&self, pd: &Object, attr: AhAttr) -> Result<(Object, u32)>;

    /// What the extended device query adds, under a driver that has rate limits.
    fn query_extensions(&self) -> Result<Extensions>;
}

/// A context that the kernel has opened.
pub struct Opened {
    pub driver: Arc<dyn Driver>,
    pub capabilities: Capabilities,
    pub async_events: OwnedFd,
    pub completion_vectors: u32,
}

/// The pages through which a context's queues reach the device.
#[derive(Clone)]
pub struct Doorbells {
    pub page: Arc<DoorbellPage>,
    pub push: Option<Arc<PushPage>>,
}

/// A CQ or an SRQ that the kernel has made.
pub struct NewQueue {
    pub object: Object,
    /// What its doorbells name it by.
    pub id: u32,
    pub toggle_page: Option<TogglePage>,
    pub doorbell_copy: Option<DoorbellCopy>,
}

/// A QP that the kernel has made.
pub struct NewQueuePair {
    pub object: Object,
    /// What its doorbells name it by.
    pub id: u32,
    pub number: u32,
    pub send_copy: Option<DoorbellCopy>,
    pub recv_copy: Option<DoorbellCopy>,
}

/// The rings of a new QP.
pub struct QpRings<'a> {
    /// The send ring is at their start.
    pub pages: &'a Arc<Pages>,
    /// The receive ring's address, or 0 with an SRQ.
    pub recv_ring: u64,
    /// The send ring's slots if WQEs are variable, and else 0.
    pub sq_slots: u32,
    /// What the QP's CQEs will carry.
    pub qp_handle: u64,
}

/// The parts of `ibv_device_attr_ex` that the kernel fills for this adapter.
pub struct Extensions {
    pub device_cap_flags_ex: u64,
    pub raw_packet_caps: u32,
    /// The least and the greatest rate limit in kbit/s, and a bit for each QP type that has one.
    pub packet_pacing_caps: [u32; 3],
}

/// Opens a context under the driver whose `abi_version` is `abi`.
pub fn open(uverbs: &Arc<Uverbs>, abi: u32) -> Result<Opened> {
    check_abi(abi)?;
    match abi {
        abi::driver::ABI_VERSION => upstream::open(uverbs),
        _ => vendor::open(uverbs, abi),
    }
}

/// Refuses an `abi_version` that no driver here has.
pub fn check_abi(abi: u32) -> Result<()> {
    if abi == abi::driver::ABI_VERSION || abi::vendor::ABI_VERSIONS.contains(&abi) {
        return Ok(());
    }
    let reason = format!(
        "kernel ABI {abi} is unknown; this provider serves Linux's driver (ABI 1) and Broadcom's (6 to 8)"
    );
    Err(Error::unsupported("open_device", reason))
}

/// Some drivers would drop a rate limit that they do not have, and report success.
fn check_rate_limit(command: &ExModifyQp, supported: bool) -> Result<()> {
    if supported || command.base.attr_mask & QpMask::RATE_LIMIT.bits() == 0 {
        return Ok(());
    }
    Err(Error::unsupported("modify_qp", "this adapter or kernel has no rate limits"))
}

fn check_cqe_size(bytes: u32) -> Result<()> {
    if bytes as usize == size_of::<Cqe>() {
        return Ok(());
    }
    let reason = format!("the kernel uses CQEs of {bytes} bytes; only 32 is known");
    Err(Error::unsupported("open_device", reason))
}

impl Doorbells {
    /// `push` is the write-combining page with its DPI, if the driver offers one.
    fn new(
        uverbs: &Uverbs,
        page: Page,
        pacing: Option<Arc<Pacing>>,
        push: Option<Result<(Page, u32)>>,
    ) -> Self {
        let page = DoorbellPage { page, pacing, callback: uverbs.file().doorbell_callback() };
        // Push only saves time, and the adapter has few such pages: do without if need be.
        let push = push.and_then(Result::ok).filter(|(_, dpi)| *dpi != 0);
        Self {
            page: Arc::new(page),
            push: push.map(|(page, dpi)| Arc::new(PushPage::new(page, dpi))),
        }
    }
}
