//! Receiving: frames are read where the sender built them.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::capture::Capture;
use super::ring::{Label, Ring};
use super::signal;
use super::station::Station;
use super::table::{MAX_STATIONS, PENDING_WORDS, StationId};

const WORD_BITS: usize = u64::BITS as usize;

/// The receiving half of a link.
pub struct Receiver {
    rings: Vec<Option<Ring>>,
    /// Slots yet to have their turn in this round, so that no sender starves another.
    round: [u64; PENDING_WORDS],
    capture: Option<Capture>,
    station: Arc<Station>,
}

impl Receiver {
    pub(super) fn new(station: Arc<Station>, capture: Option<Capture>) -> Self {
        let rings = (0..MAX_STATIONS).map(|_| None).collect();
        Self { rings, round: [0; PENDING_WORDS], capture, station }
    }

    /// The next frame. Those of one sender come in order.
    ///
    /// This also takes the news that a full ring has room, so retry held-back sends afterwards.
    pub fn receive(&mut self) -> Option<Frame<'_>> {
        let room = &self.station.slot_of(self.station.id()).room;
        if room.load(Relaxed) != 0 {
            room.swap(0, SeqCst);
        }
        let (slot, label) = loop {
            let slot = self.next_turn()?;
            if let Some(label) = self.peek(slot) {
                break (slot, label);
            }
        };
        let frame = Frame { ring: self.rings[slot].as_mut()?, label, station: &self.station };
        if let Some(capture) = &self.capture {
            // A sender that captures to the same file has written it already.
            if self.station.slot_of(label.from).identity.capture.load(Relaxed) != capture.id() {
                capture.record(&frame);
            }
        }
        Some(frame)
    }

    fn next_turn(&mut self) -> Option<usize> {
        if self.round == [0; PENDING_WORDS] {
            let pending = &self.station.slot_of(self.station.id()).pending;
            self.round = pending.each_ref().map(|word| word.load(SeqCst));
        }
        let (index, word) = self.round.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
        let bit = word.trailing_zeros() as usize;
        *word &= *word - 1;
        Some(index * WORD_BITS + bit)
    }

    /// Finds a frame from `slot`, or else clears its pending bit.
    fn peek(&mut self, slot: usize) -> Option<Label> {
        if let Some(label) = self.first_for_us(slot) {
            return Some(label);
        }
        let (word, bit) = (slot / WORD_BITS, 1 << (slot % WORD_BITS));
        self.station.slot_of(self.station.id()).pending[word].fetch_and(!bit, SeqCst);
        // A sender that saw the bit still set has not set it again.
        let label = self.first_for_us(slot)?;
        self.station.slot_of(self.station.id()).pending[word].fetch_or(bit, SeqCst);
        Some(label)
    }

    /// Skips frames that were meant for an earlier station in our slot.
    fn first_for_us(&mut self, slot: usize) -> Option<Label> {
        let station = &*self.station;
        let ring = match &mut self.rings[slot] {
            Some(ring) => ring,
            unmapped => unmapped.insert(station.fabric.ring(slot, station.id().slot())?),
        };
        loop {
            let label = ring.peek()?;
            if label.to == station.id() {
                return Some(label);
            }
            drop(Frame { ring, label, station });
        }
    }
}

/// A received IP packet. Dropping it gives its room back to the sender.
pub struct Frame<'a> {
    ring: &'a mut Ring,
    label: Label,
    station: &'a Station,
}

impl Frame<'_> {
    /// The station that sent it.
    pub fn sender(&self) -> StationId {
        self.label.from
    }
}

impl Deref for Frame<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.ring.front(self.label)
    }
}

impl Drop for Frame<'_> {
    fn drop(&mut self) {
        if self.ring.pop(self.label) {
            let slot = self.station.slot_of(self.label.from);
            slot.room.store(1, SeqCst);
            signal::notify(&slot.signal);
        }
    }
}
