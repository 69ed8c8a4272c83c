//! The poster's end of a send queue: a ring of 16-byte slots, and its shadow.
#![expect(unsafe_code, reason = "writes into rings")]

use std::hint::cold_path;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::barrier;
use super::doorbell::Doorbell;
use super::owner::Owner;
use super::push::Pusher;
use super::shadow::{Held, Producer, Record};
use super::size::SendSize;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{
    DOORBELL_EPOCH, DoorbellType, HEADER_SLOTS, MAX_WQE_SLOTS, STATIC_SLOTS, Slot, WqeHeader,
    wqe_flag,
};
use crate::error::{Error, Refused, Result};
use crate::wqe::operation::Operation;
use crate::wqe::payload::{Payload, PayloadLimits};
use crate::wqe::retransmit::{TableEntry, TableFormat, next_psn};

const VERB: &str = "post_send";
const ATOMIC_BYTES: u32 = 8;
/// A UD QP of a P4 chip stalls after twice this many WQEs, unless it is modified in between.
const STALL_PERIOD: u32 = 1 << 22;

/// Where the next WQE goes. A batch saves it, to be able to go back.
#[derive(Clone, Copy)]
struct Cursor {
    /// The doorbell value, but for the index.
    key_and_epoch: u64,
    slot: u32,
    psn: u32,
}

/// A place to roll back to.
#[derive(Clone, Copy)]
pub struct Mark {
    cursor: Cursor,
    position: u32,
    was_closed: bool,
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
    /// A WQE takes at least this many slots.
    min_stride: u32,
    /// Turns a slot into the index that the doorbell counts.
    index_shift: u32,
    table: *mut u64,
    table_format: TableFormat,
    mtu_shift: u32,
    max_message: u32,
    limits: PayloadLimits,
    /// Flags that every request gets.
    standing_flags: u8,
    atomics: bool,
    doorbell: Doorbell,
    pusher: Option<Box<Pusher>>,
    /// The QP has been seen ready to send since its last reset.
    open: bool,
    signal_when_full: bool,
    /// The position of the last request that was signalled only because the queue was full.
    forced_signal: Option<u32>,
    stall_due: Option<u32>,
    owner: Arc<dyn Owner>,
}

// SAFETY: the pointers lead into memory that `owner` keeps mapped, and only this handle writes it.
unsafe impl<T: Send> Send for SendRing<T> {}

