//! Making, modifying and querying QPs.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use bnxt_re_nic::limits::{HEADER_SLOTS, SLOT_BYTES, STATIC_SLOTS};
use bnxt_re_nic::wire::Route;
use bnxt_re_nic::{
    Access, KERNEL_DPI, Nic, QpChange, QpConfig, QpState, QpType, RecvConfig, SqConfig,
};

use super::addresses::{FLOW_LABEL_MASK, Gids};
use super::layouts::*;
use super::queues::ring_pages;
use crate::memory::Memory;

const GSI_NUMBER: u32 = 1;
/// The driver finds a QP in a table of 65,536 by its number.
pub const NUMBERS: Range<u32> = 2..1 << 16;
const SGE_MASK: u16 = 0xf;
/// In the order of firmware's numbers.
const STATES: [QpState; 7] = {
    use QpState::*;
    [Reset, Init, Rtr, Rts, Sqd, Sqe, Error]
};

/// What each QP has been told, which a query gives back.
#[derive(Default)]
pub struct Qps {
    records: BTreeMap<u32, QueryQpResponse>,
    last_number: u32,
}

impl Qps {
    /// Numbers go round, so that a late packet finds no new QP.
    fn free_number(&mut self) -> Result<u32> {
        let mut numbers = (NUMBERS.start.max(self.last_number + 1)..NUMBERS.end).chain(NUMBERS);
        let free = numbers.find(|number| !self.records.contains_key(number));
        self.last_number = free.context("every QP number is in use")?;
        Ok(self.last_number)
    }

    fn record(&mut self, number: u32) -> Result<&mut QueryQpResponse> {
        self.records.get_mut(&number).with_context(|| format!("there is no QP {number:#x}"))
    }

    pub fn create(&mut self, nic: &mut Nic, memory: &Memory, command: CreateQp) -> Result<u32> {
        let has = |flag| command.qp_flags & flag != 0;
        let (qp_type, number) = match command.qp_type {
            QP_TYPE_RC => (QpType::Rc, self.free_number()?),
            QP_TYPE_UD => (QpType::Ud, self.free_number()?),
            QP_TYPE_RAW_ETHERTYPE => (QpType::RawPacket, self.free_number()?),
            QP_TYPE_GSI => (QpType::Ud, GSI_NUMBER),
            other => bail!("no QP has type {other}"),
        };
        // Broadcom's own driver names its doorbell page by a number that a program's may have too.
        let is_kernels = command.dpi == KERNEL_DPI || number == GSI_NUMBER;
        let config = QpConfig {
            number,
            qp_type,
            pd: command.pd_id,
            dpi: command.dpi,
            qp_handle: command.qp_handle,
            send_cq: command.scq_cid,
            recv_cq: command.rcq_cid,
            sq_sig_all: has(QP_FORCE_COMPLETION),
            // The driver asks for it on every QP, but it would open all memory to a program.
            reserved_lkey: has(QP_RESERVED_LKEY_ENABLE) && is_kernels,
        };
        let pages = |root, pg_size_lvl: u8, depth, slots| {
            ring_pages(
                memory,
                root,
                (pg_size_lvl & 0xf, pg_size_lvl >> 4),
                (depth, slots * SLOT_BYTES),
            )
        };
        let (depth, variable) = (command.sq_size, has(QP_VARIABLE_SIZED_WQE_ENABLED));
        let slots = if variable { 1 } else { STATIC_SLOTS };
        let ring = pages(command.sq_pbl, command.sq_pg_size_sq_lvl, depth, slots)?;
        let sq = SqConfig { ring, depth, variable };
        let (sq_sge, rq_sge) = (command.sq_fwo_sq_sge & SGE_MASK, command.rq_fwo_rq_sge & SGE_MASK);
        let receives = if has(QP_SRQ_USED) {
            RecvConfig::Srq(command.srq_cid)
        } else {
            let (depth, wqe_slots) = (command.rq_size, HEADER_SLOTS + u32::from(rq_sge));
            let ring = pages(command.rq_pbl, command.rq_pg_size_rq_lvl, depth, wqe_slots)?;
            RecvConfig::Rq { ring, depth, wqe_slots }
        };
        nic.create_qp(config, sq, receives)?;
        let record = QueryQpResponse {
            xid: number,
            sq_size: command.sq_size,
            rq_size: command.rq_size,
            sq_sge,
            rq_sge,
            // Both mean a limit of none.
            max_rd_atomic: 1,
            max_dest_rd_atomic: 2,
            ..<_>::default()
        };
        self.records.insert(number, record);
        Ok(number)
    }

