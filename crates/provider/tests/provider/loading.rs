//! Which devices the provider takes when libibverbs loads it.

use bnxt_re_harness::{Running, Sandbox, Setup};

#[test]
fn an_unknown_kernel_abi_is_declined_in_words() {
    let sandbox = Sandbox::new();
    for abi in ["2", "5", "9"] {
        let mut command = sandbox.command(Setup::DEFAULT, "ibv_devinfo");
        let outcome =
            Running::start(command.env("BNXT_RE_TEST_CONTROLS", format!("driver_abi={abi}")))
                .finish();
        assert!(
            !outcome.status.success() && outcome.output.contains(&format!("ABI {abi} is unknown")),
            "{outcome}"
        );
    }
}
