//! The cases of `load.c`: a program fails only where it has earned it.

use std::fs;

use bnxt_re_harness::{Sandbox, Setup};

fn run(case: &str) {
    Sandbox::with_c_program("load").run(Setup::DEFAULT, &format!("./load {case}"));
}

#[test]
fn hundreds_of_busy_qps_never_run_out_of_retries() {
    run("busy_qps");
}

#[test]
fn traffic_goes_on_while_a_large_region_is_registered() {
    run("traffic_during_registration");
}

#[test]
fn a_stopped_peer_times_out_its_qps_and_holds_up_nobody_else() {
    run("stopped_peer");
}

#[test]
fn a_delivered_send_succeeds_though_its_receiver_exits_at_once() {
    run("receiver_exits");
}

#[test]
fn a_destroy_withdraws_its_events_with_no_descriptor_left() {
    run("destroy_at_descriptor_limit");
}

#[test]
fn a_channel_takes_two_descriptors_and_gives_both_back() {
    run("channel_descriptors");
}

#[test]
fn ten_times_the_objects_take_about_ten_times_the_instructions() {
    /// A search of a B-tree grows a little with its size.
    const MOST: f64 = 13.0;
    let sandbox = Sandbox::with_c_program("load");
    let line = "valgrind -q --tool=callgrind --callgrind-out-file=counts --collect-atstart=no \
                --toggle-collect=measured --dump-after=measured ./load growth";
    let rows = sandbox.run(Setup::DEFAULT, line);
    let instructions = |dump: usize| -> f64 {
        let dump = fs::read_to_string(sandbox.path(&format!("counts.{dump}"))).unwrap();
        dump.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
    };
    assert_eq!(rows.lines().count(), 7, "{rows}");
    for (index, row) in rows.lines().enumerate() {
        let [few, many] = [1, 2].map(|nth| instructions(2 * index + nth));
        println!("{row}: {few} instructions, then {many}");
        assert!(few > 0.0 && many < MOST * few, "{row}: {few} instructions, then {many}");
    }
}
