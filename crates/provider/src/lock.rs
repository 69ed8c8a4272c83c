//! Locks that a program can do without.

use bnxt_re::queue::lock::{SpinGuard, SpinLock};

/// A queue's lock, which is skipped if the program has promised to use it from one thread at a time.
#[repr(align(64))]
pub struct QueueLock<T> {
    single_threaded: bool,
    lock: SpinLock<T>,
}

impl<T> QueueLock<T> {
    pub fn new(value: T, single_threaded: bool) -> Self {
        Self { single_threaded, lock: SpinLock::new(value) }
    }

    /// # Safety
    /// The program must keep its promise.
    #[inline(always)]
    pub unsafe fn lock(&self) -> SpinGuard<'_, T> {
        if self.single_threaded {
            // SAFETY: passed on to the caller.
            unsafe { self.lock.assume_locked() }
        } else {
            self.lock.lock()
        }
    }

    /// The same, if it need not wait.
    ///
    /// # Safety
    /// As for [`lock`](Self::lock).
    #[inline(always)]
    pub unsafe fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        match self.single_threaded {
            // SAFETY: passed on to the caller.
            true => Some(unsafe { self.lock.assume_locked() }),
            false => self.lock.try_lock(),
        }
    }

    /// Takes up a guard that an earlier verb forgot. Dropping it unlocks.
    ///
    /// # Safety
    /// This thread must have forgotten one.
    #[inline(always)]
    pub unsafe fn resume(&self) -> SpinGuard<'_, T> {
        // SAFETY: passed on to the caller.
        unsafe { self.lock.assume_locked() }
    }
}

/// A number other than 0 that no other live thread has.
#[inline(always)]
pub fn this_thread() -> usize {
    // SAFETY: it cannot fail.
    unsafe { libc::pthread_self() as usize }
}
