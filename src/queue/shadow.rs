//! The shadow queue: where each request's `wr_id` and buffer are kept until it completes. In
//! stock it is the `swq` of `bnxt_re_wrid` entries.
//!
//! The device never sees it, and its positions are its own: they count requests, run free, and
//! survive a reset. Send and receive queues complete in order, so their free list is simply the
//! positions outside `retired..posted`. One poster and one poller share it without a lock.
#![expect(unsafe_code, reason = "a single-producer, single-consumer ring")]

use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, UnsafeCell, light_fence};

/// What a request keeps alive until it completes. The default is nothing.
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

/// What is kept of a send work request. Of a receive, the `wr_id` alone is kept.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SendRecord {
    pub wr_id: u64,
    pub byte_len: u32,
    pub wqe_type: u8,
    /// The WQE's flags, as the caller asked for them.
    pub flags: u8,
    /// Where its WQE starts, as the doorbell counts.
    pub start: u16,
}

#[derive(Default)]
struct Entry<R, T> {
    record: UnsafeCell<R>,
    held: UnsafeCell<T>,
}

/// Poster and poller each write a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
struct CacheLine<T>(T);

#[derive(Default)]
struct Posted {
    position: AtomicU32,
    /// All ones while the queue's doorbells are held in software, and else 0.
    diverted: AtomicU32,
}

/// A shadow queue with a record `R` and a `T` for each request.
pub struct Shadow<R, T> {
    posted: CacheLine<Posted>,
    retired: CacheLine<AtomicU32>,
    entries: Box<[Entry<R, T>]>,
}

// SAFETY: the two positions give each entry to the producer or the consumer, never to both.
unsafe impl<R: Send, T: Send> Sync for Shadow<R, T> {}

impl<R, T> Shadow<R, T> {
    /// Has the queue's doorbells held in software, as in INIT and ERR, or no longer. After diverting
    /// them and a [`heavy_fence`](crate::sync::heavy_fence), a post is either visible or diverted.
    pub fn divert(&self, diverted: bool) {
        self.posted.0.diverted.store(if diverted { u32::MAX } else { 0 }, Release);
    }

    pub fn is_empty(&self) -> bool {
        self.retired.0.load(Acquire) == self.posted.0.position.load(Acquire)
    }
}

/// A handle that reaches an entry without going through the `Arc`.
struct View<R, T> {
    entries: *const Entry<R, T>,
    mask: u32,
    shadow: Arc<Shadow<R, T>>,
}

// SAFETY: `entries` points into `shadow`.
unsafe impl<R: Send, T: Send> Send for View<R, T> {}

impl<R, T> View<R, T> {
    fn new(shadow: Arc<Shadow<R, T>>) -> Self {
        Self { entries: shadow.entries.as_ptr(), mask: shadow.entries.len() as u32 - 1, shadow }
    }

    #[inline(always)]
    fn entry(&self, position: u32) -> &Entry<R, T> {
        // SAFETY: the length is a power of two, so the mask keeps the index inside.
        unsafe { &*self.entries.add((position & self.mask) as usize) }
    }
}

/// A shadow queue for `depth` requests, and its two ends.
#[expect(clippy::type_complexity, reason = "three plain parts")]
pub fn shadow<R: Default, T: Held>(
    depth: u32,
) -> (Arc<Shadow<R, T>>, Producer<R, T>, Consumer<R, T>) {
    let entries = (0..depth.next_power_of_two()).map(|_| Entry::default()).collect();
    let shadow = Arc::new(Shadow { posted: <_>::default(), retired: <_>::default(), entries });
    let producer = Producer { view: View::new(shadow.clone()), next: 0, stop: 0, window: 0, depth };
    let consumer = Consumer { view: View::new(shadow.clone()), next: 0, seen: 0 };
    (shadow, producer, consumer)
}

/// The entry that the producer fills next.
pub struct Vacant<R, T> {
    entry: *const Entry<R, T>,
    pub position: u32,
}

impl<R, T> Vacant<R, T> {
    /// # Safety
    /// The shadow queue must still be there.
    #[inline(always)]
    pub unsafe fn record(&self) -> *mut R {
        // SAFETY: passed on to the caller.
        unsafe { (*self.entry).record.get() }
    }
}

/// The poster's end.
pub struct Producer<R, T> {
    view: View<R, T>,
    next: u32,
    /// The positions from `next` up to here are known to be free. That many are its credit, which
    /// has nothing to do with the peer's.
    stop: u32,
    /// How many requests the fast path may have outstanding. 0 sends every post to the slow path.
    window: u32,
    depth: u32,
}

