//! Programs that connect through `rdma_cm`.

use bnxt_re_harness::{
    ADDRESS, Outcome, Provider, Running, Sandbox, Setup, is_full_run, wait_until,
};

const LOOPBACKS: [&str; 2] = ["127.0.0.1", "::1"];

/// Release 65's own can hang as it ends: it destroys its ID between another thread's `poll` and
/// its blocking read of the event.
const RPING: &str = "/usr/bin/rping";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_network();
    sandbox.import_c_library("announce");
    sandbox
}

fn setups() -> Vec<Setup> {
    if is_full_run() { Setup::matrix() } else { vec![Setup::DEFAULT] }
}

/// Starts a server, and waits until it listens.
fn serve(sandbox: &Sandbox, setup: Setup, line: &str) -> Running {
    let mut command = sandbox.command(setup, line);
    let mut server = Running::start(command.env("LD_PRELOAD", sandbox.path("libannounce.so")));
    wait_until("the server listens", || {
        server.has_ended() || server.output().contains("listening")
    });
    server
}

/// Runs a server and its client, which must succeed. Gives both outputs.
fn converse(sandbox: &Sandbox, setup: Setup, server: &str, client: &str) -> [String; 2] {
    let server = serve(sandbox, setup, server);
    Running::finish_both([server, sandbox.start(setup, client)]).map(Outcome::success)
}

/// The name of each CM message in a capture.
fn messages(sandbox: &Sandbox, file: &str) -> Vec<String> {
    let summaries = sandbox.tshark(file, "-Y infiniband.mad -T fields -e _ws.col.Info");
    let name = |summary: &str| summary.trim().trim_start_matches("CM: ").to_owned();
    summaries.lines().map(name).collect()
}

#[test]
fn rping_validates_its_data_on_every_setup() {
    let sandbox = sandbox();
    for setup in Setup::matrix() {
        let [server, client] =
            ["-s", "-c"].map(|role| format!("{RPING} {role} -a {ADDRESS} -C 3 -V -v"));
        for output in converse(&sandbox, setup, &server, &client) {
            assert!(output.contains("ping data: rdma-ping-2: CDEF"), "{setup:?}: {output}");
        }
    }
}

#[test]
fn ucmatose_and_udaddy_reach_a_wildcard_server_on_every_local_address() {
    let sandbox = sandbox();
    for setup in setups() {
        for program in ["ucmatose", "udaddy"] {
            for address in LOOPBACKS.into_iter().chain([ADDRESS]) {
                let server = format!("{program} -C 3 -b ::");
                let client = format!("{program} -C 3 -s {address}");
                for output in converse(&sandbox, setup, &server, &client) {
                    assert!(
                        output.contains("data transfers complete"),
                        "{setup:?} {client}: {output}"
                    );
                }
            }
        }
    }
}

#[test]
fn rdma_client_talks_to_rdma_server() {
    let sandbox = sandbox();
    for setup in setups() {
        for output in converse(&sandbox, setup, "rdma_server", "rdma_client") {
            assert!(output.contains(": end 0"), "{setup:?}: {output}");
        }
    }
}

#[test]
fn perftest_connects_through_rdma_cm() {
    let sandbox = sandbox();
    let line = "ib_write_bw -R -F -n 64";
    for setup in setups() {
        let [_, client] = converse(&sandbox, setup, line, &format!("{line} {ADDRESS}"));
        let words = client.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            words.contains("rdma_cm QPs : ON") && words.contains(" 65536 64 "),
            "{setup:?}: {client}"
        );
    }
}

#[test]
fn qperf_connects_through_rdma_cm() {
    const PORT: u16 = 19765;
    let sandbox = sandbox();
    for setup in setups() {
        let mut server = sandbox.start(setup, "qperf");
        wait_until("qperf listens", || server.has_ended() || sandbox.is_listening(PORT));
        let client = sandbox.start(setup, &format!("qperf {ADDRESS} -cm1 -t 1 -m 1024 rc_bw quit"));
        let [_, client] = Running::finish_both([server, client]).map(Outcome::success);
        assert!(client.contains("bw  =") && !client.contains("=  0 "), "{setup:?}: {client}");
    }
}

#[test]
fn the_rust_examples_talk_to_each_other_and_to_rdma_cores() {
    let sandbox = sandbox();
    sandbox.import_examples();
    let [server, client] = converse(&sandbox, Setup::DEFAULT, "./server", "./client");
    assert!(server.contains("says hello, server"), "{server}");
    assert!(client.contains("127.0.0.1:7471 says hello, client"), "{client}");

    // rdma-core's programs send 16 zeroes.
    let zeroes = format!("says {}\n", "\\x00".repeat(16));
    let setups = [Setup::DEFAULT, Provider::Stock.on("p5")];
    for setup in setups.into_iter().filter(|setup| setup.is_possible()) {
        let [theirs, ours] = converse(&sandbox, setup, "rdma_server", "./client");
        assert!(theirs.contains("end 0") && ours.contains(&zeroes), "{theirs}{ours}");
        let [ours, theirs] = converse(&sandbox, setup, "./server", "rdma_client");
        assert!(theirs.contains("end 0") && ours.contains(&zeroes), "{theirs}{ours}");
    }
}

