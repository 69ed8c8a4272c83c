//! The poster's end of a send queue: a ring of 16-byte slots, and its shadow.
//!
//! This file is the common case, which calls nothing. The rest is out of line.
#![expect(unsafe_code, reason = "writes into rings")]

mod exceptions;

use std::hint::cold_path;
use std::sync::Arc;

use super::barrier;
use super::doorbell::Doorbell;
use super::owner::Owner;
use super::push::Pusher;
use super::shadow::{Held, Producer, Record};
use super::size::SendSize;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{DoorbellType, HEADER_SLOTS, STATIC_SLOTS, Slot, WqeHeader, wqe_flag};
use crate::error::{Refused, Result};
use crate::wqe::operation::Operation;
use crate::wqe::payload::{Fault, Payload, PayloadLimits};
use crate::wqe::retransmit::{Table, TableEntry, next_psn};
use exceptions::Duties;

const ATOMIC_BYTES: u32 = 8;

/// All of a request but its payload.
#[derive(Clone, Copy)]
pub struct Head {
    pub id: u64,
    pub operation: Operation,
    /// Those of [`wqe_flag`] that the caller chooses.
    pub flags: u8,
}

impl Head {
    /// A copy made field by field, which the compiler can put off until it is needed.
    #[inline(always)]
    fn copy(&self) -> Self {
        Self {
            id: self.id,
            operation: self.operation,
            flags: self.flags,
        }
    }
}

/// What the checks learn of a request.
#[derive(Clone, Copy)]
struct Measured {
    /// With the header.
    slots: u32,
    length: u32,
}

/// Where the next WQE goes. A batch saves it, to be able to go back.
#[derive(Clone, Copy)]
struct Cursor {
    /// The value of the doorbell that announces everything before it.
    doorbell: u64,
    slot: u32,
    psn: u32,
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
    pub owner: Arc<dyn Owner>,
    pub ring: *mut Slot,
    pub size: SendSize,
    pub shadow: Producer<T>,
    pub qp_id: u32,
    pub doorbell: Doorbell,
    pub pusher: Option<Pusher>,
    pub atomics: bool,
    pub stalls: bool,
    pub signal_all: bool,
    pub signal_when_full: bool,
}

pub struct SendRing<T> {
    cursor: Cursor,
    shadow: Producer<T>,
    ring: *mut Slot,
    slots: u32,
    mode: WqeMode,
    table: Table,
    mtu_shift: u32,
    max_message: u32,
    limits: PayloadLimits,
    /// Flags that every request gets.
    standing_flags: u8,
    atomics: bool,
    doorbell: Doorbell,
    pusher: Option<Box<Pusher>>,
    /// An inline request is staged, and there is a pusher.
    wants_push: bool,
    duties: Duties,
}

// SAFETY: the pointers lead into memory that the owner keeps mapped, and only this handle writes it.
unsafe impl<T: Send> Send for SendRing<T> {}

impl<T: Held> SendRing<T> {
    /// # Safety
    /// The ring must have `size.bytes` bytes, last as long as the owner, and have no other poster.
    /// The shadow queue must be no deeper than `size.depth`.
    pub unsafe fn new(parts: SendParts<T>) -> Self {
        let SendParts { ring, size, .. } = parts;
        Self {
            cursor: Cursor {
                doorbell: DoorbellType::Send.key(parts.qp_id),
                slot: 0,
                psn: 0,
            },
            shadow: parts.shadow,
            ring,
            slots: size.slots,
            mode: size.mode,
            table: Table::new(ring.wrapping_add(size.slots as usize).cast(), size.table),
            mtu_shift: 0,
            max_message: 0,
            limits: PayloadLimits {
                sges: size.sges,
                inline_bytes: size.inline_bytes,
            },
            standing_flags: if parts.signal_all {
                wqe_flag::SIGNAL
            } else {
                0
            },
            atomics: parts.atomics,
            doorbell: parts.doorbell,
            pusher: parts.pusher.map(Box::new),
            wants_push: false,
            duties: Duties::new(parts.owner, parts.signal_when_full, parts.stalls),
        }
    }

    #[inline(always)]
    pub fn limits(&self) -> PayloadLimits {
        self.limits
    }

    /// How many more requests fit.
    pub fn room(&self) -> u32 {
        self.shadow.room()
    }

