//! `bnxt-re pci`: serves the software adapter to QEMU.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use bnxt_re_pci::{Options, Tap};
use bnxt_re_sim::link::Capture;

use crate::run::share;

/// Be a PCI adapter for QEMU, on which Linux's own bnxt_en and bnxt_re run
///
/// It serves one function to QEMU's vfio-user-pci device, and ends when QEMU does. Nothing is sent
/// to this machine's network.
#[derive(clap::Args)]
#[command(after_help = r#"QEMU needs version 10.1 or later, and memory that it can share:
  -object memory-backend-memfd,id=ram,size=2G,share=on -machine q35,memory-backend=ram
  -device '{"driver":"vfio-user-pci","socket":{"type":"unix","path":"SOCKET"}}'"#)]
pub struct Arguments {
    /// The chip to model
    #[arg(long, value_enum, ignore_case = true, default_value_t = Chip::P7)]
    chip: Chip,

    /// Join the function that is given the same path, by a Unix socket there
    ///
    /// The link is up while both are there. Without this it is always up, and leads nowhere.
    #[arg(long, value_name = "PATH")]
    link: Option<PathBuf>,

    /// Lose this share of the frames sent, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    loss: f64,

    /// Decides which frames are lost
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Write the RoCE packets sent and received to a capture file
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Say on standard error which command, doorbell or request broke which rule
    #[arg(long)]
    explain: bool,

    /// The Unix socket to make, for QEMU to connect to
    socket: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Chip {
    /// BCM57508
    P5,
    /// BCM57608, which needs Linux 6.8 or later
    P7,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { chip, link, loss, seed, pcap, explain, socket } = arguments;
    let chip = match chip {
        Chip::P5 => bnxt_re_pci::Chip::P5,
        Chip::P7 => bnxt_re_pci::Chip::P7,
    };
    let capture = pcap.map(|path| {
        Capture::create(&path).with_context(|| format!("cannot write {}", path.display()))
    });
    let tap = capture.transpose()?.map(|capture| -> Tap { Box::new(move |it| capture.record(it)) });
    bnxt_re_pci::serve(&socket, Options { chip, link, loss, seed, tap, explain })?;
    Ok(ExitCode::SUCCESS)
}
