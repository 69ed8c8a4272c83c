//! The `ibv_wr_*` interface. A batch goes out whole or not at all.
//!
//! `wr_start` takes the send queue's lock, and `wr_complete` or `wr_abort` gives it back. A request
//! is staged when it gets its payload. A datagram's address and payload come in either order.

use bnxt_re::abi::hardware::wqe_type;
use bnxt_re::abi::qp_state::QpType;
use bnxt_re::queue::lock::{Guard, User};
use bnxt_re::wqe::header::{Header, SendWr};
use bnxt_re::wqe::payload::{Fault, Inline, Payload, Piece, SgList, c_list};
use bnxt_re::{Error, Remote, Sge};
use libc::c_int;

use crate::c::*;
use crate::decode::{UNFIT_FOR_UD, UNSUPPORTED, ah_id};
use crate::objects::{Lacks, Qp, Sending};
use crate::report::refuse;

pub fn supported_operations(qp_type: QpType, atomics: bool) -> u32 {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let rdma =
        IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
    let atomic = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    match qp_type {
        QpType::Rc => {
            sends | IBV_QP_EX_WITH_SEND_WITH_INV | rdma | if atomics { atomic } else { 0 }
        }
        QpType::Ud => sends,
        QpType::RawPacket => 0,
    }
}

pub fn install(qp: &mut ibv_qp_ex) {
    macro_rules! set {
        ($($name:ident)*) => { $(qp.$name = function!($name);)* };
    }
    set! {
        wr_start wr_complete wr_abort wr_send wr_send_imm wr_send_inv wr_rdma_write wr_rdma_write_imm
        wr_rdma_read wr_atomic_cmp_swp wr_atomic_fetch_add wr_set_ud_addr wr_set_sge wr_set_sge_list
        wr_set_inline_data wr_set_inline_data_list
    }
    for entry in
        [&mut qp.wr_bind_mw, &mut qp.wr_local_inv, &mut qp.wr_send_tso, &mut qp.wr_set_xrc_srqn]
    {
        *entry = function!(wr_unsupported);
    }
}

impl Sending {
    /// Keeps the batch's first error for `wr_complete`, and gives up the request being built.
    #[cold]
    #[inline(never)]
    fn fail(&mut self, error: impl Into<Error>) {
        self.batch.lacks = Lacks::empty();
        if self.batch.error == 0 {
            self.batch.error = refuse(error.into());
        }
    }

    #[cold]
    #[inline(never)]
    fn fail_for(&mut self, fault: &Fault) {
        self.fail(fault.into_error("post_send", 0));
    }

    /// Begins a request with the QP's `wr_id` and flags, if the one before it is finished.
    #[inline(always)]
    fn begin_fast(&mut self, qp: &ibv_qp_ex, header: Header) -> bool {
        let Self { tables, batch, .. } = self;
        let is_fit = !tables.is_ud || header.wqe_type() <= wqe_type::SEND_IMMEDIATE;
        let is_taken = batch.lacks.is_empty() && is_fit;
        if is_taken {
            let header = header.with(tables.flags.translate(qp.wr_flags));
            batch.wr = SendWr { wr_id: qp.wr_id, header };
            batch.lacks = if tables.is_ud { Lacks::all() } else { Lacks::PAYLOAD };
        }
        is_taken
    }

    fn begin_slow(&mut self, qp: &ibv_qp_ex, header: Header) {
        self.end_request();
        if !self.begin_fast(qp, header) {
            self.fail_for(&UNFIT_FOR_UD);
        }
    }

    /// Ends a request that still lacks something. With no payload, it is an empty message.
    fn end_request(&mut self) {
        if self.batch.lacks.contains(Lacks::ADDRESS) {
            self.fail_for(&Fault::Invalid("a datagram needs ibv_wr_set_ud_addr"));
        } else if self.batch.lacks.contains(Lacks::PAYLOAD) {
            // SAFETY: an empty list names no memory.
            unsafe { self.set_payload_slow::<&[Sge]>(&[]) };
        }
    }

    /// Finishes the request being built, if the ring's fast path takes it.
    #[inline(always)]
    unsafe fn set_payload_fast(&mut self, payload: impl Payload) -> bool {
        let Self { ring, batch, .. } = self;
        // SAFETY: the program answers for the memory.
        let is_taken = batch.lacks.contains(Lacks::PAYLOAD)
            && unsafe { ring.stage_fast(|| Ok(batch.wr), payload, ()) }.is_ok();
        if is_taken {
            batch.lacks.remove(Lacks::PAYLOAD);
        }
        is_taken
    }

    unsafe fn set_payload_slow<P: Payload>(&mut self, payload: P) {
        if !self.batch.lacks.contains(Lacks::PAYLOAD) {
            return self.fail_for(&Fault::Invalid("a payload needs an operation before it"));
        }
        self.batch.lacks.remove(Lacks::PAYLOAD);
        // SAFETY: the program answers for the memory.
        if let Err(refused) = unsafe { self.ring.stage(self.batch.wr, payload, ()) } {
            self.fail(refused);
        }
    }

    /// Leaves no trace of the batch, and returns its error.
    fn roll_back(&mut self) -> c_int {
        self.ring.roll_back(self.ring.committed());
        self.batch.lacks = Lacks::empty();
        std::mem::take(&mut self.batch.error)
    }
}

