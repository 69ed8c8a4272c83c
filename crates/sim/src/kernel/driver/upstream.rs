//! The ABI of Linux's own driver, version 1: its structs, its pages and its sizing of rings.

use std::mem::offset_of;

use bnxt_re::abi::driver::*;
use bnxt_re::abi::uverbs::{CreateQp, CreateSrq, ExModifyQp, QpDest};
use bnxt_re_nic::limits::*;
use bnxt_re_nic::{Fault, QpType, RecvConfig, SqConfig, TableFormat};
use zerocopy::IntoBytes;

use super::abi::Abi;
use super::device::Call;
use super::model::{MAX_CQES, Model};
use super::modify_qp::RATE_LIMITS;
use super::queues::{QpParents, TYPE_RC};
use super::ucontext::{MmapEntry, Pacing};
use crate::kernel::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::kernel::release::ModeReport;
use crate::kernel::udata::Udata;
use crate::memory::page_size;

/// Old kernels give the doorbell's bus address as its offset.
const DOORBELL_BAR: u64 = 0xe000_0000;

pub struct Upstream;

impl Abi for Upstream {
    fn alloc_ucontext(&self, call: &mut Call, udata: &Udata) -> Result {
        let (model, context) = (&call.driver.model, &mut *call.context);
        let least = size_of::<ContextRequest>() * usize::from(!udata.input.is_empty());
        let request: ContextRequest = udata.request(least)?;
        let wanted = if model.release.exact_depths { request.comp_mask } else { 0 };
        let known = request_mask::EXACT_DEPTHS | request_mask::VARIABLE_WQES;
        require(!udata.strict || wanted & !known == 0, EOPNOTSUPP)?;
        let page = context.shared_page.insert(context.pages.allocate()?).clone();
        context.insert_entry(MmapEntry::Writable(page));
        context.exact_depths = wanted & request_mask::EXACT_DEPTHS != 0;
        context.variable_wqes = wanted & request_mask::VARIABLE_WQES != 0 && model.variable_wqes;
        context.pacing_layout = Some(pacing_layout);
        let reply = ContextReply {
            max_qp: MAX_OBJECTS,
            page_size: page_size() as u32,
            cqe_size: CQE_BYTES,
            max_cq_depth: MAX_CQES,
            comp_mask: reply_mask(model, wanted),
            chip_id0: model.chip_number.into(),
            mode: if context.variable_wqes { MODE_VARIABLE } else { MODE_STATIC },
            ..ContextReply::default()
        };
        let length = match model.release.wqe_mode {
            ModeReport::Absent => offset_of!(ContextReply, mode),
            _ => size_of_val(&reply),
        };
        udata.reply(&reply.as_bytes()[..length]);
        Ok(())
    }

    fn query_device(&self, call: &mut Call, udata: &Udata) -> Result {
        udata.request::<()>(0)?;
        if call.driver.model.release.rate_limit {
            let (rate_limit_min, rate_limit_max) = RATE_LIMITS.into_inner();
            let rate_limit_qp_types = 1 << TYPE_RC;
            let reply =
                DeviceReply { rate_limit_min, rate_limit_max, rate_limit_qp_types, reserved: 0 };
            udata.reply(reply.as_bytes());
        }
        Ok(())
    }

    /// Each PD's reply tells how to map the context's doorbell page.
    fn alloc_pd(&self, call: &mut Call, udata: &Udata) -> Result<u32> {
        udata.request::<()>(0)?;
        let (entry, dpi) = (call.context.doorbell_entry()?, call.context.dpi());
        let pd_id = call.alloc_pd()?;
        let offset = if call.driver.model.release.driver_methods {
            let offset = call.context.insert_entry(entry);
            call.driver.pds.insert(pd_id, Some(offset));
            offset
        } else {
            call.context.insert_entry_at(DOORBELL_BAR + u64::from(dpi) * page_size() as u64, entry)
        };
        udata.reply(PdReply { pd_id, dpi, doorbell_offset: offset.to_ne_bytes() }.as_bytes());
        Ok(pd_id)
    }

    /// The ID goes to the page that the driver shares with the context.
    fn create_ah(&self, call: &mut Call, pd: u32, dest: &QpDest, udata: &Udata) -> Result<u32> {
        udata.request::<()>(0)?;
        let route = call.resolve(dest)?;
        let page = call.context.shared_page.as_ref().ok_or(EINVAL)?;
        let id = call.nic.create_ah(pd, route)?;
        page.write(AH_ID_OFFSET, &id.to_ne_bytes()).inspect_err(|_| _ = call.nic.destroy_ah(id))?;
        Ok(id)
    }

    fn create_cq(&self, call: &mut Call, cqe: u32, udata: &Udata) -> Result<(u32, u32)> {
        let request: CqRequest = udata.request(offset_of!(CqRequest, comp_mask))?;
        require(!udata.strict || request.comp_mask == 0, EOPNOTSUPP)?;
        let (cq_id, depth) = call.create_cq(request.ring, cqe)?;
        let reply = CqReply { cq_id, phase: 1, comp_mask: toggle_mask(call), ..CqReply::default() };
        reply_with_toggle_mask(call, udata, reply.as_bytes(), offset_of!(CqReply, comp_mask));
        Ok((cq_id, depth))
    }

    fn resize_cq(&self, call: &mut Call, cq: u32, cqe: u32, udata: &Udata) -> Result<u32> {
        let request: ResizeCqRequest = udata.request(size_of::<ResizeCqRequest>())?;
        call.resize_cq(cq, request.ring, cqe)
    }

