//! Two RC queue pairs send, write, read and use atomics, and check every byte.
//!
//! It runs on the first real adapter, or else on the software adapter.

use std::error::Error;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bnxt_re::{
    Access, Buffer, CompletionQueue, Device, ProtectionDomain, QpConfig, QueuePair, Rc, Request,
};
use bnxt_re_sim::{Adapter, Profile};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: u32 = 20_000;
const BYTES: usize = 4096;

struct Side {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
}

impl Side {
    fn new(pd: &ProtectionDomain) -> Result<Self> {
        let cq = pd.context().create_cq(128)?;
        Ok(Self { qp: pd.create_qp(&QpConfig::new(&cq))?, cq })
    }

    /// Waits for the next completion, and takes its buffer back.
    fn complete(&mut self) -> Result<Buffer> {
        let completion = self.cq.wait(Duration::from_secs(10))?.ok_or("no completion in 10 s")?;
        completion.check()?;
        Ok(completion.into_buffer().ok_or("a completion with no buffer")?)
    }

    fn run(&mut self, request: Request<Rc, Buffer>) -> Result<Buffer> {
        self.qp.send.post(request)?;
        self.complete()
    }

    /// Sends `message` into the peer's `space`. Returns both buffers.
    fn send_to(&mut self, peer: &mut Self, message: Buffer, space: Buffer) -> Result<[Buffer; 2]> {
        peer.qp.recv.post(0, space)?;
        Ok([self.run(Request::send(message))?, peer.complete()?])
    }
}

fn main() -> Result<()> {
    let (context, kind) = match Device::list()?.first() {
        Some(device) => (device.open()?, "the system's adapter"),
        None => (Adapter::new(Profile::P7).open()?, "the software adapter"),
    };
    println!("{kind}: {}, chip {}, {} WQEs", context.name(), context.chip(), context.wqe_mode());

    let pd = context.alloc_pd()?;
    let (mut ping, mut pong) = (Side::new(&pd)?, Side::new(&pd)?);
    let (near, far) = (ping.qp.endpoint()?, pong.qp.endpoint()?);
    ping.qp.connect(&near, &far)?;
    pong.qp.connect(&far, &near)?;

    measure(
        "send and reply",
        2 * BYTES,
        [pd.buffer(BYTES)?, pd.buffer(BYTES)?],
        |round, [mut ours, theirs]| {
            ours.copy_from(&pattern(round))?;
            let [mut ours, theirs] = ping.send_to(&mut pong, ours, theirs)?;
            ours.fill(0);
            let [theirs, ours] = pong.send_to(&mut ping, theirs, ours)?;
            verify(*ours == pattern(round), [ours, theirs])
        },
    )?;

    let window = pd.expose(BYTES, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    measure("write", BYTES, pd.buffer(BYTES)?, |round, mut buffer| {
        buffer.copy_from(&pattern(round))?;
        let mut buffer = ping.run(Request::write(buffer, window.remote()))?;
        window.read_at(0, &mut buffer)?;
        verify(*buffer == pattern(round), buffer)
    })?;
    measure("read", BYTES, pd.buffer(BYTES)?, |round, buffer| {
        window.write_at(0, &pattern(round))?;
        let buffer = ping.run(Request::read(buffer, window.remote()))?;
        verify(*buffer == pattern(round), buffer)
    })?;

    if !context.limits().atomics {
        println!("this adapter has no atomics");
        return Ok(());
    }
    let counter = pd.expose(8, Access::REMOTE_ATOMIC)?;
    measure("add and swap", 16, pd.buffer(8)?, |round, old| {
        let start = 2 * u64::from(round);
        let old = ping.run(Request::fetch_add(old, counter.remote(), 1))?;
        let old = verify(*old == start.to_ne_bytes(), old)?;
        let old = ping.run(Request::compare_swap(old, counter.remote(), start + 1, start + 2))?;
        verify(counter.words()[0].load(Ordering::Acquire) == start + 2, old)
    })
}

/// Runs the rounds, passing their buffers on from one to the next, and prints the rate.
fn measure<T>(
    name: &str,
    bytes: usize,
    buffers: T,
    mut round: impl FnMut(u32, T) -> Result<T>,
) -> Result<()> {
    let start = Instant::now();
    (0..ROUNDS).try_fold(buffers, |buffers, number| round(number, buffers))?;
    let rate = f64::from(ROUNDS) / start.elapsed().as_secs_f64();
    println!("{name:<15}{rate:>9.0} rounds/s {:>8.1} MB/s  verified", rate * bytes as f64 / 1e6);
    Ok(())
}

fn pattern(round: u32) -> [u8; BYTES] {
    std::array::from_fn(|i| (i as u32 ^ round) as u8)
}

fn verify<T>(intact: bool, buffers: T) -> Result<T> {
    if intact { Ok(buffers) } else { Err("the data is wrong".into()) }
}
