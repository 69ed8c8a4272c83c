//! Receive rings: a QP's own, and shared ones.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::index::{DoorbellIndex, ring_add, ring_distance};
use super::notifier::Notifier;
use crate::chip::limits::{HEADER_SLOTS, SLOT_BYTES, VARIABLE_SGES};
use crate::dma::Dma;
use crate::event::{Event, Events};
use crate::hsi::doorbell::{Doorbell, Kind};
use crate::hsi::wqe::{Header, sge};
use crate::wire::Sge;

/// A copy of a receive WQE. An SRQ's entry may be written again before its message ends.
#[derive(Clone, Copy)]
pub struct ReceiveWqe {
    pub header: Header,
    /// The protection domain of its keys.
    pub pd: u32,
    data: [u8; (VARIABLE_SGES * SLOT_BYTES) as usize],
    data_bytes: usize,
}

impl ReceiveWqe {
    pub fn check(&self) -> Result<(), &'static str> {
        if !self.header.is_receive() {
            Err("its type is not that of a receive")
        } else if self.header.data_slots() == 0 {
            Err("it has no SGE, and needs one even for no bytes")
        } else if self.data_bytes < (self.header.data_slots() * SLOT_BYTES) as usize {
            Err("its size is more than the ring's entries hold")
        } else {
            Ok(())
        }
    }

    pub fn sges(&self) -> impl Iterator<Item = Sge> {
        self.data[..self.data_bytes].as_chunks().0.iter().copied().map(sge)
    }

    pub fn capacity(&self) -> u64 {
        self.sges().map(|buffer| u64::from(buffer.length)).sum()
    }

    pub fn bytes(&self) -> Vec<u8> {
        [self.header.as_bytes(), &self.data[..self.data_bytes]].concat()
    }
}

pub struct ReceiveQueue {
    ring: Arc<dyn Dma>,
    wqe_slots: u32,
    depth: u32,
    pd: u32,
    producer: DoorbellIndex,
    consumer: u32,
}

impl ReceiveQueue {
    pub fn new(ring: Arc<dyn Dma>, depth: u32, wqe_slots: u32, pd: u32) -> Self {
        Self { ring, wqe_slots, depth, pd, producer: DoorbellIndex::NEW, consumer: 0 }
    }

    pub fn reset(&mut self) {
        (self.producer, self.consumer) = (DoorbellIndex::AFTER_RESET, 0);
    }

    /// The index of the oldest entry that has no CQE, given whether one is being filled.
    pub fn oldest_incomplete(&self, filling: bool) -> u32 {
        ring_add(self.consumer, self.depth - u32::from(filling), self.depth)
    }

    fn available(&self) -> u32 {
        ring_distance(self.consumer, self.producer.index, self.depth)
    }

    pub fn ring(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        self.producer.produce(doorbell, self.consumer, self.depth)
    }

    /// Takes the next WQE, which no doorbell need have announced.
    pub fn take_unannounced(&mut self) -> Option<ReceiveWqe> {
        self.producer.index = ring_add(self.consumer, 1, self.depth);
        self.take()
    }

    pub fn take(&mut self) -> Option<ReceiveWqe> {
        if self.available() == 0 {
            return None;
        }
        let offset = self.consumer * self.wqe_slots * SLOT_BYTES;
        self.consumer = ring_add(self.consumer, 1, self.depth);
        let header: Header = self.ring.load(offset);
        let data_bytes =
            (header.data_slots().min(self.wqe_slots - HEADER_SLOTS) * SLOT_BYTES) as usize;
        let mut receive = ReceiveWqe { header, pd: self.pd, data: [0; _], data_bytes };
        self.ring
            .read((offset + HEADER_SLOTS * SLOT_BYTES).into(), &mut receive.data[..data_bytes]);
        Some(receive)
    }
}

/// A shared receive queue.
pub struct Srq {
    pub dpi: u32,
    pub queue: ReceiveQueue,
    /// An event comes when a message leaves fewer entries than this. Zero is unarmed.
    pub limit: u32,
    id: u32,
    notifier: Notifier,
}

impl Srq {
    pub fn new(id: u32, dpi: u32, queue: ReceiveQueue, has_toggle: bool) -> Self {
        Self { dpi, queue, limit: 0, id, notifier: Notifier::new(has_toggle) }
    }

    pub fn ring(&mut self, doorbell: &Doorbell, events: &mut Events) -> Result<(), &'static str> {
        match doorbell.kind {
            Kind::SrqArmEna => {
                let toggle = self.notifier.enable();
                self.announce(toggle, events);
            }
            Kind::SrqArm if self.notifier.accepts(doorbell) => self.limit = doorbell.index,
            Kind::SrqArm => {}
            _ => self.queue.ring(doorbell)?,
        }
        Ok(())
    }

    pub fn take(&mut self, events: &mut Events) -> Option<ReceiveWqe> {
        let receive = self.queue.take()?;
        if self.queue.available() < self.limit {
            self.limit = 0;
            let toggle = self.notifier.raise();
            self.announce(toggle, events);
        }
        Some(receive)
    }

    fn announce(&self, toggle: Option<u8>, events: &mut Events) {
        events.queue.extend(toggle.map(|toggle| Event::SrqLimit { srq: self.id, toggle }));
    }
}
