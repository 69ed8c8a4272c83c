//! The axes of the matrix: chip, provider and release of rdma-core.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

pub const CHIPS: [&str; 3] = ["p4", "p5", "p7"];

/// The profiles with Broadcom's own driver, to which stock cannot attach.
pub const VENDOR_CHIPS: [&str; 4] = ["p5-vendor-6", "p7-vendor-6", "p7-vendor-7", "p7-vendor-8"];

pub const PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn is_full_run() -> bool {
    env::var_os("BNXT_RE_TEST_ALL").is_some()
}

/// Where `scripts/install-deps` has put rdma-core 65.
static NEWEST: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let cache = env::home_dir().unwrap_or_default().join(".cache");
    let parent = if is_root() { Path::new("/opt") } else { &cache };
    let prefix = parent.join("bnxt-re-test/rdma-core-65");
    if prefix.exists() {
        return Some(prefix);
    }
    assert!(env::var_os("CI").is_none(), "CI needs rdma-core 65: run scripts/install-deps");
    // Not `eprintln!`, which the test runner would swallow.
    _ = writeln!(io::stderr(), "note: rdma-core 65 is not installed, so the system's is used");
    None
});

/// A provider, and the libibverbs that loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Ours,
    OursOn65,
    /// The system's own.
    Stock,
    Stock65,
}

impl Provider {
    pub const ALL: [Self; 4] = [Self::Ours, Self::OursOn65, Self::Stock, Self::Stock65];

    pub fn on(self, chip: &'static str) -> Setup {
        Setup { chip, provider: self }
    }

    pub fn is_stock(self) -> bool {
        matches!(self, Self::Stock | Self::Stock65)
    }

    /// False also where 65 is wanted but not installed.
    pub fn has_65(self) -> bool {
        matches!(self, Self::OursOn65 | Self::Stock65) && NEWEST.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    pub chip: &'static str,
    pub provider: Provider,
}

impl Setup {
    pub const DEFAULT: Self = Self { chip: "p7", provider: Provider::Ours };

    /// Every chip with every provider. The quick cut has each chip, provider and driver.
    pub fn matrix() -> Vec<Self> {
        use Provider::*;
        let mut setups = if is_full_run() {
            CHIPS
                .into_iter()
                .chain(VENDOR_CHIPS)
                .flat_map(|chip| Provider::ALL.map(|provider| provider.on(chip)))
                .collect()
        } else {
            vec![
                Ours.on("p4"),
                OursOn65.on("p5"),
                Ours.on("p7"),
                OursOn65.on("p7-vendor-8"),
                Stock.on("p4"),
                Stock65.on("p5"),
                Stock65.on("p7"),
            ]
        };
        setups.retain(|setup| setup.is_possible());
        setups
    }

    /// Stock needs x86-64 here, and the system's may be older than p7.
    pub fn is_possible(self) -> bool {
        let knows_chip =
            CHIPS.contains(&self.chip) && (self.chip != "p7" || self.provider.has_65());
        !self.provider.is_stock() || cfg!(target_arch = "x86_64") && knows_chip
    }

    pub(super) fn apply(self, command: &mut Command) {
        command.args(["--chip", self.chip]);
        if self.provider.is_stock() {
            command.args(["--provider", "stock"]);
        }
        if let Some(prefix) = NEWEST.as_ref().filter(|_| self.provider.has_65()) {
            command.env("LD_LIBRARY_PATH", prefix.join("lib"));
            command.env("PATH", format!("{}/bin:{PATH}", prefix.display()));
        }
    }
}
