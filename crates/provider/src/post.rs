//! Posting chains of work requests. Those before a bad one still go out.

use std::hint::cold_path;

use bnxt_re::abi::hardware::Slot;
use bnxt_re::queue::lock::{Flag, Lock, User};
use bnxt_re::queue::recv::PostRecv;
use bnxt_re::wqe::header::{Header, SendWr};
use bnxt_re::wqe::payload::{Fault, Inline, Payload, PayloadLimits, SgList, Written};
use bnxt_re::{Remote, Result};
use libc::c_int;

use crate::c::*;
use crate::objects::{Ah, Qp, Sending, Srq, verbs_qp};
use crate::report::refuse;

pub const UNFIT_FOR_UD: Fault = Fault::Invalid("a UD QP only sends, with or without an immediate");
pub const LACKING: Fault =
    Fault::Unsupported("the adapter has no memory windows, segmentation offload or XRC");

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

/// The fast path. It calls nothing, and jumps to the slow path at the first thing that it cannot do.
#[inline(always)]
unsafe fn post<Wr: Chained, Q: Queue<Wr>>(
    lock: &Lock<Q>,
    first: *mut Wr,
    bad_wr: *mut *mut Wr,
) -> c_int {
    // SAFETY: the chain is whole.
    unsafe {
        let (mut wr, mut flag) = (first, None);
        if !wr.is_null()
            && let Some(mut queue) = lock.lock_fast(User::this_thread())
        {
            while queue.stage_fast(wr) {
                wr = Wr::next(wr);
                if wr.is_null() {
                    if queue.commit_fast() {
                        return 0;
                    }
                    break;
                }
            }
            flag = Some(queue.into_flag());
        }
        post_slow(lock, first, bad_wr, wr, flag)
    }
}

/// Goes on with a chain from `wr`. With a `flag`, the lock is held already.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_slow<Wr: Chained, Q: Queue<Wr>>(
    lock: &Lock<Q>,
    first: *mut Wr,
    bad_wr: *mut *mut Wr,
    mut wr: *mut Wr,
    flag: Option<Flag<'_>>,
) -> c_int {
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
            wr = Wr::next(wr);
        }
        if wr != first {
            queue.commit();
        }
    }
    errno
}

/// `ibv_send_wr` or `ibv_recv_wr`. They are reached by pointer, as a program need not set every field.
trait Chained {
    unsafe fn next(wr: *mut Self) -> *mut Self;
}

impl Chained for ibv_send_wr {
    unsafe fn next(wr: *mut Self) -> *mut Self {
        // SAFETY: the request is whole.
        unsafe { (*wr).next }
    }
}

impl Chained for ibv_recv_wr {
    unsafe fn next(wr: *mut Self) -> *mut Self {
        // SAFETY: the request is whole.
        unsafe { (*wr).next }
    }
}

/// A queue that takes one kind of request. Each must be whole, and the program answers for its memory.
trait Queue<Wr> {
    unsafe fn stage_fast(&mut self, wr: *const Wr) -> bool;

    unsafe fn stage(&mut self, wr: *const Wr) -> Result<()>;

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
        // SAFETY: the request is whole.
        unsafe {
            self.decode(wr).is_ok_and(|it| self.ring.stage_fast(it, SendPayload(wr), ()).is_ok())
        }
    }

    unsafe fn stage(&mut self, wr: *const ibv_send_wr) -> Result<()> {
        // SAFETY: the request is whole.
        unsafe {
            let decoded = self.decode(wr).map_err(|fault| fault.into_error("post_send", 0))?;
            Ok(self.ring.stage(decoded, SendPayload(wr), ())?)
        }
    }

    #[inline(always)]
    fn commit_fast(&mut self) -> bool {
        self.ring.commit_fast()
    }

    fn commit(&mut self) {
        self.ring.commit();
    }
}

impl Sending {
    /// All of a request but its payload.
    #[inline(always)]
    unsafe fn decode(&self, wr: *const ibv_send_wr) -> Result<SendWr, Fault> {
        // SAFETY: the opcode and the QP's type say which members of the union are set.
        unsafe {
            let union = &raw const (*wr).wr;
            let long = |offset| union.byte_add(offset).cast::<u64>().read();
            let short = |offset| union.byte_add(offset).cast::<u32>().read();
            let remote = |rkey| Remote { address: long(wr::REMOTE_ADDR), rkey: short(rkey) };
            let (rdma, atomic) = (|| remote(wr::RDMA_RKEY), || remote(wr::ATOMIC_RKEY));
            let immediate = || u32::from_be((*wr).imm_data);
            let header = if self.is_ud {
                let send = match (*wr).opcode {
                    IBV_WR_SEND => Header::send(),
                    IBV_WR_SEND_WITH_IMM => Header::send_with_immediate(immediate()),
                    _ => return Err(UNFIT_FOR_UD),
                };
                let ah_id = ah_id(union.byte_add(wr::AH).cast::<*mut ibv_ah>().read())?;
                send.addressed(ah_id, short(wr::REMOTE_QPN), short(wr::REMOTE_QKEY))
            } else {
                match (*wr).opcode {
                    IBV_WR_SEND => Header::send(),
                    IBV_WR_SEND_WITH_IMM => Header::send_with_immediate(immediate()),
                    IBV_WR_SEND_WITH_INV => Header::send_with_invalidate((*wr).imm_data),
                    IBV_WR_RDMA_WRITE => Header::write(rdma()),
                    IBV_WR_RDMA_WRITE_WITH_IMM => Header::write_with_immediate(rdma(), immediate()),
                    IBV_WR_RDMA_READ => Header::read(rdma()),
                    IBV_WR_ATOMIC_CMP_AND_SWP => {
                        Header::compare_swap(atomic(), long(wr::COMPARE_ADD), long(wr::SWAP))
                    }
                    IBV_WR_ATOMIC_FETCH_AND_ADD => {
                        Header::fetch_add(atomic(), long(wr::COMPARE_ADD))
                    }
                    IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_TSO => return Err(LACKING),
                    _ => return Err(Fault::Invalid("the opcode is not one of this adapter's")),
                }
            };
            let flags = self.flags.translate((*wr).send_flags);
            Ok(SendWr { wr_id: (*wr).wr_id, header: header.with(flags) })
        }
    }
}

/// The id by which WQEs name an address handle, which must be live or null.
#[inline(always)]
pub unsafe fn ah_id(ah: *mut ibv_ah) -> Result<u32, Fault> {
    if ah.is_null() {
        cold_path();
        return Err(Fault::Invalid("a datagram needs an address handle"));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { Ah::state(ah) }.id)
}

/// The `sg_list` of a send, which its flags may make inline.
#[derive(Clone, Copy)]
struct SendPayload(*const ibv_send_wr);

// SAFETY: it is one of two other payloads.
unsafe impl Payload for SendPayload {
    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        // SAFETY: the request is whole.
        unsafe {
            let (start, count) = ((*self.0).sg_list, (*self.0).num_sge as usize);
            if (*self.0).send_flags & IBV_SEND_INLINE == 0 {
                return SgList { start, count }.write(to, limits);
            }
            limits.check_sges(count)?;
            Inline(list(start, count)).write(to, limits)
        }
    }
}

/// A list from C, where an empty one may be null.
#[inline(always)]
pub unsafe fn list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller has that many.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}
