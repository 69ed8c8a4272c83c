//! What a send queue does now and then: refuse, open, wrap, push, roll back and rewind.

use std::sync::Arc;

use super::{Head, Mark, Measured, SendRing};
use crate::abi::hardware::{DOORBELL_EPOCH, DOORBELL_INDEX, MAX_WQE_SLOTS, Slot, wqe_flag};
use crate::error::{Error, Refused, Result};
use crate::queue::barrier;
use crate::queue::owner::Owner;
use crate::queue::push::Pusher;
use crate::queue::shadow::Held;
use crate::wqe::payload::Payload;

const VERB: &str = "post_send";
/// A UD QP of a P4 chip stalls after twice this many WQEs, unless it is modified in between.
const STALL_PERIOD: u32 = 1 << 22;

/// What must be seen to between requests. The shadow queue's credit runs out when one is due.
pub(super) struct Duties {
    owner: Arc<dyn Owner>,
    /// The QP has been seen ready to send since its last reset.
    pub open: bool,
    signal_when_full: bool,
    /// The position of the last request that was signalled only because the queue was full.
    forced_signal: Option<u32>,
    stall_due: Option<u32>,
}

impl Duties {
    pub fn new(owner: Arc<dyn Owner>, signal_when_full: bool, stalls: bool) -> Self {
        let stall_due = stalls.then_some(STALL_PERIOD);
        Self { owner, open: false, signal_when_full, forced_signal: None, stall_due }
    }
}

