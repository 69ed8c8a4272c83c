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
use crate::abi::hardware::{DoorbellType, HEADER_SLOTS, STATIC_SLOTS, Slot, wqe_flag};
use crate::error::{Refused, Result};
use crate::wqe::operation::Operation;
use crate::wqe::payload::{Fault, Payload, PayloadLimits, Sge};
use crate::wqe::retransmit::{Psns, TableFormat};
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
    pub fn copy(&self) -> Self {
        Self { id: self.id, operation: self.operation, flags: self.flags }
    }
}

/// What the checks learn of a request.
#[derive(Clone, Copy)]
struct Measured {
    /// With the header.
    slots: u32,
    length: u32,
    packets: u32,
}

/// Where the next WQE goes. A batch saves it, to be able to go back.
#[derive(Clone, Copy)]
struct Cursor {
    /// The value of the doorbell that announces everything before it.
    doorbell: u64,
    psn: u32,
}

impl Cursor {
    /// A ring has at most 65,536 entries.
    #[inline(always)]
    fn index(self) -> u32 {
        (self.doorbell as u16).into()
    }
}

bitflags::bitflags! {
    /// The WQE mode and the table format. As bits they compile to plain branches, where a `match`
    /// would jump through a table.
    #[derive(Clone, Copy, PartialEq, Eq)]
    struct Shape: u8 {
        const VARIABLE = 1;
        const MSN = 2;
        const LONG_PSN = 4;
        const SHORT_PSN = 8;
    }
}

impl Shape {
    const RC_ON_P7: Self = Self::VARIABLE.union(Self::MSN);
    const RC_ON_P5: Self = Self::LONG_PSN;

    /// The slot at which the entry with this index starts.
    #[inline(always)]
    fn slot(self, index: u32) -> u32 {
        if self.contains(Self::VARIABLE) { index } else { index * STATIC_SLOTS }
    }

    /// How far a WQE of so many slots moves the index.
    #[inline(always)]
    fn stride(self, slots: u32) -> u32 {
        if self.contains(Self::VARIABLE) { slots } else { 1 }
    }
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
    pub signal_when_full: bool,
}

