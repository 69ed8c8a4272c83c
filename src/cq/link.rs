//! The poller's end of a send or receive queue, and the handle by which CQEs name it.
#![expect(unsafe_code, reason = "retires from the shadow queue")]

use std::sync::{Arc, Weak};

use super::retired::Retired;
use crate::abi::capabilities::WqeMode;
use crate::abi::hardware::{Cqe, wqe_flag};
use crate::queue::lock::SpinLock;
use crate::queue::owner::Owner;
use crate::queue::shadow::{Consumer, Held, Record};
use crate::queue::shared_recv::SharedRecvRing;

/// What a QP's CQEs carry. It is never an address, so a bad one cannot lead astray.
///
/// It holds the QP's seats in the tables of its two CQs, and a serial number that is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    const SEAT_BITS: u32 = 20;
    pub const SEATS: u32 = 1 << Self::SEAT_BITS;

    pub fn new(send_seat: u32, recv_seat: u32, serial: u32) -> Self {
        let serial = u64::from(serial % 0xff_ffff + 1);
        Self(u64::from(send_seat) | u64::from(recv_seat) << Self::SEAT_BITS | serial << 40)
    }

    #[inline(always)]
    pub fn send_seat(self) -> usize {
        (self.0 as u32 % Self::SEATS) as usize
    }

    #[inline(always)]
    pub fn recv_seat(self) -> usize {
        Self(self.0 >> Self::SEAT_BITS).send_seat()
    }
}

/// An SRQ, as the pollers of its QPs see it.
pub type SharedRing<T> = Arc<SpinLock<SharedRecvRing<T>>>;

/// A queue whose requests retire in the order of posting.
pub struct InOrder<T> {
    shadow: Consumer<T>,
    /// The device's index of the oldest outstanding request.
    index: u32,
    /// Where that index wraps.
    entries: u32,
}

impl<T: Held> InOrder<T> {
    pub fn new(shadow: Consumer<T>, entries: u32) -> Self {
        Self { shadow, index: 0, entries }
    }

    pub fn outstanding(&mut self) -> u32 {
        self.shadow.outstanding()
    }

    fn step(&mut self, count: u32) {
        self.index = (self.index + count) % self.entries;
    }

    /// How many outstanding requests lie before a CQE's index, if that is possible.
    pub fn before(&mut self, index: u32) -> Option<u32> {
        let count = (index + self.entries - self.index) % self.entries;
        self.shadow.has(count).then_some(count)
    }

    /// How many outstanding requests there are up to and with the one that starts at `slot`.
    fn through_slot(&mut self, slot: u32) -> Option<u32> {
        // SAFETY: the range covers outstanding requests.
        (0..self.shadow.outstanding())
            .find(|&age| u32::from(unsafe { self.shadow.peek(age) }.0.start) == slot)
            .map(|age| age + 1)
    }

    /// The age of the first of `count` good sends that the caller must see.
    ///
    /// # Safety
    /// That many must be outstanding.
    #[inline(always)]
    unsafe fn first_to_report(&self, count: u32) -> Option<u32> {
        // SAFETY: passed on to the caller.
        (0..count).find(|&age| unsafe { self.is_reported(age) })
    }

    /// Whether the caller must see a good send, which must be outstanding.
    #[inline(always)]
    unsafe fn is_reported(&self, age: u32) -> bool {
        // SAFETY: passed on to the caller.
        let (record, held) = unsafe { self.shadow.peek(age) };
        record.flags & wqe_flag::SIGNAL != 0 || !held.is_nothing()
    }

    /// Retires up to `count` good sends. It stops after the first that the caller must see, and
    /// returns that, and how many of `count` are left.
    ///
    /// # Safety
    /// `count` must be at least 1, and that many must be outstanding.
    pub unsafe fn retire_sends(&mut self, count: u32, qp_number: u32) -> (Option<Retired<T>>, u32) {
        // SAFETY: the request is outstanding, and the older ones hold nothing.
        let (found, age, request) = unsafe {
            let found = self.first_to_report(count);
            let age = found.unwrap_or(count - 1);
            (found, age, self.shadow.retire(age))
        };
        self.step(age + 1);
        (found.map(|_| Retired::sent(request, qp_number)), count - age - 1)
    }

    /// The same for the sends before `index`, if that is further on in this lap and has one to
    /// report. Returns that, and whether it was the last.
    #[inline(always)]
    pub fn retire_sends_routinely(&mut self, index: u32) -> Option<((Record, T), bool)> {
        let count = index.wrapping_sub(self.index);
        if index >= self.entries || count == 0 || !self.shadow.has(count) {
            return None;
        }
        // SAFETY: that many are outstanding, and those before the one found hold nothing.
        unsafe {
            // The commonest case, spared the search.
            if self.is_reported(0) {
                self.index += 1;
                return Some((self.shadow.retire(0), count == 1));
            }
            let age = self.first_to_report(count)?;
            self.index += age + 1;
            Some((self.shadow.retire(age), self.index == index))
        }
    }

