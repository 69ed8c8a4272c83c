//! One thread's sleep on a futex word that other processes can reach.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use rustix::thread::futex;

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
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| left.try_into().ok());
        _ = futex::wait(word, futex::Flags::empty(), mark, timeout.as_ref());
    }
    word.swap(0, SeqCst);
}

/// Ends the current sleep, or else the next.
pub fn wake(word: &AtomicU32) {
    if word.swap(WOKEN, SeqCst) & ASLEEP != 0 {
        _ = futex::wake(word, futex::Flags::empty(), 1);
    }
}

/// Ends a sleep that listens for work.
pub fn notify(word: &AtomicU32) {
    if word.load(SeqCst) & LISTENING != 0 {
        wake(word);
    }
}
