//! Creating and destroying CQs, SRQs and QPs, once an ABI has worked out their rings.

use std::sync::Arc;

use bnxt_re::abi::uverbs::{
    CreateQp, CreateSrq, ModifySrq, QueryQpReply, QuerySrqReply, SRQ_LIMIT,
};
use bnxt_re_nic::limits::{CQE_BYTES, HEADER_SLOTS, IDS, SLOT_BYTES, STATIC_SGES};
use bnxt_re_nic::{CqConfig, Dma, Fault, QpConfig, QpType, RecvConfig, SqConfig, SrqConfig};

use super::copies::{Claimed, Group};
use super::device::{Call, Cq, KernelDoorbell, Qp, Srq, Toggle};
use super::model::{MAX_CQES, MAX_SRQ_WR};
use super::ucontext::Element;
use crate::kernel::errno::{EBUSY, EFAULT, EINVAL, ENOMEM, EOPNOTSUPP, Result, require};
use crate::kernel::release::SrqLimit;
use crate::memory::page_size;

pub const TYPE_RC: u8 = 2;
const TYPE_UD: u8 = 4;
const TYPE_RAW_PACKET: u8 = 8;
const FLOW_SNIFFER: u32 = 3;

/// The IDs of the objects that a new QP is to use.
#[derive(Clone, Copy)]
pub struct QpParents {
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
}

