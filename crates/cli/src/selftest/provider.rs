//! Checks of this project's C provider, through the installed libibverbs.
//!
//! Each runs in a child process, which loads our provider whichever the system would pick.

use std::ops::Range;
use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bnxt_re::{GidEntry, Mtu};
use bnxt_re_ibverbs::library::Library;
use bnxt_re_ibverbs::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND, ibv_wc};
use serde::{Deserialize, Serialize};

use super::recovery::{self, Connection, DEPTH, PACKETS};
use super::rig::{Check, Lacks, PATIENCE, expect, expect_bytes, pattern};
use crate::ibverbs::{Libibverbs, QueuePair, child};
use crate::libraries;

pub const COMMAND: &str = "selftest-libibverbs";

pub const CHECKS: &[Check] = &[
    ("C: send, write and read", |context| in_child(context, "transfers")),
    ("C: wrap, reset, resend", |context| in_child(context, "recovery")),
];

#[derive(clap::Args)]
pub struct Arguments {
    device: String,
    check: ChildCheck,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ChildCheck {
    Transfers,
    Recovery,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Passed,
    Failed(String),
    Lacks(String),
}

fn in_child(context: &bnxt_re::Context, check: &str) -> Result<()> {
    let (answer, said) = child::ask(COMMAND, &[context.name(), check])?;
    let explained = |why| [vec![why], said].concat().join("; ");
    match answer {
        Answer::Passed => Ok(()),
        Answer::Failed(why) => bail!(explained(why)),
        Answer::Lacks(what) => bail!(Lacks(explained(what))),
    }
}

/// The child process.
pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let check = || {
        let mut pair = Pair::new(&arguments.device)?;
        let mtu = pair.mtu.bytes() as usize;
        match arguments.check {
            ChildCheck::Transfers => transfers(&mut pair)?,
            ChildCheck::Recovery => recovery::wrap_reset_and_resend(&mut pair, mtu)?,
        }
        pair.near.destroy()?;
        pair.far.destroy()
    };
    child::answer(|| {
        Ok(match check().map_err(anyhow::Error::downcast) {
            Ok(()) => Answer::Passed,
            Err(Ok(Lacks(what))) => Answer::Lacks(what),
            Err(Err(error)) => Answer::Failed(format!("{error:#}")),
        })
    })
}

fn transfers(pair: &mut Pair) -> Result<()> {
    let mtu = pair.mtu.bytes() as usize;
    for length in [1, mtu, mtu + 1, PACKETS * mtu] {
        let message = pattern(length);
        pair.post_recv(0, length)?;
        pair.post_send(0, &message)?;
        pair.expect_delivery(0, &message).context("a send")?;

        // The read brings back what the write has put there.
        let range = pair.range(1, length);
        for (opcode, before) in
            [(IBV_WR_RDMA_WRITE, &message), (IBV_WR_RDMA_READ, &vec![0; length])]
        {
            pair.near.store(range.start, before);
            pair.near.post_send(opcode, range.clone(), &pair.far)?;
            complete(&pair.near)?;
        }
        expect_bytes(&pair.near.load(range), &message).context("a write, read back")?;
    }
    Ok(())
}

/// Two connected RC QPs. The near one sends.
struct Pair {
    near: QueuePair,
    far: QueuePair,
    gid: GidEntry,
    mtu: Mtu,
    psn: u32,
}

impl Pair {
    const SLOT_BYTES: usize = PACKETS * 4096;

    fn new(name: &str) -> Result<Self> {
        let library = Libibverbs::load().map_err(|why| Lacks(format!("libibverbs: {why}")))?;
        let file = libraries::provider_file()
            .map_err(|_| Lacks("C provider installed with this command".into()))?;
        // The first provider to be loaded is the first to be offered each device.
        Library::load(&file).map_err(|why| anyhow!(why))?;
        let mut devices = library.devices()?.into_iter();
        let device = devices.find(|it| it.name() == name && it.provider().1 == file);
        let device = device.ok_or(Lacks("libibverbs that gives it to our provider".into()))?;
        let context = device.open()?;
        let new_qp = || QueuePair::new(&context, DEPTH, DEPTH as usize * Self::SLOT_BYTES);

        let same = bnxt_re::Device::list()?.into_iter().find(|device| device.name() == name);
        let same = same.context("the adapter has gone")?.open()?;
        let (gid, mtu) = (same.routable_gid()?, same.port()?.mtu);
        let mut pair = Self { near: new_qp()?, far: new_qp()?, gid, mtu, psn: 0 };
        pair.reset()?;
        Ok(pair)
    }

    fn range(&self, slot: usize, length: usize) -> Range<usize> {
        slot * Self::SLOT_BYTES..slot * Self::SLOT_BYTES + length
    }
}

impl Connection for Pair {
    fn post_send(&mut self, slot: usize, message: &[u8]) -> Result<()> {
        let range = self.range(slot, message.len());
        self.near.store(range.start, message);
        self.near.post_send(IBV_WR_SEND, range, &self.far)
    }

    fn post_recv(&mut self, slot: usize, length: usize) -> Result<()> {
        let range = self.range(slot, length);
        self.far.store(range.start, &vec![0; length]);
        self.far.post_recv(range)
    }

    fn expect_delivery(&mut self, slot: usize, message: &[u8]) -> Result<()> {
        complete(&self.near)?;
        expect("the length", complete(&self.far)?.byte_len as usize, message.len())?;
        expect_bytes(&self.far.load(self.range(slot, message.len())), message)
    }

    fn reset(&mut self) -> Result<()> {
        // Further than a round's packets reach, so that a late one is not taken for a new one.
        self.psn += 1 << 16;
        self.near.connect(&self.far, &self.gid, self.mtu, self.psn)?;
        self.far.connect(&self.near, &self.gid, self.mtu, self.psn)
    }
}

/// The QP's next completion, which must be a success.
fn complete(qp: &QueuePair) -> Result<ibv_wc> {
    let start = Instant::now();
    loop {
        if let Some(wc) = qp.poll()? {
            let (status, code) = (wc.status, wc.vendor_err);
            ensure!(status == 0, "the ibv_wc_status is {status} (adapter's code {code})");
            return Ok(wc);
        }
        ensure!(start.elapsed() < PATIENCE, "no completion in {PATIENCE:?}");
        thread::yield_now();
    }
}
