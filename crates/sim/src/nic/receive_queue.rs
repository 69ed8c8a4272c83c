//! Receive rings: a QP's own, and shared ones.

use super::ContextId;
use super::doorbell::{Doorbell, Kind, Position, ring_add, ring_distance};
use super::toggle::Toggle;
use super::wqe::{Header, sge};
use crate::events::{Event, EventSource};
use crate::memory::Span;
use crate::model::{HEADER_SLOTS, SLOT_BYTES, VARIABLE_SGES};
use crate::wire::Remote;

/// A copy of a receive WQE. An SRQ's entry may be written again before its message ends.
#[derive(Clone, Copy)]
pub struct Receive {
    pub header: Header,
    /// The protection domain of its keys.
    pub pd: u32,
    data: [u8; (VARIABLE_SGES * SLOT_BYTES) as usize],
    data_bytes: usize,
}

impl Receive {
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

    pub fn buffers(&self) -> impl Iterator<Item = Remote> {
        self.data[..self.data_bytes].as_chunks().0.iter().copied().map(sge)
    }

    pub fn capacity(&self) -> u64 {
        self.buffers().map(|buffer| u64::from(buffer.length)).sum()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let header: [u8; size_of::<Header>()] = zerocopy::transmute!(self.header);
        [&header, &self.data[..self.data_bytes]].concat()
    }
}

pub struct ReceiveQueue {
    ring: Span,
    entry_slots: u32,
    depth: u32,
    pd: u32,
    producer: Position,
    consumer: u32,
}

impl ReceiveQueue {
    pub fn new(ring: Span, entry_slots: u32, pd: u32) -> Self {
        let depth = ring.len() as u32 / (entry_slots * SLOT_BYTES);
        Self { ring, entry_slots, depth, pd, producer: Position::NEW, consumer: 0 }
    }

    pub fn reset(&mut self) {
        (self.producer, self.consumer) = (Position::AFTER_RESET, 0);
    }

    pub fn depth(&self) -> u32 {
        self.depth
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
    pub fn take_unannounced(&mut self) -> Option<Receive> {
        self.producer.index = ring_add(self.consumer, 1, self.depth);
        self.take()
    }

    pub fn take(&mut self) -> Option<Receive> {
        if self.available() == 0 {
            return None;
        }
        let offset = (self.consumer * self.entry_slots * SLOT_BYTES) as usize;
        self.consumer = ring_add(self.consumer, 1, self.depth);
        let header: Header = self.ring.get(offset);
        let data_bytes =
            (header.data_slots().min(self.entry_slots - HEADER_SLOTS) * SLOT_BYTES) as usize;
        let mut receive = Receive { header, pd: self.pd, data: [0; _], data_bytes };
        self.ring.read(offset + size_of::<Header>(), &mut receive.data[..data_bytes]);
        Some(receive)
    }
}

/// A shared receive queue.
pub struct Srq {
    pub context: ContextId,
    pub queue: ReceiveQueue,
    pub max_sges: u32,
    pub toggle: Toggle,
    pub events: EventSource,
    /// An event comes when a message leaves fewer entries than this. Zero is unarmed.
    pub limit: u32,
    /// The driver has rung ARMENA, without which no event comes.
    pub arm_enabled: bool,
}

impl Srq {
    pub fn ring(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        if doorbell.kind == Kind::Srq {
            return self.queue.ring(doorbell);
        }
        if self.toggle.is_current(doorbell) {
            self.limit = doorbell.index;
        }
        Ok(())
    }

    pub fn take(&mut self) -> Option<Receive> {
        let receive = self.queue.take()?;
        if self.arm_enabled && self.queue.available() < self.limit {
            self.limit = 0;
            self.toggle.advance();
            self.events.raise(Event::SrqLimitReached);
        }
        Some(receive)
    }
}
