//! The lock for queues that several threads share.
#![expect(unsafe_code, reason = "a lock hands out its contents")]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;

use crate::sync::{AtomicBool, UnsafeCell, spin_loop, yield_now};

/// A lock that costs one atomic exchange. A sleeping mutex costs two, which is a third of a post.
pub struct SpinLock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

#[repr(transparent)]
pub struct SpinGuard<'a, T> {
    lock: &'a SpinLock<T>,
    exclusive: PhantomData<&'a mut T>,
}

impl<T> SpinLock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        if self.held.swap(true, Ordering::Acquire) {
            wait_for(&self.held);
        }
        // SAFETY: the lock has just been taken.
        unsafe { self.assume_locked() }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        // SAFETY: the lock has just been taken.
        (!self.held.swap(true, Ordering::Acquire)).then(|| unsafe { self.assume_locked() })
    }

    /// A guard, without taking the lock.
    ///
    /// # Safety
    /// This thread must hold the lock through a guard that it has forgotten, or be the only one
    /// that uses the value.
    #[inline]
    pub unsafe fn assume_locked(&self) -> SpinGuard<'_, T> {
        SpinGuard { lock: self, exclusive: PhantomData }
    }
}

/// Yields after a while: the holder may have been descheduled, or be in the kernel.
#[cold]
fn wait_for(held: &AtomicBool) {
    const SPINS: usize = 64;
    loop {
        for _ in 0..SPINS {
            if !held.load(Ordering::Relaxed) && !held.swap(true, Ordering::Acquire) {
                return;
            }
            spin_loop();
        }
        yield_now();
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard stands for the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard stands for the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.held.store(false, Ordering::Release);
    }
}
