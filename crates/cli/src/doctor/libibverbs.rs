//! What C programs get: the library, and the provider that it picks for each adapter.

use std::fmt;
use std::path::PathBuf;

use bnxt_re::Chip;
use bnxt_re::abi::libibverbs::{DECLINING, release_in_name};
use serde::Serialize;

use super::probe::{self, Answer, Pick};
use crate::ibverbs::child;
use crate::libraries;
use crate::survey::{Adapter, Finding, Findings, row};

/// The first rdma-core whose provider knows P7. Older ones take it for a P4.
const FIRST_WITH_P7: u32 = 50;

#[derive(Serialize)]
pub struct Libibverbs {
    file: PathBuf,
    /// What it and its providers said on standard error.
    messages: Vec<String>,
    #[serde(skip)]
    picks: Vec<Pick>,
    /// Why our provider does not serve it.
    #[serde(skip)]
    declined: Option<String>,
}

#[derive(Serialize)]
pub struct Provider {
    /// As `run --provider` names them, or `other`.
    kind: &'static str,
    file: PathBuf,
}

impl Libibverbs {
    /// Loads it in a child with this environment, as any program started from here would.
    pub fn ask(adapters: &[Adapter], findings: &mut Findings) -> Option<Self> {
        let library = Self::load(adapters).map_err(|why| findings.add(why)).ok()?;
        if let Some(why) = &library.declined {
            findings.add(Finding::warning(
                "unknown-libibverbs",
                format!("this project's provider does not know this libibverbs: {why}"),
                "use a newer bnxt-re, or rdma-core 36 to 65; the Rust library needs neither",
            ));
        }
        Some(library)
    }

    fn load(adapters: &[Adapter]) -> Result<Self, Finding> {
        let names: Vec<_> = adapters.iter().map(|adapter| adapter.name.as_str()).collect();
        let (answer, mut messages) = child::ask(probe::COMMAND, &names).map_err(|error| {
            let remedy = "check RDMAV_DRIVERS, LD_PRELOAD, LD_LIBRARY_PATH and /etc/libibverbs.d";
            Finding::error("broken-libibverbs", format!("{error:#}"), remedy)
        })?;
        let declined = messages.extract_if(.., |line| line.contains(DECLINING));
        let declined = (declined.last())
            .and_then(|line| Some(line.split_once(&format!("{DECLINING}: "))?.1.to_owned()));
        match answer {
            Answer::Loaded { file, picks } => Ok(Self { file, messages, picks, declined }),
            Answer::NotLoaded(why) => Err(Finding::warning(
                "no-libibverbs",
                format!("C programs cannot use RDMA: {why}"),
                "install libibverbs1 (Debian) or libibverbs (Fedora); the Rust library needs none",
            )),
        }
    }

    /// The provider that it has picked for `adapter`, whose findings get what is wrong with that.
    pub fn provider_of(&self, adapter: &mut Adapter) -> Option<Provider> {
        let pick = self.picks.iter().find(|pick| pick.device == adapter.name);
        // A fault that is already named would only be named again.
        if let Some(context) = &adapter.context {
            adapter.findings.0.extend(self.judge(pick, context.chip()));
        }
        pick.map(Provider::from)
    }

    fn judge(&self, pick: Option<&Pick>, chip: Chip) -> Option<Finding> {
        let Some(pick) = pick else {
            let remedy = match self.declined {
                Some(_) => "install this libibverbs' own providers".to_owned(),
                None => format!("install ibverbs-providers, or {}", how_to_opt_in()),
            };
            let problem = "libibverbs has no provider for it, so C programs do not see it";
            return Some(Finding::error("no-provider", problem, remedy));
        };
        if let Some(error) = &pick.error {
            let problem = format!("the provider {} cannot use it: {error}", pick.name);
            let remedy = "try another provider, or set BNXT_RE_LOG=1 to hear from this project's";
            return Some(Finding::error("provider-fails", problem, remedy));
        }
        let kind = Provider::from(pick).kind;
        let too_old = release_in_name(&self.file).filter(|&release| release < FIRST_WITH_P7);
        if let (Some(release), Chip::P7, "stock") = (too_old, chip, kind) {
            let problem = format!("the provider of rdma-core {release} does not know this chip");
            let remedy = format!("use rdma-core {FIRST_WITH_P7} or later, or {}", how_to_opt_in());
            return Some(Finding::warning("old-stock", problem, remedy));
        }
        let could_switch = kind != "rust" && self.declined.is_none();
        let problem = "C programs do not use this project's provider";
        could_switch.then(|| Finding::note("not-opted-in", problem, how_to_opt_in()))
    }
}

fn how_to_opt_in() -> String {
    match libraries::installed_provider() {
        Some(provider) => format!("set RDMAV_DRIVERS={}", provider.display()),
        None => "run `make install` in the source tree, then set RDMAV_DRIVERS".to_owned(),
    }
}

impl From<&Pick> for Provider {
    fn from(pick: &Pick) -> Self {
        let kind = match pick.name.as_str() {
            "bnxt_re_rs" => "rust",
            "bnxt_re" => "stock",
            _ => "other",
        };
        let file = pick.file.clone();
        Self { kind, file }
    }
}

impl fmt::Display for Libibverbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        row(f, "libibverbs", self.file.display())?;
        self.messages.iter().try_for_each(|line| row(f, "", line))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.file.display())
    }
}
