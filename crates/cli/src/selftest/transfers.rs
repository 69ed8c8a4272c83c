//! Checks of each kind of request.

use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result, bail, ensure};
use bnxt_re::{
    Access, Buffer, Completion, Context, ExposedMemory, Opcode, ProtectionDomain, Request, Status,
    Ud,
};

use super::rig::*;

pub const CHECKS: &[Check] = &[
    ("send", send),
    ("send inline", send_inline),
    ("send with immediate", send_with_immediate),
    ("send with invalidate", send_with_invalidate),
    ("scatter and gather", scatter_and_gather),
    ("write", write),
    ("write with immediate", write_with_immediate),
    ("read", read),
    ("fence", fence),
    ("fetch and add", fetch_add),
    ("compare and swap", compare_swap),
    ("datagram", datagram),
];

/// No two bytes of these are alike, so a swap shows.
const IMMEDIATE: u32 = 0x1234_5678;
const WORDS: [u64; 2] = [0x0102_0304_0506_0708, 0x1020_3040_5060_7080];
const SOME_BYTES: usize = 1000;

/// Runs `check` on messages around the edges of a packet, and on one of many packets.
fn each_size(context: &Context, mut check: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mtu = context.port()?.mtu.bytes() as usize;
    let sizes = [1, mtu - 1, mtu, mtu + 1, 32 * mtu + 3];
    (sizes.into_iter())
        .try_for_each(|size| check(&pattern(size)).with_context(|| format!("{size} bytes")))
}

fn exposing(pd: &ProtectionDomain, bytes: &[u8], access: Access) -> Result<ExposedMemory> {
    let memory = pd.expose(bytes.len(), access)?;
    memory.write_at(0, bytes)?;
    Ok(memory)
}

fn expect_memory(memory: &ExposedMemory, wanted: &[u8]) -> Result<()> {
    let mut found = vec![0; memory.size()];
    memory.read_at(0, &mut found)?;
    expect_bytes(&found, wanted)
}

fn send(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    each_size(context, |message| {
        let received = pair.deliver(Request::send(holding(&pair.pd, message)?), message)?;
        expect("the immediate", received.immediate(), None)
    })
}

/// Every length, since each fills the slots of a WQE in another way.
fn send_inline(context: &Context) -> Result<()> {
    let most = most_inline_bytes(context)?;
    let mut pair = Pair::shaped(context, |config| config.inline_bytes(most))?;
    for message in (0..=most as usize).map(pattern) {
        pair.deliver(Request::send(&*message), &message)
            .with_context(|| format!("{} bytes", message.len()))?;
    }
    Ok(())
}

fn send_with_immediate(context: &Context) -> Result<()> {
    let (mut pair, message) = (Pair::new(context)?, pattern(SOME_BYTES));
    let request = Request::send_with_immediate(holding(&pair.pd, &message)?, IMMEDIATE);
    let received = pair.deliver(request, &message)?;
    expect("the immediate", received.immediate(), Some(IMMEDIATE))
}

fn send_with_invalidate(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    let memory = pair.pd.expose(SOME_BYTES, Access::REMOTE_WRITE)?;
    invalidate(&mut pair, memory.remote().rkey)?;
    pair.near.post(Request::write(b"late", memory.remote()))?;
    expect_status(&pair.near.next()?, Status::RemoteAccess)
}

/// The verb is for a kernel peer's fast-registered key, and an adapter may refuse any other. That
/// shows at the sender or, if the send was acknowledged first, at the receiver.
fn invalidate(pair: &mut Pair, rkey: u32) -> Result<()> {
    let message = pattern(SOME_BYTES);
    // A failure after this is the key's.
    pair.deliver(Request::send(holding(&pair.pd, &message)?), &message)?;
    pair.far.offer(message.len())?;
    pair.near.post(Request::send_with_invalidate(holding(&pair.pd, &message)?, rkey))?;
    let accepted = |completion: Completion| match completion.status() {
        Status::Success => Ok(completion),
        status => Err(Lacks(format!("invalidation of an ordinary region's key ({status:?})"))),
    };
    accepted(pair.near.next()?)?;
    let received = accepted(pair.far.next()?)?;
    expect_bytes(&contents(&received), &message)?;
    expect("the invalidated key", received.invalidated_rkey(), Some(rkey))
}

fn scatter_and_gather(context: &Context) -> Result<()> {
    // The two sides cut the message in different places.
    const GATHERED: usize = 301;
    const SCATTERED: usize = 307;
    let most = context.limits().sges;
    let mut pair = Pair::shaped(context, |config| config.sges(most, most))?;
    for count in 1..=most as usize {
        let message = pattern(count * GATHERED);
        let parts = message.chunks(GATHERED).map(|part| holding(&pair.pd, part));
        let lists = [parts.collect::<Result<_>>()?, pair.pd.buffers(count, SCATTERED)?];
        let [Some(list), Some(space)] = lists.map(|it| it.into_iter().reduce(Buffer::chain)) else {
            bail!("a list of {count} is empty");
        };
        pair.far.qp.recv.post(0, space)?;
        (pair.near.run(Request::send(list), Opcode::Send))
            .and_then(|_| pair.far.receive(&message))
            .with_context(|| format!("{count} SGEs"))?;
    }
    Ok(())
}

