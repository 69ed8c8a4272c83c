//! The firmware's commands, by which a kernel driver creates, changes and destroys objects.
//!
//! The driver is not trusted: a command that is refused changes nothing.

use std::sync::Arc;

use crate::chip::limits::*;
use crate::dma::Dma;
use crate::event::Fault;
use crate::mr::{Access, Mr};
use crate::nic::Nic;
use crate::qp::{AddressHandle, Qp, QpAttributes, QpConfig, QpState, QpType, Receives};
use crate::queue::{Cq, ReceiveQueue, SendQueue, Srq, Table, TableFormat};
use crate::scheduler::Membership;
use crate::wire::{MASK_24, MAX_MTU, Route};

const MIN_MTU: u32 = 256;

/// Why firmware refuses a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An ID, key or QP number names nothing.
    #[error("it names an object that does not exist")]
    NoSuchObject,
    /// There is no room for another object of this kind.
    #[error("there are too many objects of this kind")]
    Exhausted,
    /// It breaks this rule.
    #[error("{0}")]
    Invalid(&'static str),
}

type Result<T = ()> = std::result::Result<T, Error>;

/// What CREATE_CQ says.
pub struct CqConfig {
    /// The ring's memory.
    pub ring: Arc<dyn Dma>,
    /// The ring's entries, of which one stays free.
    pub depth: u32,
    /// The doorbell page that may ring it.
    pub dpi: u32,
}

/// What CREATE_SRQ says.
pub struct SrqConfig {
    /// The ring's memory.
    pub ring: Arc<dyn Dma>,
    /// The ring's entries.
    pub depth: u32,
    /// The slots of each entry, with its header.
    pub wqe_slots: u32,
    /// The protection domain of its WQEs' keys.
    pub pd: u32,
    /// The doorbell page that may ring it.
    pub dpi: u32,
}

/// A QP's send ring.
pub struct SqConfig {
    /// The ring's memory. In an RC QP the retransmit table follows the last slot.
    pub ring: Arc<dyn Dma>,
    /// The ring's length: in slots if `variable`, else in WQEs.
    pub depth: u32,
    /// A WQE takes only the slots that it needs.
    pub variable: bool,
}

/// Where a QP's receives come from.
pub enum RecvConfig {
    /// A ring of its own.
    Rq {
        /// The ring's memory.
        ring: Arc<dyn Dma>,
        /// The ring's entries.
        depth: u32,
        /// The slots of each entry, with its header.
        wqe_slots: u32,
    },
    /// The SRQ with this ID.
    Srq(u32),
}

/// What MODIFY_QP changes of a QP's [`QpAttributes`].
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "the fields are those of QpAttributes")]
pub struct QpChange {
    pub state: Option<QpState>,
    pub access: Option<Access>,
    pub qkey: Option<u32>,
    pub route: Option<Route>,
    pub path_mtu: Option<u32>,
    pub dest_qp: Option<u32>,
    pub timeout: Option<u8>,
    pub retry_cnt: Option<u8>,
    pub rnr_retry: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub max_rd_atomic: Option<u8>,
    pub sq_psn: Option<u32>,
    pub rq_psn: Option<u32>,
}

impl QpChange {
    /// Refuses what would pull the ground from under running queues.
    fn check(&self, qp_type: QpType, old: &QpAttributes) -> Result {
        use QpState::*;
        let backwards = self.state.is_some_and(|new| match new {
            Reset | Error => false,
            Init | Rtr => new < old.state,
            Rts | Sqd | Sqe => old.state == Error,
        });
        require(!backwards, "a QP can go back only by way of RESET")?;
        let mtu = self.path_mtu.unwrap_or(old.path_mtu);
        let is_mtu = mtu.is_power_of_two() && (MIN_MTU..=MAX_MTU as u32).contains(&mtu);
        require(is_mtu, "the path MTU is not 256, 512, 1024, 2048 or 4096")?;
        let keeps_mtu = mtu == old.path_mtu || qp_type != QpType::Rc;
        require(old.state <= Init || keeps_mtu, "the path MTU is fixed from RTR on")?;
        require(old.state <= Init || self.rq_psn.is_none(), "the RQ's PSN is fixed from RTR on")?;
        require(old.state <= Rtr || self.sq_psn.is_none(), "the SQ's PSN is fixed from RTS on")
    }

    fn applied_to(&self, old: QpAttributes) -> QpAttributes {
        QpAttributes {
            state: self.state.unwrap_or(old.state),
            access: self.access.unwrap_or(old.access),
            qkey: self.qkey.unwrap_or(old.qkey),
            route: self.route.unwrap_or(old.route),
            path_mtu: self.path_mtu.unwrap_or(old.path_mtu),
            dest_qp: self.dest_qp.unwrap_or(old.dest_qp) & MASK_24,
            timeout: self.timeout.unwrap_or(old.timeout),
            retry_cnt: self.retry_cnt.unwrap_or(old.retry_cnt),
            rnr_retry: self.rnr_retry.unwrap_or(old.rnr_retry),
            min_rnr_timer: self.min_rnr_timer.unwrap_or(old.min_rnr_timer),
            max_rd_atomic: self.max_rd_atomic.unwrap_or(old.max_rd_atomic),
            sq_psn: self.sq_psn.unwrap_or(old.sq_psn) & MASK_24,
            rq_psn: self.rq_psn.unwrap_or(old.rq_psn) & MASK_24,
        }
    }
}

