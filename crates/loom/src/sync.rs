//! Loom's types, in the shapes that the provider's `sync` module has.

use std::sync::atomic::Ordering;

pub use loom::hint::spin_loop;
pub use loom::sync::atomic::{AtomicU8, AtomicU32};
pub use loom::thread::yield_now;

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
