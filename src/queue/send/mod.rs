//! The poster's end of a send queue: a ring of 16-byte slots, and its shadow.
//!
//! A post stages one request or more, and then commits them. This file is the fast path, which
//! takes every opcode and payload, and calls nothing.
#![expect(unsafe_code, reason = "writes into rings")]

mod slow;

use std::hint::cold_path;
use std::sync::Arc;

use super::control::QpControl;
use super::doorbell::Doorbell;
use super::push::Pusher;
use super::shadow::{Held, Producer, SendRecord};
use super::size::SendSize;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{
    DoorbellType, HEADER_SLOTS, SLOT_BYTES, STATIC_SLOTS, SendWqe, Slot, wqe_flag, wqe_type,
};
use crate::error::{Refused, Result};
use crate::wqe::header::SendWr;
use crate::wqe::payload::{Fault, Payload, PayloadLimits, Written};
use crate::wqe::retransmit::{Entry, Table};

const VERB: &str = "post_send";
const ATOMIC_BYTES: u32 = 8;
/// A UD QP of a P4 chip stalls after twice this many WQEs, unless it is modified in between.
const STALL_PERIOD: u32 = 1 << 22;

/// Where the next WQE goes.
#[derive(Clone, Copy)]
struct Cursor {
    /// As the doorbell counts: in WQEs if they are static, and else in slots.
    index: u32,
    psn: u32,
    /// The doorbell's value, less the index.
    key_and_epoch: u64,
}

/// A place to roll back to.
#[derive(Clone, Copy)]
pub struct Mark {
    cursor: Cursor,
    position: u32,
    was_open: bool,
}

/// What a send ring is made from.
pub struct SendParts<T> {
    pub qp: Arc<dyn QpControl>,
    pub ring: *mut Slot,
    pub size: SendSize,
    pub shadow: Producer<SendRecord, T>,
    pub qp_id: u32,
    pub doorbell: Doorbell,
    pub pusher: Option<Pusher>,
    pub atomics: bool,
    pub stalls: bool,
}

#[repr(C)]
pub struct SendRing<T> {
    cursor: Cursor,
    shadow: Producer<SendRecord, T>,
    ring: *mut Slot,
    /// How many bytes one step of the index is.
    index_bytes: u32,
    /// The most that one WQE moves the index.
    max_stride: u32,
    /// From this index on a WQE may reach the ring's end.
    wraps_from: u32,
    max_message: u32,
    mtu_log2: u32,
    /// All ones if an inline request is staged and there is a pusher, and else 0.
    wants_push: u32,
    limits: PayloadLimits,
    table: Table,
    doorbell: Doorbell,
    pusher: Option<Box<Pusher>>,
    /// The position of the first inline request that is staged.
    first_inline: u32,
    /// The requests before this position are known to have a CQE coming.
    signaled_until: u32,
    /// A run of this many unsignalled requests gets a CQE all the same.
    longest_run: u32,
    atomics: bool,
    /// The QP has been seen ready to send since its last reset.
    is_open: bool,
    /// Where the index wraps.
    entries: u32,
    stall_due: Option<u32>,
    qp: Arc<dyn QpControl>,
}

// SAFETY: the pointers lead into memory that the QP keeps mapped, and only this handle writes it.
unsafe impl<T: Send> Send for SendRing<T> {}
// SAFETY: a shared reference reaches only the positions.
unsafe impl<T: Send> Sync for SendRing<T> {}

