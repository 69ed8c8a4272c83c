//! A send ring, and how far the NIC has come in it.

use std::collections::VecDeque;

use zerocopy::transmute;

use super::doorbell::{Doorbell, Position, ring_add, ring_distance};
use super::retransmit::Table;
use super::wqe::{Header, Slot, sge};
use crate::memory::Span;
use crate::model::{HEADER_SLOTS, RESERVED_WQES, SLOT_BYTES, STATIC_SLOTS, VARIABLE_SGES};
use crate::transport::PsnRange;
use crate::wire::Remote;

/// A WQE that the NIC has fetched and not completed.
#[derive(Clone, Copy)]
pub struct Fetched {
    /// Its doorbell index.
    pub position: u32,
    pub header: Header,
    /// Its PSNs, and the index of its entry in the retransmit table.
    pub recorded: Option<(PsnRange, usize)>,
}

pub struct SendQueue {
    pub variable: bool,
    pub table: Option<Table>,
    pub fetched: VecDeque<Fetched>,
    /// How many WQEs have been completed since the last reset.
    pub completed: u64,
    /// The count of completed WQEs that the next CQE is to report.
    pub unreported: Option<u64>,
    /// The producer index at which a push began.
    pub push_start: Option<u32>,
    ring: Span,
    producer: Position,
    next: u32,
}

impl SendQueue {
    pub fn new(ring: Span, variable: bool, table: Option<Table>) -> Self {
        Self {
            variable,
            table,
            fetched: VecDeque::new(),
            completed: 0,
            unreported: None,
            push_start: None,
            ring,
            producer: Position::NEW,
            next: 0,
        }
    }

    pub fn reset(&mut self) {
        let mut table = self.table.take();
        table.iter_mut().for_each(Table::reset);
        *self =
            Self { producer: Position::AFTER_RESET, ..Self::new(self.ring, self.variable, table) };
    }

    fn slots(&self) -> u32 {
        self.ring.len() as u32 / SLOT_BYTES
    }

    /// The ring's length as doorbells count it.
    pub fn depth(&self) -> u32 {
        if self.variable { self.slots() } else { self.slots() / STATIC_SLOTS }
    }

    pub fn start_slot(&self, position: u32) -> u32 {
        if self.variable { position } else { position * STATIC_SLOTS }
    }

    /// The index that a CQE gives for this many completed WQEs.
    pub fn cqe_index(&self, completed: u64) -> u32 {
        (completed % u64::from(self.depth())) as u32
    }

    pub fn ring(&mut self, doorbell: &Doorbell) -> Result<(), &'static str> {
        let oldest = self.fetched.front().map_or(self.next, |wqe| wqe.position);
        self.producer.produce(doorbell, oldest, self.depth())?;
        let free = self.depth() - ring_distance(oldest, doorbell.index, self.depth());
        if !self.variable && free < RESERVED_WQES {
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
        self.fetched.push_back(Fetched { position, header, recorded: None });
        if !(HEADER_SLOTS..=self.max_wqe_slots()).contains(&header.slots()) {
            return Err("its size is less than a header, or more than the largest WQE");
        }
        let step = if self.variable { header.slots() } else { 1 };
        if step > ring_distance(position, self.producer.index, self.depth()) {
            return Err("its size reaches past the doorbell's index");
        }
        self.next = ring_add(position, step, self.depth());
        Ok(())
    }

    /// Completes the next WQE, which no doorbell need have announced.
    pub fn pass_over(&mut self) -> Header {
        let header = self.header(self.next);
        let step = if self.variable { header.slots() } else { 1 };
        self.next = ring_add(self.next, step, self.depth());
        self.producer.index = self.next;
        self.completed += 1;
        header
    }

    fn max_wqe_slots(&self) -> u32 {
        if self.variable { HEADER_SLOTS + VARIABLE_SGES } else { STATIC_SLOTS }
    }

    /// The `nth` slot of the WQE at `position`, which may wrap the ring's end.
    fn slot(&self, position: u32, nth: u32) -> Slot {
        let index = ring_add(self.start_slot(position), nth, self.slots());
        self.ring.get((index * SLOT_BYTES) as usize)
    }

    fn header(&self, position: u32) -> Header {
        transmute!([self.slot(position, 0), self.slot(position, 1)])
    }

    /// The WQE at `position`, as far as its size says.
    pub fn bytes(&self, position: u32) -> Vec<u8> {
        let slots = self.header(position).slots().clamp(HEADER_SLOTS, self.max_wqe_slots());
        (0..slots).flat_map(|nth| self.slot(position, nth)).collect()
    }

    fn data(&self, wqe: &Fetched) -> impl Iterator<Item = Slot> {
        let position = wqe.position;
        (HEADER_SLOTS..wqe.header.slots()).map(move |nth| self.slot(position, nth))
    }

    /// A WQE's buffers. An inline one has none.
    pub fn buffers(&self, wqe: &Fetched) -> impl Iterator<Item = Remote> {
        let count = if wqe.header.is_inline() { 0 } else { usize::MAX };
        self.data(wqe).take(count).map(sge)
    }

    /// Copies inline data, which always fits one packet.
    pub fn read_inline(&self, wqe: &Fetched, out: &mut [u8]) {
        for (chunk, slot) in out.chunks_mut(SLOT_BYTES as usize).zip(self.data(wqe)) {
            chunk.copy_from_slice(&slot[..chunk.len()]);
        }
    }
}
