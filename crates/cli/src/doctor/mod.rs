//! `bnxt-re doctor`: why does RDMA not work here?

mod libibverbs;
pub mod probe;

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use bnxt_re::kernel::linux::Linux;
use bnxt_re::{Context, QpConfig, Rc};
use serde::Serialize;

use self::libibverbs::{Libibverbs, Provider};
use crate::survey::{Adapter, Finding, Findings, Machine, Survey, Verdict, print_json, row};

/// Say why RDMA does not work here, and what to do about it
///
/// It changes nothing and sends nothing. Run it as the user, and in the environment, of the
/// program that fails.
#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if an adapter is ready, 1 if none is, 3 if there is none.")]
pub struct Arguments {
    /// The adapter to look at, such as bnxt_re0 [default: all]
    device: Option<String>,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    verdict: Verdict,
    machine: Machine,
    libibverbs: Option<Libibverbs>,
    findings: Findings,
    adapters: Vec<Examined>,
}

#[derive(Serialize)]
struct Examined {
    #[serde(flatten)]
    adapter: Adapter,
    provider: Option<Provider>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let report = Report::new(Survey::of(Arc::new(Linux), arguments.device.as_deref()));
    if arguments.json {
        print_json(&report)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(report.verdict.into())
}

/// Makes a PD, a CQ and a QP, since a driver that opens may still refuse those.
fn try_queues(adapter: &mut Adapter) {
    let make = |context: &Context| {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(1)?);
        pd.create_qp::<Rc>(&QpConfig::new(&cq).depths(1, 1))
    };
    if let Some(Err(error)) = adapter.context.as_ref().map(make) {
        let remedy = match error.errno() {
            libc::ENOMEM => "raise the memlock limit, and see what `rdma resource` says is in use",
            _ => "see `dmesg | grep bnxt`",
        };
        let problem = format!("it opens, but makes no queues: {error}");
        adapter.findings.add(Finding::error("no-queues", problem, remedy));
        adapter.context = None;
    }
}

impl Report {
    fn new(mut survey: Survey) -> Self {
        survey.adapters.iter_mut().for_each(try_queues);
        let libibverbs = Libibverbs::ask(&survey.adapters, &mut survey.findings);
        let examine = |mut adapter| Examined {
            provider: (libibverbs.as_ref()).and_then(|library| library.provider_of(&mut adapter)),
            adapter,
        };
        let mut report = Self {
            verdict: Verdict::of_absence(&survey.findings),
            machine: survey.machine,
            findings: survey.findings,
            adapters: survey.adapters.into_iter().map(examine).collect(),
            libibverbs,
        };
        // The unused port of a card with two is no reason to fail.
        if !report.ready().is_empty() {
            report.verdict = Verdict::Ok;
        } else if !report.adapters.is_empty() {
            report.verdict = Verdict::Failed;
        }
        report
    }

    fn ready(&self) -> Vec<&str> {
        (self.adapters.iter().map(|examined| &examined.adapter))
            .filter(|adapter| !adapter.findings.has_error() && !self.findings.has_error())
            .map(|adapter| adapter.name.as_str())
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.machine)?;
        if let Some(library) = &self.libibverbs {
            write!(f, "{library}")?;
        }
        writeln!(f, "{}", self.findings)?;
        for Examined { adapter, provider } in &self.adapters {
            write!(f, "{adapter}")?;
            match provider {
                Some(provider) => row(f, "provider", provider)?,
                None => row(f, "provider", "none")?,
            }
            writeln!(f, "{}", adapter.findings)?;
        }
        match self.verdict {
            Verdict::Ok => writeln!(f, "Ready: {}", self.ready().join(", ")),
            Verdict::Failed => writeln!(f, "No adapter is ready."),
            Verdict::NoAdapter => writeln!(f, "No adapter was found."),
        }
    }
}
