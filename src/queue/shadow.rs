//! The shadow queue: what the library remembers of each request until it retires.
//!
//! The device never sees it, and its positions are its own: they count requests, run free, and
//! survive a reset. Send and receive queues retire in order, so their free list is simply the
//! positions outside `retired..posted`. One poster and one poller share it without a lock.
#![expect(unsafe_code, reason = "a single-producer, single-consumer ring")]

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::abi::outcome::Opcode;
use crate::sync::{AtomicU32, UnsafeCell};

/// What a request keeps alive until it retires. The default is nothing.
pub trait Held: Default + Send + 'static {
    fn is_nothing(&self) -> bool;
}

impl Held for () {
    #[inline]
    fn is_nothing(&self) -> bool {
        true
    }
}

impl<T: Send + 'static> Held for Option<T> {
    #[inline]
    fn is_nothing(&self) -> bool {
        self.is_none()
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    pub id: u64,
    pub length: u32,
    /// Where its WQE starts, as the doorbell counts.
    pub start: u16,
    pub opcode: Opcode,
    /// The WQE's flags, as the caller asked for them.
    pub flags: u8,
}

impl Default for Record {
    fn default() -> Self {
        Self { id: 0, length: 0, start: 0, opcode: Opcode::Send, flags: 0 }
    }
}

// What `words` relies on.
const _: () = assert!(
    size_of::<Record>() == 16
        && offset_of!(Record, length) == 8
        && offset_of!(Record, start) == 12
        && offset_of!(Record, opcode) == 14
        && offset_of!(Record, flags) == 15
);

impl Record {
    /// The same bytes, for two stores in place of five.
    #[inline(always)]
    fn words(self) -> [u64; 2] {
        let kind = u64::from(u16::from_le_bytes([self.opcode as u8, self.flags]));
        [self.id, u64::from(self.length) | u64::from(self.start) << 32 | kind << 48]
    }
}

#[derive(Default)]
struct Entry<T> {
    record: UnsafeCell<Record>,
    held: UnsafeCell<T>,
}

/// Poster and poller each write a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
struct Position(AtomicU32);

pub struct Shadow<T> {
    posted: Position,
    retired: Position,
    entries: Box<[Entry<T>]>,
}

// SAFETY: the two positions give each entry to the producer or the consumer, never to both.
unsafe impl<T: Send> Sync for Shadow<T> {}

/// A handle that reaches an entry without going through the `Arc`.
struct View<T> {
    entries: *const Entry<T>,
    mask: u32,
    shadow: Arc<Shadow<T>>,
}

// SAFETY: `entries` points into `shadow`.
unsafe impl<T: Send> Send for View<T> {}

impl<T> View<T> {
    fn new(shadow: Arc<Shadow<T>>) -> Self {
        Self { entries: shadow.entries.as_ptr(), mask: shadow.entries.len() as u32 - 1, shadow }
    }

    #[inline(always)]
    fn entry(&self, position: u32) -> &Entry<T> {
        // SAFETY: the length is a power of two, so the mask keeps the index inside.
        unsafe { &*self.entries.add((position & self.mask) as usize) }
    }
}

/// A shadow queue for `depth` requests, and its two ends.
pub fn shadow<T: Held>(depth: u32) -> (Arc<Shadow<T>>, Producer<T>, Consumer<T>) {
    let entries = (0..depth.next_power_of_two()).map(|_| Entry::default()).collect();
    let shadow = Arc::new(Shadow { posted: <_>::default(), retired: <_>::default(), entries });
    let producer = Producer { view: View::new(shadow.clone()), next: 0, stop: 0, window: 0, depth };
    let consumer = Consumer { view: View::new(shadow.clone()), next: 0, seen: 0 };
    (shadow, producer, consumer)
}

pub struct Producer<T> {
    view: View<T>,
    next: u32,
    /// The positions from `next` up to here are known to be free.
    stop: u32,
    window: u32,
    depth: u32,
}

