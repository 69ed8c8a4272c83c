//! Completion queues: writing, arming, overflow and resizing.

use std::sync::Arc;

use super::index::{DoorbellIndex, check_index, ring_add, ring_distance};
use super::notifier::Notifier;
use crate::chip::limits::CQE_BYTES;
use crate::dma::Dma;
use crate::event::{Event, Events};
use crate::hsi::cqe::{Cqe, PHASE, TYPE_BYTE};
use crate::hsi::doorbell::{Doorbell, Kind, TOGGLE_MASK};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAll,
}

/// The ring that a resize has left behind, until its cut-off CQE is acknowledged.
#[derive(Clone, Copy)]
struct OldRing {
    depth: u32,
    after_cut_off: u32,
}

pub struct Cq {
    pub dpi: u32,
    id: u32,
    notifier: Notifier,
    ring: Arc<dyn Dma>,
    depth: u32,
    producer: u32,
    phase: u8,
    consumer: DoorbellIndex,
    /// How many CQEs have been written since the last one that was solicited.
    since_solicited: u32,
    /// How many CQEs have been written since the last notification.
    since_notification: u32,
    armed: Armed,
    old_ring: Option<OldRing>,
    resize_toggle: u8,
    overflowed: bool,
}

impl Cq {
    pub fn new(id: u32, dpi: u32, ring: Arc<dyn Dma>, depth: u32, has_toggle: bool) -> Self {
        Self {
            dpi,
            id,
            notifier: Notifier::new(has_toggle),
            ring,
            depth,
            producer: 0,
            phase: PHASE,
            consumer: DoorbellIndex::NEW,
            since_solicited: u32::MAX,
            since_notification: 0,
            armed: Armed::No,
            old_ring: None,
            resize_toggle: 0,
            overflowed: false,
        }
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    pub fn is_armed(&self) -> bool {
        self.armed != Armed::No
    }

    pub fn has_overflowed(&self) -> bool {
        self.overflowed
    }

    /// The CQEs that no doorbell has yet given back.
    fn unconsumed(&self) -> u32 {
        let consumer = if self.old_ring.is_some() { 0 } else { self.consumer.index };
        ring_distance(consumer, self.producer, self.depth)
    }

    /// Writes `cqe`, unless the ring is full. Then the CQ is dead for good.
    pub fn push(&mut self, cqe: Cqe, solicited: bool, events: &mut Events) -> bool {
        if !self.overflowed && self.unconsumed() == self.depth - 1 {
            self.overflowed = true;
            events.push(Event::CqOverflow { cq: self.id });
        }
        if !self.overflowed {
            self.write(cqe);
            self.since_solicited =
                if solicited { 0 } else { self.since_solicited.saturating_add(1) };
            self.since_notification = self.since_notification.saturating_add(1);
            self.notify(solicited, events);
        }
        !self.overflowed
    }

    /// Writes `cqe` with no check for room, and no notification.
    pub fn write(&mut self, Cqe(mut bytes): Cqe) {
        let offset = u64::from(self.producer * CQE_BYTES);
        bytes[TYPE_BYTE] = bytes[TYPE_BYTE] & !PHASE | self.phase;
        let (up_to_phase, rest) = bytes.split_at(TYPE_BYTE + 1);
        self.ring.write(offset + up_to_phase.len() as u64, rest);
        self.ring.write(offset, up_to_phase);
        self.producer = ring_add(self.producer, 1, self.depth);
        if self.producer == 0 {
            self.phase ^= PHASE;
        }
    }

    fn notify(&mut self, solicited: bool, events: &mut Events) {
        if self.armed == Armed::ForAll || self.armed == Armed::ForSolicited && solicited {
            (self.armed, self.since_notification) = (Armed::No, 0);
            let toggle = self.notifier.raise();
            self.announce(toggle, events);
        }
    }

    fn announce(&self, toggle: Option<u8>, events: &mut Events) {
        events.queue.extend(toggle.map(|toggle| Event::CqNotification { cq: self.id, toggle }));
    }

    /// Ends the present ring with a cut-off CQE, for which one entry is always free.
    pub fn resize(&mut self, ring: Arc<dyn Dma>, depth: u32, withhold_cut_off: bool) {
        self.resize_toggle = (self.resize_toggle + 1) & TOGGLE_MASK;
        if !withhold_cut_off {
            self.write(Cqe::cut_off(self.resize_toggle));
        }
        self.old_ring = Some(OldRing { depth: self.depth, after_cut_off: self.producer });
        (self.ring, self.depth, self.producer, self.phase) = (ring, depth, 0, PHASE);
    }

    /// Takes a doorbell. `fires_for_old_cqes` is a test's choice of what an arm does.
    pub fn ring(
        &mut self,
        doorbell: &Doorbell,
        fires_for_old_cqes: Option<bool>,
        events: &mut Events,
    ) -> Result<(), &'static str> {
        let armed = match doorbell.kind {
            Kind::CutOffAck => return self.acknowledge_cut_off(doorbell),
            Kind::CqArmEna => {
                let toggle = self.notifier.enable();
                self.announce(toggle, events);
                return Ok(());
            }
            Kind::CqArmAll => Armed::ForAll,
            Kind::CqArmSolicited => Armed::ForSolicited,
            _ => Armed::No,
        };
        self.consume(doorbell)?;
        if armed != Armed::No && self.notifier.accepts(doorbell) {
            self.armed = self.armed.max(armed);
            // Older releases of stock arm only after they poll, and would sleep through what came
            // in between. An event for a CQE that has had one would upset perftest.
            let waiting = match fires_for_old_cqes {
                None => self.unconsumed().min(self.since_notification),
                Some(true) => self.unconsumed(),
                Some(false) => 0,
            };
            if waiting > 0 {
                self.notify(self.since_solicited < waiting, events);
            }
        }
        Ok(())
    }

    fn consume(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        check_index(doorbell, self.old_ring.map_or(self.depth, |old| old.depth))?;
        self.consumer.precedes(doorbell)?;
        let consumed = || ring_distance(self.consumer.index, doorbell.index, self.depth);
        if self.old_ring.is_none() && consumed() > self.unconsumed() {
            return Err("its index is beyond the last CQE");
        }
        self.consumer = DoorbellIndex::of(doorbell);
        Ok(())
    }

    fn acknowledge_cut_off(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        let old = self.old_ring.ok_or("no cut-off CQE is waiting for it")?;
        if self.notifier.has_toggle() && doorbell.toggle != self.resize_toggle {
            return Err("its toggle is not that of the cut-off CQE");
        }
        if doorbell.index != 0 {
            return Err("its index is not 0");
        }
        // The consumer may have wrapped on its way to the cut-off, with no doorbell to say so.
        let at_cut_off = self.consumer.moved_to(old.after_cut_off);
        self.consumer.precedes(doorbell).or_else(|_| at_cut_off.precedes(doorbell))?;
        (self.consumer, self.old_ring) = (DoorbellIndex::of(doorbell), None);
        Ok(())
    }
}
