//! Which devices the provider takes when libibverbs loads it.

use bnxt_re_harness::{Running, Sandbox, Setup};

#[test]
fn the_out_of_tree_drivers_abi_is_declined_in_words() {
    let sandbox = Sandbox::new();
    for abi in ["6", "7", "8"] {
        let mut command = sandbox.command(Setup::DEFAULT, "ibv_devinfo");
        let outcome =
            Running::start(command.env("BNXT_RE_TEST_CONTROLS", format!("driver_abi={abi}")))
                .finish();
        assert!(!outcome.status.success() && outcome.output.contains("out-of-tree"), "{outcome}");
    }
}