impl<T: Held> SendRing<T> {
    /// # Safety
    /// The ring must have `size.bytes` bytes, last as long as the QP, and have no other poster.
    /// The shadow queue must be no deeper than `size.depth`.
    pub unsafe fn new(parts: SendParts<T>) -> Self {
        let SendParts { ring, size, .. } = parts;
        let largest = HEADER_SLOTS + size.sges.max(size.inline_bytes.div_ceil(SLOT_BYTES));
        let (index_slots, max_stride) =
            if size.mode == WqeMode::Variable { (1, largest) } else { (STATIC_SLOTS, 1) };
        Self {
            cursor: Cursor { index: 0, psn: 0, key_and_epoch: DoorbellType::Send.key(parts.qp_id) },
            shadow: parts.shadow,
            ring,
            index_bytes: index_slots * SLOT_BYTES,
            max_stride,
            wraps_from: size.entries - max_stride,
            max_message: 0,
            mtu_log2: 0,
            wants_push: 0,
            limits: PayloadLimits { sges: size.sges, inline_bytes: size.inline_bytes },
            table: Table::new(ring.wrapping_add(size.slots as usize).cast(), size.table),
            doorbell: parts.doorbell,
            pusher: parts.pusher.map(Box::new),
            first_inline: 0,
            signaled_until: 0,
            longest_run: size.depth / 2 + 1,
            atomics: parts.atomics,
            is_open: false,
            entries: size.entries,
            stall_due: parts.stalls.then_some(STALL_PERIOD),
            qp: parts.qp,
        }
    }

    /// How many more requests fit.
    pub fn room(&self) -> u32 {
        self.shadow.room()
    }

