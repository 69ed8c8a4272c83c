//! What is timed, and what callgrind counts. It finds both functions by name.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// Runs `step` `count` times. The compiler may carry nothing of `state` from one to the next in
/// registers, as it could not in a program that does other work in between.
#[inline(always)]
pub fn time<S>(state: &mut S, count: usize, mut step: impl FnMut(&mut S, usize)) -> Duration {
    let start = Instant::now();
    on_the_clock(black_box(&mut || {
        let state = black_box(&mut *state);
        for index in 0..count {
            black_box(());
            step(state, index);
        }
    }));
    start.elapsed()
}

#[inline(never)]
fn on_the_clock(work: &mut dyn FnMut()) {
    work();
    // Rules out a tail call, which callgrind would take for a return.
    black_box(());
}

#[inline(never)]
pub fn end_of_row() {
    // A body of its own keeps it from being merged with another function.
    black_box("end of row");
}

/// A barrier for two threads. It spins, since a sleeper would wake too late to overlap the other.
#[derive(Default)]
pub struct Meeting(AtomicUsize);

impl Meeting {
    pub fn attend(&self) {
        const SPINS: u32 = 10_000;
        let both_here = (self.0.fetch_add(1, SeqCst) | 1) + 1;
        let mut spins = 0..SPINS;
        while self.0.load(SeqCst) < both_here {
            spins.next().map_or_else(thread::yield_now, |_| spin_loop());
        }
    }
}
