//! The lock for queues that several threads may share: a spin lock that is biased to one of them.
//!
//! Most queues are only ever used by one thread, though the program never says so. That thread
//! enters with plain loads and stores: it raises its `busy` flag, and then checks that it still has
//! the bias. Any other takes the spin lock, clears the bias, and waits for that flag to fall. Its
//! `heavy_fence` makes sure that one of the two sees the other's store.
//!
//! A thread that has lost the bias may still be about to raise its flag, so no two share one.
#![expect(unsafe_code, reason = "a lock hands out its contents")]

use std::hint::cold_path;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{
    AtomicBool, AtomicUsize, BIAS_AFTER, UnsafeCell, has_heavy_fence, heavy_fence, light_fence,
    spin_loop, thread_pointer, yield_now,
};

/// How many users a lock can be biased to in its life. Later ones always take the spin lock.
const FLAGS: usize = 8;
const UNBIASED: usize = 0;

/// Who takes a lock. It is a multiple of `FLAGS` other than 0.
#[derive(Clone, Copy)]
pub struct User<'a>(usize, PhantomData<*const &'a ()>);

impl User<'static> {
    #[inline(always)]
    pub fn this_thread() -> Self {
        Self(thread_pointer(), PhantomData)
    }
}

/// A user that keeps its bias on whichever thread it is moved to. An address tells it from others.
#[derive(Default)]
pub struct Owner(Box<u64>);

impl Owner {
    /// A guard keeps this borrow, so the owner cannot change threads while it holds a lock.
    #[inline(always)]
    pub fn user(&mut self) -> User<'_> {
        User((&raw const *self.0).addr(), PhantomData)
    }
}

#[repr(C)]
pub struct Lock<T> {
    /// The favoured user plus the index of its flag. It changes only under the spin lock.
    bias: AtomicUsize,
    busy: [AtomicBool; FLAGS],
    value: UnsafeCell<T>,
    spin_lock: AtomicBool,
    history: UnsafeCell<History>,
}

/// Who has been taking the spin lock, which also guards this.
#[derive(Default)]
struct History {
    last_user: usize,
    streak: u32,
    /// The streak that earns the bias. It grows, so that threads which take turns settle down.
    needed: u32,
    flag_users: [usize; FLAGS],
}

impl History {
    /// Counts one use. Returns whether that earns the bias.
    #[inline(always)]
    fn count(&mut self, User(user, _): User<'_>) -> bool {
        self.streak = if self.last_user == user { self.streak + 1 } else { 0 };
        self.last_user = user;
        self.streak >= self.needed
    }

    /// The index of the user's flag, if the lock can be biased to it.
    fn grant(&mut self, User(user, _): User<'_>) -> Option<usize> {
        self.streak = 0;
        self.needed = (self.needed * 2).clamp(*BIAS_AFTER.start(), *BIAS_AFTER.end());
        let index = self.flag_users.iter().position(|&other| other == user || other == 0)?;
        self.flag_users[index] = user;
        has_heavy_fence().then_some(index)
    }
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Holds a lock.
pub struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    flag: Flag<'a>,
}

/// The flag by which a lock is held. Dropping it unlocks.
#[repr(transparent)]
pub struct Flag<'a>(&'a AtomicBool);

/// A place, inside a lock's value, for the flag of a holder that spans several calls.
#[derive(Default)]
pub struct KeptFlag<'a>(ManuallyDrop<Option<Flag<'a>>>);

impl<'a> KeptFlag<'a> {
    #[inline(always)]
    pub fn keep(&mut self, flag: Flag<'a>) {
        self.0 = ManuallyDrop::new(Some(flag));
    }

    /// Empties the place while the lock is still held, since the next holder will fill it.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Flag<'a>> {
        self.0.take()
    }
}

impl<T> Lock<T> {
    /// The first user gets the bias at once.
    pub fn new(value: T) -> Self {
        // The first call can take milliseconds, which is better spent here than in a post.
        has_heavy_fence();
        Self {
            bias: AtomicUsize::new(UNBIASED),
            busy: std::array::from_fn(|_| AtomicBool::new(false)),
            value: UnsafeCell::new(value),
            spin_lock: AtomicBool::new(false),
            history: UnsafeCell::new(History::default()),
        }
    }

    #[inline(always)]
    pub fn lock<'a>(&'a self, user: User<'a>) -> Guard<'a, T> {
        let flag = self.enter_fast(user).unwrap_or_else(|| self.enter_slow(user));
        Guard { value: &self.value, flag }
    }

    /// Takes the lock if that needs no waiting and no call.
    #[inline(always)]
    pub fn lock_fast<'a>(&'a self, user: User<'a>) -> Option<Guard<'a, T>> {
        Some(Guard { value: &self.value, flag: self.enter_fast(user)? })
    }