impl Call<'_> {
    /// Pins the pages that hold `bytes` at `address`.
    pub(super) fn pin_ring(&mut self, address: u64, bytes: u32) -> Result<Arc<dyn Dma>> {
        let pages = self.caller.span(address, (bytes as usize).next_multiple_of(page_size()));
        let pages = pages.filter(|pages| pages.fault_in(true)).ok_or(EFAULT)?;
        if !address.is_multiple_of(page_size() as u64) {
            let message = format!("the ring at {address:#x} does not start on a page");
            self.driver.log.report(Fault::Provider, message);
        }
        Ok(Arc::new(pages))
    }

    fn new_toggle(&self) -> Result<Toggle> {
        let page = self.driver.model.chip.has_toggles().then(|| self.context.pages.allocate());
        Ok(Toggle { context: self.context.id, value: 0, page: page.transpose()? })
    }

    /// Gives a queue its doorbell copies, and returns their key. That is 0 where there are none.
    pub(super) fn claim_copies(&mut self, group: Group, id: u32) -> Result<u64> {
        if !self.driver.model.doorbell_copies {
            return Ok(0);
        }
        let Claimed { key, fault } = self.driver.copies.claim(self.context, group, id)?;
        fault.into_iter().for_each(|fault| self.driver.log.report(Fault::Provider, fault));
        Ok(key)
    }

    /// Takes back a queue's doorbell copies and `mmap` offsets.
    fn release_pages(&mut self, queue: Element, groups: &[Group], id: u32) {
        for &group in groups {
            let fault = self.driver.copies.release(self.context, group, id);
            // A program goes on ringing while its device is removed.
            if let Some(fault) = fault.filter(|_| !self.driver.is_removed) {
                self.driver.log.report(Fault::Provider, fault);
            }
        }
        self.context.remove_entries_of(queue);
    }

    pub(super) fn cq_depth(&self, cqe: u32) -> Result<u32> {
        require((1..=MAX_CQES).contains(&cqe), EINVAL)?;
        Ok(self.context.depth(cqe, 1, MAX_CQES))
    }

    fn pin_cq(&mut self, address: u64, cqe: u32) -> Result<(Arc<dyn Dma>, u32)> {
        let depth = self.cq_depth(cqe)?;
        Ok((self.pin_ring(address, depth * CQE_BYTES)?, depth))
    }

    /// Returns the CQ's ID, and the depth of its ring at `address`.
    pub(super) fn create_cq(&mut self, address: u64, cqe: u32) -> Result<(u32, u32)> {
        let ((ring, depth), toggle) = (self.pin_cq(address, cqe)?, self.new_toggle()?);
        let id = self.nic.create_cq(CqConfig { ring, depth, dpi: self.context.dpi() })?;
        KernelDoorbell::CqArmEna.ring(self.nic, id, 0, 0);
        self.driver.cqs.insert(id, Cq { toggle, depth, is_resizing: false });
        Ok((id, depth))
    }

    /// Makes a CQ that the NIC does not know, with an ID above the NIC's, and a depth of 0.
    pub(super) fn create_cq_without_ring(&mut self, cqe: u32) -> Result<(u32, u32)> {
        self.cq_depth(cqe)?;
        let id = self.driver.cqs.last_key_value().map_or(IDS, |(last, _)| IDS.max(last + 1));
        let toggle = Toggle { context: self.context.id, value: 0, page: None };
        self.driver.cqs.insert(id, Cq { toggle, depth: 0, is_resizing: false });
        Ok((id, 0))
    }

    /// Returns the depth of the new ring at `address`.
    pub(super) fn resize_cq(&mut self, id: u32, address: u64, cqe: u32) -> Result<u32> {
        require(!self.driver.cqs[&id].is_resizing, EBUSY)?;
        let (ring, depth) = self.pin_cq(address, cqe)?;
        self.nic.resize_cq(id, ring, depth)?;
        self.driver.cqs.entry(id).and_modify(|cq| (cq.depth, cq.is_resizing) = (depth, true));
        Ok(depth)
    }

    /// Polling a user's CQ in the kernel finds nothing, and lets go of the ring before a resize.
    pub fn poll_cq(&mut self, id: u32) {
        if let Some(cq) = self.driver.cqs.get_mut(&id) {
            cq.is_resizing = false;
            self.driver.pacing_alarms += u64::from(cq.depth == 0);
        }
    }

    pub fn destroy_cq(&mut self, id: u32) {
        self.release_pages(Element::Cq(id), &[Group::Cq], id);
        self.driver.cqs.remove(&id);
        _ = self.nic.destroy_cq(id);
    }

    /// Returns the ID of an SRQ whose ring at `address` has room for `sges` in each entry.
    pub(super) fn create_srq(
        &mut self,
        pd: u32,
        request: &CreateSrq,
        address: u64,
        sges: u32,
    ) -> Result<u32> {
        require(request.max_wr < MAX_SRQ_WR && request.max_sge <= STATIC_SGES, EINVAL)?;
        let (depth, wqe_slots) =
            (self.context.depth(request.max_wr, 1, MAX_SRQ_WR), HEADER_SLOTS + sges);
        let ring = self.pin_ring(address, depth * wqe_slots * SLOT_BYTES)?;
        let (toggle, dpi) = (self.new_toggle()?, self.context.dpi());
        let id = self.nic.create_srq(SrqConfig { ring, depth, wqe_slots, pd, dpi })?;
        if request.srq_limit != 0 || self.driver.model.release.always_enables_srq {
            KernelDoorbell::SrqArmEna.ring(self.nic, id, 0, 0);
        }
        self.driver.srqs.insert(id, Srq { toggle, depth, max_sge: request.max_sge });
        Ok(id)
    }

    pub fn modify_srq(&mut self, id: u32, request: &ModifySrq) -> Result {
        let (srq, limit) = (&self.driver.srqs[&id], request.srq_limit);
        require(request.attr_mask == SRQ_LIMIT && limit <= srq.depth, EINVAL)?;
        match self.driver.model.release.srq_limit {
            SrqLimit::Arms => {
                _ = KernelDoorbell::SrqArm.ring(self.nic, id, limit, srq.toggle.value)
            }
            SrqLimit::OnlyRecords => {}
            SrqLimit::RingsQp => {
                let qp = id | limit;
                let message = format!(
                    "SRQ {id}: this kernel answers a limit by ringing the send doorbell of QP {qp:#x}"
                );
                self.driver.log.report(Fault::Provider, message);
                if self.driver.qps.contains_key(&qp) {
                    KernelDoorbell::Sq.ring(self.nic, qp, limit, 0);
                }
            }
        }
        Ok(())
    }

    pub fn query_srq(&self, id: u32) -> Result<QuerySrqReply> {
        let Srq { depth: max_wr, max_sge, .. } = self.driver.srqs[&id];
        Ok(QuerySrqReply { max_wr, max_sge, srq_limit: self.nic.srq_limit(id)?, reserved: 0 })
    }

    pub fn destroy_srq(&mut self, id: u32) {
        self.release_pages(Element::Srq(id), &[Group::Srq], id);
        self.driver.srqs.remove(&id);
        _ = self.nic.destroy_srq(id);
    }

    /// Checks a new QP's type and capacities against the device's.
    pub(super) fn check_qp(&self, request: &CreateQp) -> Result<QpType> {
        let model = &self.driver.model;
        let within_limits = request.max_send_wr <= model.max_qp_wr
            && request.max_recv_wr <= model.max_recv_wr
            && request.max_send_sge.max(request.max_recv_sge) <= model.max_sge
            && request.max_inline_data <= model.max_inline_data;
        require(within_limits, EINVAL)?;
        match request.qp_type {
            TYPE_RC => Ok(QpType::Rc),
            TYPE_UD => Ok(QpType::Ud),
            TYPE_RAW_PACKET if model.release.raw_packet_qps => Ok(QpType::RawPacket),
            _ => Err(EOPNOTSUPP),
        }
    }

    /// Returns the number of a QP that has `qp_handle` in its CQEs.
    pub(super) fn create_qp(
        &mut self,
        QpParents { pd, send_cq, recv_cq, srq }: QpParents,
        request: &CreateQp,
        qp_handle: u64,
        (sq, rq): (SqConfig, RecvConfig),
    ) -> Result<u32> {
        let (qp_type, attributes) = (self.check_qp(request)?, first_attributes(request, &sq, &rq));
        let number = self.driver.station.allocate_qp_number().ok_or(ENOMEM)?;
        let config = QpConfig {
            number,
            qp_type,
            pd,
            dpi: self.context.dpi(),
            qp_handle,
            send_cq,
            recv_cq,
            sq_sig_all: request.sq_sig_all != 0,
            reserved_lkey: false,
        };
        let created = self.nic.create_qp(config, sq, rq);
        created.inspect_err(|_| self.driver.station.release_qp_number(number))?;
        let qp = Qp { qp_type, srq, attributes, rate_limit: 0, recorded_as_failed: false };
        self.driver.qps.insert(number, qp);
        Ok(number)
    }

    pub fn destroy_qp(&mut self, number: u32) {
        self.release_pages(Element::Qp(number), &[Group::Sq, Group::Rq], number);
        self.driver.qps.remove(&number);
        _ = self.nic.destroy_qp(number);
        self.driver.station.release_qp_number(number);
    }

    /// The driver takes one flow: a sniffer.
    pub fn create_flow(&mut self, flow_type: u32) -> Result {
        require(flow_type == FLOW_SNIFFER, EOPNOTSUPP)?;
        require(!std::mem::replace(&mut self.driver.has_flow, true), EBUSY)
    }

    pub fn destroy_flow(&mut self) {
        self.driver.has_flow = false;
    }
}

/// What a query gives for a new QP: the depths of its rings, and not what they can hold.
fn first_attributes(request: &CreateQp, sq: &SqConfig, rq: &RecvConfig) -> QueryQpReply {
    let (max_send_sge, max_inline_data) = match (sq.variable, request.max_inline_data) {
        (true, inline) => (request.max_send_sge, inline),
        (false, 0) => (STATIC_SGES, 0),
        (false, _) => (STATIC_SGES, STATIC_SGES * SLOT_BYTES),
    };
    let (max_recv_wr, max_recv_sge) = match rq {
        RecvConfig::Rq { depth, .. } => (*depth, request.max_recv_sge),
        RecvConfig::Srq(_) => (0, 0),
    };
    QueryQpReply {
        max_send_wr: sq.depth,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        sq_sig_all: (request.sq_sig_all != 0).into(),
        ..QueryQpReply::default()
    }
}
