//! The fuzz targets, of which `FUZZ_TARGET` names one. They share a binary, to be built once.
//!
//! `make fuzz` runs each under libFuzzer. An ordinary build replays the files that it is given.
#![cfg_attr(fuzzing, no_main)]

mod commands;
mod cqes;
mod input;
mod mads;
mod nic;
mod packets;
mod pci;
mod replies;

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};

type Target = fn(&[u8]);

const TARGETS: [(&str, Target); 7] = [
    ("cqes", |bytes| feed(cqes::run, bytes)),
    ("replies", |bytes| feed(replies::run, bytes)),
    ("commands", |bytes| feed(commands::run, bytes)),
    ("wqes", |bytes| feed(nic::run, bytes)),
    ("packets", |bytes| feed(packets::run, bytes)),
    ("mads", |bytes| feed(mads::run, bytes)),
    ("pci", |bytes| feed(pci::run, bytes)),
];

/// Bounds the time of one input.
const MAX_STEPS: usize = 48;

/// Reads `bytes` as a setting and then a list of steps.
fn feed<Setting, Step>(run: fn(Setting, Vec<Step>), bytes: &[u8])
where
    Setting: for<'a> Arbitrary<'a>,
    Step: for<'a> Arbitrary<'a>,
{
    let mut input = Unstructured::new(bytes);
    if let Ok(setting) = input.arbitrary() {
        let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary().ok())?);
        run(setting, steps.take(MAX_STEPS).collect());
    }
}

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    match TARGETS.iter().find(|target| target.0 == name) {
        Some(target) => target.1,
        None => panic!("FUZZ_TARGET must be one of {:?}", TARGETS.map(|it| it.0)),
    }
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHOSEN(bytes));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let mut paths = std::env::args_os().skip(1);
    paths.try_for_each(|path| std::fs::read(path).map(|bytes| CHOSEN(&bytes)))
}

/// This must stay the only test, since `commands` closes descriptors that it did not see opened.
#[test]
fn every_target_keeps_its_invariants_on_random_input() {
    let mut random = fastrand::Rng::with_seed(1);
    for (_, target) in TARGETS {
        for _ in 0..100 {
            let mut bytes = [0; 1024];
            random.fill(&mut bytes);
            target(&bytes);
        }
    }
}