    /// [`lock_fast`](Self::lock_fast) for the lock's first user alone, which is mostly its only one.
    /// Its flag is at a fixed place, so that address waits for no load.
    #[inline(always)]
    pub fn lock_as_first<'a>(&'a self, user: User<'a>) -> Option<Guard<'a, T>> {
        if self.bias.load(Relaxed) != user.0 {
            cold_path();
            return None;
        }
        Some(Guard { value: &self.value, flag: self.raise(&self.busy[0], user.0)? })
    }

    #[inline(always)]
    fn enter_fast(&self, user: User<'_>) -> Option<Flag<'_>> {
        let bias = self.bias.load(Relaxed);
        let Some(busy) = self.busy.get(bias ^ user.0) else {
            cold_path();
            let flag = self.try_spin_lock()?;
            // SAFETY: the spin lock is held.
            let history = unsafe { &mut *self.history.get() };
            return (self.bias.load(Relaxed) == UNBIASED && !history.count(user)).then_some(flag);
        };
        self.raise(busy, bias)
    }

    /// Raises the flag of the user that had `bias` a moment ago, and keeps it if that still holds.
    #[inline(always)]
    fn raise<'a>(&self, busy: &'a AtomicBool, bias: usize) -> Option<Flag<'a>> {
        // Acquire: another thread may have ended what this one began, as when a coroutine moves.
        if busy.load(Acquire) {
            cold_path();
            return None;
        }
        busy.store(true, Relaxed);
        let flag = Flag(busy);
        light_fence();
        if self.bias.load(Acquire) != bias {
            cold_path();
            return None;
        }
        Some(flag)
    }

    #[cold]
    #[inline(never)]
    fn enter_slow(&self, user: User<'_>) -> Flag<'_> {
        let spin_lock = wait_for(|| self.try_spin_lock());
        // SAFETY: the spin lock is held.
        let history = unsafe { &mut *self.history.get() };
        let bias = self.take_bias(user);
        wait_for(|| self.is_free_of(bias).then_some(()));
        let index = match bias ^ user.0 {
            own @ ..FLAGS => Some(own),
            _ => history.count(user).then(|| history.grant(user)).flatten(),
        };
        let Some(index) = index else { return spin_lock };
        self.busy[index].store(true, Relaxed);
        self.bias.store(user.0 + index, Release);
        Flag(&self.busy[index])
    }

    /// Runs `work` under the lock, and leaves the bias where it was. This is for the control path.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let spin_lock = wait_for(|| self.try_spin_lock());
        let bias = self.take_bias(User::this_thread());
        wait_for(|| self.is_free_of(bias).then_some(()));
        let mut guard = Guard { value: &self.value, flag: spin_lock };
        let result = work(&mut guard);
        self.bias.store(bias, Release);
        result
    }

    /// [Visits](Self::visit) the value, unless the lock is held, perhaps by this very thread.
    pub fn try_visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut guard = Guard { value: &self.value, flag: self.try_spin_lock()? };
        let bias = self.take_bias(User::this_thread());
        let result = self.is_free_of(bias).then(|| work(&mut guard));
        self.bias.store(bias, Release);
        result
    }

    #[inline(always)]
    fn try_spin_lock(&self) -> Option<Flag<'_>> {
        let is_ours = !self.spin_lock.load(Relaxed) && !self.spin_lock.swap(true, Acquire);
        is_ours.then(|| Flag(&self.spin_lock))
    }

    /// Clears the bias, and returns what it was. The spin lock must be held.
    fn take_bias(&self, user: User<'_>) -> usize {
        let bias = self.bias.load(Relaxed);
        if bias != UNBIASED {
            self.bias.store(UNBIASED, Relaxed);
            if bias ^ user.0 >= FLAGS {
                heavy_fence();
            }
        }
        bias
    }

    /// Whether the user that had `bias` is outside the lock.
    fn is_free_of(&self, bias: usize) -> bool {
        bias == UNBIASED || !self.busy[bias % FLAGS].load(Acquire)
    }

    /// The value of a lock that is held through the flag from [`Guard::into_flag`].
    ///
    /// # Safety
    /// The caller must have that flag, and no other reference to the value.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the lock is held")]
    pub unsafe fn assume_locked(&self) -> &mut T {
        // SAFETY: passed on to the caller.
        unsafe { &mut *self.value.get() }
    }
}

/// Spins, and yields after a while: the holder may have been descheduled, or be in the kernel.
fn wait_for<R>(mut attempt: impl FnMut() -> Option<R>) -> R {
    const SPINS: usize = 64;
    loop {
        for _ in 0..SPINS {
            if let Some(result) = attempt() {
                return result;
            }
            spin_loop();
        }
        yield_now();
    }
}

impl<'a, T> Guard<'a, T> {
    /// Keeps the lock held in one word, which can be passed in a register or stored between calls.
    #[inline(always)]
    pub fn into_flag(self) -> Flag<'a> {
        self.flag
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard stands for the lock.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard stands for the lock.
        unsafe { &mut *self.value.get() }
    }
}

impl Drop for Flag<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}
