//! The poster's end of a send queue: a ring of 16-byte slots, and its shadow.
//!
//! A post stages one request or more, and then commits them. This file is the fast path, which takes
//! every opcode and payload, and calls nothing.
#![expect(unsafe_code, reason = "writes into rings")]

mod slow;

use std::hint::cold_path;
use std::mem::offset_of;
use std::sync::Arc;

use super::control::QpControl;
use super::doorbell::Doorbell;
use super::push::Pusher;
use super::shadow::{Held, Producer, SendRecord};
use super::size::SendSize;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{
    DoorbellType, HEADER_SLOTS, SLOT_BYTES, STATIC_SLOTS, Slot, wqe_flag, wqe_type,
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

/// A request whose WQE has been written.
struct Built {
    wr: SendWr,
    slots: u32,
    length: u32,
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
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_fast(|| Ok(wr), payload, held).or_else(|held| {
                // Word by word, so that the request is put in memory only here.
                let [a, b, c, d] = wr.header.0;
                self.stage_slow(wr.wr_id, a, b, c, d, payload, held)
            })
        }
    }

    /// Stages a good request, if the queue is open, not full, and not at its end. `wr` is called after
    /// the payload is written, so that the two do not need registers at once.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_fast<P: Payload>(
        &mut self,
        wr: impl Fn() -> Result<SendWr, Fault>,
        payload: P,
        held: T,
    ) -> Result<(), T> {
        // SAFETY: with credit, the ring has room for the largest WQE, and that ends before the ring.
        unsafe {
            if self.cursor.index < self.wraps_from
                && self.shadow.has_credit()
                && let wqe = self.ring.byte_add((self.cursor.index * self.index_bytes) as usize)
                && let Ok(built) = self.build_wqe(wqe, wr, payload)
            {
                self.advance::<P>(built, held);
                return Ok(());
            }
        }
        cold_path();
        Err(held)
    }

    /// Checks a request as it writes its WQE. There must be room at `wqe` for the largest.
    #[inline(always)]
    unsafe fn build_wqe<P: Payload>(
        &self,
        wqe: *mut Slot,
        wr: impl Fn() -> Result<SendWr, Fault>,
        payload: P,
    ) -> Result<Built, Fault> {
        // SAFETY: passed on to the caller.
        let Written { slots, mut length } =
            unsafe { payload.write(wqe.add(HEADER_SLOTS as usize), &self.limits) }?;
        let SendWr { wr_id, mut header } = wr()?;
        if P::IS_INLINE {
            if header.wqe_type() >= wqe_type::READ {
                return Err(Fault::Invalid("a read or an atomic cannot be inline"));
            }
            header = header.with(wqe_flag::INLINE);
        }
        if header.wqe_type() & wqe_type::ATOMIC == 0 {
            if length > self.max_message {
                let (value, limit) = (length, self.max_message as u32);
                return Err(Fault::Limit { attribute: "the length", value, limit });
            }
            header = header.with_length(length);
        } else {
            // Rare enough that the other opcodes should fall through.
            cold_path();
            self.check_atomic(slots, length)?;
            length = ATOMIC_BYTES.into();
        }
        let slots = HEADER_SLOTS + slots as u32;
        let words = header.with_slots(slots).0;
        // SAFETY: passed on to the caller. A vector copy would stall on words that were just stored.
        (0..4).for_each(|word| unsafe { wqe.cast::<u64>().add(word).write_volatile(words[word]) });
        Ok(Built { wr: SendWr { wr_id, header }, slots, length: length as u32 })
    }

    /// Enters a request in the shadow queue and the retransmit table, and moves the cursor past its
    /// WQE. There must be credit.
    #[inline(always)]
    unsafe fn advance<P: Payload>(&mut self, Built { wr, slots, length }: Built, held: T) {
        let (Cursor { index, psn, .. }, position) = (self.cursor, self.shadow.position());
        let (wqe_type, next_psn) = (wr.header.wqe_type(), psn.wrapping_add(self.packets(length)));
        // SAFETY: with credit, the entries of the shadow queue and the table are free.
        unsafe {
            let entry = self.shadow.vacant();
            let record = entry.record();
            ((*record).wr_id, (*record).byte_len) = (wr.wr_id, length);
            (*record).start = index as u16;
            // The type and the flags in one store.
            let type_and_flags = record.byte_add(offset_of!(SendRecord, wqe_type)).cast::<u16>();
            type_and_flags.write(wr.header.0[0] as u16);
            self.shadow.push(entry, held);
            self.table.write(Entry { msn: position, index, wqe_type, start_psn: psn, next_psn });
        }
        // Minus the slots, or else minus one.
        let back = slots.wrapping_neg() | self.static_mask;
        (self.cursor.index, self.cursor.psn) = (index.wrapping_sub(back), next_psn);
        if P::IS_INLINE && self.pusher.is_some() && self.wants_push == 0 {
            (self.wants_push, self.first_inline) = (u32::MAX, position);
        }
    }

    /// An empty message takes a packet too.
    #[inline(always)]
    fn packets(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu_log2) + 1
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