    pub fn modify(&mut self, nic: &mut Nic, gids: &Gids, command: ModifyQp) -> Result<()> {
        let has = |bit| command.modify_mask & bit != 0;
        let record = self.record(command.qp_cid)?;
        let new = modified(*record, &command);
        let state = STATES.get(usize::from(command.new_state & 0xf)).copied();
        let route = |source| Route {
            source,
            destination: new.dgid.into(),
            destination_mac: new.dest_mac,
            traffic_class: new.traffic_class,
            flow_label: new.flow_label & FLOW_LABEL_MASK,
            hop_limit: new.hop_limit,
        };
        let change = QpChange {
            state: has(MASK_STATE).then(|| state.context("its state is unknown")).transpose()?,
            route: has(MASK_DGID).then(|| gids.get(new.sgid_index).map(route)).transpose()?,
            access: has(MASK_ACCESS).then(|| Access::from_bits_truncate(new.access.into())),
            qkey: has(MASK_QKEY).then_some(new.qkey),
            path_mtu: has(MASK_PATH_MTU).then_some(256 << (new.path_mtu >> 4)),
            dest_qp: has(MASK_DEST_QP_ID).then_some(new.dest_qp_id),
            timeout: has(MASK_TIMEOUT).then_some(new.timeout),
            retry_cnt: has(MASK_RETRY_CNT).then_some(new.retry_cnt),
            rnr_retry: has(MASK_RNR_RETRY).then_some(new.rnr_retry),
            min_rnr_timer: has(MASK_MIN_RNR_TIMER).then_some(new.min_rnr_timer),
            max_rd_atomic: has(MASK_MAX_RD_ATOMIC).then_some(new.max_rd_atomic.saturating_sub(1)),
            sq_psn: has(MASK_SQ_PSN).then_some(command.sq_psn),
            rq_psn: has(MASK_RQ_PSN).then_some(command.rq_psn),
        };
        nic.modify_qp(command.qp_cid, &change)?;
        *record = new;
        Ok(())
    }

    pub fn query(&mut self, nic: &Nic, number: u32) -> Result<QueryQpResponse> {
        let live = nic.query_qp(number)?;
        let state = STATES.iter().position(|&state| state == live.state).unwrap_or(0) as u8;
        Ok(QueryQpResponse {
            state,
            sq_psn: live.sq_psn,
            rq_psn: live.rq_psn,
            ..*self.record(number)?
        })
    }

    pub fn destroy(&mut self, nic: &mut Nic, number: u32) -> Result<()> {
        nic.destroy_qp(number)?;
        self.records.remove(&number);
        Ok(())
    }
}

/// `record`, with the fields that the command's mask names.
fn modified(mut record: QueryQpResponse, command: &ModifyQp) -> QueryQpResponse {
    macro_rules! take {
        ($($bit:ident => $field:ident,)*) => {$(
            if command.modify_mask & $bit != 0 {
                record.$field = command.$field;
            }
        )*};
    }
    take! {
        MASK_ACCESS => access,
        MASK_PKEY => pkey,
        MASK_QKEY => qkey,
        MASK_DGID => dgid,
        MASK_FLOW_LABEL => flow_label,
        MASK_SGID_INDEX => sgid_index,
        MASK_HOP_LIMIT => hop_limit,
        MASK_TRAFFIC_CLASS => traffic_class,
        MASK_DEST_MAC => dest_mac,
        MASK_PATH_MTU => path_mtu,
        MASK_TIMEOUT => timeout,
        MASK_RETRY_CNT => retry_cnt,
        MASK_RNR_RETRY => rnr_retry,
        MASK_MIN_RNR_TIMER => min_rnr_timer,
        MASK_MAX_RD_ATOMIC => max_rd_atomic,
        MASK_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        MASK_DEST_QP_ID => dest_qp_id,
    }
    QueryQpResponse { max_inline_data: command.max_inline_data, ..record }
}
