//! The child process that asks libibverbs which provider it picks, and tries that provider.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use bnxt_re_ibverbs::library::{Library, loaded_files};
use serde::{Deserialize, Serialize};

use crate::ibverbs::{Device, Libibverbs, QueuePair, child};
use crate::libraries;

pub const COMMAND: &str = "probe-libibverbs";

#[derive(clap::Args)]
pub struct Arguments {
    devices: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    NotLoaded(String),
    Loaded {
        file: PathBuf,
        picks: Vec<Pick>,
        /// The libraries of rdma-core's and of Broadcom's for these adapters that it has loaded.
        candidates: Vec<PathBuf>,
    },
}

/// The provider that has taken a device.
#[derive(Serialize, Deserialize)]
pub struct Pick {
    pub device: String,
    /// The provider's name for itself.
    pub name: String,
    pub file: PathBuf,
    /// Why it cannot open the device, or make a PD, a CQ, a QP and a region.
    pub error: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    child::answer(|| {
        let library = match Libibverbs::load() {
            Ok(library) => library,
            Err(why) => return Ok(Answer::NotLoaded(why)),
        };
        let mut devices = library.devices()?;
        devices.retain(|device| arguments.devices.contains(&device.name()));
        let picks = devices.iter().map(try_provider).collect();
        // Now that it cannot sway the picks, let our provider say if it does not know this library.
        if let Ok(Err(why)) = libraries::provider_file().map(|file| Library::load(&file)) {
            writeln!(io::stderr(), "{why}")?;
        }
        Ok(Answer::Loaded { file: library.file()?, picks, candidates: loaded_files("libbnxt_re-") })
    })
}

fn try_provider(device: &Device) -> Pick {
    let (name, file) = device.provider();
    let outcome = device.open().and_then(|context| QueuePair::new(&context, 1, 1)?.destroy());
    let error = outcome.err().map(|error| format!("{error:#}"));
    Pick { device: device.name(), name, file, error }
}
