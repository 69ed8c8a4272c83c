//! The catalogue: a case for each way in which a bnxt_re provider has been seen to go wrong.

use bnxt_re_harness::{Provider, Sandbox, Setup, VENDOR_CHIPS, is_full_run};

#[test]
fn every_catalogued_fault_gives_its_right_result() {
    let sandbox = Sandbox::with_c_program("catalogue");
    let oldest_abi = (!is_full_run()).then(|| Provider::Ours.on("p7-vendor-6"));
    for setup in
        Setup::matrix().into_iter().chain(oldest_abi).filter(|setup| !setup.provider.is_stock())
    {
        sandbox.run(setup, "./catalogue");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_catalogue_holds_with_doorbell_stores_as_on_hardware() {
    let sandbox = Sandbox::with_c_program("catalogue");
    for chip in bnxt_re_harness::CHIPS.into_iter().chain(["p7-vendor-7"]) {
        sandbox.run_trapped(Provider::Ours.on(chip), "./catalogue");
    }
}

#[test]
fn mlockall_never_makes_broadcoms_driver_take_a_page_for_doorbell_copies() {
    let sandbox = Sandbox::with_c_program("locked_memory");
    for (chip, outcome) in VENDOR_CHIPS.into_iter().zip(["works", "refused", "refused", "works"]) {
        sandbox.run(Provider::Ours.on(chip), &format!("./locked_memory {outcome}"));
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
