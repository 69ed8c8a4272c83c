//! The `ibv_wr_*` interface. A batch goes out whole or not at all.
//!
//! `wr_start` takes the send queue's lock, and `wr_complete` or `wr_abort` gives it back. A request
//! is written to the ring as soon as it has its payload and, for a datagram, its address.

use std::mem::ManuallyDrop;

use bnxt_re::abi::qp_state::QpType;
use bnxt_re::queue::send::{Head, Mark};
use bnxt_re::wqe::operation::Operation;
use bnxt_re::wqe::payload::{Captured, Inline, Payload};
use bnxt_re::{Error, Remote, Sge};
use libc::{c_int, c_void};

use crate::c::*;
use crate::objects::{Batch, Lacks, Qp, Sending};
use crate::post::{addressed, lacking, list, sge_list, unfit_for_ud};
use crate::report::refuse;

const VERB: &str = "ibv_wr";
const NO_PAYLOAD: &[Sge] = &[];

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
        *entry = function!(wr_lacking);
    }
}

impl Batch {
    pub fn new(start: Mark) -> Self {
        let head = Head { id: 0, operation: Operation::send(), flags: 0 };
        Self { start, error: 0, lacks: Lacks::Nothing, head, early: Captured::default() }
    }
}

impl Sending {
    #[cold]
    #[inline(never)]
    fn fail(&mut self, error: Error) {
        self.batch.lacks = Lacks::Nothing;
        if self.batch.error == 0 {
            self.batch.error = refuse(error);
        }
    }

    #[inline(always)]
    fn begin(&mut self, id: u64, flags: u32, operation: Operation) {
        let head = Head { id, operation, flags: self.flags.translate(flags) };
        if self.batch.lacks != Lacks::Nothing || self.is_ud && !operation.suits_datagrams() {
            return self.begin_carefully(&head.copy());
        }
        self.open_request(head);
    }

    #[inline(always)]
    fn open_request(&mut self, head: Head) {
        self.batch.head = head;
        self.batch.lacks = if self.is_ud { Lacks::Both } else { Lacks::Payload };
    }

    #[cold]
    #[inline(never)]
    fn begin_carefully(&mut self, head: &Head) {
        if self.batch.lacks != Lacks::Nothing {
            self.finish_without_payload();
        }
        if self.is_ud && !head.operation.suits_datagrams() {
            return self.fail(unfit_for_ud());
        }
        self.open_request(*head);
    }

    /// A request that was given no payload is an empty message.
    #[cold]
    fn finish_without_payload(&mut self) {
        match self.batch.lacks {
            // SAFETY: an empty list names no memory.
            Lacks::Payload => unsafe { self.finish(NO_PAYLOAD) },
            _ => self.fail(Error::invalid(VERB, "a datagram needs ibv_wr_set_ud_addr")),
        }
    }

    #[inline(never)]
    unsafe fn finish<P: Payload + ?Sized>(&mut self, payload: &P) {
        self.batch.lacks = Lacks::Nothing;
        // SAFETY: the program answers for the memory in its request.
        if let Err(refused) = unsafe { self.ring.stage(self.batch.head, payload, ()) } {
            self.fail(refused.error);
        }
    }

    #[inline(always)]
    unsafe fn set_payload<P: Payload + ?Sized>(&mut self, payload: &P) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.batch.lacks {
                Lacks::Payload => {
                    match self.ring.stage_routinely(self.batch.head.copy(), payload, ()) {
                        Ok(()) => self.batch.lacks = Lacks::Nothing,
                        Err(()) => self.finish(payload),
                    }
                }
                _ => self.keep_payload(payload),
            }
        }
    }

    /// Inline data may be reused at once, so a payload that comes before its address is copied.
    #[inline(never)]
    unsafe fn keep_payload<P: Payload + ?Sized>(&mut self, payload: &P) {
        if self.batch.lacks != Lacks::Both {
            return self.fail(Error::invalid(VERB, "a payload needs an operation before it"));
        }
        // SAFETY: passed on to the caller.
        match unsafe { Captured::new(self.ring.limits(), payload) } {
            Ok(early) => (self.batch.early, self.batch.lacks) = (early, Lacks::Address),
            Err(fault) => self.fail(fault.in_verb(VERB)),
        }
    }

    fn set_address(&mut self, datagram: Operation) {
        self.batch.head.operation = datagram;
        match self.batch.lacks {
            Lacks::Both => self.batch.lacks = Lacks::Payload,
            Lacks::Address => {
                let early = self.batch.early;
                // SAFETY: the program answers for the memory in the list that it gave.
                unsafe { self.finish(&early) }
            }
            _ => self.fail(Error::invalid(VERB, "an address needs a send on a UD QP before it")),
        }
    }
}

