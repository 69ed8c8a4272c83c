//! Making, arming, resizing and destroying completion queues.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;

use bnxt_re::Result;
use bnxt_re::resource::cq::{self, CqRequirements};
use libc::c_int;

use crate::c::{ibv_comp_channel, ibv_context, ibv_cq_ex, ibv_wc};
use crate::context::{Context, await_acknowledgements, user_handle};
use crate::lock::{QueueLock, this_thread};
use crate::lookout::Lookout;
use crate::objects::{Cq, CqState, PdState, Polling};
use crate::report::{pointer, status};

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
        let state = Cq::checked("resize_cq", cq)?;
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
        let events = Cq::checked("destroy_cq", cq)?.cq.object().destroy()?;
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