impl<T: Held> Producer<T> {
    #[inline]
    pub fn position(&self) -> u32 {
        self.next
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The position up to which the consumer has been told.
    pub fn published(&self) -> u32 {
        self.view.shadow.posted.0.load(Ordering::Relaxed)
    }

    /// Whether a push may follow. It looks at the consumer only when its credit has run out.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        if self.next == self.stop {
            std::hint::cold_path();
            let retired = self.retired();
            if self.next.wrapping_sub(retired) >= self.window {
                return false;
            }
            self.stop = retired.wrapping_add(self.window);
        }
        true
    }

    #[inline(always)]
    fn retired(&self) -> u32 {
        // Acquire: the consumer has finished with the entries that it has retired.
        self.view.shadow.retired.0.load(Ordering::Acquire)
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// Lets credit renew itself up to `window` outstanding requests, and takes back what there is.
    pub fn set_window(&mut self, window: u32) {
        self.window = window.min(self.depth);
        self.stop = self.next;
    }

    pub fn room(&self) -> u32 {
        self.depth - self.next.wrapping_sub(self.retired())
    }

    /// Takes credit for `count` pushes, whatever the window, or for as many as there is room for.
    pub fn take_credit(&mut self, count: u32) {
        self.stop = self.next.wrapping_add(count.min(self.room()));
    }

    /// # Safety
    /// There must be credit.
    #[inline(always)]
    pub unsafe fn push(&mut self, record: Record, held: T) {
        debug_assert!(self.next != self.stop);
        let entry = self.view.entry(self.next);
        // SAFETY: credit makes the entry ours. What it held has been taken, so nothing leaks.
        unsafe {
            entry.record.get().cast::<[u64; 2]>().write(record.words());
            if !held.is_nothing() {
                entry.held.get().write(held);
            }
        }
        self.next = self.next.wrapping_add(1);
    }

    /// Lets the consumer see every push so far.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.view.shadow.posted.0.store(self.next, Ordering::Release);
    }

    /// What was last pushed at `position`.
    pub fn record(&self, position: u32) -> Record {
        // SAFETY: only the producer writes records.
        unsafe { self.view.entry(position).record.get().read() }
    }

    /// Takes back the last push, unless it has been published.
    pub fn pop(&mut self) -> Option<T> {
        (self.next != self.published()).then(|| {
            self.next = self.next.wrapping_sub(1);
            // SAFETY: the consumer has not been told of this entry.
            std::mem::take(unsafe { &mut *self.view.entry(self.next).held.get() })
        })
    }
}

pub struct Consumer<T> {
    view: View<T>,
    next: u32,
    /// The producer's position when it was last looked at.
    seen: u32,
}

impl<T: Held> Consumer<T> {
    /// Whether that many requests are outstanding.
    #[inline(always)]
    pub fn has(&mut self, count: u32) -> bool {
        if count > self.seen.wrapping_sub(self.next) {
            std::hint::cold_path();
            return count <= self.outstanding();
        }
        true
    }

    #[inline(always)]
    pub fn outstanding(&mut self) -> u32 {
        // Acquire: the entries were written before they were published.
        self.seen = self.view.shadow.posted.0.load(Ordering::Acquire);
        self.seen.wrapping_sub(self.next)
    }

    /// The request that has `age` older ones before it.
    ///
    /// # Safety
    /// It must be outstanding.
    #[inline(always)]
    pub unsafe fn peek(&self, age: u32) -> (&Record, &T) {
        let entry = self.view.entry(self.next.wrapping_add(age));
        // SAFETY: the producer leaves an outstanding entry alone.
        unsafe { (&*entry.record.get(), &*entry.held.get()) }
    }

    /// Retires the request that has `age` older ones before it, and those too.
    ///
    /// # Safety
    /// It must be outstanding. Whatever the older ones hold is leaked.
    #[inline(always)]
    pub unsafe fn retire(&mut self, age: u32) -> (Record, T) {
        let position = self.next.wrapping_add(age);
        let entry = self.view.entry(position);
        // SAFETY: the producer leaves an outstanding entry alone.
        let request = unsafe { (*entry.record.get(), std::mem::take(&mut *entry.held.get())) };
        self.next = position.wrapping_add(1);
        self.view.shadow.retired.0.store(self.next, Ordering::Release);
        request
    }

    /// Retires the oldest request, if there is one.
    pub fn pop(&mut self) -> Option<(Record, T)> {
        // SAFETY: it is outstanding.
        self.has(1).then(|| unsafe { self.retire(0) })
    }
}
