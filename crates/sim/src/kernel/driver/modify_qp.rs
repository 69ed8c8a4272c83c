//! Modifying and querying QPs, and resolving address vectors.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use bnxt_re::abi::uverbs::{ExModifyQp, ModifyQp, QpDest, QueryQpReply};
use bnxt_re_nic::wire::{DEFAULT_PKEY, Route, is_ipv4, udp_source_port};
use bnxt_re_nic::{Access, QpChange, QpState, QpType};

use super::device::Call;
use super::model::MAX_RD_ATOMIC;
use super::state_table::{self, Mask};
use crate::kernel::errno::{EINVAL, EIO, ENETUNREACH, ENODATA, EOPNOTSUPP, Errno, Result, require};
use crate::model::{MTU_4096, PORT};

/// In kbit/s.
pub const RATE_LIMITS: RangeInclusive<u32> = 1..=100_000_000;
const MTU_256: u8 = 1;
/// What the driver makes of an MTU code that it does not know.
const MTU_2048: u8 = 4;
const MTU_UNIT: u32 = 128;

impl Call<'_> {
    /// Refuses a verb for a mistake of the program's, which an errno alone would not explain.
    fn refuse<T>(&mut self, errno: Errno, reason: String) -> Result<T> {
        self.driver.log.explain(&reason);
        Err(errno)
    }

    /// Every unicast address counts as a neighbour, since the fabric goes by QP number alone.
    pub(super) fn resolve(&mut self, dest: &QpDest) -> Result<Route> {
        let refused = |rule: &str| format!("an address vector is refused: {rule}");
        let (index, destination) = (dest.sgid_index, Ipv6Addr::from(dest.dgid));
        if dest.port_num != PORT || dest.is_global == 0 {
            return self.refuse(EINVAL, refused("RoCE needs port_num 1, is_global and a GRH"));
        }
        let Some(source) = self.driver.gids.get(usize::from(index)).map(|gid| gid.address) else {
            return self.refuse(ENODATA, refused(&format!("the port has no GID {index}")));
        };
        let (from, to) = (source.to_canonical(), destination.to_canonical());
        if is_ipv4(source) != is_ipv4(destination) {
            let rule = format!(
                "GID {index} is {from} and the destination {to}, but both must be IPv4 or both IPv6"
            );
            return self.refuse(EINVAL, refused(&rule));
        } else if to.is_unspecified() {
            return self.refuse(ENETUNREACH, refused("its destination GID is zero"));
        }
        let route = Route::between(source, destination);
        Ok(Route {
            traffic_class: dest.traffic_class,
            flow_label: dest.flow_label,
            hop_limit: if dest.hop_limit == 0 { route.hop_limit } else { dest.hop_limit },
            ..route
        })
    }

    pub(super) fn modify_qp(&mut self, number: u32, request: &ExModifyQp) -> Result {
        let (base, mask) = (&request.base, Mask::from_bits_retain(request.base.attr_mask));
        let route = mask.contains(Mask::AV).then(|| self.resolve(&base.dest)).transpose()?;
        let state = QpState::from_code(base.qp_state).filter(|_| mask.contains(Mask::STATE));
        self.check_modify(number, request, mask, state)?;
        let path_mtu = (state == Some(QpState::Rtr)).then(|| self.path_mtu(number, base, mask));
        let change =
            QpChange { state, route, path_mtu: path_mtu.transpose()?, ..self.change(base, mask) };
        let fails =
            state == Some(QpState::Reset) && std::mem::take(&mut self.driver.fails_during_reset);
        if fails {
            self.nic.fail_qp(number);
        }
        self.nic.modify_qp(number, &change)?;
        let qp = self.driver.qps.get_mut(&number).ok_or(EINVAL)?;
        qp.recorded_as_failed = fails || qp.recorded_as_failed && state.is_none();
        if mask.contains(Mask::RATE_LIMIT) {
            qp.rate_limit = request.rate_limit;
        }
        if mask.contains(Mask::AV) {
            qp.attributes.dest = QpDest { is_global: 1, port_num: 0, ..base.dest };
        }
        if mask.contains(Mask::MAX_DEST_RD_ATOMIC) {
            qp.attributes.max_dest_rd_atomic = base.max_dest_rd_atomic.max(1);
        }
        Ok(())
    }

    fn check_modify(
        &mut self,
        number: u32,
        request: &ExModifyQp,
        mask: Mask,
        state: Option<QpState>,
    ) -> Result {
        let qp = &self.driver.qps[&number];
        let qp_type = qp.qp_type;
        let now =
            if qp.recorded_as_failed { QpState::Error } else { self.nic.query_qp(number)?.state };
        let has_rate = mask.contains(Mask::RATE_LIMIT);
        // RoCE has no alternate paths.
        require(!mask.contains(Mask::ALT_PATH), EINVAL)?;
        require(!has_rate || self.driver.model.release.rate_limit, EOPNOTSUPP)?;
        // Without a state the table is not consulted.
        if let Some(state) = state
            && let Err(rule) = state_table::check(qp_type, now, state, mask)
        {
            return self
                .refuse(EINVAL, format!("QP {number:#x} cannot go from {now} to {state}{rule}"));
        }
        if has_rate {
            require(qp_type == QpType::Rc, EOPNOTSUPP)?;
            require(request.rate_limit == 0 || RATE_LIMITS.contains(&request.rate_limit), EINVAL)?;
        }
        let depth = request.base.max_dest_rd_atomic;
        if mask.contains(Mask::MAX_DEST_RD_ATOMIC) && depth > MAX_RD_ATOMIC {
            let reason = format!(
                "QP {number:#x}: max_dest_rd_atomic is {depth}, and may be {MAX_RD_ATOMIC} at most"
            );
            return self.refuse(EINVAL, reason);
        }
        // Firmware is taken to refuse new capacities.
        require(!mask.contains(Mask::CAP), EIO)
    }

    /// The MTU in bytes for a move to RTR.
    fn path_mtu(&mut self, number: u32, request: &ModifyQp, mask: Mask) -> Result<u32> {
        let active = MTU_UNIT << self.driver.active_mtu;
        let wanted = match mask.contains(Mask::PATH_MTU).then_some(request.path_mtu) {
            None => return Ok(active),
            Some(code @ MTU_256..=MTU_4096) => MTU_UNIT << code,
            Some(_) => return Ok(MTU_UNIT << MTU_2048),
        };
        if wanted > active {
            let reason =
                format!("QP {number:#x}: its path MTU of {wanted} is above the port's {active}");
            return self.refuse(EINVAL, reason);
        }
        Ok(wanted)
    }

    /// The attributes that go to firmware nearly as they come.
    fn change(&self, request: &ModifyQp, mask: Mask) -> QpChange {
        let mut forced = Access::LOCAL_WRITE;
        forced.set(
            Access::REMOTE_READ | Access::REMOTE_WRITE,
            self.driver.model.release.forces_remote_access,
        );
        let access = Access::from_bits_truncate(request.qp_access_flags) - Access::ZERO_BASED;
        let has = |flag| mask.contains(flag);
        QpChange {
            access: has(Mask::ACCESS_FLAGS).then_some(access | forced),
            qkey: has(Mask::QKEY).then_some(request.qkey),
            dest_qp: has(Mask::DEST_QPN).then_some(request.dest_qp_num),
            timeout: has(Mask::TIMEOUT).then_some(request.timeout),
            retry_cnt: has(Mask::RETRY_CNT).then_some(request.retry_cnt),
            rnr_retry: has(Mask::RNR_RETRY).then_some(request.rnr_retry),
            min_rnr_timer: has(Mask::MIN_RNR_TIMER).then_some(request.min_rnr_timer),
            max_rd_atomic: has(Mask::MAX_QP_RD_ATOMIC)
                .then_some(request.max_rd_atomic.clamp(1, MAX_RD_ATOMIC)),
            sq_psn: has(Mask::SQ_PSN).then_some(request.sq_psn),
            rq_psn: has(Mask::RQ_PSN).then_some(request.rq_psn),
            ..QpChange::default()
        }
    }

    /// It is as wrong as the real drivers' answer. They give the P_Key for its index, and Linux's
    /// shifts the MTU twice and leaves out the current state.
    pub fn query_qp(&self, number: u32) -> Result<QueryQpReply> {
        let (release, live) = (&self.driver.model.release, self.nic.query_qp(number)?);
        let mut known = self.driver.qps[&number].attributes;
        if release.reports_udp_port_as_flow_label && known.dest.is_global != 0 {
            known.dest.flow_label = udp_source_port(live.dest_qp).into();
        }
        let (cur_qp_state, path_mtu) = match release.is_broadcom() {
            true => (live.state, (live.path_mtu / MTU_UNIT).max(2).ilog2() as u8),
            false => (QpState::Reset, MTU_256),
        };
        known.dest.is_global = 1;
        Ok(QueryQpReply {
            qp_state: live.state as u8,
            cur_qp_state: cur_qp_state as u8,
            path_mtu,
            pkey_index: if live.state == QpState::Reset { 0 } else { DEFAULT_PKEY },
            port_num: if release.reports_qp_port { PORT } else { 0 },
            qp_access_flags: live.access.bits(),
            qkey: live.qkey,
            dest_qp_num: live.dest_qp,
            timeout: live.timeout,
            retry_cnt: live.retry_cnt,
            rnr_retry: live.rnr_retry,
            min_rnr_timer: live.min_rnr_timer,
            max_rd_atomic: live.max_rd_atomic,
            sq_psn: live.sq_psn,
            rq_psn: live.rq_psn,
            ..known
        })
    }
}
