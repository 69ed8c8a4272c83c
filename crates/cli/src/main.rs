//! The `bnxt-re` command.

mod libraries;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// The status when the command itself fails, as with `env` and `timeout`.
const FAILED: u8 = 125;

/// RDMA on Broadcom bnxt_re adapters, real or in software
#[derive(Parser)]
#[command(name = "bnxt-re", version)]
enum Command {
    Run(run::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(arguments) => run::run(arguments),
    };
    result.unwrap_or_else(|error| {
        eprintln!("bnxt-re: {error:#}");
        ExitCode::from(FAILED)
    })
}
