//! Posting chains of work requests. Those before a bad one still go out.

use std::hint::cold_path;

use bnxt_re::abi::hardware::wqe_type::*;
use bnxt_re::queue::lock::{Flag, Lock, User};
use bnxt_re::queue::recv::PostRecv;
use bnxt_re::wqe::header::{Header, SendWr};
use bnxt_re::wqe::payload::{Fault, Inline, SgList};
use bnxt_re::{Remote, Result};
use libc::c_int;

use crate::c::*;
use crate::objects::{Ah, Qp, Sending, Srq, verbs_qp};
use crate::report::refuse;

pub const UNFIT_FOR_UD: Fault = Fault::Invalid("a UD QP only sends, with or without an immediate");
pub const UNSUPPORTED: Fault =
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
        if !self.ring.has_room() {
            return false;
        }
        // SAFETY: the request is whole, and there is room for it.
        unsafe {
            let Ok(decoded) = self.decode(wr) else { return false };
            let begun = self.ring.begin(decoded);
            match gather_list(wr) {
                (list, false) => self.ring.finish(begun, list, ()).is_ok(),
                (list, true) => self.ring.finish(begun, Inline(list), ()).is_ok(),
            }
        }
    }

    unsafe fn stage(&mut self, wr: *const ibv_send_wr) -> Result<()> {
        // SAFETY: the request is whole.
        unsafe {
            let decoded = self.decode(wr).map_err(|fault| fault.into_error("post_send", 0))?;
            match gather_list(wr) {
                (list, false) => Ok(self.ring.stage(decoded, list, ())?),
                (list, true) => Ok(self.ring.stage(decoded, Inline(list), ())?),
            }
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
            let wqe_type = self.opcodes.translate((*wr).opcode);
            let immediate =
                || if wqe_type & WITH_IMMEDIATE != 0 { u32::from_be((*wr).imm_data) } else { 0 };
            // Tests of bits, since a `match` would become an indirect jump.
            let header = if wqe_type & RDMA != 0 {
                Header::of_rdma(wqe_type, remote(wr::RDMA_RKEY), immediate())
            } else if wqe_type & !WITH_IMMEDIATE == SEND {
                let mut send = Header::of_send(wqe_type, immediate());
                if self.is_ud {
                    let ah_id = ah_id(union.byte_add(wr::AH).cast::<*mut ibv_ah>().read())?;
                    send = send.addressed(ah_id, short(wr::REMOTE_QPN), short(wr::REMOTE_QKEY));
                }
                send
            } else if wqe_type & ATOMIC != 0 {
                let (word, operand) = (remote(wr::ATOMIC_RKEY), long(wr::COMPARE_ADD));
                match wqe_type == FETCH_ADD {
                    true => Header::fetch_add(word, operand),
                    false => Header::compare_swap(word, operand, long(wr::SWAP)),
                }
            } else if wqe_type == SEND_INVALIDATE {
                Header::send_with_invalidate((*wr).imm_data)
            } else {
                cold_path();
                return Err(match (*wr).opcode {
                    _ if self.is_ud => UNFIT_FOR_UD,
                    IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_TSO => UNSUPPORTED,
                    _ => Fault::Invalid("the opcode is not one of this adapter's"),
                });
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

/// The `sg_list` of a send, and whether its data goes inline.
#[inline(always)]
unsafe fn gather_list(wr: *const ibv_send_wr) -> (SgList, bool) {
    // SAFETY: the request is whole.
    unsafe {
        let list = SgList { start: (*wr).sg_list, count: (*wr).num_sge as usize };
        (list, (*wr).send_flags & IBV_SEND_INLINE != 0)
    }
}
