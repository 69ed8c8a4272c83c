//! `--pcap`, read by tshark.

use bnxt_re_harness::{Running, Sandbox, Setup};

const FIRST: u32 = 0;
const MIDDLE: u32 = 1;
const LAST: u32 = 2;
const ACKNOWLEDGE: u32 = 17;
const DATAGRAM: u32 = 100;

/// Prints each packet's ICRC beside scapy's, which knows IPv4 only.
const PRINT_ICRCS: &str = "
from scapy.contrib.roce import BTH, IP
from scapy.utils import rdpcap
for packet in rdpcap('all'):
    if IP in packet:
        print('icrc', packet.original[-4:].hex(), packet[BTH].compute_icrc(b'').hex())
";

fn opcodes(sandbox: &Sandbox, file: &str) -> Vec<u32> {
    let faults = sandbox.tshark(file, "-Y _ws.malformed||ip.checksum.status==0");
    assert_eq!(faults, "");
    let opcodes = sandbox.tshark(file, "-T fields -e infiniband.bth.opcode");
    opcodes.lines().map(|opcode| opcode.parse().expect("every packet has a BTH")).collect()
}

fn count(opcodes: &[u32], wanted: u32) -> usize {
    opcodes.iter().filter(|&&opcode| opcode == wanted).count()
}

#[test]
fn tshark_decodes_both_directions_as_roce_v2() {
    let sandbox = Sandbox::new();
    let program = "ibv_rc_pingpong -g 0 -n 3 -s 4000 -m 1024";
    let lines = ["server", "client"].map(|side| format!("--pcap {side} {program}"));
    sandbox.run_between([Setup::DEFAULT; 2], [&lines[0], &lines[1]]);
    let opcodes = opcodes(&sandbox, "client");
    // A stalled machine may add retransmissions.
    for (opcode, least) in [(FIRST, 6), (MIDDLE, 12), (LAST, 6), (ACKNOWLEDGE, 6)] {
        assert!(count(&opcodes, opcode) >= least, "{opcodes:?}");
    }
}

#[test]
fn the_icrc_is_what_scapy_computes() {
    let sandbox = Sandbox::with_c_program("scenarios");
    sandbox.run(Setup::DEFAULT, "--pcap all ./scenarios every_gid");
    let opcodes = opcodes(&sandbox, "all");
    assert_eq!(count(&opcodes, DATAGRAM), count(&opcodes, LAST), "no packet is captured twice");
    let outcome = Running::start(sandbox.plain("python3").args(["-c", PRINT_ICRCS])).finish();
    let output = outcome.success();
    let pairs: Vec<_> =
        output.lines().filter_map(|line| line.strip_prefix("icrc ")?.split_once(' ')).collect();
    assert!(pairs.len() >= 5 && pairs.iter().all(|(ours, theirs)| ours == theirs), "{output}");
}

/// Runs `script`, which starts `./bnxt-re run` itself.
fn bash(sandbox: &Sandbox, script: &str) -> String {
    Running::start(sandbox.plain("bash").args(["-ec", script])).finish().success()
}

#[test]
fn a_pipe_gets_whole_packets_from_several_processes_and_a_late_start() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let program = "sh -c 'sleep 0.2; ./scenarios every_gid & ./scenarios every_gid; wait'";
    bash(&sandbox, &format!("./bnxt-re run --pcap file {program}"));
    let in_file = opcodes(&sandbox, "file");
    for script in [
        format!("mkfifo fifo; cat fifo >copy & ./bnxt-re run --pcap fifo {program}; wait"),
        format!("ulimit -n 64; cat fifo >copy & ./bnxt-re run --pcap fifo {program}; wait"),
        format!("./bnxt-re run --pcap >(cat >copy) {program}; wait $!"),
    ] {
        assert_eq!(bash(&sandbox, &script), "");
        assert_eq!(count(&opcodes(&sandbox, "copy"), DATAGRAM), count(&in_file, DATAGRAM));
    }
}

#[test]
fn a_reader_that_leaves_or_stops_reading_costs_only_the_capture() {
    let sandbox = Sandbox::with_c_program("scenarios");
    for reader in ["head -c 100 <fifo >/dev/null", "exec sleep 200 <fifo"] {
        let script = format!(
            "rm -f fifo; mkfifo fifo; {reader} &
            ./bnxt-re run --pcap fifo ./scenarios stream; kill $! 2>/dev/null || true"
        );
        assert!(bash(&sandbox, &script).contains("packets are missing from the capture"));
    }
}

#[test]
fn a_nested_run_adds_to_the_capture_and_a_deleted_capture_stops_nothing() {
    let sandbox = Sandbox::with_c_program("scenarios");
    sandbox.run(Setup::DEFAULT, "--pcap outer ./bnxt-re run ./scenarios every_gid");
    assert!(count(&opcodes(&sandbox, "outer"), DATAGRAM) > 0);
    let script = "./bnxt-re run --pcap gone sh -c 'rm gone; ./scenarios every_gid'";
    assert!(bash(&sandbox, script).contains("packets are missing from the capture"));
}

#[test]
fn a_nested_run_that_names_the_same_file_or_pipe_adds_to_it() {
    let sandbox = Sandbox::with_c_program("scenarios");
    sandbox.run(Setup::DEFAULT, "--pcap once ./scenarios every_gid");
    let once = count(&opcodes(&sandbox, "once"), DATAGRAM);
    for (setup, name) in [("", "copy"), ("mkfifo fifo; cat fifo >copy &", "fifo")] {
        let run = format!("./bnxt-re run --pcap {name}");
        let program = "./scenarios every_gid";
        bash(&sandbox, &format!("{setup} {run} sh -c '{program}; {run} {program}'; wait"));
        assert_eq!(count(&opcodes(&sandbox, "copy"), DATAGRAM), 2 * once);
    }
}
