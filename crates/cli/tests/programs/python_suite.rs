//! rdma-core's Python suite, as Debian ships it.

use std::collections::BTreeSet;

use bnxt_re_harness::{CHIPS, Provider, Running, Sandbox, Setup, is_full_run};

/// The tests that must pass, and not merely be skipped.
const MUST_PASS: &str = include_str!("python_suite.txt");

/// Runs the suite, which must have no failure or error. Gives the names of the tests that passed.
pub fn run_suite(setup: Setup, options: &str) -> BTreeSet<String> {
    // The CM tests connect to the first address that the machine has.
    let sandbox = Sandbox::with_network();
    let unpack = "cp -rL /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz";
    Running::start(sandbox.plain("sh").args(["-c", unpack])).finish().success();
    let output =
        sandbox.run(setup, &format!("python3 tests/run_tests.py -v --dev bnxt_re0 {options}"));
    // A test's docstring, or its own output, may stand between its name and its result.
    let reports = output.split(" (tests.").skip(1);
    let passed = reports
        .filter(|report| report.lines().any(|line| line == "ok" || line.ends_with("... ok")));
    passed.filter_map(|report| Some(report.split_once(')')?.0.to_owned())).collect()
}

#[test]
fn the_suite_has_no_failure_and_skips_only_what_the_hardware_lacks() {
    let chips = if is_full_run() { &CHIPS[..] } else { &["p7"] };
    for &chip in chips {
        let passed = run_suite(Provider::Ours.on(chip), "");
        let expected = MUST_PASS.lines().filter(|name| chip != "p4" || !name.contains("atomic"));
        let missing: Vec<_> = expected.filter(|&name| !passed.contains(name)).collect();
        assert!(missing.is_empty(), "on {chip} these did not pass: {missing:#?}");
        println!("{chip}: {} tests of the suite passed", passed.len());
    }
}
