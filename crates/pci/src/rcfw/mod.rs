//! RCFW, the firmware that bnxt_re talks to: turns its commands into calls of the NIC.

mod addresses;
mod cmdq;
mod events;
mod layouts;
mod qp;
mod queues;
mod regions;

use std::sync::Arc;
use std::time::Duration;

pub use addresses::Gids;
use anyhow::{Context, Result, bail};
use bnxt_re_nic::{Config, Counters, Event, Nic};
use cmdq::{Cmdq, SLOT_BYTES};
use layouts::*;
use qp::Qps;
use queues::Queues;

use crate::chip::{Chip, FIRMWARE};
use crate::copies::{Copies, Group};
use crate::doorbell;
use crate::explain::Explanations;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::pbl::{PAGE_BYTES, Pbl};
use crate::rings::Rings;

/// The peer is another process, which a busy host may keep from answering.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const FAILED: u8 = 1;

/// The firmware's state, and the NIC that it configures.
pub struct Rcfw {
    pub nic: Nic,
    pub gids: Gids,
    pub copies: Copies,
    chip: Chip,
    memory: Memory,
    cmdq: Cmdq,
    queues: Queues,
    qps: Qps,
    /// Only Broadcom's own driver, which names its version, knows a CQ's error event. Linux takes
    /// it for the response to an old command, and writes that to a stack frame which is gone.
    reports_cq_errors: bool,
}

impl Rcfw {
    pub fn new(chip: Chip, memory: &Memory) -> Self {
        let mut config = Config::new(match chip {
            Chip::P5 => bnxt_re_nic::Chip::P5,
            Chip::P7 => bnxt_re_nic::Chip::P7,
        });
        config.shortest_timeout = SHORTEST_TIMEOUT;
        config.physical_memory = Some(Arc::new(Pbl::physical(memory)));
        Self {
            nic: Nic::new(config),
            gids: Gids::default(),
            copies: Copies::default(),
            chip,
            memory: memory.clone(),
            cmdq: Cmdq::default(),
            queues: Queues::default(),
            qps: Qps::default(),
            reports_cq_errors: false,
        }
    }

    /// Notes that the driver has queued commands.
    pub fn trigger(&mut self, mailbox: &[u8]) -> Result<()> {
        if Cmdq::is_fresh_start(mailbox) {
            *self = Self::new(self.chip, &self.memory);
        }
        self.cmdq.trigger(mailbox)
    }

    /// Carries out the next command and answers it. False if none waits.
    ///
    /// The events that it causes reach the guest before its answer.
    pub fn serve(&mut self, rings: &mut Rings, explanations: &mut Explanations) -> Result<bool> {
        let Some(command) = self.cmdq.next(&self.memory)? else {
            return Ok(false);
        };
        let base = CmdqBase::parse(&command);
        let (cookie, event) = (base.cookie, base.opcode);
        let mut response = CreqResponse { kind: CREQ_QP_EVENT, cookie, event, ..<_>::default() };
        for &group in destroyed_by(event) {
            explanations.check(self.copies.destroy(group, CmdqObject::parse(&command).id));
        }
        let mut side_buffer = vec![0; usize::from(base.resp_size) * SLOT_BYTES];
        let outcome = self
            .execute(&command, &mut response, &mut side_buffer, rings)
            .and_then(|()| self.memory.write(base.resp_addr, &side_buffer));
        response.status = if outcome.is_ok() { 0 } else { FAILED };
        self.report(rings, explanations);
        let answered = rings.post(self.cmdq.creq, &[response.to_bytes()]);
        outcome.and(answered).with_context(|| format!("RoCE command {event:#x}"))?;
        Ok(true)
    }

    /// Passes on what the NIC has to say: events to the guest, and broken rules to the user.
    pub fn report(&mut self, rings: &mut Rings, explanations: &mut Explanations) {
        while let Some(event) = self.nic.next_event() {
            if matches!(event, Event::CqOverflow { .. }) && !self.reports_cq_errors {
                continue;
            }
            let delivered =
                events::deliver(event, &mut self.queues, self.cmdq.creq, rings, explanations);
            explanations.check(delivered);
        }
    }

