//! What C programs get: the library, and the provider that it picks for each adapter.

use std::path::{Path, PathBuf};
use std::{fmt, fs, slice};

use bnxt_re::Chip;
use bnxt_re::abi::driver::ABI_VERSION;
use bnxt_re::abi::libibverbs::{DECLINING, release_in_name};
use bnxt_re::driver::check_abi;
use serde::Serialize;

use super::probe::{self, Answer, Pick};
use crate::ibverbs::child;
use crate::libraries;
use crate::survey::driver::{Kind, Release};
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
    /// Stock and Broadcom's library, as far as it has loaded them.
    #[serde(skip)]
    candidates: Vec<Provider>,
    /// Why our provider does not serve it.
    #[serde(skip)]
    declined: Option<String>,
}

#[derive(Serialize)]
pub struct Provider {
    /// As `run --provider` names them, or `other`.
    kind: &'static str,
    file: PathBuf,
    /// If it is Broadcom's library.
    broadcom_release: Option<Release>,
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
            Answer::Loaded { file, picks, candidates } => {
                let candidates = candidates.iter().map(|file| Provider::new("bnxt_re", file));
                Ok(Self { file, messages, picks, candidates: candidates.collect(), declined })
            }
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
        let provider = pick.map(Provider::from);
        // Nothing more is said of an adapter that does not open, since the cause is named already.
        let finding =
            (self.mismatch(adapter, provider.as_ref(), pick.and_then(|it| it.error.as_ref())))
                .or_else(|| self.judge(pick, adapter.context.as_ref()?.chip(), adapter.kernel_abi));
        adapter.findings.0.extend(finding);
        provider
    }

    /// Stock needs Linux's driver, and Broadcom's library needs Broadcom's driver of its release.
    fn mismatch(
        &self,
        adapter: &Adapter,
        picked: Option<&Provider>,
        error: Option<&String>,
    ) -> Option<Finding> {
        let (driver, abi) = (&adapter.driver, adapter.kernel_abi);
        let libraries = picked.map_or(&self.candidates[..], slice::from_ref);
        let fits = |library: &Provider| match (&library.broadcom_release, &driver.release) {
            (Some(library), Some(driver)) => library.goes_with(driver),
            (Some(_), None) => driver.kind == Kind::Broadcom && picked.is_some(),
            (None, _) => library.kind != "stock" || abi == ABI_VERSION,
        };
        // An unknown ABI has a finding of its own.
        if libraries.is_empty() || libraries.iter().any(fits) || check_abi(abi).is_err() {
            return None;
        }
        let names: Vec<_> = libraries.iter().map(Provider::description).collect();
        let pair = format!(
            "the kernel has {driver} (ABI {abi}), which does not go with {}",
            names.join(" or ")
        );
        let own = match (driver.kind, &driver.release) {
            (Kind::Linux, _) => "rdma-core's provider in place of Broadcom's".to_owned(),
            (Kind::Broadcom, Some(release)) => format!("Broadcom's libbnxt_re {release}"),
            (Kind::Broadcom, None) => "the libbnxt_re that came with the driver".to_owned(),
        };
        let remedy = format!(
            "{}, as this project's provider serves either driver; or install {own}",
            how_to_opt_in()
        );
        const CODE: &str = "library-mismatch";
        Some(match (picked, error) {
            (None, _) => {
                Finding::error(CODE, format!("{pair}, so C programs do not see it"), remedy)
            }
            (Some(_), Some(error)) => Finding::error(CODE, format!("{pair}: {error}"), remedy),
            (Some(_), None) => Finding::warning(CODE, pair, remedy),
        })
    }

    fn judge(&self, pick: Option<&Pick>, chip: Chip, abi: u32) -> Option<Finding> {
        let Some(pick) = pick else {
            let other = match (abi, &self.declined) {
                (ABI_VERSION, Some(_)) => "this libibverbs' own providers",
                (ABI_VERSION, None) => "ibverbs-providers",
                _ => "the libbnxt_re that came with Broadcom's driver",
            };
            let remedy = match self.declined {
                Some(_) => format!("install {other}"),
                None => format!("install {other}, or {}", how_to_opt_in()),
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

impl Provider {
    /// `name` is the provider's name for itself, which stock and Broadcom's library share.
    fn new(name: &str, file: &Path) -> Self {
        let release = || Release::in_library(&fs::read(file).ok()?);
        let broadcom_release = (name == "bnxt_re").then(release).flatten();
        let kind = match name {
            "bnxt_re_rs" => "rust",
            "bnxt_re" if broadcom_release.is_none() => "stock",
            _ => "other",
        };
        Self { kind, file: file.into(), broadcom_release }
    }

    fn description(&self) -> String {
        match &self.broadcom_release {
            Some(release) => format!("Broadcom's library {release} in {}", self.file.display()),
            None => format!("rdma-core's provider in {}", self.file.display()),
        }
    }
}

impl From<&Pick> for Provider {
    fn from(pick: &Pick) -> Self {
        Self::new(&pick.name, &pick.file)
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
        match &self.broadcom_release {
            Some(release) => write!(f, "Broadcom's {release}: {}", self.file.display()),
            None => write!(f, "{}: {}", self.kind, self.file.display()),
        }
    }
}
