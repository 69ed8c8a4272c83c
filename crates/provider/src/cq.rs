//! Completion queues.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::Ordering;

use bnxt_re::cq::poller::Poller;
use bnxt_re::cq::retired::{Extras, Retired};
use bnxt_re::resource::cq::{self, CqRequirements};
use bnxt_re::{Result, Status};
use libc::c_int;

use crate::c::{ibv_comp_channel, ibv_context, ibv_cq_ex, ibv_wc};
use crate::context::{Context, await_acknowledgements, user_handle};
use crate::lock::{QueueLock, this_thread};
use crate::lookout::{Lookout, Sight};
use crate::objects::{Cq, CqState, PdState, Polling};
use crate::report::{explain, guarded, pointer, status};

pub struct CqOptions<'a> {
    pub depth: u32,
    pub channel: Option<&'a ibv_comp_channel>,
    pub vector: u32,
    pub single_threaded: bool,
    pub pd: Option<&'a PdState>,
}

/// libibverbs fills in the rest of the `ibv_cq`.
pub unsafe fn create(context: *mut ibv_context, options: CqOptions<'_>) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the context is open.
    let owner = unsafe { Context::state(context) };
    let place = Cq::reserve();
    let wanted = CqRequirements {
        depth: options.depth,
        channel: options.channel.map(|channel| channel.fd),
        vector: options.vector,
        user_handle: user_handle(&place),
        allocator: options.pd.and_then(PdState::allocator),
    };
    let (cq, poller) = cq::Cq::create(&owner.resources, &wanted)?;
    let (handle, cqe) = (cq.object().handle(), poller.depth() as i32);
    let lookout = Lookout::new(&poller);
    let polling = Polling { poller, current: ibv_wc::default() };
    let polling = QueueLock::new(polling, options.single_threaded);
    let state = CqState { lookout, iterating: 0.into(), polling, cq, _pd: options.pd.cloned() };
    Ok(owner.adopt_at(place, ibv_cq_ex { context, handle, cqe, ..Default::default() }, state))
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    depth: u32,
    channel: Option<&ibv_comp_channel>,
    vector: u32,
) -> *mut ibv_cq_ex {
    let options = CqOptions { depth, channel, vector, single_threaded: false, pd: None };
    // SAFETY: the context is open.
    pointer(|| unsafe { create(context, options) })
}

#[inline(always)]
fn work_completion(retired: &Retired<()>) -> ibv_wc {
    let is_immediate = retired.extras.contains(Extras::IMMEDIATE);
    ibv_wc {
        wr_id: retired.id,
        status: retired.status as u32,
        opcode: retired.opcode as u32,
        vendor_err: retired.vendor_status.into(),
        byte_len: retired.length,
        imm_data: if is_immediate {
            retired.immediate_or_key.to_be()
        } else {
            retired.immediate_or_key
        },
        qp_num: retired.qp_number,
        src_qp: retired.source_qp,
        wc_flags: retired.extras.bits().into(),
        // RoCE has no service level to report here, and UCX reads the IP version from it.
        sl: retired.ip_version,
        pkey_index: 0,
        slid: 0,
        dlid_path_bits: 0,
    }
}

/// Fills as much of `completions` as it can. Returns how many, or else a negative errno.
#[inline(always)]
pub fn poll(poller: &mut Poller<()>, completions: &mut [MaybeUninit<ibv_wc>]) -> c_int {
    let count = poll_routinely(poller, completions);
    match count == completions.len() || poller.is_idle() {
        true => count as c_int,
        false => poll_thoroughly(poller, completions, count),
    }
}

#[inline(always)]
fn poll_routinely(poller: &mut Poller<()>, completions: &mut [MaybeUninit<ibv_wc>]) -> usize {
    if !poller.ring_comes_first() {
        return 0;
    }
    for (count, next) in completions.iter_mut().enumerate() {
        if poller
            .poll_routinely(
                #[inline(always)]
                |retired| _ = next.write(work_completion(&retired)),
            )
            .is_none()
        {
            return count;
        }
    }
    completions.len()
}