impl<R: Copy, T: Held> Producer<R, T> {
    #[inline]
    pub fn position(&self) -> u32 {
        self.next
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The position up to which the consumer has been told.
    #[inline]
    pub fn published(&self) -> u32 {
        self.view.shadow.posted.0.position.load(Relaxed)
    }

    /// Whether a push may follow. It looks at the consumer only when its credit has run out.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        if self.next == self.stop {
            cold_path();
            let retired = self.retired();
            if self.next.wrapping_sub(retired) >= self.window {
                return false;
            }
            self.stop = retired.wrapping_add(self.window);
        }
        true
    }

    #[inline]
    fn retired(&self) -> u32 {
        // Acquire: the consumer has finished with the entries that it has retired.
        self.view.shadow.retired.0.load(Acquire)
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

    /// The entry for the next push. Its record may be written while there is credit.
    #[inline(always)]
    pub fn vacant(&self) -> Vacant<R, T> {
        Vacant { entry: self.view.entry(self.next), position: self.next }
    }

    /// Enters the request whose record has been written.
    ///
    /// # Safety
    /// There must be credit, and the entry be this queue's [`vacant`](Self::vacant) one.
    #[inline(always)]
    pub unsafe fn push(&mut self, Vacant { entry, position }: Vacant<R, T>, held: T) {
        debug_assert!(position == self.next && position != self.stop);
        if !held.is_nothing() {
            // SAFETY: credit makes the entry ours. What it held has been taken, so nothing leaks.
            unsafe { (*entry).held.get().write(held) };
        }
        self.next = position.wrapping_add(1);
    }

    /// Lets the consumer see every push so far. Returns all ones if the doorbell is diverted.
    #[inline(always)]
    pub fn publish(&mut self) -> u32 {
        let posted = &self.view.shadow.posted.0;
        posted.position.store(self.next, Release);
        light_fence();
        posted.diverted.load(Acquire)
    }

    /// What was last pushed at `position`.
    pub fn record(&self, position: u32) -> R {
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

/// The poller's end.
pub struct Consumer<R, T> {
    view: View<R, T>,
    next: u32,
    /// The producer's position when it was last looked at.
    seen: u32,
}

impl<R: Copy, T: Held> Consumer<R, T> {
    /// The position of the oldest outstanding request.
    #[inline]
    pub fn position(&self) -> u32 {
        self.next
    }

    /// The position after the newest outstanding request.
    #[inline(always)]
    pub fn end(&mut self) -> u32 {
        // Acquire: the entries were written before they were published.
        self.seen = self.view.shadow.posted.0.position.load(Acquire);
        self.seen
    }

    /// Whether the request at `position` is outstanding.
    #[inline(always)]
    pub fn has(&mut self, position: u32) -> bool {
        let age = position.wrapping_sub(self.next);
        age < self.seen.wrapping_sub(self.next) || {
            cold_path();
            age < self.end().wrapping_sub(self.next)
        }
    }

    /// The record of the request at `position`, if that is outstanding.
    pub fn get(&mut self, position: u32) -> Option<R> {
        // SAFETY: the producer leaves an outstanding entry alone.
        self.has(position).then(|| unsafe { *self.view.entry(position).record.get() })
    }

    /// Retires requests up to the first that is `wanted` or holds something, or else up to and with
    /// the one at `last`. Returns the final one, and whether that was `last`. It does nothing unless
    /// `last` is outstanding.
    #[inline(always)]
    pub fn retire(&mut self, last: u32, wanted: impl Fn(&R) -> bool) -> Option<((R, T), bool)> {
        let mut position = self.next;
        if position == last {
            return Some((self.pop()?, true));
        }
        if !self.has(last) {
            return None;
        }
        // SAFETY: each position up to `last` is outstanding, so the producer leaves its entry alone.
        unsafe {
            while position != last {
                let entry = self.view.entry(position);
                if wanted(&*entry.record.get()) || !(*entry.held.get()).is_nothing() {
                    return Some((self.take(position), false));
                }
                position = position.wrapping_add(1);
            }
            Some((self.take(last), true))
        }
    }

    /// Retires the oldest request, if there is one.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(R, T)> {
        let position = self.next;
        // SAFETY: it is outstanding.
        if self.has(position) { Some(unsafe { self.take(position) }) } else { None }
    }

    /// Retires every request up to and with the one at `position`, which must be outstanding.
    #[inline(always)]
    unsafe fn take(&mut self, position: u32) -> (R, T) {
        let entry = self.view.entry(position);
        // SAFETY: the producer leaves an outstanding entry alone.
        let request = unsafe { (*entry.record.get(), std::mem::take(&mut *entry.held.get())) };
        self.next = position.wrapping_add(1);
        self.view.shadow.retired.0.store(self.next, Release);
        request
    }
}
