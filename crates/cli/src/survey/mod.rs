//! What `doctor` and `selftest` both find out about the machine and its adapters.

mod absence;
mod adapter;
pub mod driver;
mod finding;
mod machine;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use bnxt_re::kernel::boundary::Host;
use bnxt_re::kernel::discovery::{SysfsDevice, devices};
use serde::Serialize;

pub use adapter::{Adapter, row};
pub use finding::{Finding, Findings};
pub use machine::Machine;

/// Rises when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

const UNREADABLE_SYSFS: &str = "unreadable-sysfs";
const UNKNOWN_NAME: &str = "unknown-name";

/// How a command ends. Each is its exit status.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ok = 0,
    Failed = 1,
    // clap has 2.
    NoAdapter = 3,
}

impl Verdict {
    /// For a survey that found no adapter. Scripts skip on `NoAdapter`, so a mistake must not give it.
    pub fn of_absence(findings: &Findings) -> Self {
        let is_mistake =
            |finding: &Finding| [UNREADABLE_SYSFS, UNKNOWN_NAME].contains(&finding.code);
        if findings.0.iter().any(is_mistake) { Self::Failed } else { Self::NoAdapter }
    }
}

impl From<Verdict> for ExitCode {
    fn from(verdict: Verdict) -> Self {
        Self::from(verdict as u8)
    }
}

/// The machine, and the adapters that were asked for.
pub struct Survey {
    pub machine: Machine,
    pub adapters: Vec<Adapter>,
    /// Those that belong to no one adapter.
    pub findings: Findings,
}

impl Survey {
    /// Looks at the adapter called `name`, or at all.
    pub fn of(host: Arc<dyn Host>, name: Option<&str>) -> Self {
        let (adapters, mut findings) = match find(&host, name) {
            Ok(found) => (found.iter().map(Adapter::examine).collect(), Vec::new()),
            Err(absence) => (Vec::new(), vec![absence]),
        };
        let machine = Machine::this();
        findings.extend(machine.memlock_finding(adapters.iter().any(|it| !it.software)));
        Self { machine, adapters, findings: Findings(findings) }
    }
}

fn find(host: &Arc<dyn Host>, name: Option<&str>) -> Result<Vec<SysfsDevice>, Finding> {
    let mut found = devices(host).map_err(|error| {
        let remedy = "check that /sys is mounted and readable";
        Finding::error(UNREADABLE_SYSFS, error, remedy)
    })?;
    found.retain(SysfsDevice::is_bnxt_re);
    if found.is_empty() {
        return Err(absence::explain(|path| host.list_sysfs(path).ok()));
    }
    let Some(name) = name else { return Ok(found) };
    let names: Vec<_> = found.iter().map(|device| device.name.clone()).collect();
    found.retain(|device| device.name == name);
    if found.is_empty() {
        let problem = format!("no bnxt_re adapter is called {name}");
        let remedy = format!("name one of {}", names.join(", "));
        return Err(Finding::error(UNKNOWN_NAME, problem, remedy));
    }
    Ok(found)
}

/// Prints `report` as one JSON object, with the format's version.
pub fn print_json(report: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format_version: u32,
        #[serde(flatten)]
        report: T,
    }
    let json = serde_json::to_string_pretty(&Versioned { format_version: FORMAT_VERSION, report })?;
    Ok(writeln!(io::stdout(), "{json}")?)
}
