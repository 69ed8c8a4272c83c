//! Seeded traffic of every kind on queues of random shapes, held against a simple model.
//!
//! `BNXT_RE_SOAK_REQUESTS` sets how many requests each profile gets, and `BNXT_RE_SOAK_SEED` the seed.

mod ledger;
mod model;
mod traffic;

use bnxt_re_sim::{Adapter, Profile};
use fastrand::Rng;

use crate::support::*;
use ledger::Ledger;
use traffic::{Connection, Supplies};

/// What tables that have not reached their working size may still add.
const HEAP_SLACK: isize = 64 << 10;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("the setting is a number"))
}

fn soak(profile: Profile, loss: f64, seed: u64, requests: u64) {
    println!("seed {seed}");
    let adapter = Adapter::builder(profile).loss(loss).seed(seed).build().unwrap();
    on_adapter(adapter, |plain| {
        let rig = spy::rig(&plain.adapter);
        let mut supplies = Supplies::new(&rig, Rng::with_seed(seed));
        let (heap, objects) = (spy::heap_bytes(), rig.controls().live_objects());
        let (mut connections, mut growth) = (0, 0);
        while supplies.requests < requests {
            Connection::new(&rig, &mut supplies).live_and_close();
            connections += 1;
            growth = growth.max(spy::heap_bytes() - heap);
            assert!(growth < HEAP_SLACK, "the heap has grown by {growth} bytes");
            assert_eq!(rig.controls().live_objects(), objects);
        }
        let Supplies { requests, failures, resets, .. } = supplies;
        assert!(failures > 0 && resets > 0);
        println!(
            "{profile}: {requests} requests on {connections} connections, {failures} failures, \
             {resets} resets; the heap grew by at most {growth} bytes"
        );
    });
}

#[test]
fn rings_and_poller_agree_with_the_model_for_many_seeds() {
    for &profile in Profile::ALL {
        (1..=4).for_each(|seed| soak(profile, 0.0, seed, 15_000));
    }
}

#[test]
fn under_loss_errors_and_resets_each_request_ends_once_and_memory_stays_flat() {
    let (seed, requests) =
        (setting("BNXT_RE_SOAK_SEED", 0), setting("BNXT_RE_SOAK_REQUESTS", 50_000));
    std::thread::scope(|scope| {
        for (seed, &profile) in (seed..).zip(Profile::ALL) {
            scope.spawn(move || soak(profile, 0.002, seed, requests));
        }
    });
}

#[test]
fn under_loss_every_buffer_of_an_arena_comes_back_once() {
    // Lending and exposing are commands, which cost more than requests do.
    let requests = setting("BNXT_RE_SOAK_REQUESTS", 50_000) / 5;
    for (seed, &profile) in (setting("BNXT_RE_SOAK_SEED", 0)..).zip(Profile::ALL) {
        on_adapter(Adapter::builder(profile).loss(0.002).seed(seed).build().unwrap(), |rig| {
            let mut ledger = Ledger::new(rig, seed);
            while ledger.requests < requests {
                ledger.round();
            }
            println!(
                "seed {seed}: {} requests, {} datagrams came",
                ledger.requests, ledger.datagrams
            );
            assert!(ledger.datagrams > 0);
            ledger.close();
        });
    }
}
