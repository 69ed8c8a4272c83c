//! Modifying and querying queue pairs.

use bnxt_re::abi::qp_state::QpMask;
use bnxt_re::abi::uverbs::ExModifyQp;
use bnxt_re::resource::qp_control::is_move_to;
use bnxt_re::{Error, QpState};
use libc::c_int;

use crate::address::{ah_attr, destination};
use crate::c::{ibv_qp, ibv_qp_attr, ibv_qp_init_attr, ibv_qp_rate_limit_attr};
use crate::context::Context;
use crate::objects::{Qp, verbs_qp};
use crate::qp::cap;
use crate::report::status;

/// Reads only the fields that the mask names: the others may be unset, or beyond an older struct.
unsafe fn command(attr: *const ibv_qp_attr, mask: QpMask) -> ExModifyQp {
    let mut request = ExModifyQp::default();
    let base = &mut request.base;
    base.attr_mask = mask.bits();
    macro_rules! take {
        ($($bit:ident: $($field:ident)*;)*) => {$(
            if mask.contains(QpMask::$bit) {
                // SAFETY: the mask says that the field is set. A value too large stays invalid.
                $(base.$field = u32::from(unsafe { (*attr).$field }).try_into().unwrap_or(!0);)*
            }
        )*};
    }
    take! {
        STATE: qp_state; CUR_STATE: cur_qp_state; EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify;
        ACCESS_FLAGS: qp_access_flags; PKEY_INDEX: pkey_index; PORT: port_num; QKEY: qkey;
        PATH_MTU: path_mtu; TIMEOUT: timeout; RETRY_CNT: retry_cnt; RNR_RETRY: rnr_retry;
        RQ_PSN: rq_psn; MAX_QP_RD_ATOMIC: max_rd_atomic; MIN_RNR_TIMER: min_rnr_timer;
        ALT_PATH: alt_pkey_index alt_port_num alt_timeout; SQ_PSN: sq_psn;
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic; PATH_MIG_STATE: path_mig_state; DEST_QPN: dest_qp_num;
    }
    // SAFETY: the mask says that each field is set.
    unsafe {
        if mask.contains(QpMask::AV) {
            base.dest = destination(&(*attr).ah_attr);
        }
        if mask.contains(QpMask::ALT_PATH) {
            base.alt_dest = destination(&(*attr).alt_ah_attr);
        }
        if mask.contains(QpMask::RATE_LIMIT) {
            request.rate_limit = (*attr).rate_limit;
        }
    }
    request
}

pub unsafe extern "C" fn modify_qp(
    qp: *mut verbs_qp,
    attr: *const ibv_qp_attr,
    mask: u32,
) -> c_int {
    // SAFETY: the QP is live.
    status(|| unsafe {
        let state = Qp::checked("modify_qp", qp)?;
        let request = command(attr, QpMask::from_bits_retain(mask));
        if !is_move_to(&request, QpState::Reset) {
            return state.qp.modify(&request);
        }
        let rewind = || {
            state.sending.visit(|sending| sending.ring.rewind());
            state.receiving.visit(|ring| ring.rewind());
        };
        state.qp.reset(&request, rewind).map(drop)
    })
}

pub unsafe extern "C" fn query_qp(
    qp: *mut verbs_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the QP is live, and both structs are writable. `rate_limit` is left alone, since an
    // older struct ends before it.
    status(|| unsafe {
        let (base, state) = (qp.cast::<ibv_qp>(), Qp::checked("query_qp", qp)?);
        let reply = state.qp.query(mask)?;
        copy_fields!(reply => (*attr);
            qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
            qp_access_flags pkey_index alt_pkey_index sq_draining max_rd_atomic max_dest_rd_atomic
            min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout);
        ((*attr).ah_attr, (*attr).alt_ah_attr) = (ah_attr(&reply.dest), ah_attr(&reply.alt_dest));
        (*attr).cap = cap(&state.qp.capacity);
        if !init.is_null() {
            copy_fields!((*base) => (*init); qp_context send_cq recv_cq srq qp_type);
            ((*init).cap, (*init).sq_sig_all) = ((*attr).cap, state.signal_all.into());
        }
        Ok(())
    })
}

pub unsafe extern "C" fn modify_qp_rate_limit(
    qp: *mut verbs_qp,
    attr: &ibv_qp_rate_limit_attr,
) -> c_int {
    const VERB: &str = "modify_qp_rate_limit";
    // SAFETY: the QP is live.
    status(|| unsafe {
        let base = qp.cast::<ibv_qp>();
        if !Context::state((*base).context).resources.sizer.capabilities.rate_limit {
            return Err(Error::unsupported(VERB, "this adapter or kernel has no rate limits"));
        }
        if attr.comp_mask != 0
            || attr.max_burst_sz != 0
            || attr.typical_pkt_sz != 0
            || attr.rate_limit == 0
        {
            return Err(Error::invalid(VERB, "the adapter takes a rate above 0, and nothing else"));
        }
        if ![QpState::ReadyToReceive as u32, QpState::ReadyToSend as u32].contains(&(*base).state) {
            return Err(Error::invalid(VERB, "the QP must be in RTR or RTS"));
        }
        let mut request = ExModifyQp { rate_limit: attr.rate_limit, ..Default::default() };
        request.base.attr_mask = QpMask::RATE_LIMIT.bits();
        Qp::checked(VERB, qp)?.qp.modify(&request)
    })
}
