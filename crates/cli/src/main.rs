//! The `bnxt-re` command.

mod doctor;
mod ibverbs;
mod libraries;
mod pci;
mod run;
mod selftest;
mod signals;
mod survey;

use std::process::ExitCode;

use bnxt_re::kernel::stderr::warn;
use clap::Parser;

/// The status when the command itself fails, as with `env` and `timeout`.
const FAILED: u8 = 125;

/// RDMA on Broadcom bnxt_re adapters, real or in software
#[derive(Parser)]
#[command(name = "bnxt-re", version)]
enum Command {
    Run(run::Arguments),
    Pci(pci::Arguments),
    Doctor(doctor::Arguments),
    Selftest(selftest::Arguments),
    #[command(name = doctor::probe::COMMAND, hide = true)]
    Probe(doctor::probe::Arguments),
    #[command(name = selftest::provider::COMMAND, hide = true)]
    ProviderCheck(selftest::provider::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(arguments) => run::run(arguments),
        Command::Pci(arguments) => pci::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Selftest(arguments) => selftest::run(arguments),
        Command::Probe(arguments) => doctor::probe::run(arguments),
        Command::ProviderCheck(arguments) => selftest::provider::run(arguments),
    };
    result.unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        ExitCode::from(FAILED)
    })
}
