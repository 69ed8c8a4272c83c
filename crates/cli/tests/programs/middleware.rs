//! libfabric, UCX and Open MPI. A capture shows that their data went through the adapter.

use bnxt_re_harness::{
    ADDRESS, CHIPS, Outcome, Provider, Running, Sandbox, Setup, VENDOR_CHIPS, free_port,
    is_full_run, wait_until,
};

/// The opcodes of each transport.
const RC: std::ops::Range<u32> = 0..32;
const UD: std::ops::Range<u32> = 96..128;

/// Older releases of stock leave out the IP version that UCX needs.
fn setups() -> Vec<Setup> {
    let mut setups = vec![Setup::DEFAULT];
    if is_full_run() {
        setups = CHIPS.map(|chip| Provider::Ours.on(chip)).into();
        setups.extend(VENDOR_CHIPS.map(|chip| Provider::Ours.on(chip)));
        let newest = [Provider::OursOn65, Provider::Stock65].map(|provider| provider.on("p7"));
        setups.extend(newest.into_iter().filter(|it| it.provider.has_65() && it.is_possible()));
    }
    setups
}

/// Checks that the file `capture` has at least `least` bytes of `transport`, not counting QP1's.
fn assert_carried(sandbox: &Sandbox, transport: std::ops::Range<u32>, least: usize, what: &str) {
    let options = "-Y infiniband.bth.destqp>1 -T fields -e infiniband.bth.opcode -e udp.length";
    let packets = sandbox.tshark("capture", options);
    let fields = packets.lines().filter_map(|line| line.split_once('\t'));
    let ours = fields.filter(|(opcode, _)| transport.contains(&opcode.parse().unwrap()));
    let bytes: usize = ours.map(|(_, length)| length.parse::<usize>().unwrap()).sum();
    assert!(bytes >= least, "{what}: {bytes} bytes were captured, not {least}");
}

/// Runs a server and a client that meet by TCP, given the options that name the port to each.
/// Gives the client's output, and leaves the server's packets in `capture`.
fn run_pair(sandbox: &Sandbox, setup: Setup, line: &str, port_options: [&str; 2]) -> String {
    let port = free_port();
    let mut server =
        sandbox.start(setup, &format!("--pcap capture {line} {} {port}", port_options[0]));
    wait_until("the server listens", || server.has_ended() || sandbox.is_listening(port));
    let client = sandbox.start(setup, &format!("{line} {} {port} {ADDRESS}", port_options[1]));
    let [_, client] = Running::finish_both([server, client]).map(Outcome::success);
    client
}

#[test]
fn libfabric_checks_its_data_on_each_kind_of_endpoint() {
    let sandbox = Sandbox::with_network();
    for setup in setups() {
        for (endpoint, transport) in [("dgram", UD), ("msg", RC), ("rdm", RC)] {
            let line = format!("fi_pingpong -p verbs -e {endpoint} -I 20 -S 2048 -c");
            let output = run_pair(&sandbox, setup, &line, ["-B", "-P"]);
            assert!(output.contains("=20"), "{setup:?} {line}: {output}");
            assert_carried(&sandbox, transport, 2 * 20 * 2048, &line);
        }
    }
}

#[test]
fn ucx_runs_on_rc_and_ud_with_no_gid_setting() {
    let sandbox = Sandbox::with_network();
    // RC needs UD to set its connections up.
    let mut tests = vec![("rc_verbs,ud_verbs", "tag_lat", RC), ("ud_verbs", "tag_lat", UD)];
    if is_full_run() {
        tests.extend(["ucp_put_bw", "ucp_get"].map(|test| ("rc_verbs,ud_verbs", test, RC)));
    }
    for setup in setups() {
        for (transports, test, transport) in tests.clone() {
            let line =
                format!("env UCX_TLS={transports} ucx_perftest -t {test} -n 20 -w 1 -s 16384");
            let output = run_pair(&sandbox, setup, &line, ["-p"; 2]);
            assert!(output.contains("Final:"), "{setup:?} {line}: {output}");
            assert_carried(&sandbox, transport, 20 * 16384, &line);
        }
    }
}

#[test]
fn two_mpi_ranks_exchange_and_reduce_over_ucx_with_nothing_to_explain() {
    let sandbox = Sandbox::with_network();
    sandbox.import_mpi_program("ranks");
    let line = "--explain --pcap capture mpirun --oversubscribe -np 2 --mca pml ucx \
                --mca pml_ucx_tls any --mca pml_ucx_devices any \
                -x UCX_TLS=rc_verbs,ud_verbs,self ./ranks";
    for setup in setups() {
        let output = sandbox.run(setup, line);
        for rank in 0..2 {
            assert!(
                output.contains(&format!("rank {rank}: sum 41, 0 wrong bytes")),
                "{setup:?}: {output}"
            );
        }
        assert!(!output.contains("bnxt-re:"), "{setup:?}: a good run is explained: {output}");
        assert_carried(&sandbox, RC, 2 << 20, "MPI");
    }
}
