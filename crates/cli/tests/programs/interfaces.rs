//! `--interface`: devices that follow network interfaces, in a network that each test makes.

use bnxt_re_harness::{Running, Sandbox, Setup};

/// v0 and v1, each with a cable to nowhere. They get no link-local address, which would come late.
const NETWORK: &str = "for n in 0 1; do
        ip link add v$n address 02:00:00:00:00:0$((n + 1)) type veth peer name peer$n
        for end in v$n peer$n; do ip link set $end addrgenmode none; ip link set $end up; done
    done
    ip address add 192.0.2.1/24 dev v0
    ip address add 198.51.100.1/24 dev v1";

/// The interfaces are made only after `run` has started.
fn run_in_network(sandbox: &Sandbox, setup: Setup, script: &str) -> String {
    let line = "--interface v0 --interface v1 unshare --map-current-user --keep-caps --net sh -ec";
    let mut command = sandbox.command(setup, line);
    Running::start(command.arg(format!("{NETWORK}\n{script}"))).finish().success()
}

fn run_case(name: &str) {
    let sandbox = Sandbox::with_c_program("interfaces");
    run_in_network(&sandbox, Setup::DEFAULT, &format!("./interfaces {name}"));
}

#[test]
fn the_gid_table_is_as_on_hardware_and_follows_the_addresses() {
    run_case("addresses");
}

#[test]
fn the_port_follows_the_interfaces_state_and_carrier() {
    run_case("state");
}

#[test]
fn the_port_follows_the_interfaces_mtu() {
    run_case("mtu");
}

#[test]
fn the_device_goes_with_its_interface() {
    run_case("removal");
}

#[test]
fn only_a_gid_of_the_peers_device_reaches_it() {
    run_case("wrong_gid");
}

#[test]
fn a_program_on_two_devices_fails_over_when_one_interface_goes_down() {
    let sandbox = Sandbox::with_c_program("interfaces");
    for setup in Setup::matrix().into_iter().filter(|setup| setup.chip == "p7") {
        run_in_network(&sandbox, setup, "./interfaces failover");
    }
}

#[test]
fn rdma_cm_picks_the_device_by_its_address_whatever_the_others_state() {
    let sandbox = Sandbox::new();
    sandbox.import_c_library("announce");
    let script = "ip link set v0 down
        LD_PRELOAD=$LD_PRELOAD:./libannounce.so rping -s -C 3 -V >server 2>&1 &
        until grep -qs listening server; do kill -0 $!; sleep 0.05; done
        if rping -c -a 192.0.2.1 -C 1 2>/dev/null; then exit 1; fi
        rping -c -a 198.51.100.1 -C 3 -V; wait $!
        for n in 0 1; do cat /sys/class/infiniband/bnxt_re$n/ports/1/hw_counters/tx_pkts; done";
    let output = run_in_network(&sandbox, Setup::DEFAULT, script);
    let sent: Vec<u64> = output.lines().filter_map(|line| line.parse().ok()).collect();
    assert!(matches!(sent[..], [0, (20..)]), "{output}");
}

#[test]
fn each_device_has_its_own_name_guid_and_pci_address_even_with_one_mac() {
    let script = "ip link set v1 address 02:00:00:00:00:01; ip link set v1 down
        rdma link; cd /sys/class/infiniband; sort -u */node_guid | wc -l; readlink */device";
    let output = run_in_network(&Sandbox::new(), Setup::DEFAULT, script);
    let expected = [
        "link bnxt_re0/1 state ACTIVE physical_state LINK_UP netdev v0",
        "link bnxt_re1/1 state DOWN physical_state DISABLED netdev v1",
        "2",
        "../../../14e4:00:00.0",
        "../../../14e4:00:01.0",
    ];
    assert_eq!(output.lines().map(str::trim).collect::<Vec<_>>(), expected);
}

#[test]
fn selftest_passes_with_the_gid_table_and_the_mtu_of_hardware() {
    run_in_network(&Sandbox::new(), Setup::DEFAULT, "./bnxt-re selftest");
}

#[test]
fn many_networks_leave_little_in_the_meeting_place_and_take_no_files_from_a_running_program() {
    let script = "cd /sys/class/infiniband/bnxt_re0
        for n in $(seq 10 49); do
            ip link set v1 address 02:00:00:00:00:$n; cat /sys/class/infiniband/bnxt_re1/node_guid
        done | sort -u | wc -l
        cat node_type; ls $BNXT_RE_DIR | grep -c tree-";
    assert_eq!(run_in_network(&Sandbox::new(), Setup::DEFAULT, script), "40\n1: CA\n18\n");
}
