//! With the adapter's callback every doorbell takes the slow path, so all tests run again without.

use std::env;
use std::process::Command;

use crate::support::trap::VARIABLE;

#[test]
fn every_other_test_passes_with_doorbells_as_plain_stores() {
    let mut tests = Command::new(env::current_exe().unwrap());
    let output = tests.args(["-q", "--skip", "plain_stores"]).env(VARIABLE, "1").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "with {VARIABLE}=1: {}\n{stdout}{stderr}", output.status);
}
