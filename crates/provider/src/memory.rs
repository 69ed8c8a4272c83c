//! Memory regions.

use std::os::fd::BorrowedFd;

use bnxt_re::Result;
use bnxt_re::abi::uverbs::{RegMr, RegMrReply};
use bnxt_re::kernel::commands::DmaBuf;
use bnxt_re::kernel::object::Object;
use libc::{c_int, c_void};

use crate::c::private::{IBV_MR_TYPE_DMABUF_MR, IBV_MR_TYPE_MR, verbs_mr};
use crate::c::{IBV_ACCESS_RELAXED_ORDERING, ibv_mr, ibv_pd};
use crate::context::Context;
use crate::objects::{Child, Mr, Pd};
use crate::report::{pointer, set_errno, status};

/// Access flags that a kernel may ignore. Those before 5.6 refuse them instead.
const OPTIONAL_ACCESS: u32 = IBV_ACCESS_RELAXED_ORDERING * 0x3ff;

/// libibverbs fills in the rest of the `ibv_mr`.
unsafe fn register(
    pd: *mut ibv_pd,
    mr_type: u32,
    access: u32,
    command: impl Fn(&Object, u32) -> Result<(Object, RegMrReply)>,
) -> *mut verbs_mr {
    pointer(|| {
        // SAFETY: the domain is live.
        let (context, domain) = unsafe { ((*pd).context, Pd::checked("reg_mr", pd)?) };
        let (object, keys) = match command(&domain.object, access) {
            Err(error) if error.errno() == libc::EINVAL && access & OPTIONAL_ACCESS != 0 => {
                command(&domain.object, access & !OPTIONAL_ACCESS)
            }
            outcome => outcome,
        }?;
        let RegMrReply { mr_handle: handle, lkey, rkey } = keys;
        let ibv_mr = ibv_mr { context, pd, handle, lkey, rkey, ..Default::default() };
        // SAFETY: a live domain's context is open.
        let owner = unsafe { Context::state(context) };
        Ok(owner.adopt(verbs_mr { ibv_mr, mr_type, access }, Child { object, _pd: domain.clone() }))
    })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: u64,
    hca_va: u64,
    access: u32,
) -> *mut verbs_mr {
    let start = start.expose_provenance() as u64;
    // SAFETY: the domain is live, and the program answers for its memory.
    unsafe {
        register(pd, IBV_MR_TYPE_MR, access, |pd, access_flags| {
            let pd_handle = pd.handle();
            pd.uverbs().reg_mr(&RegMr {
                response: 0,
                start,
                length,
                hca_va,
                pd_handle,
                access_flags,
            })
        })
    }
}

pub unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: u32,
) -> *mut verbs_mr {
    if fd < 0 {
        // UCX and NCCL probe for the verb this way, so there is nothing to explain.
        set_errno(libc::EBADF);
        return std::ptr::null_mut();
    }
    // SAFETY: the domain is live, and the descriptor is only passed to the kernel.
    unsafe {
        register(pd, IBV_MR_TYPE_DMABUF_MR, access, |pd, access| {
            let range = DmaBuf { fd: BorrowedFd::borrow_raw(fd), offset, length, iova };
            pd.uverbs().reg_dmabuf_mr(pd.handle(), &range, access)
        })
    }
}

pub unsafe extern "C" fn dereg_mr(mr: *mut verbs_mr) -> c_int {
    // SAFETY: the region is live, and the program is done with it.
    status(|| unsafe {
        Mr::checked("dereg_mr", mr)?.object.destroy()?;
        Context::state((*mr).ibv_mr.context).release(mr);
        Ok(())
    })
}
