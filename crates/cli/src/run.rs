//! `bnxt-re run`: sets up the environment, then becomes the program or its parent.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, fs, io};

use anyhow::{Context, Error, Result, ensure};
use bnxt_re::kernel::stderr::warn;
use bnxt_re_ibverbs::sanitizers;
use bnxt_re_sim::link::{Capture, Fabric};
use bnxt_re_sim::{Environment, Profile, Summary};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::{libraries, signals};

/// The shell's statuses.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run a program with a software adapter, bnxt_re0
///
/// It needs no root, kernel module or daemon. Programs that one user starts this way reach each
/// other, and nothing is sent to the network.
#[derive(clap::Args)]
#[command(after_help = "Programs meet in a private directory, which BNXT_RE_DIR can move.")]
pub struct Arguments {
    /// The chip to model; a suffix names another kernel than Linux 6.12
    #[arg(long, default_value = "p7", value_parser = chip())]
    chip: Profile,

    /// The provider that libibverbs loads
    #[arg(long, value_enum, default_value_t = Provider::Rust)]
    provider: Provider,

    /// Lose this share of the packets sent, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    loss: f64,

    /// Decides which packets are lost
    ///
    /// The same ones are lost again only if the processes start in the same order in a BNXT_RE_DIR
    /// of their own, and send the same packets in the same order, which timing can change.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Write the packets sent and received to a capture file, or to a FIFO
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Say on standard error which request broke which rule
    #[arg(long)]
    explain: bool,

    /// Give a device that follows this network interface; may be repeated
    ///
    /// It has the GID table of hardware and the interface's state, MTU and addresses, and takes
    /// packets only for its own GIDs. Nothing is sent to the network.
    #[arg(long = "interface", value_name = "NAME")]
    interfaces: Vec<String>,

    /// At the end, print the requests, bytes, resends and violations on standard error
    #[arg(long)]
    summary: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Provider {
    /// This project's
    Rust,
    /// rdma-core's, with its doorbell writes trapped
    Stock,
}

pub fn chip() -> impl TypedValueParser<Value = Profile> {
    PossibleValuesParser::new(Profile::ALL.iter().map(|profile| profile.name()))
        .try_map(|name| Profile::from_name(&name).ok_or("no such chip"))
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("it must be from 0 to 1, such as 0.01 for 1%")
}

/// Without `--summary` this returns only if the program could not be started, so its status and
/// signals are its own.
pub fn run(arguments: Arguments) -> Result<ExitCode> {
    ensure!(
        arguments.provider != Provider::Stock || cfg!(target_arch = "x86_64"),
        "--provider stock needs x86-64, the only processor whose doorbell writes can be trapped"
    );
    Environment::check_interfaces(&arguments.interfaces).map_err(Error::msg)?;
    // The program may change its working directory.
    let private = &path::absolute(Environment::directory())?;
    Fabric::shared(private).context("cannot use the meeting place (BNXT_RE_DIR moves it)")?;
    let summary = arguments.summary.then(|| Summary::create(private)).transpose();
    let summary = summary.with_context(|| format!("cannot write in {}", private.display()))?;
    let environment = Environment {
        directory: private.clone(),
        profile: arguments.chip,
        loss: arguments.loss,
        seed: arguments.seed,
        pcap: arguments.pcap.as_deref().map(start_capture).transpose()?,
        explain: arguments.explain,
        interfaces: arguments.interfaces,
        summary: summary.as_ref().map(|summary| summary.path().into()),
    };

    let program = &arguments.command[0];
    let mut command = Command::new(program);
    command.args(&arguments.command[1..]).envs(environment.variables());
    command.env("LD_PRELOAD", preloads(libraries::shim(private)?));
    match arguments.provider {
        Provider::Rust => command.env("RDMAV_DRIVERS", libraries::provider(private)?),
        // Naming it makes it win even where ours is the system's default.
        Provider::Stock => command.env("RDMAV_DRIVERS", "bnxt_re"),
    };
    command.envs(sanitizer_options(private)?);
    signals::pass_on_dispositions(&mut command);

    let error = match summary {
        Some(summary) => match signals::run_in_foreground(&mut command) {
            Ok(status) => return summarize(summary, status),
            Err(error) => error,
        },
        None => command.exec(),
    };
    warn(format_args!("cannot run {}: {error}", program.display()));
    let missing = error.kind() == io::ErrorKind::NotFound;
    Ok(ExitCode::from(if missing { NOT_FOUND } else { CANNOT_EXECUTE }))
}

/// Starts a capture, unless an enclosing `run` has started this one.
fn start_capture(path: &Path) -> Result<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    match Environment::read().ok().and_then(|outer| outer.pcap) {
        Some(outer) if identity(path).is_some_and(|file| identity(&outer) == Some(file)) => {
            Ok(outer)
        }
        _ => Capture::start(path).with_context(|| format!("cannot write {}", path.display())),
    }
}

/// Prints the summary, and ends as the program did.
fn summarize(summary: Summary, status: ExitStatus) -> Result<ExitCode> {
    warn(&summary);
    if let Some(outer) = Environment::summary() {
        summary.add_to(&outer).with_context(|| format!("cannot write {}", outer.display()))?;
    }
    drop(summary);
    Ok(signals::end_like(status))
}

/// The user's own come first, since a sanitizer's runtime insists on that.
fn preloads(shim: PathBuf) -> OsString {
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(shim);
    list
}

/// Ours come first, so that the user's own override them.
fn sanitizer_options(private: &Path) -> Result<[(&'static str, OsString); 2]> {
    // Named in place of the shim's default suppressions, which a program may define for itself.
    let suppressions = private.join("tsan-suppressions");
    if !suppressions.exists() {
        let draft = suppressions.with_extension(std::process::id().to_string());
        fs::write(&draft, sanitizers::TSAN_SUPPRESSIONS.to_bytes())?;
        fs::rename(draft, &suppressions)?;
    }
    let [asan, mut tsan] = [sanitizers::ASAN_OPTIONS, sanitizers::TSAN_OPTIONS]
        .map(|options| OsStr::from_bytes(options.to_bytes()).to_owned());
    tsan.extend([":suppressions=\"".as_ref(), suppressions.as_os_str(), "\"".as_ref()]);
    Ok([("ASAN_OPTIONS", asan), ("TSAN_OPTIONS", tsan)].map(|(name, mut options)| {
        options.extend(env::var_os(name).iter().flat_map(|own| [":".as_ref(), own.as_os_str()]));
        (name, options)
    }))
}
