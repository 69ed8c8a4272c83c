//! Races and sudden deaths through the C interface, and the C programs under valgrind.

use std::time::Duration;

use bnxt_re_harness::{CHIPS, Provider, Sandbox};

const VALGRIND: &str = "valgrind --quiet --error-exitcode=9 --fair-sched=yes --leak-check=full \
    --show-leak-kinds=definite --errors-for-leak-kinds=definite";
/// Valgrind runs one thread at a time, so one that spins holds up the rest for long.
const VALGRIND_PATIENCE: Duration = Duration::from_secs(1800);

#[test]
fn threads_that_post_poll_resize_reset_and_destroy_lose_no_request() {
    let sandbox = Sandbox::with_c_program("stress");
    for chip in CHIPS {
        sandbox.run(Provider::Ours.on(chip), "./stress");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn threads_lose_no_request_with_doorbell_stores_as_on_hardware() {
    let sandbox = Sandbox::with_c_program("stress");
    for chip in CHIPS {
        sandbox.run_trapped(Provider::Ours.on(chip), "./stress");
    }
}

#[test]
fn a_peer_killed_in_mid_transfer_gives_every_request_back_in_order() {
    let sandbox = Sandbox::with_c_program("killed_midway");
    sandbox.run(Provider::Ours.on("p7"), "./killed_midway");
}

#[test]
#[ignore = "slow: `make test-valgrind`"]
fn the_c_programs_are_clean_under_valgrind() {
    for program in ["catalogue", "stress", "killed_midway"] {
        let line = format!("{VALGRIND} ./{program}");
        let sandboxes = CHIPS.map(|chip| (Sandbox::with_c_program(program), chip));
        let runs = sandboxes.each_ref().map(|(it, chip)| it.start(Provider::Ours.on(chip), &line));
        for run in runs {
            run.finish_within(VALGRIND_PATIENCE).success();
        }
    }
}