#[cold]
#[inline(never)]
fn poll_thoroughly(
    poller: &mut Poller<()>,
    completions: &mut [MaybeUninit<ibv_wc>],
    mut count: usize,
) -> c_int {
    while let Some(next) = completions.get_mut(count) {
        // A bad CQE stays for the next call, so that the good ones before it are not lost.
        let retired = match guarded(|| poller.poll_thoroughly(count == 0)) {
            Ok(Some(retired)) => retired,
            Err(errno) if count == 0 => return -errno,
            _ => break,
        };
        if retired.status != Status::Success {
            explain_failure(&retired);
        }
        next.write(work_completion(&retired));
        count += 1 + poll_routinely(poller, &mut completions[count + 1..]);
    }
    count as c_int
}

fn explain_failure(retired: &Retired<()>) {
    let Retired { qp_number, opcode, id, status, vendor_status, .. } = retired;
    explain(format_args!(
        "QP {qp_number}: {opcode:?} with wr_id {id:#x} failed (vendor_err {vendor_status}): {status}"
    ));
}

pub unsafe extern "C" fn poll_cq(
    cq: *mut ibv_cq_ex,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    // SAFETY: the CQ is live, and the arguments are passed on as they came.
    unsafe {
        match Cq::state(cq).lookout.look() {
            Sight::Nothing => 0,
            Sight::Cqe => poll_locked(cq, room, completions),
            Sight::Unclear => idle_and_poll(cq, room, completions),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn idle_and_poll(
    cq: *mut ibv_cq_ex,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe {
        Cq::state(cq).lookout.idle();
        poll_locked(cq, room, completions)
    }
}

/// Out of line, so that an empty poll saves no registers.
#[inline(never)]
unsafe extern "C" fn poll_locked(
    cq: *mut ibv_cq_ex,
    room: c_int,
    completions: *mut ibv_wc,
) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: the CQ is live, and the array has `room` entries.
    let (state, completions) = unsafe {
        (Cq::state(cq), std::slice::from_raw_parts_mut(completions.cast(), room as usize))
    };
    // SAFETY: the program keeps its promise about threads.
    let mut polling = unsafe { state.polling.lock() };
    let count = poll(&mut polling.poller, completions);
    state.lookout.follow(&polling.poller);
    count
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq_ex, solicited_only: c_int) -> c_int {
    // SAFETY: the CQ is live. A thread that is iterating has kept the lock, and may arm meanwhile.
    unsafe {
        let (state, solicited_only) = (Cq::state(cq), solicited_only != 0);
        match state.iterating.load(Ordering::Relaxed) == this_thread() {
            true => ManuallyDrop::new(state.polling.resume()).poller.arm(solicited_only),
            false => state.polling.lock().poller.arm(solicited_only),
        }
    }
    0
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq_ex, depth: u32) -> c_int {
    // SAFETY: the CQ is live.
    status(|| unsafe {
        let state = Cq::state(cq);
        let mut polling = state.polling.lock();
        state.lookout.suspend();
        let outcome = polling.poller.resize(&Context::state((*cq).context).resources.sizer, depth);
        state.lookout.follow(&polling.poller);
        (*cq).cqe = polling.poller.depth() as i32;
        outcome
    })
}

pub unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the CQ is live, and the program is done with it.
    status(|| unsafe {
        let events = Cq::state(cq).cq.object().destroy()?;
        let (mutex, cond) = (&raw mut (*cq).mutex, &raw mut (*cq).cond);
        await_acknowledgements(
            mutex,
            cond,
            &raw const (*cq).comp_events_completed,
            events.completion,
        );
        await_acknowledgements(
            mutex,
            cond,
            &raw const (*cq).async_events_completed,
            events.asynchronous,
        );
        Context::state((*cq).context).release(cq);
        Ok(())
    })
}