impl<T: Held> SendRing<T> {
    /// As [`stage`](Self::stage), for any state of affairs.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn stage_carefully<P: Payload + ?Sized>(
        &mut self,
        head: &Head,
        payload: &P,
        held: T,
    ) -> Result<(), Refused<T>> {
        let measured = match self.admit(head, payload) {
            Ok(measured) => measured,
            Err(error) => return Err(Refused::new(error, held)),
        };
        let with_signal = Head { flags: head.flags | self.force_signal(head.flags), ..*head };
        let mut wqe = [Slot::default(); MAX_WQE_SLOTS];
        // SAFETY: any WQE fits, and `admit` has taken credit.
        unsafe {
            self.build(wqe.as_mut_ptr(), with_signal, measured, payload);
            self.enter(self.shape, self.cursor.index(), *head, measured, held);
        }
        self.place(&wqe[..measured.slots as usize]);
        Ok(())
    }

    fn admit<P: Payload + ?Sized>(&mut self, head: &Head, payload: &P) -> Result<Measured> {
        if !self.duties.open {
            self.open()?;
        }
        let measured =
            self.measure(&head.operation, payload).map_err(|fault| fault.in_verb(VERB))?;
        let (position, room) = (self.shadow.position(), self.shadow.room());
        if room == 0 {
            return Err(Error::QueueFull { verb: VERB, depth: self.shadow.depth() });
        }
        let mut credit = (room - u32::from(self.duties.signal_when_full)).max(1);
        if let Some(due) = &mut self.duties.stall_due {
            if *due == position {
                self.duties.owner.prevent_stall();
                *due = position.wrapping_add(STALL_PERIOD);
            }
            credit = credit.min(due.wrapping_sub(position));
        }
        self.shadow.take_credit(credit);
        Ok(measured)
    }

    fn open(&mut self) -> Result<()> {
        let settings = self.duties.owner.open_for_sends()?;
        self.cursor.psn = settings.first_psn;
        self.mtu = settings.mtu.bytes().min(settings.max_message);
        self.max_message = settings.max_message;
        self.duties.open = true;
        if self.duties.stall_due.is_none() {
            let last_place = self.duties.signal_when_full.into();
            self.shadow.set_window(self.shadow.depth().saturating_sub(last_place));
        }
        Ok(())
    }

    fn close(&mut self) {
        self.duties.open = false;
        self.shadow.set_window(0);
    }

    /// The flag that the next request needs if it would fill the queue with no CQE to come.
    fn force_signal(&mut self, flags: u8) -> u8 {
        let (Duties { signal_when_full, forced_signal, .. }, shadow) = (&self.duties, &self.shadow);
        let is_signaled = |flags: u8| flags & wqe_flag::SIGNAL != 0;
        let mut outstanding = (1..shadow.depth()).map(|age| shadow.position().wrapping_sub(age));
        let stuck = *signal_when_full
            && !is_signaled(flags)
            && shadow.room() <= 1
            && !outstanding
                .any(|at| is_signaled(shadow.record(at).flags) || *forced_signal == Some(at));
        if !stuck {
            return 0;
        }
        self.duties.forced_signal = Some(shadow.position());
        wqe_flag::SIGNAL
    }

    /// The `count`th slot of the WQE at `index`, across the ring's end if need be.
    fn slot_of(&self, index: u32, count: u32) -> *mut Slot {
        let (slot, slots) = (self.shape.slot(index) + count, self.shape.slot(self.entries));
        self.ring.wrapping_add(if slot < slots { slot } else { slot - slots } as usize)
    }

    /// Copies a WQE to the cursor, and moves that on.
    fn place(&mut self, wqe: &[Slot]) {
        let (index, stride) = (self.cursor.index(), self.shape.stride(wqe.len() as u32));
        for (count, slot) in (0..).zip(wqe) {
            // SAFETY: the slot is inside the ring, and the request has credit.
            unsafe { self.slot_of(index, count).write(*slot) };
        }
        self.cursor.doorbell += u64::from(stride);
        if index + stride >= self.entries {
            self.cursor.doorbell =
                (self.cursor.doorbell - u64::from(self.entries)) ^ DOORBELL_EPOCH;
        }
    }

    /// A push announces the WQEs before it too, so a doorbell is needed only for those after.
    #[inline(never)]
    pub(super) fn commit_by_push(&mut self) {
        let (mut position, end) = (self.shadow.published(), self.shadow.position());
        self.wants_push = false;
        self.shadow.publish();
        barrier::wqes_before_doorbell();
        // SAFETY: the device only reads the ring, and nothing writes it while this lasts.
        let ring = unsafe {
            std::slice::from_raw_parts(self.ring, self.shape.slot(self.entries) as usize)
        };
        let (mut index, mut announced) = (self.shadow.record(position).start.into(), true);
        while position != end {
            position = position.wrapping_add(1);
            let next = if position == end {
                self.cursor.index()
            } else {
                self.shadow.record(position).start.into()
            };
            let rest = &ring[self.shape.slot(index) as usize..];
            announced = false;
            if let (Some(pusher), Some(used)) = (&mut self.pusher, Pusher::takes(rest[0][0] as u32))
            {
                let before_end = rest.len().min(used as usize);
                pusher.push(
                    index,
                    [&rest[..before_end], &ring[..used as usize - before_end]],
                    next,
                );
                announced = true;
            }
            index = next;
        }
        if !announced {
            self.doorbell.ring(self.cursor.doorbell);
        }
    }

    /// Takes back what was staged since `mark`, PSNs included. Returns what it held, oldest first.
    pub fn roll_back(&mut self, mark: &Mark) -> Vec<T> {
        let staged = self.staged_since(mark);
        let mut held: Vec<T> = (0..staged).map_while(|_| self.shadow.pop()).collect();
        held.reverse();
        self.cursor = mark.cursor;
        // The credit may include the last place, whose request must be looked at for a signal.
        self.shadow.take_credit(0);
        self.duties.forced_signal.take_if(|at| at.wrapping_sub(mark.position) < staged);
        // The mark may be from before the first PSN was known.
        if !mark.was_open {
            self.close();
        }
        held
    }

    /// Goes back to the ring's start, once the kernel has reset the QP.
    ///
    /// The epoch and the MSN counter carry on, as they do in the kernel driver.
    pub fn rewind(&mut self) {
        self.shadow.publish();
        self.cursor.doorbell &= !DOORBELL_INDEX;
        self.close();
    }
}
