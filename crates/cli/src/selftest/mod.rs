//! `bnxt-re selftest`: runs every verb in loopback, and checks the data.

pub mod provider;
mod queues;
mod recovery;
mod rig;
mod transfers;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use bnxt_re::Context;
use bnxt_re::kernel::boundary::Host;
use bnxt_re::kernel::linux::Linux;
use bnxt_re_sim::Profile;
use serde::Serialize;

use self::rig::{Check, Lacks};
use crate::run::chip;
use crate::survey::{Adapter, Findings, Machine, Survey, Verdict, print_json};

/// Run every verb in loopback, check the data and print a report
///
/// It needs no peer: each adapter talks to its own address. If you have the hardware, please open
/// an issue with the report.
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if all passed, 1 if a check failed, none could run or an adapter \
    did not open, 3 if there is no adapter."
)]
pub struct Arguments {
    /// The adapter to test, such as bnxt_re0 [default: all]
    device: Option<String>,

    /// Test the built-in software adapter [default chip: p7]
    #[arg(long, value_name = "CHIP", value_parser = chip(), conflicts_with = "device")]
    #[arg(num_args = 0..=1, default_missing_value = "p7")]
    software: Option<Profile>,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    verdict: Verdict,
    machine: Machine,
    findings: Findings,
    adapters: Vec<Tested>,
}

#[derive(Serialize)]
struct Tested {
    #[serde(flatten)]
    adapter: Adapter,
    checks: Vec<Checked>,
}

#[derive(Serialize)]
struct Checked {
    name: &'static str,
    outcome: Outcome,
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Failed,
    /// The chip, the kernel or the installation lacks what it needs.
    Skipped,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let host: Arc<dyn Host> = match arguments.software {
        Some(profile) => bnxt_re_sim::Adapter::builder(profile).build()?.host(),
        None => Arc::new(Linux),
    };
    let survey = Survey::of(host, arguments.device.as_deref());
    let mut checks = [transfers::CHECKS, queues::CHECKS].concat();
    // libibverbs cannot see an adapter that is built into this process.
    if arguments.software.is_none() {
        checks.extend(provider::CHECKS);
    }
    if arguments.json {
        let report = test(survey, &checks, &mut io::sink())?;
        print_json(&report)?;
        Ok(report.verdict.into())
    } else {
        Ok(test(survey, &checks, &mut io::stdout())?.verdict.into())
    }
}

/// Writes as it goes, so that a crash or a hang shows where it was.
fn test(survey: Survey, wanted: &[Check], out: &mut dyn Write) -> Result<Report> {
    writeln!(out, "{}{}", survey.machine, survey.findings)?;
    let mut adapters = Vec::new();
    for adapter in survey.adapters {
        writeln!(out, "{adapter}{}", adapter.findings)?;
        let mut checks = Vec::new();
        if let (Some(context), false) = (&adapter.context, adapter.findings.has_error()) {
            for check in wanted {
                checks.push(run_check(check, context, out)?);
            }
            writeln!(out)?;
        }
        adapters.push(Tested { adapter, checks });
    }
    Ok(Report {
        verdict: sum_up(&adapters, &survey.findings, out)?,
        machine: survey.machine,
        findings: survey.findings,
        adapters,
    })
}

fn run_check(&(name, check): &Check, context: &Context, out: &mut dyn Write) -> Result<Checked> {
    write!(out, "  {name:<26}")?;
    out.flush()?;
    let (outcome, word, reason) = match check(context) {
        Ok(()) => (Outcome::Passed, "passed", None),
        Err(error) if error.is::<Lacks>() => (Outcome::Skipped, "skipped", Some(error)),
        Err(error) => (Outcome::Failed, "FAILED", Some(error)),
    };
    let reason = reason.map(|error| format!("{error:#}"));
    match &reason {
        Some(reason) => writeln!(out, "{word}: {reason}")?,
        None => writeln!(out, "{word}")?,
    }
    Ok(Checked { name, outcome, reason })
}

fn sum_up(adapters: &[Tested], findings: &Findings, out: &mut dyn Write) -> Result<Verdict> {
    if adapters.is_empty() {
        writeln!(out, "No adapter was found. --software tests the built-in one.")?;
        return Ok(Verdict::of_absence(findings));
    }
    let checks = || adapters.iter().flat_map(|tested| &tested.checks);
    let [passed, failed, skipped] = [Outcome::Passed, Outcome::Failed, Outcome::Skipped]
        .map(|outcome| checks().filter(|check| check.outcome == outcome).count());
    writeln!(out, "{passed} passed, {failed} failed, {skipped} skipped")?;
    for tested in adapters.iter().filter(|tested| tested.checks.is_empty()) {
        writeln!(out, "{} could not be tested.", tested.adapter.name)?;
    }
    // The unused port of a card with two is no reason to fail, but one that does not open is.
    let all_opened = adapters.iter().all(|tested| tested.adapter.context.is_some());
    Ok(if passed > 0 && failed == 0 && all_opened { Verdict::Ok } else { Verdict::Failed })
}