/// The send queue, which `wr_start` has locked.
#[inline(always)]
unsafe fn with_batch(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut Sending)) {
    // SAFETY: the caller is between `wr_start` and the batch's end.
    step(&mut ManuallyDrop::new(unsafe { Qp::state(qp.cast()).sending.resume() }));
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live.
    let mut sending = ManuallyDrop::new(unsafe { Qp::state(qp.cast()).sending.lock() });
    let Sending { ring, batch, .. } = &mut **sending;
    batch.start = ring.mark();
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: `wr_start` has kept the lock.
    let sending = &mut *unsafe { Qp::state(qp.cast()).sending.resume() };
    if sending.batch.lacks != Lacks::Nothing {
        sending.finish_without_payload();
    }
    if sending.batch.error != 0 {
        return abandon(sending);
    }
    if sending.ring.staged_since(&sending.batch.start) > 0 {
        sending.ring.commit();
    }
    0
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: `wr_start` has kept the lock.
    abandon(&mut *unsafe { Qp::state(qp.cast()).sending.resume() });
}

/// Leaves no trace of the batch, and returns its error.
#[cold]
fn abandon(sending: &mut Sending) -> c_int {
    let start = sending.batch.start;
    sending.ring.roll_back(&start);
    std::mem::replace(&mut sending.batch, Batch::new(start)).error
}

macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) => $operation:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the QP is live, and in a batch.
            unsafe { with_batch(qp, |sending| sending.begin((*qp).wr_id, (*qp).wr_flags, $operation)) }
        }
    )*};
}

operations! {
    wr_send() => Operation::send();
    wr_send_imm(immediate: u32) => Operation::send_with_immediate(u32::from_be(immediate));
    wr_send_inv(rkey: u32) => Operation::send_with_invalidate(rkey);
    wr_rdma_write(rkey: u32, address: u64) => Operation::write(Remote { address, rkey });
    wr_rdma_write_imm(rkey: u32, address: u64, immediate: u32) =>
        Operation::write_with_immediate(Remote { address, rkey }, u32::from_be(immediate));
    wr_rdma_read(rkey: u32, address: u64) => Operation::read(Remote { address, rkey });
    wr_atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64) =>
        Operation::compare_swap(Remote { address, rkey }, compare, swap);
    wr_atomic_fetch_add(rkey: u32, address: u64, addend: u64) =>
        Operation::fetch_add(Remote { address, rkey }, addend);
}

macro_rules! payloads {
    ($($name:ident($($argument:ident: $type:ty),*) => $payload:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the QP is live and in a batch, and the program answers for the memory.
            unsafe { with_batch(qp, #[inline(always)] |sending| sending.set_payload($payload)) }
        }
    )*};
}

payloads! {
    wr_set_sge(lkey: u32, address: u64, length: u32) => [Sge { address, length, lkey }].as_slice();
    wr_set_inline_data(addr: *mut c_void, length: usize) => &Inline(&[ibv_data_buf { addr, length }]);
    wr_set_inline_data_list(count: usize, pieces: *const ibv_data_buf) => &Inline(list(pieces, count));
}

unsafe extern "C" fn wr_set_sge_list(qp: *mut ibv_qp_ex, count: usize, sges: *const Sge) {
    // SAFETY: the QP is live and in a batch, and the program answers for the memory.
    unsafe {
        with_batch(qp, |sending| match sge_list(VERB, sges, count, sending.ring.limits().sges) {
            Ok(sges) => sending.set_payload(sges),
            Err(error) => sending.fail(error),
        });
    }
}

unsafe extern "C" fn wr_set_ud_addr(
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    qp_number: u32,
    qkey: u32,
) {
    // SAFETY: the QP and the handle are live, and the QP is in a batch.
    unsafe {
        with_batch(qp, |sending| {
            match addressed(sending.batch.head.operation, ah, qp_number, qkey) {
                Ok(datagram) => sending.set_address(datagram),
                Err(error) => sending.fail(error),
            }
        });
    }
}

/// Stands for the calls that no QP of this adapter has. It ignores their other arguments.
unsafe extern "C" fn wr_lacking(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and in a batch.
    unsafe { with_batch(qp, |sending| sending.fail(lacking())) }
}
