//! The command itself, and what the shim shows to programs that know nothing of RDMA.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;

use bnxt_re_harness::{Outcome, Running, Sandbox, Setup, wait_until};

fn start_shell(sandbox: &Sandbox, script: &str) -> Running {
    Running::start(sandbox.command(Setup::DEFAULT, "-- sh -c").arg(script))
}

fn assert_fails(outcome: Outcome, status: i32, words: &str) {
    assert!(outcome.status.code() == Some(status) && outcome.output.contains(words), "{outcome}");
}

#[test]
fn the_programs_exit_status_passes_through() {
    let outcome = start_shell(&Sandbox::new(), "echo going; exit 42").finish();
    assert_fails(outcome, 42, "going");
}

#[test]
fn a_signal_reaches_the_program_and_its_death_passes_through() {
    let sandbox = Sandbox::new();
    let mut program = start_shell(&sandbox, "echo ready; exec sleep 200");
    wait_until("the program runs", || program.output() == "ready\n");
    program.signal("TERM");
    assert_eq!(program.finish().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn programs_do_not_run_as_root_and_get_sigpipe() {
    let sandbox = Sandbox::new();
    assert_ne!(sandbox.run(Setup::DEFAULT, "id -u"), "0\n");
    assert_eq!(start_shell(&sandbox, "yes | head -1").finish().success(), "y\n");
}

#[test]
fn children_see_the_device_in_sysfs_and_dev() {
    let script = "cd /; ls /sys/class/infiniband; cat /sys/class/infiniband_verbs/uverbs0/ibdev;
        cd /sys/class/infiniband/bnxt_re0 && cat ports/1/link_layer;
        test -c /dev/infiniband/uverbs0 && ibv_devices | grep -c bnxt_re0";
    let output = start_shell(&Sandbox::new(), script).finish().success();
    assert_eq!(output, "bnxt_re0\nbnxt_re0\nEthernet\n1\n");
}

#[test]
fn the_meeting_place_is_private_or_refused() {
    let sandbox = Sandbox::new();
    sandbox.run(Setup::DEFAULT, "ibv_devices");
    let place = sandbox.path("meeting");
    assert_eq!(place.metadata().unwrap().mode() & 0o777, 0o700);
    fs::set_permissions(place, PermissionsExt::from_mode(0o755)).unwrap();
    assert_fails(sandbox.start(Setup::DEFAULT, "true").finish(), 125, "open to other users");

    let mut command = sandbox.command(Setup::DEFAULT, "true");
    let outcome = Running::start(command.env("BNXT_RE_DIR", "/usr")).finish();
    assert_fails(outcome, 125, "belongs to another user");
}

#[test]
fn bad_arguments_are_explained() {
    let sandbox = Sandbox::new();
    let cases = [
        ("--loss 2 true", 2, "from 0 to 1"),
        ("--loss NaN true", 2, "from 0 to 1"),
        ("", 2, "PROGRAM"),
        ("--pcap missing/file true", 125, "missing/file"),
        ("--interface eth0:1 true", 125, "\"eth0:1\" is no interface's name"),
        ("--interface lo --interface lo true", 125, "lo is named twice"),
        ("--interface missing ibv_devices", 1, "there is no network interface missing, only lo"),
        ("--summary ./missing", 127, "cannot run ./missing"),
        ("./missing", 127, "cannot run ./missing"),
        ("/", 126, "cannot run /"),
    ];
    for (line, status, words) in cases {
        assert_fails(sandbox.start(Setup::DEFAULT, line).finish(), status, words);
    }
}

#[test]
fn libraries_are_found_in_a_prefix_with_an_awkward_name_or_named_as_missing() {
    let sandbox = Sandbox::new();
    let install = |name: &str, directory: &str| {
        let directory = sandbox.path("my: prefix").join(directory);
        fs::create_dir_all(&directory).unwrap();
        fs::rename(sandbox.path(name), directory.join(name)).unwrap();
        directory.join(name)
    };
    let command = install("bnxt-re", "bin");
    let run = || Running::start(sandbox.plain(&command).args(["run", "ibv_devinfo"])).finish();
    assert_fails(run(), 125, "libbnxt_re_preload.so is neither");
    install("libbnxt_re_preload.so", "lib/bnxt-re");
    assert_fails(run(), 125, "libbnxt_re_rs.so is neither");
    install("libbnxt_re_rs.so", "lib/bnxt-re");
    assert!(run().success().starts_with("hca_id:\tbnxt_re0"));
}

#[test]
fn a_full_meeting_place_is_named() {
    // The limit on a file's size admits the table, but no ring.
    let script = "trap '' XFSZ;
        exec prlimit --fsize=$(stat -c %s meeting/fabric.*) ./scenarios every_gid";
    let sandbox = Sandbox::with_c_program("scenarios");
    let program = start_shell(&sandbox, script);
    wait_until("it says so", || program.output().contains("set BNXT_RE_DIR"));
}

#[test]
fn sysfs_cannot_be_written() {
    let script = "port=/sys/class/infiniband/bnxt_re0/ports/1;
        echo x > $port/link_layer; tee $port/new < /dev/null; cd $port; echo x > link_layer;
        cat link_layer";
    let output = start_shell(&Sandbox::new(), script).finish().success();
    assert_eq!(output.matches("Permission denied").count(), 3, "{output}");
    assert!(output.ends_with("Ethernet\n"), "{output}");
}
