//! The catalogue: a case for each way in which a bnxt_re provider has been seen to go wrong.

use bnxt_re_harness::{Provider, Sandbox, Setup};

#[test]
fn every_catalogued_fault_gives_its_right_result() {
    let sandbox = Sandbox::with_c_program("catalogue");
    for setup in Setup::matrix().into_iter().filter(|setup| !setup.provider.is_stock()) {
        sandbox.run(setup, "./catalogue");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_catalogue_holds_with_doorbell_stores_as_on_hardware() {
    let sandbox = Sandbox::with_c_program("catalogue");
    for chip in bnxt_re_harness::CHIPS {
        sandbox.run_trapped(Provider::Ours.on(chip), "./catalogue");
    }
}

#[test]
fn eight_million_datagrams_do_not_stall_p4() {
    let sandbox = Sandbox::with_c_program("catalogue");
    sandbox.run(Provider::Ours.on("p4"), "./catalogue slow_datagrams_never_stall_the_oldest_chip");
}

#[test]
fn running_out_of_memory_gives_enomem() {
    let sandbox = Sandbox::with_c_program("out_of_memory");
    for object in ["qp 4000", "qp 1", "cq 1", "cq 5000", "srq 1", "srq 4000", "mr 1"] {
        // In KiB. Each limit makes another allocation the first to fail.
        for headroom in [6000, 6100, 6300, 6700] {
            sandbox.run(Provider::Ours.on("p7"), &format!("./out_of_memory {object} {headroom}"));
        }
    }
}