    /// Writes one request to the ring. The device learns of it at the next [`commit`](Self::commit).
    ///
    /// # Safety
    /// Inline pieces must be readable. Memory in a scatter list must be the device's to use until
    /// the request retires.
    #[inline(always)]
    pub unsafe fn stage<P: Payload + ?Sized>(
        &mut self,
        head: Head,
        payload: &P,
        held: T,
    ) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.stage_routinely(head, payload, held) {
                Ok(()) => Ok(()),
                // Copying the head here keeps it out of memory on the routine way.
                Err(held) => self.stage_carefully(&head.copy(), payload, held),
            }
        }
    }

    /// As [`stage`](Self::stage), but it calls nothing, and leaves all that is unusual to that.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_routinely<P: Payload + ?Sized>(
        &mut self,
        head: Head,
        payload: &P,
        held: T,
    ) -> Result<(), T> {
        let Ok(measured) = self.measure(&head.operation, payload) else {
            cold_path();
            return Err(held);
        };
        let (slot, (slots, entries)) = (self.cursor.slot, self.stride(measured.slots));
        if slot + slots >= self.slots || !self.shadow.has_credit() {
            cold_path();
            return Err(held);
        }
        // SAFETY: there is credit, and the ring holds the shadow's depth of the largest WQEs.
        unsafe {
            let flags = self.build(self.ring.add(slot as usize), &head, measured, payload);
            self.enter(Head { flags, ..head }, measured, held);
        }
        self.cursor.slot = slot + slots;
        self.cursor.doorbell += u64::from(entries);
        Ok(())
    }

    /// Every check on the request itself.
    #[inline(always)]
    fn measure<P: Payload + ?Sized>(
        &self,
        operation: &Operation,
        payload: &P,
    ) -> Result<Measured, Fault> {
        let (slots, mut length) = payload.measure(self.limits)?;
        if payload.is_inline() && operation.fetches() {
            return Err(Fault::Invalid("a read or an atomic cannot be inline"));
        }
        if operation.is_atomic() {
            self.check_atomic(slots, length)?;
            length = ATOMIC_BYTES.into();
        }
        Fault::unless_at_most("the length", length, self.max_message)?;
        Ok(Measured {
            slots: HEADER_SLOTS + slots,
            length: length as u32,
        })
    }

    #[inline(always)]
    fn check_atomic(&self, sges: u32, length: u64) -> Result<(), Fault> {
        let beyond = |attribute, value, limit| {
            Err(Fault::Limit {
                attribute,
                value,
                limit,
            })
        };
        match () {
            () if !self.atomics => Err(Fault::Invalid(
                "this adapter, or its PCIe slot, has no atomics",
            )),
            () if sges != 1 => beyond("an atomic's number of SGEs", sges.into(), 1),
            () if length < ATOMIC_BYTES.into() => {
                beyond("an atomic's length", length, ATOMIC_BYTES)
            }
            () => Ok(()),
        }
    }

    /// How far a WQE that uses so many slots moves the cursor: in slots, and as the doorbell counts.
    #[inline(always)]
    fn stride(&self, used: u32) -> (u32, u32) {
        match self.mode {
            WqeMode::Static => (STATIC_SLOTS, 1),
            WqeMode::Variable => (used, used),
        }
    }

    /// Writes the WQE, and returns its flags. `to` must have room for it.
    #[inline(always)]
    unsafe fn build<P: Payload + ?Sized>(
        &mut self,
        to: *mut Slot,
        head: &Head,
        measured: Measured,
        payload: &P,
    ) -> u8 {
        let mut flags = head.flags | self.standing_flags;
        if payload.is_inline() {
            flags |= wqe_flag::INLINE;
            self.wants_push = self.pusher.is_some();
        }
        // SAFETY: passed on to the caller.
        unsafe {
            to.cast::<WqeHeader>().write(head.operation.header(
                flags,
                measured.slots,
                measured.length,
            ));
            payload.write(to.add(HEADER_SLOTS as usize));
        }
        flags
    }

    /// Enters the WQE at the cursor in the shadow queue and the PSN table. There must be credit.
    #[inline(always)]
    unsafe fn enter(&mut self, head: Head, Measured { length, .. }: Measured, held: T) {
        let Head {
            id,
            operation: Operation {
                wqe_type, opcode, ..
            },
            flags,
        } = head;
        let Cursor {
            doorbell,
            slot,
            psn: first_psn,
        } = self.cursor;
        // A ring has at most 65,536 entries.
        let (start, sequence) = (doorbell as u16, self.shadow.position());
        // SAFETY: there is credit, and the table is this ring's.
        unsafe {
            self.shadow.push(
                Record {
                    id,
                    length,
                    start,
                    opcode,
                    flags,
                },
                held,
            );
            let next_psn = next_psn(first_psn, length, self.mtu_shift);
            self.cursor.psn = next_psn;
            let index = start.into();
            self.table.write(TableEntry {
                wqe_type,
                first_psn,
                next_psn,
                sequence,
                index,
                slot,
            });
        }
    }

    /// Hands the staged requests to the device, with one doorbell. There must be some.
    #[inline(always)]
    pub fn commit(&mut self) {
        if self.wants_push {
            return self.commit_by_push();
        }
        let doorbell = self.cursor.doorbell;
        // The poller must know of a request before its CQE can come.
        self.shadow.publish();
        barrier::wqes_before_doorbell();
        self.doorbell.ring(doorbell);
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark {
            cursor: self.cursor,
            position: self.shadow.position(),
            was_open: self.duties.open,
        }
    }

    #[inline(always)]
    pub fn staged_since(&self, mark: &Mark) -> u32 {
        self.shadow.position().wrapping_sub(mark.position)
    }
}
