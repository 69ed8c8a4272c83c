//! The variables through which `bnxt-re run` sets up the adapter of every process under it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, io};

use crate::adapter::Adapter;
use crate::link::{self, Capture, Fabric};
use crate::model::MAX_DEVICES;
use crate::profile::Profile;

const DIRECTORY: &str = "BNXT_RE_DIR";
const CHIP: &str = "BNXT_RE_INTERNAL_CHIP";
const LOSS: &str = "BNXT_RE_INTERNAL_LOSS";
const SEED: &str = "BNXT_RE_INTERNAL_SEED";
const PCAP: &str = "BNXT_RE_INTERNAL_PCAP";
/// Separated by slashes, which no interface's name has.
const INTERFACES: &str = "BNXT_RE_INTERNAL_INTERFACES";
const SUMMARY: &str = "BNXT_RE_INTERNAL_SUMMARY";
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
    /// The network interfaces that get a device each. With none, one device has every address.
    pub interfaces: Vec<String>,
    /// The file of a summary to add to.
    pub summary: Option<PathBuf>,
}

impl Environment {
    /// The meeting place that this process's variables name.
    pub fn directory() -> PathBuf {
        variable(DIRECTORY).map_or_else(link::default_directory, PathBuf::from)
    }

    /// The file of the summary that an enclosing `run` keeps.
    pub fn summary() -> Option<PathBuf> {
        variable(SUMMARY).map(PathBuf::from)
    }

    /// Refuses names that cannot each be given a device, whichever interfaces there will be.
    pub fn check_interfaces(names: &[String]) -> Result<(), String> {
        for (index, name) in names.iter().enumerate() {
            let is_banned = |letter: char| letter.is_whitespace() || "/:".contains(letter);
            if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(is_banned) {
                return Err(format!(
                    "{name:?} is no interface's name, which has 1 to 15 bytes and no space, slash \
                     or colon"
                ));
            } else if names[..index].contains(name) {
                return Err(format!("the interface {name} is named twice"));
            } else if index == MAX_DEVICES {
                return Err(format!("at most {MAX_DEVICES} interfaces can be named"));
            }
        }
        Ok(())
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
            interfaces: parse(INTERFACES, |text| {
                let names: Vec<_> = text.split('/').map(str::to_owned).collect();
                Self::check_interfaces(&names).is_ok().then_some(names)
            })?
            .unwrap_or_default(),
            summary: Self::summary(),
        })
    }

    /// The variables from which [`read`](Self::read) gets these settings.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = vec![
            (DIRECTORY, self.directory.clone().into()),
            (CHIP, self.profile.name().into()),
            (LOSS, self.loss.to_string().into()),
            (SEED, self.seed.to_string().into()),
            (INTERFACES, self.interfaces.join("/").into()),
        ];
        // Without these, the capture and the summary of an enclosing `run` go on.
        variables.extend(self.summary.clone().map(|path| (SUMMARY, path.into())));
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
            .interfaces(self.interfaces.clone())
            .summary(self.summary.clone())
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
