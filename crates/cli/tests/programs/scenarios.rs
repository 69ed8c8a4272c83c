//! The cases of `scenarios.c`, which have several processes or put the process itself at stake.

use std::os::unix::process::ExitStatusExt;

use bnxt_re_harness::{CHIPS, Provider, Sandbox, Setup, is_full_run};

fn run_everywhere(line: &str) {
    let sandbox = Sandbox::with_c_program("scenarios");
    for setup in Setup::matrix() {
        sandbox.run(setup, line);
    }
}

fn both_providers() -> impl Iterator<Item = Setup> {
    Setup::matrix().into_iter().filter(|setup| setup.chip == "p7")
}

#[test]
fn the_provider_asked_for_is_the_one_loaded() {
    let sandbox = Sandbox::with_c_program("scenarios");
    for setup in Setup::matrix() {
        let library = sandbox.run(setup, "./scenarios provider");
        let expected = if setup.provider.is_stock() { "libbnxt_re-rdmav" } else { "libbnxt_re_rs" };
        assert!(library.contains(expected), "{setup:?}: {library}");
        assert!(
            !setup.provider.has_65() || library.contains("-rdmav65.so"),
            "{setup:?}: {library}"
        );
    }
}

#[test]
fn every_gid_carries_traffic() {
    run_everywhere("./scenarios every_gid");
}

#[test]
fn with_two_percent_loss_data_arrives_whole_once_and_in_order() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let setups = if is_full_run() {
        Setup::matrix()
    } else {
        CHIPS.map(|chip| Provider::Ours.on(chip)).into()
    };
    for (seed, setup) in setups.into_iter().enumerate() {
        sandbox.run(setup, &format!("--loss 0.02 --seed {seed} ./scenarios stream"));
    }
}

#[test]
fn a_killed_peer_shows_as_retries_exceeded_and_leaves_no_harm() {
    let sandbox = Sandbox::with_c_program("scenarios");
    for setup in both_providers() {
        sandbox.run(setup, "./scenarios killed_peer");
        sandbox.run(setup, "./scenarios stream");
    }
}

#[test]
fn an_idle_adapter_never_runs() {
    Sandbox::with_c_program("scenarios").run(Setup::DEFAULT, "./scenarios idle");
}

#[test]
fn a_forked_child_gets_an_adapter_and_leaves_its_parents_alone() {
    run_everywhere("./scenarios forked_child");
}

#[test]
fn a_thread_can_be_cancelled_inside_the_shim() {
    Sandbox::with_c_program("scenarios").run(Setup::DEFAULT, "./scenarios cancelled_thread");
}

#[test]
fn a_post_or_a_poll_is_no_cancellation_point() {
    Sandbox::with_c_program("scenarios").run(Setup::DEFAULT, "./scenarios cancelled_verb");
}

#[test]
fn closing_every_descriptor_harms_neither_the_adapter_nor_the_next_files() {
    let line = "--pcap capture ./scenarios closed_descriptors";
    Sandbox::with_c_program("scenarios").run(Setup::DEFAULT, line);
}

#[test]
fn a_programs_own_faults_still_reach_it() {
    let sandbox = Sandbox::with_c_program("scenarios");
    for setup in both_providers() {
        let outcome = sandbox.start(setup, "./scenarios own_faults").finish();
        assert!(
            outcome.output == "recovered\n" && outcome.status.signal() == Some(libc::SIGSEGV),
            "{outcome}"
        );
    }
}

#[test]
fn broken_rules_are_explained_on_request() {
    let sandbox = Sandbox::with_c_program("scenarios");
    let output = sandbox.run(Setup::DEFAULT, "--explain ./scenarios broken_rules");
    for words in ["QP", "key", "outside", "no receive", "overrun", "both must be IPv4"] {
        assert!(output.contains(words), "no word of {words:?} in: {output}");
    }
    let mut numbers = output.split("QP ").filter(|it| it.starts_with(|it: char| it.is_numeric()));
    assert!(numbers.all(|number| number.starts_with("0x")), "{output}");
    assert_eq!(sandbox.run(Setup::DEFAULT, "./scenarios broken_rules"), "");
}

#[test]
fn a_probe_for_dma_buf_regions_is_not_explained() {
    let sandbox = Sandbox::with_c_program("scenarios");
    assert_eq!(sandbox.run(Setup::DEFAULT, "--explain ./scenarios dmabuf_probe"), "");
}
