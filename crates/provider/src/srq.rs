//! Shared receive queues.

use bnxt_re::Error;
use bnxt_re::resource::srq::{self, SrqRequirements};
use libc::c_int;

use crate::c::{IBV_SRQ_LIMIT, ibv_pd, ibv_srq, ibv_srq_attr, ibv_srq_init_attr};
use crate::context::{Context, await_acknowledgements, user_handle};
use crate::objects::{Pd, Srq, SrqState};
use crate::report::{pointer, status};

/// libibverbs fills in the rest of the `ibv_srq`.
pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, init: &mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the domain is live.
    pointer(|| unsafe {
        let (context, domain, place) =
            ((*pd).context, Pd::checked("create_srq", pd)?, Srq::reserve());
        let owner = Context::state(context);
        let wanted = SrqRequirements {
            pd: &domain.object,
            depth: init.attr.max_wr,
            sges: init.attr.max_sge,
            user_handle: user_handle(&place),
            allocator: domain.allocator(),
        };
        let srq = srq::Srq::create(&owner.resources, &wanted)?;
        (init.attr.max_wr, init.attr.max_sge) = (srq.size.depth, srq.size.sges);
        let public = ibv_srq { context, pd, handle: srq.object.handle(), ..Default::default() };
        Ok(owner.adopt_at(
            place,
            public,
            SrqState { ring: srq.ring.clone(), srq, _pd: domain.clone() },
        ))
    })
}

pub unsafe extern "C" fn modify_srq(srq: *mut ibv_srq, attr: &ibv_srq_attr, mask: u32) -> c_int {
    status(|| match mask {
        0 => Ok(()),
        // SAFETY: the SRQ is live.
        IBV_SRQ_LIMIT => unsafe { Srq::checked("modify_srq", srq) }?.srq.set_limit(attr.srq_limit),
        _ => {
            Err(Error::invalid("modify_srq", "only the limit can change; an SRQ cannot be resized"))
        }
    })
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the SRQ is live, and `attr` is writable.
    status(|| unsafe {
        let srq = &Srq::checked("query_srq", srq)?.srq;
        attr.write(ibv_srq_attr {
            max_wr: srq.size.depth,
            max_sge: srq.size.sges,
            srq_limit: srq.limit()?,
        });
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the SRQ is live, and the program is done with it.
    status(|| unsafe {
        let events = Srq::checked("destroy_srq", srq)?.srq.object.destroy()?.asynchronous;
        await_acknowledgements(
            &raw mut (*srq).mutex,
            &raw mut (*srq).cond,
            &raw const (*srq).events_completed,
            events,
        );
        Context::state((*srq).context).release(srq);
        Ok(())
    })
}
