//! Races and sudden deaths through the C interface, and the C programs under valgrind.

use crate::harness::{CHIPS, Provider, Sandbox};

const VALGRIND: &str = "valgrind --quiet --error-exitcode=9 --fair-sched=yes --leak-check=full \
    --show-leak-kinds=definite --errors-for-leak-kinds=definite";

fn run_on_each_chip(wrapper: &str, program: &str) {
    let sandbox = Sandbox::with_c_program(program);
    for chip in CHIPS {
        sandbox.run(Provider::Ours.on(chip), &format!("{wrapper} ./{program}"));
    }
}

#[test]
fn threads_that_post_poll_resize_reset_and_destroy_lose_no_request() {
    run_on_each_chip("", "stress");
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
        run_on_each_chip(VALGRIND, program);
    }
}
