//! Posting chains of work requests. Those before a bad one still go out.

use std::hint::cold_path;

use bnxt_re::abi::hardware::wqe_flag;
use bnxt_re::queue::send::SendRing;
use bnxt_re::wqe::operation::Operation;
use bnxt_re::wqe::payload::{Inline, check_sge_count};
use bnxt_re::{Error, Remote, Result, Sge};
use libc::c_int;

use crate::c::*;
use crate::objects::{Ah, Qp, Sending, Srq, verbs_qp};
use crate::report::refuse;

const VERB: &str = "post_send";

/// The WQE flags for verbs' send flags.
#[inline(always)]
pub fn wqe_flags(send_flags: u32) -> u8 {
    const fn translate(flags: u32) -> u8 {
        let fence = if flags & IBV_SEND_FENCE != 0 {
            wqe_flag::FENCE
        } else {
            0
        };
        let signal = if flags & IBV_SEND_SIGNALED != 0 {
            wqe_flag::SIGNAL
        } else {
            0
        };
        fence
            | signal
            | if flags & IBV_SEND_SOLICITED != 0 {
                wqe_flag::SOLICITED
            } else {
                0
            }
    }
    const TABLE: [u8; 8] = {
        let (mut table, mut flags) = ([0; 8], 0);
        while flags < table.len() {
            table[flags] = translate(flags as u32);
            flags += 1;
        }
        table
    };
    TABLE[send_flags as usize % TABLE.len()]
}

/// A list from C, where an empty one may be null. No entry is read until the count is checked.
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

impl ibv_send_wr {
    /// The member of the union `wr` at this offset.
    #[inline(always)]
    unsafe fn member<T>(wr: *const Self, offset: usize) -> T {
        // SAFETY: the caller knows from the opcode that the member is set.
        unsafe { (&raw const (*wr).wr).byte_add(offset).cast::<T>().read() }
    }

    #[inline(always)]
    unsafe fn remote(wr: *const Self, rkey_offset: usize) -> Remote {
        // SAFETY: as for `member`.
        unsafe {
            Remote {
                address: Self::member(wr, wr::REMOTE_ADDR),
                rkey: Self::member(wr, rkey_offset),
            }
        }
    }

    #[inline(always)]
    unsafe fn operation(wr: *const Self, opcode: u32, is_ud: bool) -> Result<Operation> {
        // SAFETY: the opcode and the QP's type say which members are set.
        unsafe {
            let word = |offset| Self::member::<u64>(wr, offset);
            let immediate = || u32::from_be((*wr).imm_data);
            let (rdma, atomic) = (
                || Self::remote(wr, wr::RDMA_RKEY),
                || Self::remote(wr, wr::ATOMIC_RKEY),
            );
            let operation = match opcode {
                IBV_WR_SEND => Operation::send(),
                IBV_WR_SEND_WITH_IMM => Operation::send_with_immediate(immediate()),
                _ if is_ud => {
                    return Err(Error::invalid(
                        VERB,
                        "a UD QP only sends, with or without an immediate",
                    ));
                }
                IBV_WR_SEND_WITH_INV => Operation::send_with_invalidate((*wr).imm_data),
                IBV_WR_RDMA_WRITE => Operation::write(rdma()),
                IBV_WR_RDMA_WRITE_WITH_IMM => Operation::write_with_immediate(rdma(), immediate()),
                IBV_WR_RDMA_READ => Operation::read(rdma()),
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    Operation::compare_swap(atomic(), word(wr::COMPARE_ADD), word(wr::SWAP))
                }
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    Operation::fetch_add(atomic(), word(wr::COMPARE_ADD))
                }
                IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_TSO => return Err(lacking()),
                _ => {
                    return Err(Error::invalid(
                        VERB,
                        "the opcode is not one of this adapter's",
                    ));
                }
            };
            if !is_ud {
                return Ok(operation);
            }
            let (number, qkey) = (
                Self::member(wr, wr::REMOTE_QPN),
                Self::member(wr, wr::REMOTE_QKEY),
            );
            addressed(operation, Self::member(wr, wr::AH), number, qkey)
        }
    }
}

pub fn lacking() -> Error {
    Error::unsupported(
        VERB,
        "the adapter has no memory windows, segmentation offload or XRC",
    )
}