/// The send queue of a live QP, between `wr_start` and the batch's end.
#[inline(always)]
unsafe fn sending<'a>(qp: *mut ibv_qp_ex) -> &'a mut Sending {
    // SAFETY: `wr_start` has kept the lock.
    unsafe { Qp::state(qp.cast()).sending.assume_locked() }
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and then locked.
    unsafe {
        match Qp::state(qp.cast()).sending.lock_fast(User::this_thread()).map(Guard::into_flag) {
            Some(flag) => sending(qp).batch.lock.keep(flag),
            None => start_slow(qp),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn start_slow(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and then locked.
    unsafe {
        let flag = Qp::state(qp.cast()).sending.lock(User::this_thread()).into_flag();
        sending(qp).batch.lock.keep(flag);
    }
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the QP is live, and in a batch.
    let Sending { ring, batch, .. } = unsafe { sending(qp) };
    let is_whole = batch.lacks.is_empty() && batch.error == 0 && ring.has_staged();
    if is_whole && ring.commit_fast() {
        batch.lock.take();
        return 0;
    }
    // SAFETY: it still is.
    unsafe { complete_slow(qp, is_whole) }
}

/// If the batch `is_whole`, the fast path has begun to commit it, and it no longer counts as staged.
#[cold]
#[inline(never)]
unsafe extern "C" fn complete_slow(qp: *mut ibv_qp_ex, is_whole: bool) -> c_int {
    // SAFETY: the QP is live, and in a batch.
    let sending = unsafe { sending(qp) };
    let _lock = sending.batch.lock.take();
    sending.end_request();
    if sending.batch.error != 0 {
        return sending.roll_back();
    }
    if is_whole || sending.ring.has_staged() {
        sending.ring.commit();
    }
    0
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and in a batch.
    let sending = unsafe { sending(qp) };
    let _lock = sending.batch.lock.take();
    sending.roll_back();
}

// In both macros the slow path has the same arguments, so the fast one jumps to it and saves nothing.
macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) => $header:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn slow(qp: *mut ibv_qp_ex, $($argument: $type),*) {
                // SAFETY: the QP is live, and in a batch.
                unsafe { sending(qp).begin_slow(&*qp, $header) }
            }
            // SAFETY: the QP is live, and in a batch.
            unsafe {
                if !sending(qp).begin_fast(&*qp, $header) {
                    slow(qp, $($argument),*);
                }
            }
        }
    )*};
}

macro_rules! payloads {
    ($($name:ident($($argument:ident: $type:ty),*) => $payload:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn slow(qp: *mut ibv_qp_ex, $($argument: $type),*) {
                // SAFETY: the QP is live and in a batch, and the program answers for the memory.
                unsafe { sending(qp).set_payload_slow($payload) }
            }
            // SAFETY: the QP is live and in a batch, and the program answers for the memory.
            unsafe {
                if !sending(qp).set_payload_fast($payload) {
                    slow(qp, $($argument),*);
                }
            }
        }
    )*};
}

operations! {
    wr_send() => Header::send();
    wr_send_imm(immediate: u32) => Header::send_with_immediate(u32::from_be(immediate));
    wr_send_inv(rkey: u32) => Header::send_with_invalidate(rkey);
    wr_rdma_write(rkey: u32, address: u64) => Header::write(Remote { address, rkey });
    wr_rdma_write_imm(rkey: u32, address: u64, immediate: u32) =>
        Header::write_with_immediate(Remote { address, rkey }, u32::from_be(immediate));
    wr_rdma_read(rkey: u32, address: u64) => Header::read(Remote { address, rkey });
    wr_atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64) =>
        Header::compare_swap(Remote { address, rkey }, compare, swap);
    wr_atomic_fetch_add(rkey: u32, address: u64, addend: u64) =>
        Header::fetch_add(Remote { address, rkey }, addend);
}

payloads! {
    wr_set_sge(lkey: u32, address: u64, length: u32) => Sge { address, length, lkey };
    wr_set_sge_list(count: usize, start: *const Sge) => SgList { start, count };
    wr_set_inline_data(start: *const u8, bytes: usize) => Inline([Piece { start, bytes }]);
    wr_set_inline_data_list(count: usize, pieces: *const Piece) => Inline(c_list(pieces, count));
}

unsafe extern "C" fn wr_set_ud_addr(
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    qp_number: u32,
    qkey: u32,
) {
    // SAFETY: the QP is live and in a batch, and the handle is live or null.
    let (sending, ah_id) = unsafe { (sending(qp), ah_id(ah)) };
    let Sending { ring, batch, .. } = sending;
    match ah_id {
        Err(fault) => sending.fail_for(&fault),
        Ok(_) if !batch.lacks.contains(Lacks::ADDRESS) => {
            sending.fail_for(&Fault::Invalid("an address needs a send on a UD QP before it"));
        }
        Ok(ah_id) => {
            let address = move |header: Header| header.addressed(ah_id, qp_number, qkey);
            batch.lacks.remove(Lacks::ADDRESS);
            match batch.lacks.is_empty() {
                true => ring.amend_last(address),
                false => batch.wr.header = address(batch.wr.header),
            }
        }
    }
}

/// Stands for the calls that no QP of this adapter has. It ignores their other arguments.
unsafe extern "C" fn wr_unsupported(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and in a batch.
    unsafe { sending(qp) }.fail_for(&UNSUPPORTED);
}