    #[inline(always)]
    fn retire_receive(&mut self, tag: u32) -> Option<(u64, T)> {
        if tag != self.index || !self.shadow.has(1) {
            return None;
        }
        self.index = if tag + 1 == self.entries { 0 } else { tag + 1 };
        // SAFETY: it is outstanding.
        let (record, held) = unsafe { self.shadow.retire(0) };
        Some((record.id, held))
    }

    /// Retires the oldest request, whatever became of it.
    pub fn retire_oldest(&mut self, qp_number: u32) -> Option<Retired<T>> {
        let request = self.shadow.pop()?;
        self.step(1);
        Some(Retired::sent(request, qp_number))
    }

    /// Retires everything as flushed, and expects the device to start again at index 0.
    pub fn drain(&mut self, qp_number: u32, into: &mut Vec<Retired<T>>) {
        into.extend(std::iter::from_fn(|| self.retire_oldest(qp_number)).map(Retired::flushed));
        self.index = 0;
    }
}

/// Where a QP's receives come from.
pub enum Receives<T> {
    Own(InOrder<T>),
    Shared(SharedRing<T>),
}

impl<T: Held> Receives<T> {
    /// Retires the receive that a CQE names, if there is such a one.
    pub fn retire(&mut self, cqe: &Cqe, qp_number: u32) -> Option<Retired<T>> {
        let request = match self {
            Self::Own(queue) => queue.retire_receive(cqe.tag()),
            Self::Shared(ring) => ring.lock().retire(cqe.tag()),
        };
        Some(Retired::received(request?, qp_number, cqe))
    }
}

/// One queue of a QP, in the table of its CQ.
pub struct Link<Q> {
    pub handle: Handle,
    pub qp_number: u32,
    /// The library has begun to flush it, so the device's CQEs no longer count.
    pub flushing: bool,
    /// An error CQE has come, so no later request has succeeded.
    pub failed: bool,
    wqe_mode: WqeMode,
    pub queue: Q,
    pub owner: Weak<dyn Owner>,
}

impl<Q> Link<Q> {
    pub fn new(
        handle: Handle,
        qp_number: u32,
        wqe_mode: WqeMode,
        queue: Q,
        owner: Weak<dyn Owner>,
    ) -> Self {
        Self { handle, qp_number, flushing: false, failed: false, wqe_mode, queue, owner }
    }
}

pub type SendLink<T> = Link<InOrder<T>>;
pub type RecvLink<T> = Link<Receives<T>>;

impl<T: Held> SendLink<T> {
    /// How many requests an error CQE retires, of which the last failed.
    pub fn through_failure(&mut self, cqe: &Cqe) -> Option<u32> {
        match self.wqe_mode {
            // An erratum: the index is then the start slot of the WQE that failed.
            WqeMode::Variable => self.queue.through_slot(cqe.send_index()),
            WqeMode::Static => self.queue.before(cqe.send_index()).filter(|&count| count > 0),
        }
    }
}

/// The queues of one direction on a CQ, by seat.
pub struct Table<Q>(Vec<Option<Link<Q>>>);

impl<Q> Default for Table<Q> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Q> Table<Q> {
    #[inline(always)]
    pub fn find(&mut self, seat: usize, handle: Handle) -> Option<&mut Link<Q>> {
        self.0.get_mut(seat)?.as_mut().filter(|link| link.handle == handle)
    }

    pub fn insert(&mut self, seat: usize, link: Link<Q>) {
        if self.0.len() <= seat {
            self.0.resize_with(seat + 1, || None);
        }
        self.0[seat] = Some(link);
    }

    pub fn remove(&mut self, seat: usize, handle: Handle) {
        if self.find(seat, handle).is_some() {
            self.0[seat] = None;
        }
    }
}

impl<T: Held> Table<Receives<T>> {
    /// The receive that a good CQE names, and its QP's number, if that takes no call.
    #[inline(always)]
    pub fn take_routinely(&mut self, cqe: &Cqe) -> Option<((u64, T), u32)> {
        let handle = Handle(cqe.body[1]);
        let link = self.find(handle.recv_seat(), handle).filter(|link| !link.flushing)?;
        let request = match &mut link.queue {
            Receives::Own(queue) => queue.retire_receive(cqe.tag()),
            Receives::Shared(ring) => ring.try_lock()?.retire(cqe.tag()),
        };
        Some((request?, link.qp_number))
    }
}