#[inline(always)]
unsafe fn stage_list(
    ring: &mut SendRing<()>,
    wr: *const ibv_send_wr,
    operation: Operation,
    sges: &[Sge],
) -> Result<()> {
    // SAFETY: the program answers for the memory in its request.
    unsafe {
        let (id, flags) = ((*wr).wr_id, (*wr).send_flags);
        Ok(match flags & IBV_SEND_INLINE {
            0 => ring.stage(id, operation, wqe_flags(flags), sges, ()),
            _ => ring.stage(id, operation, wqe_flags(flags), &Inline(sges), ()),
        }?)
    }
}

/// Any request.
#[inline(never)]
unsafe fn stage_any(sending: &mut Sending, wr: *const ibv_send_wr) -> c_int {
    // SAFETY: the request is whole.
    let staged = unsafe {
        ibv_send_wr::operation(wr, (*wr).opcode, sending.is_ud).and_then(|operation| {
            let count = (*wr).num_sge as usize;
            check_sge_count(VERB, count, sending.ring.limits().sges)?;
            stage_list(&mut sending.ring, wr, operation, list((*wr).sg_list, count))
        })
    };
    staged.map_or_else(refuse, |()| 0)
}

/// The same code, compiled again for the commonest shapes: a write or a send of one SGE.
#[inline(always)]
unsafe fn stage(sending: &mut Sending, wr: *const ibv_send_wr) -> c_int {
    // SAFETY: the request is whole.
    unsafe {
        macro_rules! with_one_sge {
            ($opcode:expr) => {
                ibv_send_wr::operation(wr, $opcode, false)
                    .and_then(
                        #[inline(always)]
                        |operation| stage_list(&mut sending.ring, wr, operation, &[*(*wr).sg_list]),
                    )
                    .map_or_else(refuse, |()| 0)
            };
        }
        match ((*wr).num_sge, (*wr).opcode, sending.is_ud) {
            (1, IBV_WR_RDMA_WRITE, false) => with_one_sge!(IBV_WR_RDMA_WRITE),
            (1, IBV_WR_SEND, false) => with_one_sge!(IBV_WR_SEND),
            _ => stage_any(sending, wr),
        }
    }
}

/// Stages a chain until a request is refused. Returns whether any was staged, and the errno.
#[inline(always)]
unsafe fn stage_chain<W>(
    first: *mut W,
    bad: *mut *mut W,
    mut stage: impl FnMut(*mut W) -> (c_int, *mut W),
) -> (bool, c_int) {
    let mut wr = first;
    while !wr.is_null() {
        let (errno, next) = stage(wr);
        if errno != 0 {
            cold_path();
            if !bad.is_null() {
                // SAFETY: the program gave us the place.
                unsafe { bad.write(wr) };
            }
            return (wr != first, errno);
        }
        wr = next;
    }
    (!first.is_null(), 0)
}

pub unsafe extern "C" fn post_send(
    qp: *mut verbs_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is live, and the chain is whole.
    unsafe {
        let sending = &mut *Qp::state(qp).sending.lock();
        let mut all_flags = 0;
        let (any, errno) = stage_chain(
            first,
            bad,
            #[inline(always)]
            |wr| {
                all_flags |= (*wr).send_flags;
                (stage(sending, wr), (*wr).next)
            },
        );
        if any {
            sending.ring.commit(all_flags & IBV_SEND_INLINE != 0);
        }
        errno
    }
}

/// The same for a QP's receive queue and an SRQ, which have the same methods.
macro_rules! post_receives {
    ($ring:expr, $first:ident, $bad:ident) => {{
        let ring = &mut *$ring;
        let (any, errno) = stage_chain(
            $first,
            $bad,
            #[inline(always)]
            |wr| {
                let staged = match (*wr).num_sge {
                    1 => ring.stage((*wr).wr_id, &[*(*wr).sg_list], ()),
                    count => ring.stage((*wr).wr_id, list((*wr).sg_list, count as usize), ()),
                };
                (
                    staged.map_or_else(|refused| refuse(refused.error), |()| 0),
                    (*wr).next,
                )
            },
        );
        if any {
            ring.commit();
        }
        errno
    }};
}

pub unsafe extern "C" fn post_recv(
    qp: *mut verbs_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is live, the chain is whole, and the program answers for the memory in it.
    unsafe { post_receives!(Qp::state(qp).receiving.lock(), first, bad) }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as for `post_recv`.
    unsafe { post_receives!(Srq::state(srq).srq.ring.lock(), first, bad) }
}
