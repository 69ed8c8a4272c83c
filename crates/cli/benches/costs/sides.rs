//! What is measured: the C program on either provider, and the Rust rows.

use bnxt_re_harness::{Outcome, Sandbox, Setup};
use bnxt_re_sim::Profile;

use crate::rust;

pub const PROFILES: [Profile; 2] = [Profile::P5, Profile::P7];

/// The rows of the Rust layers, and those that only verbs has.
pub fn rows() -> impl Iterator<Item = &'static str> {
    let shared = rust::ROWS.into_iter().map(|(name, _)| name);
    shared.chain([
        "two_posters",
        "post_data_then_imm",
        "post_recv_chain_16",
        "wr_write",
        "wr_chain_16",
        "poll_extended_16",
    ])
}

pub fn rust_row(name: &str) -> Option<rust::Row> {
    let mut rows = rust::ROWS.into_iter();
    rows.find_map(|(known, row)| (known == name).then_some(row))
}

/// Where `./data_path` runs with doorbells that are plain memory.
pub struct CSide(pub Sandbox);

impl CSide {
    pub fn new() -> Self {
        let sandbox = Sandbox::with_c_program("data_path");
        sandbox.import_c_library("plain_doorbells");
        Self(sandbox)
    }

    pub fn run(&self, setup: Setup, line: &str) -> Outcome {
        self.0.run_with_library("plain_doorbells", setup, line)
    }
}