fn require(condition: bool, rule: &'static str) -> Result {
    if condition { Ok(()) } else { Err(Error::Invalid(rule)) }
}

fn check_ring(ring: &dyn Dma, depth: u32, max_depth: u32, entry_bytes: u32) -> Result {
    require((1..=max_depth).contains(&depth), "a ring has no entries, or too many")?;
    require(ring.size() >= (depth * entry_bytes).into(), "a ring is longer than its pages")
}

fn receive_queue(ring: Arc<dyn Dma>, depth: u32, wqe_slots: u32, pd: u32) -> Result<ReceiveQueue> {
    let sizes = HEADER_SLOTS..=HEADER_SLOTS + VARIABLE_SGES;
    require(sizes.contains(&wqe_slots), "a receive WQE has too many SGEs, or no header")?;
    check_ring(&*ring, depth, MAX_QUEUE_DEPTH, wqe_slots * SLOT_BYTES)?;
    Ok(ReceiveQueue::new(ring, depth, wqe_slots, pd))
}

impl Nic {
    /// An ID for one more of a kind of which there are `count`. No CQ, SRQ or AH shares its ID
    /// with another, and a freed one stays unused for long, so that a mix-up shows.
    fn new_id(&mut self, count: usize) -> Result<u32> {
        let resources = &self.resources;
        let is_free = |id: &u32| {
            !(resources.cqs.contains_key(id)
                || resources.srqs.contains_key(id)
                || resources.address_handles.contains_key(id))
        };
        let id = (self.last_id + 1..IDS).chain(1..IDS).find(is_free);
        self.last_id = id.filter(|_| count < MAX_OBJECTS as usize).ok_or(Error::Exhausted)?;
        Ok(self.last_id)
    }

    /// CREATE_CQ. Returns the CQ's ID. It gives no notification before the first ARMENA.
    pub fn create_cq(&mut self, CqConfig { ring, depth, dpi }: CqConfig) -> Result<u32> {
        check_ring(&*ring, depth, MAX_CQ_DEPTH, CQE_BYTES)?;
        let id = self.new_id(self.resources.cqs.len())?;
        let cq = Cq::new(id, dpi, ring, depth, self.config().chip.has_toggles());
        self.resources.cqs.insert(id, cq);
        Ok(id)
    }

    /// RESIZE_CQ. A cut-off CQE ends the old ring, and later CQEs go to the new one.
    pub fn resize_cq(&mut self, id: u32, ring: Arc<dyn Dma>, depth: u32) -> Result {
        check_ring(&*ring, depth, MAX_CQ_DEPTH, CQE_BYTES)?;
        let cq = self.resources.cqs.get_mut(&id).ok_or(Error::NoSuchObject)?;
        cq.resize(ring, depth, self.resources.switches.withhold_cut_off);
        Ok(())
    }

    /// DESTROY_CQ. The CQEs of a QP that still uses it are lost.
    pub fn destroy_cq(&mut self, id: u32) -> Result {
        let cq = self.resources.cqs.remove(&id).ok_or(Error::NoSuchObject)?;
        self.resources.armed_cqs -= usize::from(cq.is_armed());
        Ok(())
    }

    /// CREATE_SRQ. Returns the SRQ's ID. It gives no event before the first ARMENA.
    pub fn create_srq(&mut self, config: SrqConfig) -> Result<u32> {
        let queue = receive_queue(config.ring, config.depth, config.wqe_slots, config.pd)?;
        let id = self.new_id(self.resources.srqs.len())?;
        let srq = Srq::new(id, config.dpi, queue, self.config().chip.has_toggles());
        self.resources.srqs.insert(id, srq);
        Ok(id)
    }

    /// QUERY_SRQ. Returns the limit that the SRQ is armed with, or 0.
    pub fn srq_limit(&self, id: u32) -> Result<u32> {
        self.resources.srqs.get(&id).map(|srq| srq.limit).ok_or(Error::NoSuchObject)
    }

    /// DESTROY_SRQ. A QP that still uses it finds no receives.
    pub fn destroy_srq(&mut self, id: u32) -> Result {
        self.resources.srqs.remove(&id).map(drop).ok_or(Error::NoSuchObject)
    }

    /// CREATE_AH. Returns the ID that UD WQEs name.
    pub fn create_ah(&mut self, pd: u32, route: Route) -> Result<u32> {
        let id = self.new_id(self.resources.address_handles.len())?;
        self.resources.address_handles.insert(id, AddressHandle { pd, route });
        Ok(id)
    }

