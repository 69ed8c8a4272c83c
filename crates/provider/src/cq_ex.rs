//! The extended CQ, which is polled one completion at a time.

use bnxt_re::queue::lock::User;
use libc::c_int;

use crate::c::*;
use crate::cq::{CqOptions, create};
use crate::objects::{Cq, Pd};
use crate::poll::poll_fast;
use crate::report::{only_known, pointer};

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    const VERB: &str = "create_cq_ex";
    // SAFETY: the arguments are live, and a field is read only if `comp_mask` says that it exists.
    pointer(|| unsafe {
        let mask = (*attr).comp_mask;
        let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*attr).flags } else { 0 };
        only_known(
            VERB,
            "comp_mask",
            mask,
            IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        )?;
        only_known(VERB, "flags", flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
        only_known(VERB, "wc_flags", (*attr).wc_flags, IBV_WC_STANDARD_FLAGS)?;
        let has_pd = mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 && !(*attr).parent_domain.is_null();
        let pd = has_pd.then(|| Pd::state((*attr).parent_domain));
        let options = CqOptions {
            depth: (*attr).cqe,
            channel: (*attr).channel.as_ref(),
            vector: (*attr).comp_vector,
            pd,
        };
        create(context, options).inspect(|&cq| install(&mut *cq))
    })
}

/// A getter for a field of the current completion.
macro_rules! getter {
    ($field:ident -> $type:ty) => {{
        unsafe extern "C" fn get(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: getters are called between a start that succeeded and the end.
            unsafe { Cq::state(cq).iteration.assume_locked().current.$field.into() }
        }
        function!(get)
    }};
}

fn install(cq: &mut ibv_cq_ex) {
    cq.start_poll = function!(start_poll);
    cq.next_poll = function!(next_poll);
    cq.end_poll = function!(end_poll);
    cq.read_opcode = getter!(opcode -> u32);
    cq.read_vendor_err = getter!(vendor_err -> u32);
    cq.read_byte_len = getter!(byte_len -> u32);
    cq.read_imm_data = getter!(imm_data -> u32);
    cq.read_qp_num = getter!(qp_num -> u32);
    cq.read_src_qp = getter!(src_qp -> u32);
    cq.read_wc_flags = getter!(wc_flags -> u32);
    cq.read_slid = getter!(slid -> u32);
    cq.read_sl = getter!(sl -> u8);
    cq.read_dlid_path_bits = getter!(dlid_path_bits -> u8);
}

/// Keeps the lock until `end_poll`, unless it fails.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: Option<&ibv_poll_cq_attr>) -> c_int {
    if attr.is_some_and(|attr| attr.comp_mask != 0) {
        return libc::EINVAL;
    }
    // SAFETY: the CQ is live. Once locked, it is as after a start that succeeded.
    unsafe {
        let state = Cq::state(cq);
        if state.cq.shared.is_idle() {
            return libc::ENOENT;
        }
        let flag = state.iteration.lock(User::this_thread()).into_flag();
        state.iteration.assume_locked().lock.keep(flag);
        let outcome = next_poll(cq);
        if outcome != 0 {
            end_poll(cq);
        }
        outcome
    }
}

#[inline(never)]
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: `start_poll` has kept the lock, and the CQ's public fields are its holder's.
    unsafe {
        let state = Cq::state(cq);
        let wc = &raw mut state.iteration.assume_locked().current;
        match poll_fast(&state.cq, 1, wc, state.cq.poller.lock_fast(User::this_thread())) {
            0 => return libc::ENOENT,
            1 => ((*cq).wr_id, (*cq).status) = ((*wc).wr_id, (*wc).status),
            negative => return -negative,
        }
    }
    0
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: `start_poll` has kept the lock.
    unsafe { Cq::state(cq).iteration.assume_locked() }.lock.take();
}