pub struct SendRing<T> {
    cursor: Cursor,
    shadow: Producer<T>,
    ring: *mut Slot,
    /// Where the doorbell's index wraps.
    entries: u32,
    shape: Shape,
    table: *mut u64,
    msn_mask: u32,
    /// The longest message that is one packet. It is a power of two once the queue is open.
    mtu: u32,
    max_message: u32,
    limits: PayloadLimits,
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
        let (mut shape, msn_mask) = match size.table {
            TableFormat::None => (Shape::empty(), 0),
            TableFormat::ShortPsn => (Shape::SHORT_PSN, 0),
            TableFormat::LongPsn => (Shape::LONG_PSN, 0),
            TableFormat::Msn { mask } => (Shape::MSN, mask),
        };
        shape.set(Shape::VARIABLE, size.mode == WqeMode::Variable);
        Self {
            cursor: Cursor { doorbell: DoorbellType::Send.key(parts.qp_id), psn: 0 },
            shadow: parts.shadow,
            ring,
            entries: size.entries,
            shape,
            table: ring.wrapping_add(size.slots as usize).cast(),
            msn_mask,
            mtu: 0,
            max_message: 0,
            limits: PayloadLimits { sges: size.sges, inline_bytes: size.inline_bytes },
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

    /// As [`stage`](Self::stage), for a scatter list. A lone entry stays in registers.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    #[inline(always)]
    pub unsafe fn stage_list(
        &mut self,
        head: Head,
        list: &[Sge],
        held: T,
    ) -> Result<(), Refused<T>> {
        // SAFETY: passed on to the caller.
        unsafe {
            let &[Sge { address, length, lkey }] = list else {
                return self.stage(head, list, held);
            };
            let copy = || [Sge { address, length, lkey }];
            match self.stage_routinely(head, copy().as_slice(), held) {
                Ok(()) => Ok(()),
                Err(held) => self.stage_carefully(&head.copy(), copy().as_slice(), held),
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
        // The commonest shapes each get a copy of the code, with no more branches on the shape.
        // SAFETY: passed on to the caller.
        unsafe {
            match self.shape {
                Shape::RC_ON_P7 => {
                    self.stage_in_place(Shape::RC_ON_P7, head, measured, payload, held)
                }
                Shape::RC_ON_P5 => {
                    self.stage_in_place(Shape::RC_ON_P5, head, measured, payload, held)
                }
                shape => self.stage_in_place(shape, head, measured, payload, held),
            }
        }
    }

    #[inline(always)]
    unsafe fn stage_in_place<P: Payload + ?Sized>(
        &mut self,
        shape: Shape,
        head: Head,
        measured: Measured,
        payload: &P,
        held: T,
    ) -> Result<(), T> {
        let (cursor, stride) = (self.cursor, shape.stride(measured.slots));
        if cursor.index() + stride >= self.entries || !self.shadow.has_credit() {
            cold_path();
            return Err(held);
        }
        // SAFETY: there is credit, and the ring holds the shadow's depth of the largest WQEs.
        unsafe {
            self.build(self.ring.add(shape.slot(cursor.index()) as usize), head, measured, payload);
            self.enter(shape, cursor.index(), head, measured, held);
        }
        self.cursor.doorbell = cursor.doorbell + u64::from(stride);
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
        // An empty message takes a packet too.
        let mut packets = 1;
        if length > self.mtu.into() {
            // The wire takes far longer over such a message than this detour does.
            cold_path();
            Fault::unless_at_most("the length", length, self.max_message)?;
            packets += (length as u32 - 1) >> self.mtu.trailing_zeros();
        }
        Ok(Measured { slots: HEADER_SLOTS + slots, length: length as u32, packets })
    }

    #[inline(always)]
    fn check_atomic(&self, sges: u32, length: u64) -> Result<(), Fault> {
        let beyond = |attribute, value, limit| Err(Fault::Limit { attribute, value, limit });
        match () {
            () if !self.atomics => {
                Err(Fault::Invalid("this adapter, or its PCIe slot, has no atomics"))
            }
            () if sges != 1 => beyond("an atomic's number of SGEs", sges.into(), 1),
            () if length < ATOMIC_BYTES.into() => {
                beyond("an atomic's length", length, ATOMIC_BYTES)
            }
            () => Ok(()),
        }
    }

    /// Writes the WQE. `to` must have room for it.
    #[inline(always)]
    unsafe fn build<P: Payload + ?Sized>(
        &mut self,
        to: *mut Slot,
        head: Head,
        measured: Measured,
        payload: &P,
    ) {
        let mut flags = head.flags;
        if payload.is_inline() {
            flags |= wqe_flag::INLINE;
            self.wants_push = self.pusher.is_some();
        }
        // SAFETY: passed on to the caller.
        unsafe {
            let header = head.operation.header(flags, measured.slots, measured.length);
            to.cast::<[Slot; 2]>().write(header.slots());
            payload.write(to.add(HEADER_SLOTS as usize));
        }
    }

    /// Enters the WQE that starts at `index` in the shadow queue and the table. There must be credit.
    #[inline(always)]
    unsafe fn enter(&mut self, shape: Shape, index: u32, head: Head, measured: Measured, held: T) {
        let Measured { length, packets, .. } = measured;
        let Head { id, operation: Operation { wqe_type, opcode, .. }, flags } = head;
        let sequence = self.shadow.position();
        // SAFETY: there is credit, and the index or the mask keeps an entry inside the table.
        unsafe {
            let psns = Psns::new(self.cursor.psn, packets);
            if shape.contains(Shape::MSN) {
                self.table.add((sequence & self.msn_mask) as usize).write(psns.msn_entry(index));
            } else if shape.contains(Shape::LONG_PSN) {
                self.table
                    .cast::<[u64; 2]>()
                    .add(index as usize)
                    .write(psns.long_entry(wqe_type, index));
            } else if shape.contains(Shape::SHORT_PSN) {
                self.table.add(index as usize).write(psns.short_entry(wqe_type));
            }
            self.shadow.push(Record { id, length, start: index as u16, opcode, flags }, held);
            self.cursor.psn = psns.next;
        }
    }

    /// Hands the staged requests to the device. There must be some.
    #[inline(always)]
    pub fn commit(&mut self) {
        if self.wants_push { self.commit_by_push() } else { self.commit_by_doorbell() }
    }

    /// The same, for a caller that knows that none of them is inline.
    #[inline(always)]
    pub fn commit_by_doorbell(&mut self) {
        let doorbell = self.publish();
        self.doorbell.ring(doorbell);
    }

    /// As [`commit`](Self::commit), but it calls nothing. If it returns false, that must follow.
    #[inline(always)]
    pub fn commit_routinely(&mut self) -> bool {
        !self.wants_push && {
            let doorbell = self.publish();
            self.doorbell.ring_routinely(doorbell)
        }
    }

    /// All that comes before a doorbell. Returns its value.
    #[inline(always)]
    fn publish(&mut self) -> u64 {
        let doorbell = self.cursor.doorbell;
        // The poller must know of a request before its CQE can come.
        self.shadow.publish();
        barrier::wqes_before_doorbell();
        doorbell
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark { cursor: self.cursor, position: self.shadow.position(), was_open: self.duties.open }
    }

    #[inline(always)]
    pub fn staged_since(&self, mark: &Mark) -> u32 {
        self.shadow.position().wrapping_sub(mark.position)
    }
}
