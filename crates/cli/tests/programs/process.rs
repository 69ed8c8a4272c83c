//! The program under `run` is the process that it would be without: its signals, threads,
//! environment, sanitizers and libraries.

use bnxt_re_harness::{Outcome, Provider, Running, Sandbox, Setup};

/// Runs `script`, which is not itself under `run`.
fn bash(sandbox: &Sandbox, script: &str) -> Outcome {
    Running::start(sandbox.plain("bash").args(["-c", script])).finish()
}

#[test]
fn ignored_and_blocked_signals_are_inherited_as_they_are() {
    let sandbox = Sandbox::new();
    let show = "grep -E '^Sig(Ign|Blk)' /proc/self/status";
    for settings in ["--default-signal", "--ignore-signal=PIPE,CHLD,HUP --block-signal=USR1,CHLD"] {
        let under = |run| bash(&sandbox, &format!("env {settings} {run} {show}")).success();
        assert_eq!(under("./bnxt-re run"), under(""));
        assert_eq!(under("2>/dev/null ./bnxt-re run --summary"), under(""));
    }
}

#[test]
fn doctor_and_selftest_wait_for_their_children_even_if_sigchld_came_ignored() {
    for command in ["doctor", "selftest"] {
        let line = format!("env --ignore-signal=CHLD ./bnxt-re {command}");
        Sandbox::new().run(Setup::DEFAULT, &line);
    }
}

#[test]
fn an_unwritable_standard_error_changes_no_exit_status() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let cases = [
        ("./bnxt-re run ./missing", 127),
        ("BNXT_RE_DIR=/usr ./bnxt-re run true", 125),
        ("./bnxt-re run --loss 2 true", 2),
        ("./bnxt-re run ./bnxt-re doctor", 0),
        ("./bnxt-re run --summary true", 0),
        ("./bnxt-re run --explain ./scenarios broken_rules", 0),
        // The adapter cannot start, and would say so.
        ("./bnxt-re run env BNXT_RE_DIR=/usr test -d /sys/class/infiniband", 1),
    ];
    for (line, status) in cases {
        // Descriptor 3 is a pipe whose reader has left.
        for redirection in ["2>/dev/full", "2>&-", "2>&3"] {
            let outcome = bash(&sandbox, &format!("exec 3> >(:); wait $!; {line} {redirection}"));
            assert_eq!(outcome.status.code(), Some(status), "{outcome}");
        }
    }
}

#[test]
fn the_process_ends_with_its_last_thread_and_not_before() {
    let sandbox = Sandbox::with_c_program("scenarios");
    for scenario in ["main_leaves_after_opening", "main_leaves_before_opening"] {
        let output = sandbox.run(Setup::DEFAULT, &format!("./scenarios {scenario}"));
        assert_eq!(output, "worked\nexited\n");
    }
}

#[test]
fn a_replaced_function_leaves_the_loaders_error_alone() {
    Sandbox::with_c_program("scenarios").run(Setup::DEFAULT, "./scenarios pending_dlerror");
}

#[test]
fn the_documented_variables_carry_every_option_through_a_cleared_environment() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let script = "keep=$(env | grep -E '^(LD_PRELOAD|RDMAV_DRIVERS|BNXT_RE_[A-Z_]*)=')
        env -i $keep ./scenarios provider; env -i $keep ./scenarios broken_rules
        env -i $keep ./bnxt-re doctor; env -i $keep ibv_devinfo -v
        stat -c 'captured %s' capture";
    let options = "--explain --pcap capture --interface lo --summary sh -ec";
    let mut command = sandbox.command(Provider::Ours.on("p5"), options);
    let output = Running::start(command.arg(script)).finish().success();
    for words in ["libbnxt_re_rs", "no receive", "P5", "RoCE v1", " violations"] {
        assert!(output.contains(words), "no word of {words:?} in: {output}");
    }
    assert!(!output.contains("captured 24\n") && !output.contains(" 0 requests"), "{output}");
}

#[test]
fn the_sanitizers_report_nothing_of_ours() {
    for sanitizer in ["address", "thread"] {
        let sandbox = Sandbox::with_sanitized_program("scenarios", sanitizer);
        // The shim's defaults must do alone, where a harness clears the environment.
        for prefix in ["", "env -u ASAN_OPTIONS -u TSAN_OPTIONS"] {
            for scenario in ["stream", "forked_child_opens", "two_threads", "poster_and_poller"] {
                let line = format!("{prefix} ./scenarios-{sanitizer} {scenario}");
                let output = sandbox.run(Setup::DEFAULT, &line);
                // LeakSanitizer says this in the forked child of any process with threads.
                assert!(
                    output.lines().all(|it| it.contains("was not suspended")),
                    "{line}: {output}"
                );
            }
        }
    }
}

#[test]
fn the_sanitizers_report_the_programs_own_faults_with_the_users_options() {
    for (sanitizer, variable, words) in [
        ("address", "ASAN_OPTIONS", "heap-use-after-free"),
        ("thread", "TSAN_OPTIONS", "data race"),
    ] {
        let sandbox = Sandbox::with_sanitized_program("scenarios", sanitizer);
        let line = format!("./scenarios-{sanitizer} own_bugs");
        let mut command = sandbox.command(Setup::DEFAULT, &line);
        let outcome = Running::start(command.env(variable, "exitcode=77")).finish();
        assert_eq!(outcome.status.code(), Some(77), "{outcome}");
        assert!(outcome.output.contains(words), "{outcome}");
    }
}

#[test]
fn a_wheels_renamed_libibverbs_gets_the_device_alone_or_beside_the_systems() {
    let sandbox = Sandbox::with_c_program("scenarios");
    // As auditwheel does it.
    let bundle = "set -e; name=libibverbs-0a1b2c3d.so.1
        cp $(ldd scenarios | grep -o '/.*libibverbs.so.1') $name
        cp scenarios bundled
        patchelf --set-soname $name $name
        patchelf --replace-needed libibverbs.so.1 $name bundled
        patchelf --set-rpath $PWD bundled";
    bash(&sandbox, bundle).success();
    assert!(sandbox.run(Setup::DEFAULT, "./bundled provider").contains("libbnxt_re_rs"));
    sandbox.run(Setup::DEFAULT, "./bundled every_gid");
    sandbox.run(Setup::DEFAULT, "./scenarios second_libibverbs");
}
