//! The software adapter between two processes, beside loopback TCP.

#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/programs/harness/mod.rs"]
mod harness;

use harness::{Sandbox, Setup};

fn main() {
    print!("{}", Sandbox::with_c_program("bench").run(Setup::DEFAULT, "./bench"));
}
