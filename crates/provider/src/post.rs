//! Posting chains of work requests. Those before a bad one still go out.

use std::hint::cold_path;

use bnxt_re::queue::lock::SpinGuard;
use bnxt_re::queue::recv::RecvRing;
use bnxt_re::queue::send::Head;
use bnxt_re::queue::shared_recv::SharedRecvRing;
use bnxt_re::wqe::operation::Operation;
use bnxt_re::wqe::payload::{Inline, check_sge_count};
use bnxt_re::{Error, Remote, Result, Sge};
use libc::c_int;

use crate::c::*;
use crate::objects::{Ah, Qp, Sending, Srq, verbs_qp};
use crate::report::refuse;

const VERB: &str = "post_send";

/// A scatter list from C, if it is no longer than `limit`.
#[inline(always)]
pub unsafe fn sge_list<'a>(
    verb: &'static str,
    start: *const Sge,
    count: usize,
    limit: u32,
) -> Result<&'a [Sge]> {
    check_sge_count(count, limit).map_err(|fault| fault.in_verb(verb))?;
    // SAFETY: the caller has that many.
    Ok(unsafe { list(start, count) })
}

/// A list from C, where an empty one may be null.
#[inline(always)]
pub unsafe fn list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        &[]
    } else {
        // SAFETY: the caller has that many.
        unsafe { std::slice::from_raw_parts(start, count) }
    }
}

/// Makes a datagram of a send.
#[inline(always)]
pub unsafe fn addressed(
    send: Operation,
    ah: *mut ibv_ah,
    qp_number: u32,
    qkey: u32,
) -> Result<Operation> {
    if ah.is_null() {
        cold_path();
        return Err(Error::invalid(VERB, "a datagram needs an address handle"));
    }
    // SAFETY: the handle is live.
    Ok(send.addressed(unsafe { Ah::state(ah) }.id, qp_number, qkey))
}

/// The member of the union `wr` at this offset.
#[inline(always)]
unsafe fn member<T>(wr: *const ibv_send_wr, offset: usize) -> T {
    // SAFETY: the caller knows from the opcode that the member is set.
    unsafe { (&raw const (*wr).wr).byte_add(offset).cast::<T>().read() }
}

#[inline(always)]
unsafe fn remote(wr: *const ibv_send_wr, rkey_offset: usize) -> Remote {
    // SAFETY: as for `member`.
    unsafe { Remote { address: member(wr, wr::REMOTE_ADDR), rkey: member(wr, rkey_offset) } }
}

