//! rdma-core's utilities and perftest, as their packages ship them.

use bnxt_re_harness::{Provider, Sandbox, Setup, is_full_run};

/// Each line on each setup. The quick cut deals the lines out among its setups.
fn plan(lines: &[String], suits: impl Fn(Setup, &str) -> bool) -> Vec<(Setup, &str)> {
    let mut plan = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        let mut setups = Setup::matrix();
        setups.retain(|&setup| suits(setup, line));
        for stock in [false, true] {
            let mut side: Vec<_> =
                setups.iter().filter(|setup| setup.provider.is_stock() == stock).collect();
            if !is_full_run() && !side.is_empty() {
                side = vec![side[index % side.len()]];
            }
            plan.extend(side.into_iter().map(|&setup| (setup, line.as_str())));
        }
    }
    plan
}

#[test]
fn devinfo_shows_one_active_ethernet_port() {
    let sandbox = Sandbox::new();
    for setup in Setup::matrix() {
        let output = sandbox.run(setup, "ibv_devinfo -v");
        let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
        let facts = [
            "hca_id: bnxt_re0",
            "vendor_id: 0x14e4",
            "phys_port_cnt: 1",
            "state: PORT_ACTIVE",
            "active_mtu: 4096",
            "link_layer: Ethernet",
            "GID[ 0]:",
            "RoCE v2",
        ];
        assert!(facts.iter().all(|fact| words.contains(fact)), "{setup:?}: {output}");
        assert!(!words.contains("RoCE v1") && !words.contains("Warning"), "{setup:?}: {output}");
    }
}

#[test]
fn pingpongs_deliver_their_data() {
    let sandbox = Sandbox::new();
    let variants = ["rc", "ud", "srq"].map(|kind| ["", "-e"].map(|mode| (kind, mode)));
    let variants = variants.into_iter().flatten().chain([("rc", "-N")]);
    let lines: Vec<_> =
        variants.map(|(kind, mode)| format!("ibv_{kind}_pingpong -g 0 -c -n 50 {mode}")).collect();
    // Older releases of stock have no `ibv_wr_*`.
    let suits = |Setup { provider, .. }, line: &str| {
        !line.contains("-N") || !provider.is_stock() || provider.has_65()
    };
    for (setup, line) in plan(&lines, suits) {
        for output in sandbox.run_pair(setup, line) {
            assert!(
                output.contains("50 iters in") && !output.contains("invalid data"),
                "{setup:?} {line}: {output}"
            );
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn our_provider_and_stock_talk_across_chips() {
    let setups = [Provider::Ours.on("p7"), Provider::Stock.on("p4")];
    for output in Sandbox::new().run_between(setups, ["ibv_rc_pingpong -g 0 -c -n 50"; 2]) {
        assert!(output.contains("50 iters in") && !output.contains("invalid data"), "{output}");
    }
}

fn run_perftest(tests: &[&str], suits: impl Fn(Setup, &str) -> bool) {
    const ITERATIONS: &str = "64";
    let sandbox = Sandbox::new();
    let lines: Vec<_> = tests.iter().map(|test| format!("{test} -F -n {ITERATIONS}")).collect();
    for (setup, line) in plan(&lines, suits) {
        let [_, client] = sandbox.run_pair(setup, line);
        let results = client.lines().skip_while(|line| !line.contains("#iterations"));
        let iterations =
            results.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u32>().ok()).next();
        assert!(iterations >= ITERATIONS.parse().ok(), "{setup:?} {line}: {client}");
    }
}

#[test]
fn perftest_measures_bandwidth() {
    let tests = [
        "ib_write_bw",
        "ib_read_bw",
        "ib_send_bw",
        "ib_write_bw -s 512 -l 8 -q 4",
        "ib_read_bw -s 512 -l 8 -q 4",
        "ib_send_bw -s 512 -l 8 -q 4",
        "ib_write_bw -s 64 -I 96",
        "ib_send_bw -s 64 -I 96 -l 8",
        "ib_send_bw -c UD -s 1024",
    ];
    run_perftest(&tests, |_, _| true);
}

#[test]
fn perftest_measures_latency() {
    let tests = [
        "ib_write_lat -I 0",
        "ib_read_lat",
        "ib_send_lat -I 0",
        "ib_send_lat -e",
        "ib_write_lat -s 64 -I 96",
        "ib_send_lat -s 64 -I 96",
    ];
    run_perftest(&tests, |_, _| true);
}

#[test]
fn perftest_measures_atomics_where_the_chip_has_them() {
    let tests = ["ib_atomic_bw -A FETCH_AND_ADD", "ib_atomic_bw -A CMP_AND_SWAP"];
    run_perftest(&tests, |setup, _| setup.chip != "p4");
}
