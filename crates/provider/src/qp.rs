//! Making and destroying queue pairs.

use bnxt_re::abi::qp_state::QpType;
use bnxt_re::queue::lock::Lock;
use bnxt_re::resource::qp::{NewQp, QpRequirements};
use bnxt_re::{Error, QpCapacity, Result};
use libc::c_int;

use crate::builder;
use crate::c::private::VERBS_QP_EX;
use crate::c::*;
use crate::context::{Context, await_acknowledgements, user_handle};
use crate::objects::{Batch, Cq, Pd, Qp, QpState, Sending, Srq, verbs_qp};
use crate::report::{only_known, pointer, status};
use crate::translate::SendTables;

const VERB: &str = "create_qp";

fn capacity(cap: &ibv_qp_cap) -> QpCapacity {
    let mut capacity = QpCapacity::default();
    (capacity.send_depth, capacity.recv_depth) = (cap.max_send_wr, cap.max_recv_wr);
    (capacity.send_sges, capacity.recv_sges) = (cap.max_send_sge, cap.max_recv_sge);
    capacity.inline_bytes = cap.max_inline_data;
    capacity
}

pub fn cap(capacity: &QpCapacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_depth,
        max_recv_wr: capacity.recv_depth,
        max_send_sge: capacity.send_sges,
        max_recv_sge: capacity.recv_sges,
        max_inline_data: capacity.inline_bytes,
    }
}

/// With `send_ops`, the QP gets the `ibv_wr_*` interface.
unsafe fn create(
    pd: *mut ibv_pd,
    init: &mut ibv_qp_init_attr,
    send_ops: Option<u64>,
) -> Result<*mut verbs_qp> {
    let qp_type = [QpType::Rc, QpType::Ud, QpType::RawPacket]
        .into_iter()
        .find(|known| *known as u32 == init.qp_type)
        .ok_or_else(|| {
            Error::unsupported(VERB, "the adapter has RC, UD and raw packet QPs only")
        })?;
    if pd.is_null() || init.send_cq.is_null() || init.recv_cq.is_null() {
        return Err(Error::invalid(VERB, "a QP needs a PD, a send CQ and a receive CQ"));
    }
    // SAFETY: the objects are live.
    let (context, domain, send_cq, recv_cq, srq) = unsafe {
        let srq = (!init.srq.is_null()).then(|| Srq::checked(VERB, init.srq)).transpose()?;
        let (send_cq, recv_cq) =
            (Cq::checked(VERB, init.send_cq)?, Cq::checked(VERB, init.recv_cq)?);
        ((*pd).context, Pd::checked(VERB, pd)?, send_cq, recv_cq, srq.map(|it| &it.srq))
    };
    // SAFETY: a live domain's context is open.
    let owner = unsafe { Context::state(context) };
    let supported = builder::supported_operations(qp_type, owner.resources.sizer.limits.atomics);
    only_known(VERB, "send_ops_flags", send_ops.unwrap_or(0), supported)?;

    let (place, signal_all) = (Qp::reserve(), init.sq_sig_all != 0);
    let wanted = QpRequirements {
        qp_type,
        pd: &domain.object,
        send_cq: &send_cq.cq,
        recv_cq: &recv_cq.cq,
        srq,
        capacity: capacity(&init.cap),
        signal_all,
        user_handle: user_handle(&place),
        allocator: domain.allocator(),
    };
    let NewQp { qp, send, recv } = wanted.create(&owner.resources)?;
    init.cap = cap(&qp.capacity);

    let mut public = verbs_qp { ex: ibv_qp_ex::default(), tail: Default::default() };
    public.ex.qp_base =
        ibv_qp { context, pd, handle: qp.object.handle(), qp_num: qp.number, ..Default::default() };
    copy_fields!(init => public.ex.qp_base; qp_context send_cq recv_cq srq qp_type);
    if send_ops.is_some() {
        builder::install(&mut public.ex);
        public.tail[owner.library.qp_mask_word] = VERBS_QP_EX;
    }
    let sending = Sending {
        batch: Batch::default(),
        ring: send,
        tables: SendTables::new(qp_type == QpType::Ud, signal_all),
    };
    let state = QpState {
        sending: Lock::new(sending),
        receiving: Lock::new(recv),
        qp: qp.clone(),
        signal_all,
        _pd: domain.clone(),
    };
    let object = owner.adopt_at(place, public, state);
    owner.watch(object, &qp);
    Ok(object)
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> *mut verbs_qp {
    // SAFETY: the objects are live.
    pointer(|| unsafe { create(pd, init, None) })
}

pub unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut verbs_qp {
    const KNOWN: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the struct starts as `ibv_qp_init_attr` does, and a later field is read only if
    // `comp_mask` says that it exists.
    pointer(|| unsafe {
        let has = |field| (*init).comp_mask & field != 0;
        only_known(VERB, "comp_mask", (*init).comp_mask, KNOWN)?;
        if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) {
            only_known(VERB, "create_flags", (*init).create_flags, 0)?;
        }
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*init).pd } else { std::ptr::null_mut() };
        let send_ops = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags);
        create(pd, &mut *init.cast(), send_ops)
    })
}

pub unsafe extern "C" fn destroy_qp(qp: *mut verbs_qp) -> c_int {
    // SAFETY: the QP is live, and the program is done with it. Its CQs outlive this call.
    status(|| unsafe {
        let (base, state) = (qp.cast::<ibv_qp>(), &Qp::checked("destroy_qp", qp)?.qp);
        let events = state.destroy(|| ())?.0.asynchronous;
        await_acknowledgements(
            &raw mut (*base).mutex,
            &raw mut (*base).cond,
            &raw const (*base).events_completed,
            events,
        );
        Context::state((*base).context).release(qp);
        Ok(())
    })
}
