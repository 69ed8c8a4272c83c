//! `--summary`, with which `run` stays as the program's parent.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use bnxt_re_harness::{Running, Sandbox, Setup, wait_until};

fn start(sandbox: &Sandbox, script: &str) -> Running {
    Running::start(sandbox.command(Setup::DEFAULT, "--summary sh -c").arg(script))
}

/// The requests, bytes, resends and violations of each summary.
fn figures(output: &str) -> Vec<[u64; 4]> {
    let numbers = |line: &str| line.split(' ').filter_map(|it| it.parse().ok()).collect::<Vec<_>>();
    let lines = output.lines().filter(|line| line.contains(" resends, "));
    lines.map(|line| numbers(line).try_into().unwrap()).collect()
}

/// Sends a signal to one process, and not to its group.
fn kill(sandbox: &Sandbox, signal: &str, process: u32) {
    let line = format!("kill -{signal} {process}");
    Running::start(sandbox.plain("sh").args(["-c", &line])).finish().success();
}

/// The letter of a process's state, if it exists.
fn state(process: u32) -> Option<char> {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    status.rsplit_once(") ")?.1.chars().next()
}

#[test]
fn each_program_counts_its_own_requests_once_and_what_loss_made_it_resend() {
    let sandbox = Sandbox::new();
    let line = "--summary ibv_rc_pingpong -g 0 -s 1000 -n 50";
    let lossy = line.replace("--summary", "--summary --loss 0.1 --seed 1");
    let [server, client] = sandbox.run_between([Setup::DEFAULT; 2], [line, &lossy]);
    assert!(matches!(figures(&server)[..], [[50, 50_000, _, 0]]), "{server}");
    assert!(matches!(figures(&client)[..], [[50, 50_000, (1..), 0]]), "{client}");
}

#[test]
fn children_and_inner_runs_add_up_and_leave_no_file() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let script = "./bnxt-re run --summary ./scenarios broken_rules
        ./bnxt-re run ./scenarios broken_rules; ./scenarios broken_rules";
    let output = start(&sandbox, script).finish().success();
    let [inner @ [(1..), (1..), 0, (1..)], outer] = figures(&output)[..] else {
        panic!("{output}")
    };
    assert_eq!(outer, inner.map(|count| 3 * count));
    let mut files = fs::read_dir(sandbox.path("meeting")).unwrap().flatten();
    assert!(!files.any(|file| file.file_name().to_string_lossy().contains("summary")));
}

#[test]
fn a_program_that_never_finds_the_adapter_is_told_so_and_keeps_its_status() {
    let outcome = start(&Sandbox::new(), "exit 42").finish();
    let line = "bnxt-re: 0 requests, 0 bytes, 0 resends, 0 violations (no process found";
    assert!(outcome.output.starts_with(line) && outcome.output.lines().count() == 1, "{outcome}");
    assert_eq!(outcome.status.code(), Some(42));
}

#[test]
fn signals_reach_the_program_and_its_death_passes_through() {
    let sandbox = Sandbox::new();
    let script = "trap 'kill $!; echo got; exec sleep 200' USR1; sleep 200 & echo $$; wait";
    let mut run = start(&sandbox, script);
    wait_until("the program runs", || run.output().ends_with('\n'));
    let program = run.output().trim().parse().unwrap();
    kill(&sandbox, "TSTP", run.id());
    wait_until("both have stopped", || [run.id(), program].map(state) == [Some('T'); 2]);
    kill(&sandbox, "CONT", run.id());
    kill(&sandbox, "USR1", run.id());
    wait_until("the program has its signal", || run.output().contains("got"));
    kill(&sandbox, "TERM", run.id());
    wait_until("the command has ended", || run.has_ended());
    let outcome = run.finish();
    assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome}");
    assert_eq!(figures(&outcome.output).len(), 1, "{outcome}");
}

#[test]
fn the_program_does_not_outlive_a_killed_command() {
    let sandbox = Sandbox::new();
    let run = start(&sandbox, "echo $$; exec sleep 600");
    wait_until("the program runs", || run.output().ends_with('\n'));
    let program = run.output().trim().parse().unwrap();
    kill(&sandbox, "KILL", run.id());
    wait_until("the program has ended", || matches!(state(program), None | Some('Z')));
}

#[test]
fn as_a_containers_first_process_the_command_reaps_orphans() {
    let script = "orphan=$(sleep 0.1 >/dev/null & echo $!)
        while kill -0 $orphan; do sleep 0.05; done";
    let sandbox = Sandbox::new();
    let mut command = sandbox.plain("unshare");
    command.args("--map-current-user --pid --fork ./bnxt-re run --summary sh -c".split(' '));
    Running::start(command.arg(script)).finish().success();
}