impl<T: Held> SendRing<T> {
    /// # Safety
    /// The ring must have `size.bytes` bytes, last as long as the owner, and have no other poster.
    /// The shadow queue must be no deeper than `size.depth`.
    pub unsafe fn new(parts: SendParts<T>) -> Self {
        let SendParts { ring, size, .. } = parts;
        let min_stride = if size.mode == WqeMode::Static {
            STATIC_SLOTS
        } else {
            1
        };
        Self {
            cursor: Cursor {
                key_and_epoch: DoorbellType::Send.key(parts.qp_id),
                slot: 0,
                psn: 0,
            },
            shadow: parts.shadow,
            ring,
            slots: size.slots,
            min_stride,
            index_shift: min_stride.ilog2(),
            table: ring.wrapping_add(size.slots as usize).cast(),
            table_format: size.table,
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
            open: false,
            signal_when_full: parts.signal_when_full,
            forced_signal: None,
            stall_due: parts.stalls.then_some(STALL_PERIOD),
            owner: parts.owner,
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
        id: u64,
        operation: Operation,
        flags: u8,
        payload: &P,
        held: T,
    ) -> Result<(), Refused<T>> {
        let (forced_flags, data_slots, length) = match self.admit(&operation, payload) {
            Ok(admitted) => admitted,
            Err(error) => return Err(Refused::new(error, held)),
        };
        let inline = if payload.is_inline() {
            wqe_flag::INLINE
        } else {
            0
        };
        let flags = flags | self.standing_flags | inline;
        let used = HEADER_SLOTS + data_slots;
        let header = operation.header(flags | forced_flags, used, length);
        let Cursor {
            slot,
            psn: first_psn,
            ..
        } = self.cursor;
        let index = slot >> self.index_shift;
        let next_slot = slot + used.max(self.min_stride);
        let next_psn = next_psn(first_psn, length, self.mtu_shift);
        let build = |to: *mut Slot| {
            // SAFETY: both callers below have room for `used` slots.
            unsafe {
                to.cast::<WqeHeader>().write(header);
                payload.write(to.add(HEADER_SLOTS as usize));
            }
        };

        // The shadow queue has room, and the ring was sized to hold its depth of the largest WQEs.
        if next_slot < self.slots {
            build(self.ring.wrapping_add(slot as usize));
            self.cursor.slot = next_slot;
        } else {
            cold_path();
            let mut aside = MaybeUninit::<[Slot; MAX_WQE_SLOTS]>::uninit();
            build(aside.as_mut_ptr().cast());
            // SAFETY: `aside` has that many slots.
            unsafe { self.place_across_end(aside.as_ptr().cast(), used, next_slot) };
        }
        self.cursor.psn = next_psn;

        let (wqe_type, opcode) = (operation.wqe_type, operation.opcode);
        let sequence = self.shadow.position();
        let entry = TableEntry {
            wqe_type,
            first_psn,
            next_psn,
            sequence,
            index,
            slot,
        };
        // SAFETY: the table is this ring's, and `admit` has made sure of credit.
        unsafe {
            self.table_format.write(self.table, entry);
            self.shadow.push(
                Record {
                    id,
                    length,
                    start: index as u16,
                    opcode,
                    flags,
                },
                held,
            );
        }
        Ok(())
    }

    /// Every check on a request. Returns flags to add, the payload's slots and the length.
    #[inline(always)]
    fn admit<P: Payload + ?Sized>(
        &mut self,
        operation: &Operation,
        payload: &P,
    ) -> Result<(u8, u32, u32)> {
        let (slots, mut length) = payload.measure(VERB, self.limits)?;
        if payload.is_inline() && operation.fetches() {
            cold_path();
            return Err(Error::invalid(VERB, "a read or an atomic cannot be inline"));
        }
        if operation.is_atomic() {
            self.check_atomic(slots, length)?;
            length = ATOMIC_BYTES.into();
        }
        let mut forced_flags = 0;
        if !self.shadow.has_credit() || length > self.max_message.into() {
            forced_flags = self.renew_credit(length)?;
        }
        Ok((forced_flags, slots, length as u32))
    }

    #[inline(always)]
    fn check_atomic(&self, sges: u32, length: u64) -> Result<()> {
        if !self.atomics {
            return Err(Error::invalid(
                VERB,
                "this adapter, or its PCIe slot, has no atomics",
            ));
        }
        if sges != 1 {
            return Err(Error::limit(
                VERB,
                "an atomic's number of SGEs",
                sges.into(),
                1,
            ));
        }
        if length < ATOMIC_BYTES.into() {
            return Err(Error::limit(
                VERB,
                "an atomic's length",
                length,
                ATOMIC_BYTES.into(),
            ));
        }
        Ok(())
    }

    /// Does all that need not be done for each request, and takes credit up to the next such time.
    #[cold]
    #[inline(never)]
    fn renew_credit(&mut self, length: u64) -> Result<u8> {
        if !self.open {
            let settings = self.owner.open_for_sends()?;
            self.cursor.psn = settings.first_psn;
            self.mtu_shift = settings.mtu.bytes().ilog2();
            self.max_message = settings.max_message;
            self.open = true;
        }
        if length > self.max_message.into() {
            return Err(Error::limit(
                VERB,
                "the length",
                length,
                self.max_message.into(),
            ));
        }
        let (position, mut credit) = (self.shadow.position(), self.shadow.room());
        if credit == 0 {
            return Err(Error::QueueFull {
                verb: VERB,
                depth: self.shadow.depth(),
            });
        }
        let fills_queue = credit == 1;
        if self.signal_when_full && !fills_queue {
            credit -= 1;
        }
        if let Some(due) = &mut self.stall_due {
            if *due == position {
                self.owner.prevent_stall();
                *due = position.wrapping_add(STALL_PERIOD);
            }
            credit = credit.min(due.wrapping_sub(position));
        }
        self.shadow.take_credit(credit);
        // A full queue with nothing signalled would never drain.
        if self.signal_when_full && fills_queue && !self.awaits_signal() {
            self.forced_signal = Some(position);
            return Ok(wqe_flag::SIGNAL);
        }
        Ok(0)
    }

    /// Whether any request of a queue that has one place left will give a CQE.
    fn awaits_signal(&self) -> bool {
        (1..self.shadow.depth())
            .map(|age| self.shadow.position().wrapping_sub(age))
            .any(|at| {
                self.shadow.record(at).flags & wqe_flag::SIGNAL != 0
                    || self.forced_signal == Some(at)
            })
    }

    /// Copies in a WQE that reaches or crosses the ring's end, and starts the next lap.
    #[cold]
    #[inline(never)]
    unsafe fn place_across_end(&mut self, wqe: *const Slot, used: u32, next_slot: u32) {
        let before_end = used.min(self.slots - self.cursor.slot) as usize;
        // SAFETY: the first part ends with the ring, and the rest is shorter than any ring.
        unsafe {
            self.ring
                .add(self.cursor.slot as usize)
                .copy_from_nonoverlapping(wqe, before_end);
            self.ring
                .copy_from_nonoverlapping(wqe.add(before_end), used as usize - before_end);
        }
        self.cursor.slot = next_slot - self.slots;
        self.cursor.key_and_epoch ^= DOORBELL_EPOCH;
    }

    /// Hands the staged requests to the device, with one doorbell. There must be some.
    #[inline(always)]
    pub fn commit(&mut self, any_inline: bool) {
        if any_inline && self.pusher.is_some() {
            return self.commit_by_push();
        }
        // The poller must know of a request before its CQE can come.
        self.shadow.publish();
        barrier::wqes_before_doorbell();
        self.ring_doorbell();
    }

    #[inline(always)]
    fn ring_doorbell(&mut self) {
        let index = self.cursor.slot >> self.index_shift;
        self.doorbell
            .ring(self.cursor.key_and_epoch | u64::from(index));
    }

    /// A push announces the WQEs before it too, so a doorbell is needed only for those after.
    #[inline(never)]
    fn commit_by_push(&mut self) {
        let (mut position, end) = (self.shadow.published(), self.shadow.position());
        self.shadow.publish();
        barrier::wqes_before_doorbell();
        let (ring, slots, shift) = (self.ring, self.slots, self.index_shift);
        let wrap = |slot: u32| if slot < slots { slot } else { slot - slots };
        // SAFETY: `wrap` keeps the slot inside the ring, which the device only reads.
        let read = |slot: u32| unsafe { ring.add(wrap(slot) as usize).read() };
        let mut announced = true;
        while let Some(pusher) = self.pusher.as_mut().filter(|_| position != end) {
            let index = u32::from(self.shadow.record(position).start);
            let slot = index << shift;
            let pushable = Pusher::takes(read(slot)[0] as u32);
            if let Some(used) = pushable {
                let next_index = wrap(slot + used.max(self.min_stride)) >> shift;
                pusher.push(index, (slot..slot + used).map(read), next_index);
            }
            announced = pushable.is_some();
            position = position.wrapping_add(1);
        }
        if !announced {
            self.ring_doorbell();
        }
    }

    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark {
            cursor: self.cursor,
            position: self.shadow.position(),
            was_closed: !self.open,
        }
    }

    #[inline(always)]
    pub fn staged_since(&self, mark: &Mark) -> u32 {
        self.shadow.position().wrapping_sub(mark.position)
    }

    /// Takes back what was staged since `mark`, PSNs included. Returns what it held, oldest first.
    pub fn roll_back(&mut self, mark: &Mark) -> Vec<T> {
        let staged = 0..self.staged_since(mark);
        let mut held: Vec<T> = staged.map_while(|_| self.shadow.pop()).collect();
        held.reverse();
        self.cursor = mark.cursor;
        // The credit may include the last place, whose request must be looked at for a signal.
        self.shadow.take_credit(0);
        self.forced_signal = self
            .forced_signal
            .filter(|at| (mark.position.wrapping_sub(*at) as i32) > 0);
        // The mark may be from before the first PSN was known.
        self.open &= !mark.was_closed;
        held
    }

    /// Goes back to the ring's start, once the kernel has reset the QP.
    ///
    /// The epoch and the MSN counter carry on, as they do in the kernel driver.
    pub fn rewind(&mut self) {
        self.shadow.publish();
        self.cursor.slot = 0;
        self.shadow.take_credit(0);
        self.open = false;
    }
}