    /// DESTROY_AH.
    pub fn destroy_ah(&mut self, id: u32) -> Result {
        self.resources.address_handles.remove(&id).map(drop).ok_or(Error::NoSuchObject)
    }

    /// ALLOCATE_MRW. Returns a key, both lkey and rkey, that reaches no memory yet.
    pub fn allocate_key(&mut self, pd: u32) -> Result<u32> {
        self.resources.keys.allocate(pd).ok_or(Error::Exhausted)
    }

    /// REGISTER_MR. Makes `key` reach `mr`.
    pub fn register_mr(&mut self, key: u32, mr: Mr) -> Result {
        self.resources.keys.mr_of(key).map(|place| *place = Some(mr)).ok_or(Error::NoSuchObject)
    }

    /// DEREGISTER_MR. The key stays allocated.
    pub fn deregister_mr(&mut self, key: u32) -> Result {
        self.resources.keys.mr_of(key).map(|place| *place = None).ok_or(Error::NoSuchObject)
    }

    /// DEALLOCATE_KEY. It deregisters the key too.
    pub fn deallocate_key(&mut self, key: u32) -> Result {
        self.resources.keys.deallocate(key).ok_or(Error::NoSuchObject)
    }

    fn send_queue(&mut self, qp: &QpConfig, config: SqConfig) -> Result<SendQueue> {
        let SqConfig { ring, depth, variable } = config;
        let entry_bytes = if variable { SLOT_BYTES } else { STATIC_SLOTS * SLOT_BYTES };
        check_ring(&*ring, depth, MAX_QUEUE_DEPTH, entry_bytes)?;
        let aligned = !variable || depth.is_multiple_of(SQ_SLOT_ALIGNMENT);
        require(aligned, "a variable send ring's slots are no multiple of 256")?;
        let (format, offset) = (TableFormat::of(self.config()), depth * entry_bytes);
        let entries = if qp.qp_type == QpType::Rc { format.entries(depth, variable) } else { 0 };
        let end = offset + entries * format.entry_bytes();
        require(ring.size() >= end.into(), "a retransmit table is longer than its pages")?;
        if variable && depth == MAX_QUEUE_DEPTH {
            let message = format_args!(
                "QP {:#x}: its send ring has {depth} slots, so 0xffff is an index in it",
                qp.number
            );
            self.resources.events.report(Fault::Provider, message);
        }
        let table = (entries > 0).then(|| Table::new(ring.clone(), offset, entries, format));
        Ok(SendQueue::new(ring, depth, variable, table))
    }

    /// CREATE_QP. The QP is in RESET.
    pub fn create_qp(&mut self, config: QpConfig, sq: SqConfig, rq: RecvConfig) -> Result {
        let is_free = config.number < IDS && !self.qps.contains_key(&config.number);
        require(is_free, "the QP's number is in use, or too large")?;
        if self.qps.len() >= MAX_OBJECTS as usize {
            return Err(Error::Exhausted);
        }
        let resources = &self.resources;
        if ![config.send_cq, config.recv_cq].iter().all(|cq| resources.cqs.contains_key(cq)) {
            return Err(Error::NoSuchObject);
        }
        let receives = match rq {
            RecvConfig::Srq(id) if resources.srqs.contains_key(&id) => Receives::Srq(id),
            RecvConfig::Srq(_) => return Err(Error::NoSuchObject),
            RecvConfig::Rq { ring, depth, wqe_slots } => {
                Receives::Rq(receive_queue(ring, depth, wqe_slots, config.pd)?)
            }
        };
        let qp = Qp::new(config, self.send_queue(&config, sq)?, receives);
        self.qps.insert(config.number, Box::new((qp, Membership::default())));
        Ok(())
    }

    /// MODIFY_QP. The table of which attributes go with which move is the driver's to enforce.
    pub fn modify_qp(&mut self, number: u32, change: &QpChange) -> Result {
        let (qp, member) = &mut **self.qps.get_mut(&number).ok_or(Error::NoSuchObject)?;
        change.check(qp.config.qp_type, &qp.attributes())?;
        if let Some(state) = change.state {
            qp.move_to(state, &mut self.resources);
        }
        qp.configure(change.applied_to(qp.attributes()), &self.resources);
        self.scheduler.wake(number, member);
        self.write_cqes();
        Ok(())
    }

    /// QUERY_QP.
    pub fn query_qp(&self, number: u32) -> Result<QpAttributes> {
        self.qps.get(&number).map(|entry| entry.0.attributes()).ok_or(Error::NoSuchObject)
    }

    /// DESTROY_QP. No CQE of the QP comes afterwards, not even for a half-filled SRQ entry.
    pub fn destroy_qp(&mut self, number: u32) -> Result {
        self.write_cqes();
        let (_, mut member) = *self.qps.remove(&number).ok_or(Error::NoSuchObject)?;
        self.scheduler.cancel_timer(number, &mut member);
        Ok(())
    }
}
