//! Posting chains of work requests. Those before a bad one still go out.

use std::mem::offset_of;

use bnxt_re::Result;
use bnxt_re::queue::lock::{Flag, Guard, Lock, User};
use bnxt_re::queue::recv::PostRecv;
use bnxt_re::wqe::payload::{Inline, SgList};
use libc::c_int;

use crate::c::*;
use crate::decode::decode;
use crate::objects::{Qp, Sending, Srq, verbs_qp};
use crate::report::refuse;

pub unsafe extern "C" fn post_send(
    qp: *mut verbs_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is live, and the chain is whole.
    unsafe { post(&Qp::state(qp).sending, wr, bad_wr) }
}

pub unsafe extern "C" fn post_recv(
    qp: *mut verbs_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is live, and the chain is whole.
    unsafe { post(&Qp::state(qp).receiving, wr, bad_wr) }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the SRQ is live, and the chain is whole.
    unsafe { post(&Srq::state(srq).ring, wr, bad_wr) }
}

#[inline(always)]
unsafe fn post<Wr, Q: Queue<Wr>>(lock: &Lock<Q>, wr: *mut Wr, bad_wr: *mut *mut Wr) -> c_int {
    // SAFETY: the chain is whole.
    unsafe {
        match lock.lock_as_first(User::this_thread()) {
            None => post_as_other(lock, wr, bad_wr),
            queue => post_fast(lock, wr, bad_wr, queue),
        }
    }
}

/// For a thread that is not the lock's first user. Out of line, so that the first keeps a fixed flag.
#[inline(never)]
unsafe extern "C" fn post_as_other<Wr, Q: Queue<Wr>>(
    lock: &Lock<Q>,
    wr: *mut Wr,
    bad_wr: *mut *mut Wr,
) -> c_int {
    // SAFETY: the chain is whole.
    unsafe { post_fast(lock, wr, bad_wr, lock.lock_fast(User::this_thread())) }
}

/// The fast path. It calls nothing, and jumps to the slow path at the first thing that it cannot do.
#[inline(always)]
unsafe fn post_fast<Wr, Q: Queue<Wr>>(
    lock: &Lock<Q>,
    mut wr: *mut Wr,
    bad_wr: *mut *mut Wr,
    queue: Option<Guard<'_, Q>>,
) -> c_int {
    // SAFETY: the chain is whole.
    unsafe {
        let mut flag = None;
        if let Some(mut queue) = queue.filter(|_| !wr.is_null()) {
            while queue.stage_fast(wr) {
                wr = next(wr);
                if wr.is_null() {
                    if queue.commit_fast() {
                        return 0;
                    }
                    break;
                }
            }
            flag = Some(queue.into_flag());
        }
        post_slow(lock, wr, bad_wr, flag)
    }
}

/// Goes on with a chain from `wr`. With a `flag`, the lock is held already.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_slow<Wr, Q: Queue<Wr>>(
    lock: &Lock<Q>,
    mut wr: *mut Wr,
    bad_wr: *mut *mut Wr,
    flag: Option<Flag<'_>>,
) -> c_int {
    // The fast path may have staged the whole chain, and begun to commit it.
    let is_committing = wr.is_null() && flag.is_some();
    let _flag = flag.unwrap_or_else(|| lock.lock(User::this_thread()).into_flag());
    let mut errno = 0;
    // SAFETY: the lock is held, the chain is whole, and the program gave us `bad_wr` to write to.
    unsafe {
        let queue = lock.assume_locked();
        while !wr.is_null() {
            if let Err(error) = queue.stage(wr) {
                errno = refuse(error);
                bad_wr.as_mut().into_iter().for_each(|bad_wr| *bad_wr = wr);
                break;
            }
            wr = next(wr);
        }
        if is_committing || queue.has_staged() {
            queue.commit();
        }
    }
    errno
}

/// The `next` of an `ibv_send_wr` or an `ibv_recv_wr`. A program need not have set every field.
unsafe fn next<Wr>(wr: *mut Wr) -> *mut Wr {
    const { assert!(offset_of!(ibv_send_wr, next) == offset_of!(ibv_recv_wr, next)) };
    // SAFETY: the request is whole.
    unsafe { wr.byte_add(offset_of!(ibv_send_wr, next)).cast::<*mut Wr>().read() }
}

/// A queue that takes one kind of request. Each must be whole, and the program answers for its memory.
trait Queue<Wr> {
    unsafe fn stage_fast(&mut self, wr: *const Wr) -> bool;

    unsafe fn stage(&mut self, wr: *const Wr) -> Result<()>;

    fn has_staged(&self) -> bool;

    fn commit_fast(&mut self) -> bool;

    fn commit(&mut self);
}

impl<R: PostRecv<()>> Queue<ibv_recv_wr> for R {
    #[inline(always)]
    unsafe fn stage_fast(&mut self, wr: *const ibv_recv_wr) -> bool {
        // SAFETY: the request is whole.
        unsafe { R::stage_fast(self, (*wr).wr_id, scatter_list(wr), ()).is_ok() }
    }

    unsafe fn stage(&mut self, wr: *const ibv_recv_wr) -> Result<()> {
        // SAFETY: the request is whole.
        Ok(unsafe { R::stage(self, (*wr).wr_id, scatter_list(wr), ()) }?)
    }

    fn has_staged(&self) -> bool {
        R::has_staged(self)
    }

    #[inline(always)]
    fn commit_fast(&mut self) -> bool {
        R::commit_fast(self)
    }

    fn commit(&mut self) {
        R::commit(self);
    }
}

unsafe fn scatter_list(wr: *const ibv_recv_wr) -> SgList {
    // SAFETY: the request is whole.
    unsafe { SgList { start: (*wr).sg_list, count: (*wr).num_sge as usize } }
}

impl Queue<ibv_send_wr> for Sending {
    #[inline(always)]
    unsafe fn stage_fast(&mut self, wr: *const ibv_send_wr) -> bool {
        let Self { ring, tables, .. } = self;
        // SAFETY: the request is whole.
        unsafe {
            let rest = {
                #[inline(always)]
                || decode(tables, wr)
            };
            match gather_list(wr) {
                (list, false) => ring.stage_fast(rest, list, ()).is_ok(),
                (list, true) => ring.stage_fast(rest, Inline(list), ()).is_ok(),
            }
        }
    }

    unsafe fn stage(&mut self, wr: *const ibv_send_wr) -> Result<()> {
        // SAFETY: the request is whole.
        unsafe {
            let decoded =
                decode(&self.tables, wr).map_err(|fault| fault.into_error("post_send", 0))?;
            match gather_list(wr) {
                (list, false) => Ok(self.ring.stage(decoded, list, ())?),
                (list, true) => Ok(self.ring.stage(decoded, Inline(list), ())?),
            }
        }
    }

    fn has_staged(&self) -> bool {
        self.ring.has_staged()
    }

    #[inline(always)]
    fn commit_fast(&mut self) -> bool {
        self.ring.commit_fast()
    }

    fn commit(&mut self) {
        self.ring.commit();
    }
}

/// The `sg_list` of a send, and whether its data goes inline.
#[inline(always)]
unsafe fn gather_list(wr: *const ibv_send_wr) -> (SgList, bool) {
    // SAFETY: the request is whole.
    unsafe {
        let list = SgList { start: (*wr).sg_list, count: (*wr).num_sge as usize };
        (list, (*wr).send_flags & IBV_SEND_INLINE != 0)
    }
}