#[inline(always)]
unsafe fn operation_of(wr: *const ibv_send_wr, is_ud: bool) -> Result<Operation> {
    // SAFETY: the opcode and the QP's type say which members are set.
    unsafe {
        let word = |offset| member::<u64>(wr, offset);
        let immediate = || u32::from_be((*wr).imm_data);
        let (rdma, atomic) = (|| remote(wr, wr::RDMA_RKEY), || remote(wr, wr::ATOMIC_RKEY));
        let operation = match (*wr).opcode {
            IBV_WR_SEND => Operation::send(),
            IBV_WR_SEND_WITH_IMM => Operation::send_with_immediate(immediate()),
            _ if is_ud => return Err(unfit_for_ud()),
            IBV_WR_SEND_WITH_INV => Operation::send_with_invalidate((*wr).imm_data),
            IBV_WR_RDMA_WRITE => Operation::write(rdma()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Operation::write_with_immediate(rdma(), immediate()),
            IBV_WR_RDMA_READ => Operation::read(rdma()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                Operation::compare_swap(atomic(), word(wr::COMPARE_ADD), word(wr::SWAP))
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::fetch_add(atomic(), word(wr::COMPARE_ADD)),
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_TSO => return Err(lacking()),
            _ => {
                return Err(Error::invalid(VERB, "the opcode is not one of this adapter's"));
            }
        };
        if !is_ud {
            return Ok(operation);
        }
        let (number, qkey) = (member(wr, wr::REMOTE_QPN), member(wr, wr::REMOTE_QKEY));
        addressed(operation, member(wr, wr::AH), number, qkey)
    }
}

pub fn unfit_for_ud() -> Error {
    Error::invalid(VERB, "a UD QP only sends, with or without an immediate")
}

pub fn lacking() -> Error {
    Error::unsupported(VERB, "the adapter has no memory windows, segmentation offload or XRC")
}

/// A ring that takes chains of one kind of request.
///
/// Each method needs a whole request, whose memory the program answers for.
trait Poster {
    type Request;

    unsafe fn next(request: *mut Self::Request) -> *mut Self::Request;

    /// Stages one of the commonest shapes, with no call. Returns whether it did.
    unsafe fn stage_routinely(&mut self, request: *const Self::Request) -> bool;

    unsafe fn stage(&mut self, request: *const Self::Request) -> Result<()>;

    /// Commits with no call, if it can. Returns whether it did.
    fn commit_routinely(&mut self) -> bool;

    fn commit(&mut self);
}

impl Poster for Sending {
    type Request = ibv_send_wr;

    #[inline(always)]
    unsafe fn next(wr: *mut ibv_send_wr) -> *mut ibv_send_wr {
        // SAFETY: the request is whole.
        unsafe { (*wr).next }
    }

    #[inline(always)]
    unsafe fn stage_routinely(&mut self, wr: *const ibv_send_wr) -> bool {
        // SAFETY: the request is whole.
        unsafe {
            match ((*wr).num_sge, self.is_ud, (*wr).opcode) {
                (1, false, IBV_WR_RDMA_WRITE) => {
                    self.stage_one_sge(wr, Operation::write(remote(wr, wr::RDMA_RKEY)))
                }
                (1, false, IBV_WR_SEND) => self.stage_one_sge(wr, Operation::send()),
                _ => false,
            }
        }
    }

    #[inline(always)]
    unsafe fn stage(&mut self, wr: *const ibv_send_wr) -> Result<()> {
        // SAFETY: the request is whole.
        unsafe {
            let head = self.head(wr, operation_of(wr, self.is_ud)?);
            let sges =
                sge_list(VERB, (*wr).sg_list, (*wr).num_sge as usize, self.ring.limits().sges)?;
            Ok(match (*wr).send_flags & IBV_SEND_INLINE {
                0 => self.ring.stage_list(head, sges, ()),
                _ => self.ring.stage(head, &Inline(sges), ()),
            }?)
        }
    }

    #[inline(always)]
    fn commit_routinely(&mut self) -> bool {
        self.ring.commit_routinely()
    }

    #[inline(always)]
    fn commit(&mut self) {
        self.ring.commit();
    }
}

impl Sending {
    #[inline(always)]
    unsafe fn head(&self, wr: *const ibv_send_wr, operation: Operation) -> Head {
        // SAFETY: these fields are always set.
        unsafe {
            Head { id: (*wr).wr_id, operation, flags: self.flags.translate((*wr).send_flags) }
        }
    }

    #[inline(always)]
    unsafe fn stage_one_sge(&mut self, wr: *const ibv_send_wr, operation: Operation) -> bool {
        // SAFETY: the request is whole, and has one SGE.
        unsafe {
            let (head, sges) = (self.head(wr, operation), [*(*wr).sg_list]);
            match (*wr).send_flags & IBV_SEND_INLINE {
                0 => self.ring.stage_routinely(head, sges.as_slice(), ()).is_ok(),
                _ => self.ring.stage_routinely(head, &Inline(&sges), ()).is_ok(),
            }
        }
    }
}

/// A QP's receive queue and an SRQ have the same methods.
macro_rules! receive_posters {
    ($($ring:ident: $verb:literal),*) => {$(
        impl Poster for $ring<()> {
            type Request = ibv_recv_wr;

            #[inline(always)]
            unsafe fn next(wr: *mut ibv_recv_wr) -> *mut ibv_recv_wr {
                // SAFETY: the request is whole.
                unsafe { (*wr).next }
            }

            #[inline(always)]
            unsafe fn stage_routinely(&mut self, wr: *const ibv_recv_wr) -> bool {
                // SAFETY: the request is whole.
                unsafe {
                    (*wr).num_sge == 1
                        && $ring::stage_routinely(self, (*wr).wr_id, &[*(*wr).sg_list], ()).is_ok()
                }
            }

            unsafe fn stage(&mut self, wr: *const ibv_recv_wr) -> Result<()> {
                // SAFETY: the request is whole.
                unsafe {
                    let (start, count) = ((*wr).sg_list, (*wr).num_sge as usize);
                    let sges = sge_list($verb, start, count, self.max_sges())?;
                    Ok($ring::stage(self, (*wr).wr_id, sges, ())?)
                }
            }

            #[inline(always)]
            fn commit_routinely(&mut self) -> bool {
                $ring::commit_routinely(self)
            }

            #[inline(always)]
            fn commit(&mut self) {
                $ring::commit(self);
            }
        }
    )*};
}

receive_posters!(RecvRing: "post_recv", SharedRecvRing: "post_srq_recv");

/// Posts a lone request of a common shape. All else is left to a call at the very end, which
/// spares this from keeping anything on the stack.
#[inline(always)]
unsafe fn post<P: Poster>(
    mut ring: SpinGuard<'_, P>,
    first: *mut P::Request,
    bad: *mut *mut P::Request,
) -> c_int {
    // SAFETY: the chain is whole.
    unsafe {
        if first.is_null() || !P::next(first).is_null() {
            post_chain(ring, first, bad)
        } else if !ring.stage_routinely(first) {
            post_rest(ring, first, bad, first)
        } else {
            commit(ring)
        }
    }
}

/// The same for a chain.
#[inline(never)]
unsafe extern "C" fn post_chain<P: Poster>(
    mut ring: SpinGuard<'_, P>,
    first: *mut P::Request,
    bad: *mut *mut P::Request,
) -> c_int {
    // SAFETY: the chain is whole.
    unsafe {
        match stage_chain(&mut *ring, first) {
            rest if rest.is_null() && rest != first => commit(ring),
            rest => post_rest(ring, first, bad, rest),
        }
    }
}

/// Returns the first request that it has left. As an argument, the ring can stay in registers.
#[inline(never)]
unsafe fn stage_chain<P: Poster>(ring: &mut P, mut request: *mut P::Request) -> *mut P::Request {
    // SAFETY: the chain is whole.
    unsafe {
        while !request.is_null() && ring.stage_routinely(request) {
            request = P::next(request);
        }
    }
    request
}

#[inline(always)]
fn commit<P: Poster>(mut ring: SpinGuard<'_, P>) -> c_int {
    if ring.commit_routinely() { 0 } else { commit_carefully(ring) }
}

#[inline(never)]
extern "C" fn commit_carefully<P: Poster>(mut ring: SpinGuard<'_, P>) -> c_int {
    ring.commit();
    // A result that the caller knew would turn its jump here into a call.
    std::hint::black_box(0)
}

/// Goes on with a chain from `request`.
#[inline(never)]
unsafe extern "C" fn post_rest<P: Poster>(
    mut ring: SpinGuard<'_, P>,
    first: *mut P::Request,
    bad: *mut *mut P::Request,
    mut request: *mut P::Request,
) -> c_int {
    let mut errno = 0;
    // SAFETY: the chain is whole, and the program gave us `bad` to write to.
    unsafe {
        while !request.is_null() {
            if let Err(error) = ring.stage(request) {
                errno = refuse(error);
                bad.as_mut().into_iter().for_each(|bad| *bad = request);
                break;
            }
            request = P::next(request);
        }
    }
    if request != first {
        ring.commit();
    }
    errno
}

/// A verb that posts to the queue behind `$lock`. It waits for the lock out of line.
macro_rules! verb {
    ($name:ident($queue:ident: $type:ty, $request:ty) => $lock:expr) => {
        pub unsafe extern "C" fn $name(
            $queue: *mut $type,
            first: *mut $request,
            bad: *mut *mut $request,
        ) -> c_int {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn wait_and_post(
                $queue: *mut $type,
                first: *mut $request,
                bad: *mut *mut $request,
            ) -> c_int {
                // SAFETY: as below.
                unsafe { post_chain($lock.lock(), first, bad) }
            }
            // SAFETY: the queue is live, and the chain is whole.
            unsafe {
                match $lock.try_lock() {
                    Some(ring) => post(ring, first, bad),
                    None => wait_and_post($queue, first, bad),
                }
            }
        }
    };
}

verb!(post_send(qp: verbs_qp, ibv_send_wr) => Qp::state(qp).sending);
verb!(post_recv(qp: verbs_qp, ibv_recv_wr) => Qp::state(qp).receiving);
verb!(post_srq_recv(srq: ibv_srq, ibv_recv_wr) => Srq::state(srq).srq.ring);
