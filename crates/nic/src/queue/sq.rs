//! A send ring, and how far the NIC has come in it.

use std::collections::VecDeque;
use std::sync::Arc;

use zerocopy::transmute;

use super::index::{DoorbellIndex, ring_add, ring_distance};
use super::retransmit::Table;
use crate::chip::Chip;
use crate::chip::limits::{HEADER_SLOTS, RESERVED_WQES, SLOT_BYTES, STATIC_SLOTS, VARIABLE_SGES};
use crate::dma::Dma;
use crate::hsi::doorbell::Doorbell;
use crate::hsi::wqe::{Header, Slot, sge};
use crate::transport::PsnRange;
use crate::wire::Sge;

/// A WQE that the NIC has fetched and not completed.
#[derive(Clone, Copy)]
pub struct SendWqe {
    /// Its doorbell index.
    pub position: u32,
    pub header: Header,
    /// Its PSNs, and the index of its entry in the retransmit table.
    pub recorded: Option<(PsnRange, u32)>,
}

pub struct SendQueue {
    pub variable: bool,
    pub table: Option<Table>,
    pub fetched: VecDeque<SendWqe>,
    /// How many WQEs have been completed since the last reset.
    pub completed: u64,
    /// The count of completed WQEs that the next CQE is to report.
    pub unreported: Option<u64>,
    /// The producer index at which a push began.
    pub push_start: Option<u32>,
    ring: Arc<dyn Dma>,
    /// The ring's length as doorbells count it: in slots if variable, else in WQEs.
    pub depth: u32,
    producer: DoorbellIndex,
    next: u32,
}

impl SendQueue {
    pub fn new(ring: Arc<dyn Dma>, depth: u32, variable: bool, table: Option<Table>) -> Self {
        Self {
            variable,
            table,
            fetched: VecDeque::new(),
            completed: 0,
            unreported: None,
            push_start: None,
            ring,
            depth,
            producer: DoorbellIndex::NEW,
            next: 0,
        }
    }

    pub fn reset(&mut self) {
        let mut table = self.table.take();
        table.iter_mut().for_each(Table::reset);
        *self = Self {
            producer: DoorbellIndex::AFTER_RESET,
            ..Self::new(self.ring.clone(), self.depth, self.variable, table)
        };
    }

    /// The index that a CQE gives for this many completed WQEs.
    pub fn sq_cons_idx(&self, completed: u64) -> u16 {
        (completed % u64::from(self.depth)) as u16
    }

    /// P4 may complete out of order unless some WQEs stay free. Later chips need no reserve.
    pub fn ring(&mut self, doorbell: &Doorbell, chip: Chip) -> Result<(), &'static str> {
        let oldest = self.fetched.front().map_or(self.next, |wqe| wqe.position);
        self.producer.produce(doorbell, oldest, self.depth)?;
        let free = self.depth - ring_distance(oldest, doorbell.index, self.depth);
        if chip == Chip::P4 && free < RESERVED_WQES {
            return Err("it uses some of the 128 WQEs that must stay free");
        }
        Ok(())
    }

    pub fn has_unfetched(&self) -> bool {
        self.next != self.producer.index
    }

    /// Takes the next WQE, of which there must be one. If its size is bad, no other may follow.
    pub fn fetch(&mut self) -> Result<(), &'static str> {
        let (position, header) = (self.next, self.header(self.next));
        self.fetched.push_back(SendWqe { position, header, recorded: None });
        if !(HEADER_SLOTS..=self.max_wqe_slots()).contains(&header.slots()) {
            return Err("its size is less than a header, or more than the largest WQE");
        }
        let step = if self.variable { header.slots() } else { 1 };
        if step > ring_distance(position, self.producer.index, self.depth) {
            return Err("its size reaches past the doorbell's index");
        }
        self.next = ring_add(position, step, self.depth);
        Ok(())
    }

    /// Completes the next WQE, which no doorbell need have announced.
    pub fn pass_over(&mut self) -> Header {
        let header = self.header(self.next);
        let step = if self.variable { header.slots() } else { 1 };
        self.next = ring_add(self.next, step, self.depth);
        self.producer.index = self.next;
        self.completed += 1;
        header
    }

    fn max_wqe_slots(&self) -> u32 {
        if self.variable { HEADER_SLOTS + VARIABLE_SGES } else { STATIC_SLOTS }
    }

    /// The `nth` slot of the WQE at `position`, which may wrap the ring's end.
    fn slot(&self, position: u32, nth: u32) -> Slot {
        let index = match self.variable {
            true => ring_add(position, nth, self.depth),
            false => position * STATIC_SLOTS + nth,
        };
        self.ring.load(index * SLOT_BYTES)
    }

    fn header(&self, position: u32) -> Header {
        transmute!([self.slot(position, 0), self.slot(position, 1)])
    }

    /// The WQE at `position`, as far as its size says.
    pub fn bytes(&self, position: u32) -> Vec<u8> {
        let slots = self.header(position).slots().clamp(HEADER_SLOTS, self.max_wqe_slots());
        (0..slots).flat_map(|nth| self.slot(position, nth)).collect()
    }

    fn data(&self, wqe: &SendWqe) -> impl Iterator<Item = Slot> {
        let position = wqe.position;
        (HEADER_SLOTS..wqe.header.slots()).map(move |nth| self.slot(position, nth))
    }

    /// A WQE's SGEs. An inline one has none.
    pub fn sges(&self, wqe: &SendWqe) -> impl Iterator<Item = Sge> {
        let count = if wqe.header.is_inline() { 0 } else { usize::MAX };
        self.data(wqe).take(count).map(sge)
    }

    /// Copies inline data, which always fits one packet.
    pub fn read_inline(&self, wqe: &SendWqe, out: &mut [u8]) {
        for (chunk, slot) in out.chunks_mut(SLOT_BYTES as usize).zip(self.data(wqe)) {
            chunk.copy_from_slice(&slot[..chunk.len()]);
        }
    }
}
