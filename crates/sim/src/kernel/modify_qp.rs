//! Modifying and querying QPs.

use std::time::Duration;

use bnxt_re::abi::uverbs::{ExModifyQp, ModifyQp, QpDest, QueryQpReply};

use super::objects::Kind;
use super::query::RATE_LIMITS;
use super::state_table::{self, Mask};
use super::{EINVAL, EIO, EOPNOTSUPP, EPERM, Result, Session, require};
use crate::events::Event;
use crate::model::{MAX_FETCHES, MTU_4096, Model, PORT};
use crate::nic::{Access, Qp, Service, State};
use crate::os::is_privileged;
use crate::transport::{Limits, ack_timeout};
use crate::wire::{DEFAULT_PKEY, MASK_24, Route};

const STATES: [State; 7] = [
    State::Reset,
    State::Init,
    State::ReadyToReceive,
    State::ReadyToSend,
    State::SendDrained,
    State::SendError,
    State::Error,
];
const CONTROLLED_QKEY: u32 = 1 << 31;
/// What the driver makes of an MTU code that it does not know.
const MTU_2048: u8 = 4;
const MTU_256: u8 = 1;
const MTU_UNIT: u32 = 128;

impl Session<'_> {
    pub(super) fn modify_qp(&mut self, request: &ExModifyQp) -> Result {
        let (model, base) = (self.driver.model, &request.base);
        let mask = Mask::from_bits(base.attr_mask).ok_or(EOPNOTSUPP)?;
        let number = self.context.objects.id(base.qp_handle, Kind::Qp)?;
        let state = check_in_core(base, mask)?;
        let route = mask.contains(Mask::ADDRESS).then(|| self.resolve(&base.dest)).transpose()?;
        // RoCE has no alternate paths.
        require(!mask.contains(Mask::ALTERNATE_PATH), EINVAL)?;
        let qp = self.nic.qps.get_mut(&number).ok_or(EINVAL)?;
        let record =
            self.context.objects.get(base.qp_handle, Kind::Qp)?.qp.as_mut().ok_or(EINVAL)?;
        let now = if record.recorded_as_failed { State::Error } else { qp.state() };
        check_in_driver(model, (qp.identity.service, now), request, mask, state)?;
        if mask.contains(Mask::RATE_LIMIT) {
            record.rate_limit = request.rate_limit;
        }
        remember(&mut record.attributes, model, base, mask, state);
        if let Some(state) = state {
            record.recorded_as_failed =
                state == State::Reset && std::mem::take(&mut self.driver.fails_during_reset);
            if record.recorded_as_failed {
                qp.stop(Some(Event::QpFatal), &mut self.nic.resources);
            }
            qp.move_to(state, &mut self.nic.resources);
        }
        program(qp, &record.attributes, route, self.nic.shortest_timeout);
        if mask.contains(Mask::SEND_PSN) {
            qp.requester.start_at(base.sq_psn & MASK_24);
        }
        if mask.contains(Mask::RECEIVE_PSN) {
            qp.responder.start_at(base.rq_psn & MASK_24);
        }
        self.nic.revisit(number);
        Ok(())
    }

    pub(super) fn query_qp(&mut self, handle: u32) -> Result<QueryQpReply> {
        let object = self.context.objects.get(handle, Kind::Qp)?;
        let (record, qp) = object.qp.as_ref().zip(self.nic.qps.get(&object.id)).ok_or(EINVAL)?;
        // The driver shifts the MTU twice, leaves out the current state, and gives the P_Key for
        // its index. Old ones leave out the port too.
        Ok(QueryQpReply {
            qp_state: qp.state() as u8,
            cur_qp_state: State::Reset as u8,
            path_mtu: MTU_256,
            pkey_index: if qp.state() == State::Reset { 0 } else { DEFAULT_PKEY },
            port_num: if self.driver.model.is_modern() { PORT } else { 0 },
            sq_psn: qp.requester.next_psn(),
            rq_psn: qp.responder.expected_psn(),
            ..record.attributes
        })
    }
}

