//! One thread's sleep on a futex word that other processes can reach.
#![expect(unsafe_code, reason = "calls futex")]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

/// A wake that the sleeper has not yet seen.
const WOKEN: u32 = 1;
const ASLEEP: u32 = 2;
/// The sleeper wants to hear of frames.
const LISTENING: u32 = 4;

/// Sleeps until `deadline` or a wake. It may return early.
///
/// With `has_work`, a [`notify`] ends the sleep too. It is asked after the word is marked, so
/// either it sees the work or the notifier sees the mark.
pub fn sleep(word: &AtomicU32, deadline: Option<Instant>, has_work: Option<&dyn Fn() -> bool>) {
    let mark = if has_work.is_some() { ASLEEP | LISTENING } else { ASLEEP };
    let marked = word.compare_exchange(0, mark, SeqCst, SeqCst).is_ok();
    if marked && !has_work.is_some_and(|has_work| has_work()) {
        let timeout = deadline.map(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }
        });
        futex(word, libc::FUTEX_WAIT, mark, timeout.as_ref());
    }
    word.swap(0, SeqCst);
}

/// Ends the current sleep, or else the next.
pub fn wake(word: &AtomicU32) {
    if word.swap(WOKEN, SeqCst) & ASLEEP != 0 {
        futex(word, libc::FUTEX_WAKE, 1, None);
    }
}

/// Ends a sleep that listens for work.
pub fn notify(word: &AtomicU32) {
    if word.load(SeqCst) & LISTENING != 0 {
        wake(word);
    }
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) {
    let timeout = timeout.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both pointers come from references, and the timeout may be null.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