    fn execute(
        &mut self,
        command: &[u8],
        response: &mut CreqResponse,
        side_buffer: &mut [u8],
        rings: &mut Rings,
    ) -> Result<()> {
        let Self { nic, gids, memory, queues, qps, .. } = self;
        let (CmdqObject { id }, xid) = (Layout::parse(command), &mut response.xid);
        match response.event {
            QUERY_FUNC => capabilities(self.chip).emit(side_buffer),
            QUERY_VERSION => *xid = u32::from_le_bytes(FIRMWARE),
            ADD_GID => *xid = gids.add(Layout::parse(command))?,
            DELETE_GID => gids.delete(Layout::parse(command))?,
            CREATE_AH => *xid = addresses::create_ah(nic, gids, Layout::parse(command))?,
            DESTROY_AH => nic.destroy_ah(id)?,
            ALLOCATE_MRW => *xid = nic.allocate_key(AllocateMrw::parse(command).pd_id)?,
            REGISTER_MR => *xid = regions::register(nic, memory, Layout::parse(command))?,
            DEREGISTER_MR => nic.deregister_mr(id)?,
            DEALLOCATE_KEY => nic.deallocate_key(DeallocateKey::parse(command).key)?,
            CREATE_CQ => *xid = queues.create_cq(nic, memory, rings, Layout::parse(command))?,
            RESIZE_CQ => queues::resize_cq(nic, memory, Layout::parse(command))?,
            DESTROY_CQ => response.total_cnq_events = queues.destroy_cq(nic, id)?,
            CREATE_SRQ => *xid = queues.create_srq(nic, memory, rings, Layout::parse(command))?,
            QUERY_SRQ => {
                QuerySrqResponse { xid: id, srq_limit: nic.srq_limit(id)? as u16 }
                    .emit(side_buffer);
            }
            DESTROY_SRQ => queues.destroy_srq(nic, id)?,
            CREATE_QP => *xid = qps.create(nic, memory, Layout::parse(command))?,
            MODIFY_QP => qps.modify(nic, gids, Layout::parse(command))?,
            QUERY_QP => qps.query(nic, id)?.emit(side_buffer),
            DESTROY_QP => qps.destroy(nic, id)?,
            // The driver may free any page after this, so whatever it has left must stop.
            DEINITIALIZE_FW => {
                let cmdq = std::mem::take(&mut self.cmdq);
                *self = Self { cmdq, ..Self::new(self.chip, &self.memory) };
            }
            QUERY_ROCE_STATS => statistics(nic.counters()).emit(side_buffer),
            INITIALIZE_FW => {
                self.reports_cq_errors =
                    CmdqBase::parse(command).flags & INITIALIZE_DRV_VERSION != 0;
            }
            // There is nothing to share out, and no congestion to control.
            SET_FUNC_RESOURCES | MAP_TC_TO_COS | MODIFY_ROCE_CC | QUERY_ROCE_CC => {}
            _ => bail!("it is not supported"),
        }
        Ok(())
    }
}

fn destroyed_by(opcode: u8) -> &'static [Group] {
    match opcode {
        DESTROY_QP => &[Group::Sq, Group::Rq],
        DESTROY_SRQ => &[Group::Srq],
        DESTROY_CQ => &[Group::Cq],
        _ => &[],
    }
}

fn capabilities(chip: Chip) -> QueryFuncResponse {
    use bnxt_re_nic::limits::*;
    const REQUESTS: u16 = 1 << 15;
    const READS: u8 = 126;
    let (dev_cap_flags, dev_cap_ext_flags_2) = match chip {
        Chip::P5 => (0, 0),
        Chip::P7 => (CAP_MR_REGISTER_ALLOC | CAP_HW_REQUESTER_RETX_ENABLED, CAP2_HOST_MSN_TABLE),
    };
    QueryFuncResponse {
        dev_cap_flags,
        dev_cap_ext_flags: CAP_EXT_DRV_VERSION_RGTR_SUPPORTED,
        dev_cap_ext_flags_2,
        max_qp: qp::NUMBERS.len() as u32,
        max_cq: MAX_OBJECTS,
        max_pd: MAX_OBJECTS,
        max_ah: MAX_OBJECTS,
        max_srq: u16::MAX,
        max_mr: MAX_MRS,
        max_mw: MAX_MRS,
        max_mr_size: 1 << 39,
        max_qp_wr: REQUESTS,
        max_srq_wr: REQUESTS.into(),
        max_cqe: MAX_CQ_DEPTH - 1,
        max_sge: STATIC_SGES as u8,
        max_srq_sge: STATIC_SGES as u8,
        max_inline_data: STATIC_SGES * SLOT_BYTES,
        max_sge_var_wqe: VARIABLE_SGES as u8,
        max_inline_data_var_wqe: (VARIABLE_SGES * SLOT_BYTES) as u16,
        max_qp_rd_atom: READS,
        max_qp_init_rd_atom: READS,
        max_raw_eth_qp: 1,
        max_pkeys: 1,
        max_gid: addresses::MAX_GIDS.into(),
        max_dpi: doorbell::PAGES,
        l2_db_space_size: (doorbell::FIRST_PAGE / PAGE_BYTES - 1) as u8,
    }
}

fn statistics(counters: Counters) -> QueryRoceStatsResponse {
    QueryRoceStatsResponse {
        to_retransmits: counters.to_retransmits,
        seq_err_naks_rcvd: counters.seq_err_naks_rcvd,
        max_retry_exceeded: counters.max_retry_exceeded,
        rnr_naks_rcvd: counters.rnr_naks_rcvd,
        local_protection_err: counters.local_protection_err,
        remote_invalid_req_err: counters.remote_invalid_req_err,
        remote_access_err: counters.remote_access_err,
        remote_op_err: counters.remote_op_err,
        dup_req: counters.dup_req,
    }
}
