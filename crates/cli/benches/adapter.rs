//! The software adapter between two processes, beside loopback TCP.

use bnxt_re_harness::{Sandbox, Setup};

fn main() {
    print!("{}", Sandbox::with_c_program("bench").run(Setup::DEFAULT, "./bench"));
}