    fn create_srq(
        &self,
        call: &mut Call,
        pd: u32,
        request: &CreateSrq,
        udata: &Udata,
    ) -> Result<u32> {
        let SrqRequest { ring, .. } = udata.request(size_of::<SrqRequest>())?;
        let srq_id = call.create_srq(pd, request, ring, STATIC_SGES)?;
        let reply = SrqReply { srq_id, reserved: 0, comp_mask: toggle_mask(call) };
        reply_with_toggle_mask(call, udata, reply.as_bytes(), size_of_val(&srq_id));
        Ok(srq_id)
    }

    fn create_qp(
        &self,
        call: &mut Call,
        parents: QpParents,
        request: &CreateQp,
        udata: &Udata,
    ) -> Result<u32> {
        let ours: QpRequest = udata.request(offset_of!(QpRequest, comp_mask))?;
        let qp_type = call.check_qp(request)?;
        require(!udata.strict || ours.comp_mask == 0, EOPNOTSUPP)?;
        let sq = pin_sq(call, request, &ours, qp_type)?;
        let rq = match parents.srq {
            Some(id) => RecvConfig::Srq(id),
            None => pin_rq(call, request, ours.recv_ring)?,
        };
        let qp_id = call.create_qp(parents, request, ours.qp_handle, (sq, rq))?;
        udata.reply(QpReply { qp_id, reserved: 0 }.as_bytes());
        Ok(qp_id)
    }

    fn modify_qp(&self, call: &mut Call, qp: u32, request: &ExModifyQp, udata: &Udata) -> Result {
        udata.request::<()>(0)?;
        call.modify_qp(qp, request)
    }
}

/// The `comp_mask` of the context reply, for a request with the bits `wanted`.
fn reply_mask(model: &Model, wanted: u64) -> u64 {
    let reports_mode = match model.release.wqe_mode {
        ModeReport::Absent | ModeReport::Never => false,
        ModeReport::Always => true,
        ModeReport::OnRequest => wanted & request_mask::VARIABLE_WQES != 0,
    };
    let flags = [
        (reply_mask::CHIP_ID, true),
        (reply_mask::WQE_MODE, reports_mode),
        (reply_mask::PUSH, model.push),
        (reply_mask::PACING, model.fifo_depth.is_some()),
        (reply_mask::EXACT_DEPTHS, wanted & request_mask::EXACT_DEPTHS != 0),
        (reply_mask::MSN_TABLE, model.announces_msn_table),
        (reply_mask::RATE_LIMIT, model.release.rate_limit),
    ];
    flags.into_iter().filter_map(|(flag, set)| set.then_some(flag)).sum()
}

fn pacing_layout(pacing: Pacing) -> [u32; 8] {
    [
        pacing.do_pacing,
        pacing.pacing_th,
        pacing.alarm_th,
        pacing.fifo_max_depth,
        pacing.fifo_room_mask,
        pacing.fifo_room_shift,
        pacing.grc_reg_offset,
        pacing.dev_err_state,
    ]
}

fn toggle_mask(call: &Call) -> u64 {
    if call.driver.model.chip.has_toggles() { HAS_TOGGLE_PAGE } else { 0 }
}

/// Stores a CQ's or SRQ's reply, which had `old_length` before there were toggle pages.
fn reply_with_toggle_mask(call: &Call, udata: &Udata, reply: &[u8], old_length: usize) {
    udata.reply(if call.driver.model.release.driver_methods {
        reply
    } else {
        &reply[..old_length]
    });
}

fn pin_sq(
    call: &mut Call,
    request: &CreateQp,
    ours: &QpRequest,
    qp_type: QpType,
) -> Result<SqConfig> {
    let (model, variable) = (call.driver.model, call.context.variable_wqes);
    let (depth, entry_slots) = match variable {
        true => (ours.sq_slots, 1),
        false => (
            call.context.depth(request.max_send_wr, RESERVED_WQES + 1, model.max_qp_wr),
            STATIC_SLOTS,
        ),
    };
    require((1..=MAX_QUEUE_DEPTH).contains(&depth), EINVAL)?;
    if variable && !depth.is_multiple_of(SQ_SLOT_ALIGNMENT) {
        let message =
            format!("a send ring has {depth} slots, which is no multiple of {SQ_SLOT_ALIGNMENT}");
        call.driver.log.report(Fault::Provider, message);
        return Err(EINVAL);
    }
    // The driver pins more of an MSN table than the NIC uses.
    let format = TableFormat::of(call.nic.config());
    let pinned_as = match format {
        TableFormat::Msn if !model.release.pins_msn_table_exactly => TableFormat::WidePsn,
        _ => format,
    };
    let entries = if qp_type == QpType::Rc { format.entries(depth, false) } else { 0 };
    let bytes = depth * entry_slots * SLOT_BYTES + entries * pinned_as.entry_bytes();
    Ok(SqConfig { ring: call.pin_ring(ours.send_ring, bytes)?, depth, variable })
}

/// A static RQ is pinned as if its entries had the device's `max_sge`, which may be more than six.
fn pin_rq(call: &mut Call, request: &CreateQp, address: u64) -> Result<RecvConfig> {
    let model = &call.driver.model;
    let depth = call.context.depth(request.max_recv_wr, 1, model.max_qp_wr);
    let (sges, pinned_sges) = match call.context.variable_wqes {
        true => (request.max_recv_sge, request.max_recv_sge),
        false => (STATIC_SGES, model.max_sge),
    };
    let ring = call.pin_ring(address, depth * (HEADER_SLOTS + pinned_sges) * SLOT_BYTES)?;
    Ok(RecvConfig::Rq { ring, depth, wqe_slots: HEADER_SLOTS + sges })
}
