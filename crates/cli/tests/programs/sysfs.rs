//! What administrators' tools and topology code see: sysfs, `rdma` and `ibstat`.

use bnxt_re_harness::{Provider, Running, Sandbox, Setup};

const COUNTERS: &str = "/sys/class/infiniband/bnxt_re0/ports/1/hw_counters";

fn shell(sandbox: &Sandbox, script: &str) -> String {
    Running::start(sandbox.command(Setup::DEFAULT, "sh -ec").arg(script)).finish().success()
}

fn counter(sandbox: &Sandbox, name: &str) -> u64 {
    shell(sandbox, &format!("cat {COUNTERS}/{name}")).trim().parse().unwrap()
}

#[test]
fn rdma_and_ibstat_describe_the_device() {
    let sandbox = Sandbox::with_network();
    let cases: [(_, &[_]); _] = [
        ("rdma link", &["link bnxt_re0/1 state ACTIVE physical_state LINK_UP netdev test0"]),
        ("rdma -j link show bnxt_re0/1", &[r#""ifname":"bnxt_re0","port":1"#]),
        ("rdma dev", &["0: bnxt_re0: node_type ca", "fw 230.0.0.0 node_guid 0014:e4ff:fe00:0001"]),
        ("rdma statistic", &["link bnxt_re0/1 rx_pkts 0 rx_bytes 0 tx_pkts 0"]),
        ("rdma statistic qp mode", &["auto off"]),
        ("rdma statistic mode", &[]),
        ("ibstat", &["CA 'bnxt_re0'", "State: Active", "Rate: 100", "Link layer: Ethernet"]),
    ];
    for (line, facts) in cases {
        let output = sandbox.run(Setup::DEFAULT, line);
        assert!(facts.iter().all(|fact| output.contains(fact)), "{line}: {output}");
    }
}

#[test]
fn the_device_has_a_pci_address_however_its_links_are_followed() {
    let script = r#"device=/sys/class/infiniband/bnxt_re0
        readlink -f $device/device
        python3 -c "import ctypes, sys
realpath = ctypes.CDLL(None).realpath
realpath.restype = ctypes.c_char_p
print(realpath(sys.argv[1].encode(), None).decode())" $device/../..
        readlink -f /sys/bus/pci/devices/$(basename $(readlink $device/device))
        cat $(readlink -f $device/device)/vendor"#;
    let expected = "/sys/devices/pci14e4:00/14e4:00:00.0\n".repeat(3) + "0x14e4\n";
    assert_eq!(shell(&Sandbox::new(), script), expected);
}

#[test]
fn counters_show_the_traffic_and_errors_of_processes_that_have_ended() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let moved = |names: &[&str]| names.iter().all(|name| counter(&sandbox, name) > 0);
    assert_eq!(counter(&sandbox, "rx_bytes"), 0);
    sandbox.run(Setup::DEFAULT, "./scenarios broken_rules");
    assert_eq!(counter(&sandbox, "remote_access_err"), 2);
    assert_eq!(counter(&sandbox, "rx_bytes"), counter(&sandbox, "tx_bytes"));
    assert!(moved(&["rx_pkts", "rx_bytes", "tx_pkts", "rx_out_of_buffer"]));
    sandbox.run(Setup::DEFAULT, "--loss 0.02 ./scenarios stream");
    assert!(moved(&["seq_err_naks_rcvd"]));
    assert!(counter(&sandbox, "rx_pkts") < counter(&sandbox, "tx_pkts"));

    let bytes = counter(&sandbox, "rx_bytes");
    for line in [
        "rdma statistic | grep -o 'rx_bytes [0-9]*'".into(),
        format!("grep -r . {COUNTERS} | grep -o 'rx_bytes.*' | tr : ' '"),
        format!("cd {COUNTERS}; echo rx_bytes $(sort rx_bytes)"),
    ] {
        assert_eq!(shell(&sandbox, &line), format!("rx_bytes {bytes}\n"), "{line}");
    }
}

#[test]
fn counters_have_the_names_of_their_kernel() {
    let names = |chip| Sandbox::new().run(Provider::Ours.on(chip), &format!("ls {COUNTERS}"));
    assert!(names("p7").contains("to_retransmits"));
    assert!(names("p7-linux-2026").contains("local_ack_timeout_err"));
}

/// Linux soon gives a new network namespace the inode of one that has gone.
#[test]
fn a_new_container_starts_with_no_counts() {
    let script = format!(
        "for n in $(seq 12); do
            unshare --map-current-user --net sh -ec 'cat {COUNTERS}/rx_pkts; ./scenarios every_gid'
            sleep 0.1
        done"
    );
    assert_eq!(shell(&Sandbox::with_c_program("scenarios"), &script), "0\n".repeat(12));
}
