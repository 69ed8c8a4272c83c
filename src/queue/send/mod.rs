//! The poster's end of a send queue: a ring of 16-byte slots, and its shadow.
//!
//! A post stages one request or more, and then commits them. To stage one is to begin it with its
//! header and finish it with its payload. This file is the fast path, which takes every opcode and
//! payload, and calls nothing.
#![expect(unsafe_code, reason = "writes into rings")]

mod slow;

use std::hint::cold_path;
use std::mem::offset_of;
use std::sync::Arc;

use super::control::QpControl;
use super::doorbell::Doorbell;
use super::push::Pusher;
use super::shadow::{Held, Producer, SendRecord, Vacant};
use super::size::SendSize;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{
    DoorbellType, HEADER_SLOTS, SLOT_BYTES, STATIC_SLOTS, SendWqe, Slot, wqe_flag, wqe_type,
};
use crate::error::{Refused, Result};
use crate::wqe::header::SendWr;
use crate::wqe::payload::{Fault, Payload, PayloadLimits, Written};
use crate::wqe::retransmit::{Entry, Table};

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

/// A request that has its header, and needs its payload.
pub struct Begun<T> {
    wqe: *mut SendWqe,
    entry: Vacant<SendRecord, T>,
    wqe_type: u8,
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
    /// All ones if the index counts WQEs, and 0 if it counts slots.
    static_mask: u32,
    /// From this index on a WQE may reach the ring's end.
    wraps_from: u32,
    max_message: u64,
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
            static_mask: if size.mode == WqeMode::Static { u32::MAX } else { 0 },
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
        // SAFETY: there is room, or else the slow path sees to it.
        unsafe {
            if !self.has_room() {
                // Word by word, so that the request is put in memory only here.
                let [a, b, c, d] = wr.header.0;
                return self.stage_slow(wr.wr_id, a, b, c, d, payload, held);
            }
            let begun = self.begin(wr);
            // The slow path finds the fault again, so that this one need not keep it.
            self.finish(begun, payload, held).or_else(|(_, held)| self.finish_slow(payload, held))
        }
    }

    /// Whether the fast path may begin a request: the queue is open, not full, and not at its end.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        !self.may_wrap() && self.shadow.has_credit()
    }

    #[inline(always)]
    fn may_wrap(&self) -> bool {
        let may_wrap = self.cursor.index >= self.wraps_from;
        if may_wrap {
            cold_path();
        }
        may_wrap
    }

    #[inline(always)]
    fn next_wqe(&self) -> *mut SendWqe {
        self.ring.wrapping_byte_add((self.cursor.index * self.index_bytes) as usize).cast()
    }

    /// Writes a request's header and its `wr_id`. It counts only once it is finished.
    ///
    /// # Safety
    /// The queue must [have room](Self::has_room).
    #[inline(always)]
    pub unsafe fn begin(&mut self, wr: SendWr) -> Begun<T> {
        // SAFETY: there is credit, and the ring holds the shadow's depth of the largest WQEs.
        unsafe { self.begin_at(self.next_wqe(), wr) }
    }

    /// # Safety
    /// There must be credit, and `wqe` must be writable.
    #[inline(always)]
    unsafe fn begin_at(&mut self, wqe: *mut SendWqe, SendWr { wr_id, header }: SendWr) -> Begun<T> {
        let (wqe_type, start) = (header.wqe_type(), self.cursor.index as u16);
        let entry = self.shadow.vacant();
        // SAFETY: passed on to the caller.
        unsafe {
            // Volatile, since a vector copy would stall on a header that was just stored in words.
            (0..4).for_each(|word| wqe.cast::<u64>().add(word).write_volatile(header.0[word]));
            let record = entry.record();
            ((*record).wr_id, (*record).start) = (wr_id, start);
            // The type and the flags in one store.
            record
                .byte_add(offset_of!(SendRecord, wqe_type))
                .cast::<u16>()
                .write(header.0[0] as u16);
            Begun { wqe, entry, wqe_type }
        }
    }

    /// The request that an earlier call has begun, unless it may wrap the ring's end.
    ///
    /// # Safety
    /// There must be one that is not finished.
    #[inline(always)]
    pub unsafe fn resume(&mut self) -> Option<Begun<T>> {
        let (wqe, entry) = (self.next_wqe(), self.shadow.vacant());
        // SAFETY: the record is ours until the request is finished.
        let wqe_type = || unsafe { (*entry.record()).wqe_type };
        (!self.may_wrap()).then(wqe_type).map(|wqe_type| Begun { wqe, entry, wqe_type })
    }

    /// Writes a request's payload, length and PSNs, and moves the cursor on. After a refusal, what
    /// it has written lies beyond the cursor.
    ///
    /// # Safety
    /// It must be the request that was begun last, and the payload as for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn finish(
        &mut self,
        Begun { wqe, entry, wqe_type }: Begun<T>,
        payload: impl Payload,
        held: T,
    ) -> Result<(), (Fault, T)> {
        // SAFETY: passed on to the caller.
        unsafe {
            let (slots, length) = match self.write_payload(wqe, wqe_type, payload) {
                Ok(size) => size,
                Err(fault) => return Err((fault, held)),
            };
            ((*wqe).wqe_size, (*entry.record()).byte_len) = (slots as u16, length);

            let (Cursor { index, psn, .. }, position) = (self.cursor, entry.position);
            let next_psn = psn.wrapping_add(self.packets(length));
            self.table.write(Entry { msn: position, index, wqe_type, start_psn: psn, next_psn });
            self.shadow.push(entry, held);
            // Minus the slots, or else minus one.
            let back = slots.wrapping_neg() | self.static_mask;
            (self.cursor.index, self.cursor.psn) = (index.wrapping_sub(back), next_psn);
        }
        Ok(())
    }

    /// An empty message takes a packet too.
    #[inline(always)]
    fn packets(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu_log2) + 1
    }

    /// Writes and checks what follows the header. Returns the WQE's slots and the message's length.
    #[inline(always)]
    unsafe fn write_payload<P: Payload>(
        &mut self,
        wqe: *mut SendWqe,
        wqe_type: u8,
        payload: P,
    ) -> Result<(u32, u32), Fault> {
        // SAFETY: the caller has room for the largest WQE.
        unsafe {
            let Written { slots, length } = payload.write(wqe.add(1).cast(), &self.limits)?;
            if P::IS_INLINE {
                if wqe_type >= wqe_type::READ {
                    return Err(Fault::Invalid("a read or an atomic cannot be inline"));
                }
                (*wqe).flags |= wqe_flag::INLINE;
                if self.pusher.is_some() && self.wants_push == 0 {
                    (self.wants_push, self.first_inline) = (u32::MAX, self.shadow.position());
                }
            } else if wqe_type & wqe_type::ATOMIC != 0 {
                // Rare enough that the other opcodes should fall through.
                cold_path();
                self.check_atomic(slots, length)?;
                return Ok((HEADER_SLOTS + 1, ATOMIC_BYTES));
            }
            if length > self.max_message {
                cold_path();
                let (value, limit) = (length, self.max_message as u32);
                return Err(Fault::Limit { attribute: "the length", value, limit });
            }
            (*wqe).length = length as u32;
            Ok((HEADER_SLOTS + slots as u32, length as u32))
        }
    }

    #[inline(always)]
    fn check_atomic(&self, sges: usize, length: u64) -> Result<(), Fault> {
        let beyond = |attribute, value, limit| Err(Fault::Limit { attribute, value, limit });
        if !self.atomics {
            Err(Fault::Invalid("this adapter, or its PCIe slot, has no atomics"))
        } else if sges != 1 {
            beyond("an atomic's number of SGEs", sges as u64, 1)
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

    /// Commits by a plain doorbell store. If it returns false, [`commit`](Self::commit) must follow,
    /// though the poller has been told already, and the requests no longer count as staged.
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

    /// How many requests have been staged in all. It runs free.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.shadow.position()
    }

    /// The position after the last request that was committed.
    #[inline(always)]
    pub fn committed(&self) -> u32 {
        self.shadow.published()
    }

    /// Whether there are requests that the poller has not been told of.
    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        self.position() != self.committed()
    }
}
