//! The driver's state for the whole device, and its handling of the NIC's events.

use std::collections::BTreeMap;
use std::sync::Arc;

use bnxt_re::abi::uverbs::QueryQpReply;
use bnxt_re_nic::wire::Nak;
use bnxt_re_nic::{Event, Fault, KERNEL_DPI, Nic, QpError, QpType, SendError};

use super::copies::DoorbellCopies;
use super::model::Model;
use super::ucontext::{ContextId, Element, Ucontext};
use crate::gid::GidTable;
use crate::link::Station;
use crate::log::Log;
use crate::memory::Caller;
use crate::model::{GUID, MTU_4096};
use crate::page::Page;

/// The doorbells that the driver rings by itself.
#[derive(Clone, Copy)]
pub enum KernelDoorbell {
    Sq = 0,
    SrqArm = 3,
    CqArmEna = 7,
    SrqArmEna = 8,
}

impl KernelDoorbell {
    /// Returns what it has stored.
    pub fn ring(self, nic: &mut Nic, xid: u32, index: u32, toggle: u8) -> u64 {
        const VALID: u64 = 1 << 58;
        let low = u64::from(toggle) << 25 | u64::from(index);
        let value = (self as u64) << 60 | VALID | u64::from(xid) << 32 | low;
        nic.ring(KERNEL_DPI, 0, value);
        value
    }
}

/// An asynchronous event, numbered as in `enum ibv_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqError = 14,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    GidChange = 18,
}

/// What the driver passes on to the core.
pub enum Notice {
    /// The armed CQ with this ID has a completion.
    Completion(u32),
    Async(Element, AsyncEvent),
}

/// The toggle of a CQ's or SRQ's last event, and the page that shows it to the program.
pub struct Toggle {
    pub context: ContextId,
    pub value: u8,
    pub page: Option<Arc<Page>>,
}

impl Toggle {
    fn set(&mut self, value: u8) {
        self.value = value;
        self.page.as_ref().inspect(|page| _ = page.write(0, &u32::from(value).to_ne_bytes()));
    }
}

pub struct Cq {
    pub toggle: Toggle,
    /// 0 if it has no ring. Polling such a CQ in the kernel raises the pacing alarm.
    pub depth: u32,
    /// The ring from before a resize is still pinned.
    pub is_resizing: bool,
}

pub struct Srq {
    pub toggle: Toggle,
    pub depth: u32,
    pub max_sge: u32,
}

pub struct Qp {
    pub qp_type: QpType,
    pub srq: Option<u32>,
    /// What a query gives, but for what the NIC knows better.
    pub attributes: QueryQpReply,
    /// In kbit/s.
    pub rate_limit: u32,
    /// An error event has overwritten the state that the driver was about to record.
    pub recorded_as_failed: bool,
}

/// What all contexts share: `struct bnxt_re_dev`.
pub struct Driver {
    pub model: Model,
    /// Its place among the devices.
    pub index: u8,
    pub guid: [u8; 8],
    pub gids: GidTable,
    /// The code of the port's MTU.
    pub active_mtu: u8,
    pub is_removed: bool,
    pub log: Log,
    pub fifo_occupancy: u32,
    pub pacing_alarms: u64,
    /// A QP error is to come during the next move to RESET.
    pub fails_during_reset: bool,
    pub copies: DoorbellCopies,
    /// A CQ's overflow raises no event of its own, as with Linux's driver.
    pub drops_cq_errors: bool,
    /// Hands out QP numbers, which all adapters on a fabric share.
    pub(super) station: Arc<Station>,
    /// The `mmap` offset that each PD holds for the doorbell page, if any.
    pub(super) pds: BTreeMap<u32, Option<u64>>,
    pub(super) last_pd: u32,
    pub(super) cqs: BTreeMap<u32, Cq>,
    pub(super) srqs: BTreeMap<u32, Srq>,
    pub qps: BTreeMap<u32, Qp>,
    pub(super) has_flow: bool,
}

/// One verb's view of the driver.
pub struct Call<'a> {
    pub driver: &'a mut Driver,
    pub context: &'a mut Ucontext,
    pub nic: &'a mut Nic,
    pub caller: Caller,
}

impl Driver {
    pub fn new(model: Model, station: Arc<Station>) -> Self {
        Self {
            model,
            index: 0,
            guid: GUID,
            gids: GidTable::default(),
            active_mtu: MTU_4096,
            is_removed: false,
            log: Log::default(),
            fifo_occupancy: 0,
            pacing_alarms: 0,
            fails_during_reset: false,
            copies: DoorbellCopies::new(model.release.abi_version),
            drops_cq_errors: false,
            station,
            pds: BTreeMap::new(),
            last_pd: 0,
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            has_flow: false,
        }
    }

    /// Holds a doorbell of the provider's against the rules that come with this driver.
    pub fn check_doorbell(&mut self, doorbell: u64) {
        if let Some(fault) = self.copies.check(doorbell) {
            self.log.report(Fault::Provider, fault);
        }
    }

    pub fn name(&self) -> String {
        format!("bnxt_re{}", self.index)
    }

    /// Its node in `/dev/infiniband`.
    pub fn node(&self) -> String {
        format!("uverbs{}", self.index)
    }

    /// Does what the interrupt handlers do. The toggle is stored and ARMENA rung before the
    /// program hears of an event, so that it can arm again at once.
    pub fn handle(&mut self, event: Event, nic: &mut Nic) -> Option<Notice> {
        let (element, event) = match event {
            Event::CqNotification { cq, toggle } => {
                self.cqs.get_mut(&cq)?.toggle.set(toggle);
                self.copies.store(KernelDoorbell::CqArmEna.ring(nic, cq, 0, toggle));
                return Some(Notice::Completion(cq));
            }
            Event::SrqLimit { srq, toggle } => {
                self.srqs.get_mut(&srq)?.toggle.set(toggle);
                self.copies.store(KernelDoorbell::SrqArmEna.ring(nic, srq, 0, toggle));
                (Element::Srq(srq), AsyncEvent::SrqLimitReached)
            }
            Event::CqOverflow { .. } if self.drops_cq_errors => return None,
            Event::CqOverflow { cq } => (Element::Cq(cq), AsyncEvent::CqError),
            Event::QpError { qp, cause, .. } if self.model.release.tells_qp_errors_apart => {
                (Element::Qp(qp), cause.map_or(AsyncEvent::LastWqeReached, event_for))
            }
            Event::QpError { qp, .. } => (Element::Qp(qp), AsyncEvent::QpFatal),
            Event::Violation { kind, message } => {
                self.log.report(kind, message);
                return None;
            }
            Event::Fetched { qp, entry, bytes } => {
                self.log.trace_fetched(qp, entry, bytes);
                return None;
            }
        };
        Some(Notice::Async(element, event))
    }
}

fn event_for(cause: QpError) -> AsyncEvent {
    use SendError::*;
    match cause {
        QpError::Requester(
            RetriesExceeded | RnrRetriesExceeded | RemoteAccess | RemoteOperation,
        )
        | QpError::Responder(Nak::RemoteAccess) => AsyncEvent::QpAccessError,
        QpError::Requester(RemoteInvalidRequest | BadResponse | LocalLength | LocalOperation)
        | QpError::Responder(Nak::InvalidRequest) => AsyncEvent::QpRequestError,
        _ => AsyncEvent::QpFatal,
    }
}