fn write(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    each_size(context, |message| {
        // The byte on each side must stay as it is.
        let memory = pair.pd.expose(message.len() + 2, Access::REMOTE_WRITE)?;
        let request = Request::write(holding(&pair.pd, message)?, memory.remote().offset(1));
        pair.near.run(request, Opcode::Write)?;
        // Only a completion at the target says that the data is in its memory.
        pair.deliver(Request::send(b"done"), b"done")?;
        expect_memory(&memory, &[&[0], message, &[0]].concat())
    })
}

fn write_with_immediate(context: &Context) -> Result<()> {
    let (mut pair, message) = (Pair::new(context)?, pattern(SOME_BYTES));
    let memory = pair.pd.expose(message.len(), Access::REMOTE_WRITE)?;
    let data = holding(&pair.pd, &message)?;
    pair.far.offer(0)?;
    let request = Request::write_with_immediate(data, memory.remote(), IMMEDIATE);
    pair.near.run(request, Opcode::Write)?;
    let received = pair.far.complete(Opcode::ReceiveWrite)?;
    expect("the immediate", received.immediate(), Some(IMMEDIATE))?;
    expect("the length", received.byte_len() as usize, message.len())?;
    expect_memory(&memory, &message)
}

fn read(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    each_size(context, |message| {
        let memory = exposing(&pair.pd, message, Access::REMOTE_READ)?;
        let request = Request::read(pair.pd.buffer(message.len())?, memory.remote());
        expect_bytes(&contents(&pair.near.run(request, Opcode::Read)?), message)
    })
}

/// A fenced write must not overtake the read before it.
fn fence(context: &Context) -> Result<()> {
    let (mut pair, old) = (Pair::new(context)?, pattern(SOME_BYTES));
    let memory = exposing(&pair.pd, &old, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let mut batch = pair.near.qp.send.batch();
    batch.add(Request::read(pair.pd.buffer(old.len())?, memory.remote()))?;
    batch.add(Request::write(pair.pd.buffer(old.len())?, memory.remote()).fenced())?;
    batch.commit();
    expect_bytes(&contents(&pair.near.complete(Opcode::Read)?), &old)?;
    pair.near.complete(Opcode::Write)?;
    pair.deliver(Request::send(b"done"), b"done")?;
    expect_memory(&memory, &[0; SOME_BYTES])
}

/// Runs an atomic on a word that holds the first of [`WORDS`], and gives what it holds then.
fn atomic(
    context: &Context,
    opcode: Opcode,
    request: impl Fn(Buffer, bnxt_re::Remote) -> Request<bnxt_re::Rc, Buffer>,
) -> Result<u64> {
    ensure!(context.limits().atomics, Lacks("support for atomics".into()));
    let (mut pair, before) = (Pair::new(context)?, WORDS[0].to_ne_bytes());
    let word = exposing(&pair.pd, &before, Access::REMOTE_ATOMIC)?;
    let old = pair.pd.buffer(before.len())?;
    let done = pair.near.run(request(old, word.remote()), opcode)?;
    expect_bytes(&contents(&done), &before).context("the old value")?;
    pair.deliver(Request::send(b"done"), b"done")?;
    Ok(word.words()[0].load(Ordering::Acquire))
}

fn fetch_add(context: &Context) -> Result<()> {
    let add = |old, word| Request::fetch_add(old, word, WORDS[1]);
    let sum = atomic(context, Opcode::FetchAdd, add)?;
    expect("the sum", sum, WORDS[0] + WORDS[1])
}

fn compare_swap(context: &Context) -> Result<()> {
    for (compare, wanted) in [(WORDS[0], WORDS[1]), (!WORDS[0], WORDS[0])] {
        let swap = |old, word| Request::compare_swap(old, word, compare, WORDS[1]);
        expect("the word", atomic(context, Opcode::CompareSwap, swap)?, wanted)?;
    }
    Ok(())
}

fn datagram(context: &Context) -> Result<()> {
    const QKEY: u32 = 0x1111_2222;
    let pd = context.alloc_pd()?;
    let (mut near, mut far) = (End::<Ud>::new(&pd, |it| it)?, End::new(&pd, |it| it)?);
    near.qp.activate(QKEY)?;
    far.qp.activate(QKEY)?;
    let to = far.qp.endpoint()?;
    let way = pd.create_ah(&context.route_to(to.gid)?)?;
    for (size, immediate) in [(1, Some(IMMEDIATE)), (to.mtu.bytes() as usize, None)] {
        let message = pattern(size);
        let data = holding(&pd, &message)?;
        let request = match immediate {
            Some(it) => Request::datagram_with_immediate(data, &way, to.qp_number, QKEY, it),
            None => Request::datagram(data, &way, to.qp_number, QKEY),
        };
        far.offer(Completion::GRH_BYTES + size)?;
        near.run(request, Opcode::Send)?;
        let received = far.complete(Opcode::Receive)?;
        let bytes = contents(&received);
        expect_bytes(bytes.get(Completion::GRH_BYTES..).unwrap_or(&[]), &message)?;
        expect("the immediate", received.immediate(), immediate)?;
        let sender = received.sender().map(|it| (it.gid, it.qp_number));
        expect("the sender", sender, Some((to.gid, near.qp.number())))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bnxt_re_sim::{Adapter, Profile};

    use super::*;

    #[test]
    fn a_key_that_the_adapter_will_not_invalidate_skips_the_check() {
        let mut pair = Pair::new(&Adapter::new(Profile::P7).open().unwrap()).unwrap();
        let error = invalidate(&mut pair, 0x00de_ad00).unwrap_err();
        assert!(error.is::<Lacks>(), "{error}");
    }
}
