//! Making, arming, resizing and destroying completion queues.

use bnxt_re::Result;
use bnxt_re::queue::lock::{Lock, User};
use bnxt_re::resource::cq::{self, CqRequirements};
use libc::c_int;

use crate::c::{ibv_comp_channel, ibv_context, ibv_cq_ex};
use crate::context::{Context, await_acknowledgements, user_handle};
use crate::objects::{Cq, CqState, PdState};
use crate::report::{pointer, status};

pub struct CqOptions<'a> {
    pub depth: u32,
    pub channel: Option<&'a ibv_comp_channel>,
    pub vector: u32,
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
    let cq = cq::Cq::create(&owner.resources, &wanted)?;
    let (handle, cqe) = (cq.object().handle(), cq.depth() as i32);
    let state = CqState { cq, iteration: Lock::new(<_>::default()), _pd: options.pd.cloned() };
    Ok(owner.adopt_at(place, ibv_cq_ex { context, handle, cqe, ..Default::default() }, state))
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    depth: u32,
    channel: Option<&ibv_comp_channel>,
    vector: u32,
) -> *mut ibv_cq_ex {
    let options = CqOptions { depth, channel, vector, pd: None };
    // SAFETY: the context is open.
    pointer(|| unsafe { create(context, options) })
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq_ex, solicited_only: c_int) -> c_int {
    // SAFETY: the CQ is live.
    unsafe { Cq::state(cq) }.cq.poller.lock(User::this_thread()).arm(solicited_only != 0);
    0
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq_ex, depth: u32) -> c_int {
    // SAFETY: the CQ is live.
    status(|| unsafe {
        let state = Cq::checked("resize_cq", cq)?;
        let sizer = &Context::state((*cq).context).resources.sizer;
        let outcome = state.cq.poller.visit(|poller| poller.resize(sizer, depth));
        (*cq).cqe = state.cq.depth() as i32;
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
