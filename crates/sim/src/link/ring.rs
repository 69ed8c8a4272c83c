//! A ring of frames in shared memory, with one writer and one reader.
//!
//! Its positions outlive both: a new station in a slot goes on where the last one stopped.
#![expect(unsafe_code, reason = "lends out shared memory")]

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

use super::table::StationId;

/// The longest frame: a 4096-byte payload and room for every header.
pub const MAX_FRAME: usize = 4096 + 128;
pub const RING_BYTES: usize = 256 << 10;
const CACHE_LINE: usize = 64;
const LABEL_BYTES: usize = size_of::<Label>();
/// A record that starts near the end runs on into spare bytes, so none is ever split.
const MAX_RECORD: usize = record_bytes(MAX_FRAME);
const CAPACITY: usize = RING_BYTES - size_of::<Positions>() - MAX_RECORD;

/// What precedes each frame.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Label {
    pub length: u32,
    pub from: StationId,
    pub to: StationId,
}

#[repr(C, align(128))]
struct Apart<T>(T);

/// Counts of bytes, which never wrap.
#[repr(C)]
struct Positions {
    written: Apart<AtomicU64>,
    read: Apart<AtomicU64>,
    writer_waits: Apart<AtomicU32>,
}

const fn record_bytes(length: usize) -> usize {
    (LABEL_BYTES + length).next_multiple_of(CACHE_LINE)
}

/// One end of a ring.
pub struct Ring {
    memory: MmapRaw,
    /// The other end's position when last looked at, which spares its cache line.
    seen: u64,
}

impl Ring {
    pub fn new(memory: MmapRaw) -> Self {
        assert_eq!(memory.len(), RING_BYTES);
        Self { memory, seen: 0 }
    }

    fn positions(&self) -> &Positions {
        // SAFETY: the mapping is aligned and starts with these atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// At least `MAX_RECORD` bytes of the mapping follow the result.
    fn record(&self, position: u64) -> *mut u8 {
        let offset = size_of::<Positions>() + (position % CAPACITY as u64) as usize;
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    /// Whether a frame fits. If not, the reader is asked to tell when it has made room.
    pub fn has_room(&mut self, length: usize) -> bool {
        let end = self.positions().written.0.load(Relaxed) + record_bytes(length) as u64;
        let fits = |read: u64| end <= read + CAPACITY as u64;
        if !fits(self.seen) {
            self.seen = self.positions().read.0.load(Acquire);
        }
        if !fits(self.seen) {
            self.positions().writer_waits.0.store(1, SeqCst);
            self.seen = self.positions().read.0.load(SeqCst);
        }
        fits(self.seen)
    }

    /// How far the reader had come when [`has_room`](Self::has_room) last looked.
    pub fn read_position(&self) -> u64 {
        self.seen
    }

    /// Adds a frame for which [`has_room`](Self::has_room) was true.
    pub fn push(&mut self, label: Label, build: impl FnOnce(&mut [u8])) {
        let length = label.length as usize;
        assert!(length <= MAX_FRAME && self.has_room(length));
        let written = &self.positions().written.0;
        let position = written.load(Relaxed);
        let record = self.record(position);
        // SAFETY: the record is inside the mapping, and the reader is done with these bytes.
        build(unsafe {
            record.cast::<Label>().write_unaligned(label);
            slice::from_raw_parts_mut(record.add(LABEL_BYTES), length)
        });
        written.store(position + record_bytes(length) as u64, SeqCst);
    }

    /// The oldest frame's label.
    pub fn peek(&mut self) -> Option<Label> {
        let position = self.positions().read.0.load(Relaxed);
        if position >= self.seen {
            self.seen = self.positions().written.0.load(SeqCst);
        }
        // SAFETY: the record is inside the mapping, and any bytes make a label.
        let label = || unsafe { self.record(position).cast::<Label>().read_unaligned() };
        (position < self.seen).then(label)
    }

    /// The bytes of the frame that [`peek`](Self::peek) found.
    pub fn front(&self, label: Label) -> &[u8] {
        let record = self.record(self.positions().read.0.load(Relaxed));
        let length = MAX_FRAME.min(label.length as usize);
        // SAFETY: they are inside the mapping, and the writer leaves them alone until `pop`.
        unsafe { slice::from_raw_parts(record.add(LABEL_BYTES), length) }
    }

    /// Drops the frame that [`peek`](Self::peek) found. True if the writer waits for room.
    pub fn pop(&mut self, label: Label) -> bool {
        let Positions { read, writer_waits, .. } = self.positions();
        let bytes = record_bytes(MAX_FRAME.min(label.length as usize));
        read.0.store(read.0.load(Relaxed) + bytes as u64, SeqCst);
        writer_waits.0.load(SeqCst) != 0 && writer_waits.0.swap(0, SeqCst) != 0
    }
}