    /// Writes one request to the ring. The device learns of it at the next [`commit`](Self::commit).
    ///
    /// # Safety
    /// What the payload points to must be readable. Memory in a scatter list must be the device's
    /// to use until the request completes.
    #[inline(always)]
    pub unsafe fn stage(
        &mut self,
        wr: SendWr,
        payload: impl Payload,
        held: T,
    ) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        match unsafe { self.stage_fast(wr, payload, held) } {
            Ok(()) => Ok(()),
            Err((Fault::NoRoom, held)) => {
                // Word by word, so that the request is put in memory only here.
                let [a, b, c, d] = wr.header.0;
                // SAFETY: passed on to the caller.
                unsafe { self.stage_slow(wr.wr_id, a, b, c, d, payload, held) }
            }
            Err((fault, held)) => Err(Refused::new(fault.into_error(VERB, 0), held)),
        }
    }

    /// Stages a request unless the queue is full, not yet open, or at the ring's end.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_fast(
        &mut self,
        wr: SendWr,
        payload: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)> {
        if self.cursor.index >= self.wraps_from || !self.shadow.has_credit() {
            cold_path();
            return Err((Fault::NoRoom, held));
        }
        // SAFETY: there is credit, and the ring holds the shadow's depth of the largest WQEs.
        unsafe {
            let wqe = self.ring.byte_add((self.cursor.index * self.index_bytes) as usize);
            self.write(wqe.cast(), wr, payload, held)
        }
    }

    /// Writes the WQE, its shadow entry and its PSNs, and moves the cursor on. After a refusal,
    /// what it has written lies beyond the cursor.
    ///
    /// # Safety
    /// There must be credit, and `wqe` must have room for the largest WQE.
    #[inline(always)]
    unsafe fn write(
        &mut self,
        wqe: *mut SendWqe,
        SendWr { wr_id, header }: SendWr,
        payload: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)> {
        let SendWqe { wqe_type, flags, .. } = header.fields();
        let (position, record) = (self.shadow.position(), self.shadow.next_record());
        let Cursor { index, psn, .. } = self.cursor;
        // SAFETY: passed on to the caller.
        unsafe {
            // Volatile, since a vector copy would stall on a header that was just stored in words.
            (0..4).for_each(|word| wqe.cast::<u64>().add(word).write_volatile(header.0[word]));
            ((*record).wr_id, (*record).start) = (wr_id, index as u16);
            ((*record).wqe_type, (*record).flags) = (wqe_type, flags);

            let (slots, length) = match self.write_payload(wqe, wqe_type, payload) {
                Ok(size) => size,
                Err(fault) => return Err((fault, held)),
            };
            ((*wqe).wqe_size, (*record).byte_len) = (slots as u16, length);

            // An empty message takes a packet too.
            let next_psn =
                psn.wrapping_add(length.saturating_sub(1) >> self.mtu_log2).wrapping_add(1);
            self.table.write(Entry { msn: position, index, wqe_type, start_psn: psn, next_psn });
            (self.cursor.index, self.cursor.psn) = (index + slots.min(self.max_stride), next_psn);
            self.shadow.push(position, held);
        }
        Ok(())
    }

    /// Writes and checks what follows the header. Returns the WQE's slots and the message's length.
    #[inline(always)]
    unsafe fn write_payload(
        &mut self,
        wqe: *mut SendWqe,
        wqe_type: u8,
        payload: impl Payload,
    ) -> Result<(u32, u32), Fault> {
        // SAFETY: the caller has room for the largest WQE.
        unsafe {
            let Written { slots, length, is_inline } =
                payload.write(wqe.add(1).cast(), &self.limits)?;
            if is_inline {
                if wqe_type >= wqe_type::READ {
                    return Err(Fault::Invalid("a read or an atomic cannot be inline"));
                }
                (*wqe).flags |= wqe_flag::INLINE;
                if self.pusher.is_some() && self.wants_push == 0 {
                    (self.wants_push, self.first_inline) = (u32::MAX, self.shadow.position());
                }
            } else if wqe_type >= wqe_type::COMPARE_SWAP {
                self.check_atomic(slots, length)?;
                return Ok((HEADER_SLOTS + 1, ATOMIC_BYTES));
            }
            Fault::unless_at_most("the length", length, self.max_message)?;
            (*wqe).length = length as u32;
            Ok((HEADER_SLOTS + slots, length as u32))
        }
    }

    #[inline(always)]
    fn check_atomic(&self, sges: u32, length: u64) -> Result<(), Fault> {
        let beyond = |attribute, value, limit| Err(Fault::Limit { attribute, value, limit });
        if !self.atomics {
            Err(Fault::Invalid("this adapter, or its PCIe slot, has no atomics"))
        } else if sges != 1 {
            beyond("an atomic's number of SGEs", sges.into(), 1)
        } else if length < ATOMIC_BYTES.into() {
            beyond("an atomic's length", length, ATOMIC_BYTES)
        } else {
            Ok(())
        }
    }

    /// Before a commit, asks for a CQE that the caller will not see if the queue is full, or if so
    /// many requests have gone without one that polling could not make room for half the queue, or
    /// for another `batch`.
    #[inline(always)]
    pub fn signal_if_due(&mut self, batch: u32) {
        if batch > 1 {
            self.longest_run = self.longest_run.min(self.shadow.depth() - batch + 1);
        }
        let run = self.shadow.position().wrapping_sub(self.signaled_until);
        if run >= self.longest_run || !self.shadow.has_credit() {
            self.end_unsignaled_run();
        }
    }

    /// Hands the staged requests to the device. There must be some.
    #[inline(always)]
    pub fn commit(&mut self) {
        if !self.commit_fast() {
            self.commit_slow();
        }
    }

    /// Commits by a plain doorbell store. If it returns false, [`commit`](Self::commit) must follow.
    #[inline(always)]
    pub fn commit_fast(&mut self) -> bool {
        let (doorbell, position) = (self.doorbell_value(), self.shadow.position());
        // The poller must know of a request before its CQE can come.
        let diverted = self.shadow.publish() | self.wants_push;
        self.doorbell.ring_fast(doorbell, position, diverted)
    }

    #[inline(always)]
    fn doorbell_value(&self) -> u64 {
        self.cursor.key_and_epoch | u64::from(self.cursor.index)
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { cursor: self.cursor, position: self.shadow.position(), was_open: self.is_open }
    }

    #[inline(always)]
    pub fn staged_since(&self, mark: &Mark) -> u32 {
        self.shadow.position().wrapping_sub(mark.position)
    }
}
