//! Completion queues: writing, arming, overrun and resizing.

use super::cqe::{Cqe, PHASE, TYPE_BYTE};
use super::doorbell::{
    Doorbell, Kind, Position, TOGGLE_MASK, check_index, ring_add, ring_distance,
};
use super::toggle::Toggle;
use super::{ContextId, Switches};
use crate::events::{Event, EventSource};
use crate::memory::Span;
use crate::model::CQE_BYTES;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAll,
}

/// The ring that a resize has left behind, until its cut-off CQE is acknowledged.
#[derive(Clone, Copy)]
struct Retired {
    depth: u32,
    after_cut_off: u32,
}

/// A CQ as the NIC sees it.
pub struct Cq {
    pub context: ContextId,
    pub toggle: Toggle,
    pub completions: EventSource,
    pub events: EventSource,
    ring: Span,
    producer: u32,
    phase: u8,
    consumer: Position,
    /// How many CQEs have been written since the last one that was solicited.
    since_solicited: u32,
    /// How many have been written since the last event.
    unannounced: u32,
    armed: Armed,
    retired: Option<Retired>,
    resize_toggle: u8,
    overrun: bool,
}

impl Cq {
    pub fn new(
        context: ContextId,
        ring: Span,
        toggle: Toggle,
        completions: EventSource,
        events: EventSource,
    ) -> Self {
        Self {
            context,
            toggle,
            completions,
            events,
            ring,
            producer: 0,
            phase: PHASE,
            consumer: Position::NEW,
            since_solicited: u32::MAX,
            unannounced: 0,
            armed: Armed::No,
            retired: None,
            resize_toggle: 0,
            overrun: false,
        }
    }

    pub fn depth(&self) -> u32 {
        self.ring.len() as u32 / CQE_BYTES
    }

    pub fn is_armed(&self) -> bool {
        self.armed != Armed::No
    }

    pub fn has_overrun(&self) -> bool {
        self.overrun
    }

    /// The CQEs that no doorbell has yet given back.
    fn unconsumed(&self) -> u32 {
        let consumer = if self.retired.is_some() { 0 } else { self.consumer.index };
        ring_distance(consumer, self.producer, self.depth())
    }

    /// Writes `cqe`, unless the ring is full. Then the CQ is dead for good.
    pub fn push(&mut self, cqe: Cqe, solicited: bool) -> bool {
        if !self.overrun && self.unconsumed() == self.depth() - 1 {
            self.overrun = true;
            self.events.raise(Event::CqError);
        }
        if !self.overrun {
            self.write(cqe);
            self.since_solicited =
                if solicited { 0 } else { self.since_solicited.saturating_add(1) };
            self.unannounced = self.unannounced.saturating_add(1);
            self.notify(solicited);
        }
        !self.overrun
    }

    pub(super) fn write(&mut self, Cqe(bytes): Cqe) {
        let offset = (self.producer * CQE_BYTES) as usize;
        self.ring.write(offset, &bytes[..TYPE_BYTE]);
        self.ring.write(offset + TYPE_BYTE + 1, &bytes[TYPE_BYTE + 1..]);
        self.ring.publish(offset + TYPE_BYTE, bytes[TYPE_BYTE] & !PHASE | self.phase);
        self.producer = ring_add(self.producer, 1, self.depth());
        if self.producer == 0 {
            self.phase ^= PHASE;
        }
    }

    fn notify(&mut self, solicited: bool) {
        if self.armed == Armed::ForAll || self.armed == Armed::ForSolicited && solicited {
            (self.armed, self.unannounced) = (Armed::No, 0);
            self.toggle.advance();
            self.completions.raise_completion();
        }
    }

    /// Ends the present ring with a cut-off CQE, for which one entry is always free.
    pub fn resize(&mut self, ring: Span, switches: &Switches) {
        self.resize_toggle = (self.resize_toggle + 1) & TOGGLE_MASK;
        if !switches.withhold_cut_off {
            self.write(Cqe::cut_off(self.resize_toggle));
        }
        self.retired = Some(Retired { depth: self.depth(), after_cut_off: self.producer });
        (self.ring, self.producer, self.phase) = (ring, 0, PHASE);
    }

    pub fn ring(&mut self, doorbell: &Doorbell, switches: &Switches) -> Result<(), &'static str> {
        if doorbell.kind == Kind::CutOffAck {
            return self.acknowledge_cut_off(doorbell);
        }
        check_index(doorbell, self.retired.map_or(self.depth(), |retired| retired.depth))?;
        self.consumer.precedes(doorbell)?;
        let consumed = || ring_distance(self.consumer.index, doorbell.index, self.depth());
        if self.retired.is_none() && consumed() > self.unconsumed() {
            return Err("its index is beyond the last CQE");
        }
        self.consumer = Position::of(doorbell);
        // An event may come between reading the toggle and ringing, so a stale one is no fault.
        match doorbell.kind {
            Kind::ArmAll if self.toggle.is_current(doorbell) => self.arm(Armed::ForAll, switches),
            Kind::ArmSolicited if self.toggle.is_current(doorbell) => {
                self.arm(Armed::ForSolicited, switches)
            }
            _ => {}
        }
        Ok(())
    }

    fn arm(&mut self, armed: Armed, switches: &Switches) {
        self.armed = self.armed.max(armed);
        // Older releases of stock arm only after they poll, and would sleep through what came in
        // between. An event for a CQE that has had one would upset perftest.
        let waiting = match switches.arm_fires_for_old_cqes {
            None => self.unconsumed().min(self.unannounced),
            Some(true) => self.unconsumed(),
            Some(false) => 0,
        };
        if waiting > 0 {
            self.notify(self.since_solicited < waiting);
        }
    }

    fn acknowledge_cut_off(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        let retired = self.retired.ok_or("no cut-off CQE is waiting for it")?;
        if self.toggle.page.is_some() && doorbell.toggle != self.resize_toggle {
            return Err("its toggle is not that of the cut-off CQE");
        }
        if doorbell.index != 0 {
            return Err("its index is not 0");
        }
        // The consumer may have wrapped on its way to the cut-off, with no doorbell to say so.
        let at_cut_off = self.consumer.moved_to(retired.after_cut_off);
        self.consumer.precedes(doorbell).or_else(|_| at_cut_off.precedes(doorbell))?;
        (self.consumer, self.retired) = (Position::of(doorbell), None);
        Ok(())
    }
}
