//! The variables through which `bnxt-re run` sets up the adapter of every process under it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, io};

use crate::link::{self, Capture, Fabric};
use crate::{Adapter, Profile};

const DIRECTORY: &str = "BNXT_RE_DIR";
const CHIP: &str = "BNXT_RE_INTERNAL_CHIP";
const LOSS: &str = "BNXT_RE_INTERNAL_LOSS";
const SEED: &str = "BNXT_RE_INTERNAL_SEED";
const PCAP: &str = "BNXT_RE_INTERNAL_PCAP";
/// The provider heeds this one too.
const LOG: &str = "BNXT_RE_LOG";

/// The settings of an adapter that other processes can reach.
#[derive(Clone, Debug)]
pub struct Environment {
    /// Where processes meet.
    pub directory: PathBuf,
    /// The chip and kernel.
    pub profile: Profile,
    /// The share of packets to lose.
    pub loss: f64,
    /// Decides which packets are lost.
    pub seed: u64,
    /// A capture, already created, to add packets to.
    pub pcap: Option<PathBuf>,
    /// Whether broken rules are told on standard error.
    pub explain: bool,
}

impl Environment {
    /// The meeting place that this process's variables name.
    pub fn directory() -> PathBuf {
        variable(DIRECTORY).map_or_else(link::default_directory, PathBuf::from)
    }

    /// The settings in this process's variables.
    pub fn read() -> io::Result<Self> {
        Ok(Self {
            directory: Self::directory(),
            profile: parse(CHIP, Profile::from_name)?.unwrap_or(Profile::P7),
            loss: parse(LOSS, |text| text.parse().ok())?.unwrap_or(0.0),
            seed: parse(SEED, |text| text.parse().ok())?.unwrap_or(0),
            pcap: variable(PCAP).map(PathBuf::from),
            explain: variable(LOG).is_some_and(|value| value != "0"),
        })
    }

    /// The variables from which [`read`](Self::read) gets these settings.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = vec![
            (DIRECTORY, self.directory.clone().into()),
            (CHIP, self.profile.name().into()),
            (LOSS, self.loss.to_string().into()),
            (SEED, self.seed.to_string().into()),
        ];
        // Without one, the capture of an enclosing `run` goes on.
        variables.extend(self.pcap.clone().map(|path| (PCAP, path.into())));
        if self.explain {
            variables.push((LOG, "1".into()));
        }
        variables
    }

    /// Starts the adapter.
    pub fn start(&self) -> io::Result<Adapter> {
        let mut builder = Adapter::builder(self.profile)
            .fabric(Fabric::shared(&self.directory)?)
            .loss(self.loss)
            .seed(self.seed)
            .report_to_stderr(self.explain);
        if let Some(capture) = self.pcap.as_deref().and_then(Capture::join) {
            builder = builder.capture(capture);
        }
        builder.build()
    }
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn parse<T>(name: &str, parser: impl Fn(&str) -> Option<T>) -> io::Result<Option<T>> {
    let parse = |value: OsString| {
        value.to_str().and_then(&parser).ok_or_else(|| {
            let message = format!("{name} cannot be {}", value.display());
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    };
    variable(name).map(parse).transpose()
}
