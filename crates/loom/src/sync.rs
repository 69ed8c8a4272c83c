//! Loom's types, in the shapes that the provider's `sync` module has.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;

pub use loom::hint::spin_loop;
pub use loom::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};
pub use loom::thread::yield_now;

/// Short, so that the bias changes hands within a model.
pub const BIAS_AFTER: RangeInclusive<u32> = 1..=1;

/// What `membarrier` does in a model.
#[derive(Clone, Copy, PartialEq)]
pub enum Membarrier {
    Works,
    IsRefused,
    DoesNothing,
}

// Loom runs all the threads of a model on the thread of its test.
std::thread_local!(pub static MEMBARRIER: Cell<Membarrier> = const { Cell::new(Membarrier::Works) });

pub fn has_heavy_fence() -> bool {
    MEMBARRIER.get() != Membarrier::IsRefused
}

/// The kernel's promise for `membarrier` is that this and [`light_fence`] pair as full fences do.
pub fn heavy_fence() {
    light_fence();
}

pub fn light_fence() {
    if MEMBARRIER.get() == Membarrier::Works {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }
}

pub fn thread_pointer() -> usize {
    std::thread_local!(static LAST: Cell<usize> = const { Cell::new(8) });
    loom::thread_local!(static POINTER: usize = LAST.replace(LAST.get() + 8) + 8);
    POINTER.with(|pointer| *pointer)
}

#[derive(Default)]
pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    /// Counts as a write, so each use must be ordered after every earlier one.
    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

pub struct AtomicBool(loom::sync::atomic::AtomicBool);

impl AtomicBool {
    pub fn new(value: bool) -> Self {
        Self(value.into())
    }

    pub fn load(&self, order: Ordering) -> bool {
        self.0.load(order)
    }

    pub fn swap(&self, value: bool, order: Ordering) -> bool {
        self.0.swap(value, order)
    }

    /// Loom may put a plain store between another thread's swap and the value that the swap read,
    /// as no processor does. An unlock would then be lost.
    pub fn store(&self, value: bool, order: Ordering) {
        self.swap(value, order);
    }
}
