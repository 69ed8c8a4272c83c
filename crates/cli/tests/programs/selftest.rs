//! `bnxt-re selftest`, on the built-in adapter and through the system's device nodes.

use serde_json::Value;

use crate::doctor::report;
use bnxt_re_harness::{Provider, Running, Sandbox, Setup};

const SELFTEST: &str = "./bnxt-re selftest --json";
const C_CHECKS: [&str; 2] = ["C: send, write and read", "C: wrap, reset, resend"];

fn selftest_with(controls: &str) -> (i32, Value) {
    let script = format!("BNXT_RE_TEST_CONTROLS={controls} {SELFTEST}");
    report(&Sandbox::new(), Setup::DEFAULT, &script)
}

fn checks<'a>(json: &'a Value, outcome: &str) -> Vec<&'a str> {
    let all = json["adapters"][0]["checks"].as_array().unwrap().iter();
    all.filter(|check| check["outcome"] == outcome)
        .map(|check| check["name"].as_str().unwrap())
        .collect()
}

#[test]
fn every_chip_passes_and_skips_only_what_it_lacks() {
    let sandbox = Sandbox::new();
    let cases: [(_, &[_]); _] = [
        ("p4", &["fetch and add", "compare and swap"]),
        ("p5", &[]),
        ("p7", &[]),
        ("p4-linux-5.10", &["fetch and add", "compare and swap", "CQ resize"]),
        ("p5-linux-6.1", &["CQ resize"]),
        ("p7-linux-2026", &[]),
        ("p5-vendor-6", &[]),
        ("p7-vendor-6", &[]),
        ("p7-vendor-7", &[]),
        ("p7-vendor-8", &[]),
    ];
    for (chip, skipped) in cases {
        let setup = Setup { chip, ..Setup::DEFAULT };
        for script in [SELFTEST.to_owned(), format!("{SELFTEST} --software {chip}")] {
            let (status, json) = report(&sandbox, setup, &script);
            assert_eq!((status, checks(&json, "failed")), (0, vec![]), "{json}");
            assert_eq!(checks(&json, "skipped"), skipped);
        }
    }
}

#[test]
fn the_built_in_adapter_needs_no_shim_and_says_that_it_is_software() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.plain(sandbox.path("bnxt-re"));
    let output = Running::start(command.args(["selftest", "--software"])).finish().success();
    assert!(output.contains("bnxt_re0 (software)\n"), "{output}");
    assert!(output.ends_with(" passed, 0 failed, 0 skipped\n"), "{output}");
}

#[test]
fn a_failed_check_gives_its_reason_and_the_rest_still_run() {
    // This call is among those that make the first check's queues. The C checks have processes
    // and adapters of their own, where it fails too.
    let (status, json) = selftest_with("fail_step=14");
    let failed = vec!["send", C_CHECKS[0], C_CHECKS[1]];
    assert_eq!((status, checks(&json, "failed")), (1, failed), "{json}");
    let reason = json["adapters"][0]["checks"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("os error 12"), "{reason}");
    assert!(checks(&json, "passed").contains(&"connection manager"));
}

#[test]
fn an_adapter_that_cannot_be_tested_is_no_success() {
    for (controls, code) in [("port_up=0", "port-down"), ("refuse_open=13", "no-permission")] {
        let (status, json) = selftest_with(controls);
        assert_eq!((status, checks(&json, "passed")), (1, vec![]));
        assert_eq!(json["adapters"][0]["findings"][0]["code"], code);
    }
    assert_eq!(selftest_with("remove_device").0, 3);
}

#[test]
fn a_link_local_gid_is_enough_for_all_but_the_connection_manager() {
    let (status, json) = selftest_with("link_local_gid");
    assert_eq!((status, checks(&json, "skipped")), (0, vec!["connection manager"]), "{json}");
}

#[test]
fn a_kernel_that_allows_only_96_inline_bytes_passes() {
    let (status, json) = selftest_with("inline_limit=96");
    assert_eq!((status, checks(&json, "skipped")), (0, vec![]), "{json}");
}

#[test]
fn our_c_provider_is_checked_whichever_is_opted_in_and_skipped_if_it_is_missing() {
    let sandbox = Sandbox::new();
    let stock = Provider::Stock.on("p5");
    let (status, json) = report(&sandbox, stock, SELFTEST);
    assert!(status == 0 && checks(&json, "passed").ends_with(&C_CHECKS), "{json}");

    let no_libibverbs = "ln -s /dev/null libibverbs.so.1; LD_LIBRARY_PATH=$PWD";
    for prefix in [no_libibverbs, "rm libbnxt_re_rs.so;"] {
        let (status, json) = report(&sandbox, stock, &format!("{prefix} {SELFTEST}"));
        assert_eq!((status, checks(&json, "skipped")), (0, C_CHECKS.into()), "{json}");
    }
}
