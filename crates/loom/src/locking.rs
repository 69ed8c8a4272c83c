//! Several threads on one biased lock. Loom fails a model in which two reach the value unordered.

use std::sync::Arc;

use loom::thread::spawn;

use crate::queue::lock::{Lock, User};
use crate::sync::{MEMBARRIER, Membarrier};

type Step = fn(&Lock<u32>) -> bool;

fn lock(lock: &Lock<u32>) -> bool {
    *lock.lock(User::this_thread()) += 1;
    true
}

fn lock_as_first(lock: &Lock<u32>) -> bool {
    lock.lock_as_first(User::this_thread()).map(|mut count| *count += 1).is_some()
}

fn visit(lock: &Lock<u32>) -> bool {
    lock.visit(|count| *count += 1);
    true
}

fn try_visit(lock: &Lock<u32>) -> bool {
    lock.try_visit(|count| *count += 1).is_some()
}

/// The first thread earns the bias, and then all take their steps at once.
fn race(membarrier: Membarrier, first: &'static [Step], others: &'static [&'static [Step]]) {
    MEMBARRIER.set(membarrier);
    let mut model = loom::model::Builder::new();
    // Two threads that both wait have schedules without end.
    model.preemption_bound = Some(4 - others.len());
    model.check(move || {
        let shared = Arc::new(Lock::new(0));
        lock(&shared);
        let run = |steps: &'static [Step], lock: Arc<Lock<u32>>| {
            move || steps.iter().map(|step| u32::from(step(&lock))).sum::<u32>()
        };
        let others: Vec<_> = others.iter().map(|steps| spawn(run(steps, shared.clone()))).collect();
        let counted = run(first, shared.clone())();
        let counted = others.into_iter().fold(counted, |sum, other| sum + other.join().unwrap());
        assert_eq!(shared.visit(|count| *count), 1 + counted);
    });
}

#[test]
fn another_thread_takes_the_bias_away() {
    race(Membarrier::Works, &[lock, lock], &[&[lock]]);
}

#[test]
fn the_bias_moves_to_another_thread_and_back() {
    race(Membarrier::Works, &[lock, lock], &[&[lock, lock, lock]]);
}

#[test]
fn only_the_first_user_enters_by_the_first_flag() {
    race(Membarrier::Works, &[lock_as_first, lock_as_first], &[&[lock_as_first, lock, lock]]);
}

#[test]
fn a_visit_excludes_the_biased_thread() {
    race(Membarrier::Works, &[lock, lock], &[&[visit, try_visit]]);
}

#[test]
fn two_threads_take_the_bias_away_at_once() {
    race(Membarrier::Works, &[lock], &[&[lock], &[try_visit]]);
}

#[test]
fn it_is_a_plain_spin_lock_where_membarrier_is_refused() {
    race(Membarrier::IsRefused, &[lock, lock], &[&[lock, lock]]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_the_race_that_the_fence_prevents() {
    race(Membarrier::DoesNothing, &[lock], &[&[lock]]);
}