/// Returns the state asked for, if any.
fn check_in_core(request: &ModifyQp, mask: Mask) -> Result<Option<State>> {
    let state = |flag, code: u8| {
        mask.contains(flag)
            .then(|| STATES.get(usize::from(code)).copied().ok_or(EINVAL))
            .transpose()
    };
    require(!mask.contains(Mask::PORT) || request.port_num == PORT, EINVAL)?;
    state(Mask::CURRENT_STATE, request.cur_qp_state)?;
    let wanted = state(Mask::STATE, request.qp_state)?;
    let controlled = mask.contains(Mask::QKEY) && request.qkey & CONTROLLED_QKEY != 0;
    require(!controlled || is_privileged(), EPERM)?;
    Ok(wanted)
}

fn check_in_driver(
    model: Model,
    (service, now): (Service, State),
    request: &ExModifyQp,
    mask: Mask,
    state: Option<State>,
) -> Result {
    let has_rate = mask.contains(Mask::RATE_LIMIT);
    require(!has_rate || model.is_newest(), EOPNOTSUPP)?;
    // Without a state the table is not consulted.
    require(state.is_none_or(|state| state_table::allows(service, now, state, mask)), EINVAL)?;
    if has_rate {
        require(service == Service::Reliable, EOPNOTSUPP)?;
        require(request.rate_limit == 0 || RATE_LIMITS.contains(&request.rate_limit), EINVAL)?;
    }
    require(
        !mask.contains(Mask::PEER_FETCHES) || request.base.max_dest_rd_atomic <= MAX_FETCHES,
        EINVAL,
    )?;
    // Firmware is taken to refuse what would pull the ground from under running queues.
    let frozen = match now {
        State::Reset | State::Init => Mask::CAPACITY,
        State::ReadyToReceive => Mask::CAPACITY | Mask::RECEIVE_PSN,
        _ => Mask::CAPACITY | Mask::RECEIVE_PSN | Mask::SEND_PSN,
    };
    require(!mask.intersects(frozen), EIO)
}

fn remember(
    attributes: &mut QueryQpReply,
    model: Model,
    request: &ModifyQp,
    mask: Mask,
    state: Option<State>,
) {
    let mut forced = Access::LOCAL_WRITE;
    forced.set(Access::REMOTE_READ | Access::REMOTE_WRITE, !model.is_newest());
    let request = ModifyQp {
        qp_access_flags: (Access::from_bits_truncate(request.qp_access_flags) | forced).bits(),
        dest: QpDest { is_global: 1, port_num: 0, ..request.dest },
        max_rd_atomic: request.max_rd_atomic.clamp(1, MAX_FETCHES),
        max_dest_rd_atomic: request.max_dest_rd_atomic.max(1),
        dest_qp_num: request.dest_qp_num & MASK_24,
        ..*request
    };
    macro_rules! take {
        ($($flag:ident => $field:ident,)*) => {$(
            if mask.contains(Mask::$flag) {
                attributes.$field = request.$field;
            }
        )*};
    }
    take! {
        ACCESS => qp_access_flags,
        PKEY_INDEX => pkey_index,
        QKEY => qkey,
        ADDRESS => dest,
        TIMEOUT => timeout,
        RETRIES => retry_cnt,
        RNR_RETRIES => rnr_retry,
        RNR_TIMER => min_rnr_timer,
        FETCHES => max_rd_atomic,
        PEER_FETCHES => max_dest_rd_atomic,
        REMOTE_QP => dest_qp_num,
    }
    if state == Some(State::ReadyToReceive) {
        attributes.path_mtu = match mask.contains(Mask::PATH_MTU).then_some(request.path_mtu) {
            None => MTU_4096,
            Some(code @ 1..=MTU_4096) => code,
            Some(_) => MTU_2048,
        };
    }
}

/// Gives the NIC the attributes that it works by.
fn program(
    qp: &mut Qp,
    attributes: &QueryQpReply,
    route: Option<Route>,
    shortest_timeout: Duration,
) {
    qp.access = Access::from_bits_truncate(attributes.qp_access_flags);
    qp.qkey = attributes.qkey;
    qp.path.route = route.unwrap_or(qp.path.route);
    qp.path.remote_qp = attributes.dest_qp_num;
    qp.path.mtu = MTU_UNIT << attributes.path_mtu;
    qp.responder.rnr_timer = attributes.min_rnr_timer;
    qp.requester.limits = Limits {
        timeout: ack_timeout(attributes.timeout).map(|timeout| timeout.max(shortest_timeout)),
        retries: attributes.retry_cnt,
        rnr_retries: attributes.rnr_retry,
        fetches: attributes.max_rd_atomic,
    };
}
