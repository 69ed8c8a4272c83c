//! Protection, thread and parent domains.

use std::sync::Arc;

use bnxt_re::queue::memory::Allocator;
use bnxt_re::{Error, Result};
use libc::c_int;

use crate::allocator::ProgramAllocator;
use crate::c::*;
use crate::context::Context;
use crate::objects::{ParentDomain, Pd, PdState, Td};
use crate::report::{only_known, pointer, status};

fn ensure_unused<T>(verb: &'static str, counted: &Arc<T>) -> Result<()> {
    match Arc::strong_count(counted) {
        1 => Ok(()),
        _ => Err(Error::from_errno(verb, libc::EBUSY)),
    }
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(|| {
        // SAFETY: the context is open.
        let owner = unsafe { Context::state(context) };
        let object = Arc::new(owner.resources.alloc_pd()?);
        Ok(owner
            .adopt(ibv_pd { context, handle: object.handle() }, PdState { object, parent: None }))
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *const ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    const VERB: &str = "alloc_parent_domain";
    const KNOWN: u32 =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    // SAFETY: the arguments are live, and a field is read only if `comp_mask` says that it exists.
    pointer(|| unsafe {
        let (pd, td, mask) = ((*attr).pd, (*attr).td, (*attr).comp_mask);
        only_known(VERB, "comp_mask", mask, KNOWN)?;
        if pd.is_null() {
            return Err(Error::invalid(VERB, "it needs a protection domain"));
        }
        let mut place = Pd::reserve();
        let mut allocator: Option<Box<dyn Allocator>> = None;
        if mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS != 0 {
            let (Some(alloc), Some(free)) = ((*attr).alloc, (*attr).free) else {
                return Err(Error::invalid(VERB, "allocators need both `alloc` and `free`"));
            };
            let has_context = mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0;
            let pd_context = if has_context { (*attr).pd_context } else { std::ptr::null_mut() };
            let pd = place.as_mut_ptr().cast();
            allocator = Some(Box::new(ProgramAllocator { alloc, free, pd, pd_context }));
        }
        let _thread_domain = (!td.is_null()).then(|| Td::state(td).clone());
        let parent = Some(Arc::new(ParentDomain { _thread_domain, allocator }));
        let state = PdState { object: Pd::state(pd).object.clone(), parent };
        Ok(Context::state(context).adopt_at(place, ibv_pd { context, handle: (*pd).handle }, state))
    })
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is live, and the program is done with it.
    status(|| unsafe {
        let state = Pd::checked("dealloc_pd", pd)?;
        match &state.parent {
            Some(parent) => ensure_unused("dealloc_pd", parent)?,
            // The kernel knows nothing of parent domains, so it cannot be left to count the users.
            None => drop(
                ensure_unused("dealloc_pd", &state.object).and_then(|()| state.object.destroy())?,
            ),
        }
        Context::state((*pd).context).release(pd);
        Ok(())
    })
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: Option<&ibv_td_init_attr>,
) -> *mut ibv_td {
    pointer(|| {
        only_known("alloc_td", "comp_mask", attr.map_or(0, |attr| attr.comp_mask), 0)?;
        // SAFETY: the context is open.
        Ok(unsafe { Context::state(context) }.adopt(ibv_td { context }, Arc::new(())))
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the domain is live, and the program is done with it.
    status(|| unsafe {
        ensure_unused("dealloc_td", Td::state(td))?;
        Context::state((*td).context).release(td);
        Ok(())
    })
}