#[test]
fn tshark_decodes_a_handshake_as_cm_messages() {
    let sandbox = sandbox();
    let client = format!("ucmatose -C 1 -p 7000 -s {ADDRESS}");
    converse(&sandbox, Setup::DEFAULT, "--pcap server ucmatose -C 1 -p 7000", &client);

    let mut expected =
        ["ConnectRequest", "ConnectReply", "ReadyToUse", "DisconnectRequest", "DisconnectReply"]
            .into_iter()
            .peekable();
    // A stalled machine may add repeats.
    let seen = messages(&sandbox, "server");
    seen.iter().for_each(|name| _ = expected.next_if_eq(&name));
    assert_eq!(expected.next(), None, "{seen:?}");
    assert_eq!(sandbox.tshark("server", "-Y _ws.malformed"), "");

    let fields = ["serviceid.dport", "ip_cm.dip4", "prim_remotegid_ipv4", "retrcount"];
    let options = fields.map(|field| format!(" -e infiniband.cm.req.{field}")).concat();
    let request = sandbox.tshark("server", &format!("-c 1 -T fields{options}"));
    assert_eq!(request, format!("0x1b58\t{ADDRESS}\t{ADDRESS}\t0x05\n"));
}

#[test]
fn handshakes_complete_though_a_tenth_of_the_packets_are_lost() {
    const CONNECTIONS: usize = 40;
    let sandbox = sandbox();
    let line = format!("--loss 0.1 --pcap lossy ucmatose -c {CONNECTIONS} -C 1");
    let client = format!("{} -s {ADDRESS}", line.replace("--pcap lossy", ""));
    for output in converse(&sandbox, Setup::DEFAULT, &line, &client) {
        assert!(output.contains("data transfers complete"), "{output}");
    }
    let replies = messages(&sandbox, "lossy").into_iter().filter(|name| name == "ConnectReply");
    assert!(replies.count() > CONNECTIONS, "no reply had to be repeated");
}

#[test]
fn a_refused_connection_and_a_port_in_use_look_as_on_linux() {
    let sandbox = sandbox();
    let fails_with = |line: &str, message: &str| {
        let outcome = sandbox.start(Setup::DEFAULT, line).finish();
        assert!(!outcome.status.success() && outcome.output.contains(message), "{outcome}");
    };
    fails_with("rping -c -a 127.0.0.1 -C 1", "RDMA_CM_EVENT_REJECTED, error 8");
    fails_with("rdma_client", "rdma_connect: Connection refused");

    let _server = serve(&sandbox, Setup::DEFAULT, "rdma_server -s 127.0.0.1");
    fails_with("rdma_server -s 127.0.0.1", "Address already in use");
    fails_with("rdma_server -s 0.0.0.0", "Cannot assign requested address");
}

#[test]
fn a_killed_peer_disconnects_and_frees_its_port() {
    let sandbox = sandbox();
    let lines = ["-s", "-c"].map(|role| format!("{RPING} {role} -a 127.0.0.1 -C 1000000 -v"));
    for victim in [0, 1] {
        let server = serve(&sandbox, Setup::DEFAULT, &lines[0]);
        let mut peers = [server, sandbox.start(Setup::DEFAULT, &lines[1])];
        wait_until("data flows", || {
            peers[1].has_ended() || peers[1].output().contains("ping data")
        });
        peers[victim].signal("KILL");
        let survivor = &mut peers[1 - victim];
        wait_until("the survivor hears", || {
            survivor.has_ended() || survivor.output().contains("EVENT")
        });
        assert!(survivor.output().contains("DISCONNECT EVENT"), "{}", survivor.output());
    }
}

#[test]
fn containers_that_share_the_directory_have_their_own_addresses_and_ports() {
    let sandbox = Sandbox::new();
    sandbox.import_c_library("announce");
    let in_container = |host: u8, options: &str| {
        let script = format!(
            "ip link set lo up; ip address add 192.0.2.{host}/32 dev lo
            exec {RPING} -C 3 -V {options}"
        );
        let line = "unshare --map-current-user --keep-caps --net sh -ec";
        let mut command = sandbox.command(Setup::DEFAULT, line);
        Running::start(command.env("LD_PRELOAD", sandbox.path("libannounce.so")).arg(script))
    };
    let [mut first, mut second] = [1, 2].map(|host| in_container(host, "-s"));
    for server in [&mut first, &mut second] {
        wait_until("it listens", || server.has_ended() || server.output().contains("listening"));
    }
    // The client's own container has no listener on 127.0.0.1.
    for (server, address) in [(second, "192.0.2.2"), (first, "127.0.0.1")] {
        let client = in_container(3, &format!("-c -a {address}"));
        _ = Running::finish_both([server, client]).map(Outcome::success);
    }
}
