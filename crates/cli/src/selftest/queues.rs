//! Checks of the queues, their events and their states.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bnxt_re::{
    Access, AsyncEvent, Context, Error, Opcode, QpAttributes, QpState, Rc, Request, Status,
};

use super::recovery;
use super::rig::*;

pub const CHECKS: &[Check] = &[
    ("ring wrap and batches", ring_wrap),
    ("resend", resend),
    ("shared receive queue", shared_receives),
    ("completion events", completion_events),
    ("CQ resize", resize),
    ("query QP", query),
    ("remote access error", remote_access_error),
    ("flush and reset", flush_and_reset),
    ("wrap, reset, resend", wrap_reset_and_resend),
    ("destroy", destroy),
    ("connection manager", connection_manager),
];

const GREETING: &[u8] = b"hello";

/// WQEs of many sizes, mostly unsignalled, go round small rings and their CQs many times.
fn ring_wrap(context: &Context) -> Result<()> {
    const DEPTH: u32 = 13;
    const BATCH: u64 = 7;
    const BATCHES: u64 = 600;
    let most = most_inline_bytes(context)?;
    let mut pair = Pair::shaped(context, |it| it.depths(DEPTH, DEPTH).inline_bytes(most))?;
    for buffer in pair.pd.buffers(BATCH as usize, most as usize)? {
        pair.far.qp.recv.post(0, buffer)?;
    }
    let message = |id: u64| pattern((id % u64::from(most) + 1) as usize);
    for ids in (0..BATCHES).map(|batch| batch * BATCH..(batch + 1) * BATCH) {
        let last = ids.end - 1;
        let mut batch = pair.near.qp.send.batch();
        for id in ids.clone() {
            let bytes = message(id);
            let request = Request::send(&*bytes).id(id);
            let request = if id == last { request } else { request.unsignaled() };
            batch.add(request).map_err(Error::from)?;
        }
        batch.commit();
        expect("the id", pair.near.complete(Opcode::Send)?.id(), last)?;
        for id in ids {
            let received = pair.far.receive(&message(id));
            let buffer = received.with_context(|| format!("message {id}"))?.into_buffer();
            pair.far.qp.recv.post(0, buffer.context("no buffer")?)?;
        }
    }
    Ok(())
}

/// Sends that find no receive are sent again, from the PSN or MSN entries that the provider wrote.
fn resend(context: &Context) -> Result<()> {
    const UNTIL_REFUSED: Duration = Duration::from_millis(5);
    let mut pair = Pair::new(context)?;
    let mtu = context.port()?.mtu.bytes() as usize;
    let messages = [3 * mtu + 1, 1, mtu + 1].map(pattern);
    for message in &messages {
        pair.near.post(Request::send(holding(&pair.pd, message)?))?;
    }
    for message in &messages {
        thread::sleep(UNTIL_REFUSED);
        pair.far.offer(message.len())?;
        pair.near.complete(Opcode::Send)?;
        pair.far.receive(message)?;
    }
    Ok(())
}

fn shared_receives(context: &Context) -> Result<()> {
    const DEPTH: u32 = 8;
    let pd = context.alloc_pd()?;
    let srq = pd.create_srq(DEPTH, 1)?;
    for buffer in pd.buffers(DEPTH as usize, DEPTH as usize)? {
        srq.post(0, buffer)?;
    }
    srq.set_limit(DEPTH / 2)?;
    expect("the limit", srq.limit()?, DEPTH / 2)?;
    let pair = || Pair::of(End::new(&pd, |it| it)?, End::new(&pd, |it| it.srq(&srq))?);
    let mut pairs = [pair()?, pair()?];
    for size in 1..=DEPTH as usize {
        let (pair, message) = (&mut pairs[size % 2], pattern(size));
        pair.near.run(Request::send(&*message), Opcode::Send)?;
        pair.far.receive(&message)?;
    }
    let wanted = AsyncEvent::SrqLimitReached(srq.id());
    while context.async_events().next(PATIENCE)?.context("no limit event")? != wanted {}
    Ok(())
}

/// Each kind of arm twice, since some chips have a bit that flips with each event.
fn completion_events(context: &Context) -> Result<()> {
    let (pd, channel) = (context.alloc_pd()?, context.create_channel()?);
    let far = End::on(channel.create_cq(CQ_DEPTH)?, &pd, |it| it)?;
    let mut pair = Pair::of(End::new(&pd, |it| it)?, far)?;
    for solicited in [false, false, true, true] {
        pair.far.offer(GREETING.len())?;
        let mut request = Request::send(GREETING);
        if solicited {
            pair.far.cq.arm_solicited();
            request = request.solicited();
        } else {
            pair.far.cq.arm();
        }
        pair.near.run(request, Opcode::Send)?;
        let event = channel.next_event(PATIENCE)?;
        expect("the event's CQ", event, Some(pair.far.cq.id()))?;
        pair.far.receive(GREETING)?;
    }
    Ok(())
}

/// A completion that is waiting survives, and the new ring works.
fn resize(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    pair.far.offer(GREETING.len())?;
    pair.near.run(Request::send(GREETING), Opcode::Send)?;
    let depth = 2 * pair.far.cq.depth();
    match pair.far.cq.resize(depth) {
        Err(error) if error.errno() == libc::EOPNOTSUPP => {
            bail!(Lacks("resize in this kernel".into()))
        }
        result => result?,
    }
    ensure!(pair.far.cq.depth() >= depth, "the CQ has not grown");
    pair.far.receive(GREETING)?;
    pair.deliver(Request::send(b"after"), b"after").map(drop)
}

fn query(context: &Context) -> Result<()> {
    let pair = Pair::new(context)?;
    let (status, peer) = (pair.near.qp.query()?, pair.far.qp.endpoint()?);
    expect("the state", status.state, QpState::ReadyToSend)?;
    expect("the peer's QP", status.peer_qp, peer.qp_number)?;
    expect("the peer's GID", status.route.destination, peer.gid)?;
    expect("the MTU", status.mtu, Some(peer.mtu))
}

/// The error names the request that failed, and those behind it are flushed.
fn remote_access_error(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    let read_only = pair.pd.expose(GREETING.len(), Access::REMOTE_READ)?;
    let statuses = [(1, Status::RemoteAccess), (2, Status::Flushed)];
    let mut batch = pair.near.qp.send.batch();
    for (id, _) in statuses {
        batch.add(Request::write(GREETING, read_only.remote()).id(id))?;
    }
    batch.commit();
    for (id, status) in statuses {
        let completion = pair.near.next()?;
        expect_status(&completion, status)?;
        expect("the id", completion.id(), id)?;
    }
    let mut found = [0; GREETING.len()];
    read_only.read_at(0, &mut found)?;
    expect_bytes(&found, &[0; GREETING.len()])
}

fn flush_and_reset(context: &Context) -> Result<()> {
    let mut pair = Pair::new(context)?;
    pair.deliver(Request::send(GREETING), GREETING)?;
    for end in [&mut pair.near, &mut pair.far] {
        end.offer(GREETING.len())?;
        end.qp.modify(&QpAttributes::new().state(QpState::Error))?;
        expect_status(&end.next()?, Status::Flushed)?;
        end.qp.reset([&mut end.cq])?;
        end.qp.init()?;
    }
    pair.connect()?;
    pair.deliver(Request::send(b"again"), b"again").map(drop)
}

fn wrap_reset_and_resend(context: &Context) -> Result<()> {
    let mut pair = Pair::shaped(context, |it| it.depths(recovery::DEPTH, recovery::DEPTH))?;
    recovery::wrap_reset_and_resend(&mut pair, context.port()?.mtu.bytes() as usize)
}

/// Elsewhere objects are dropped, which hides a refusal.
fn destroy(context: &Context) -> Result<()> {
    let pd = context.alloc_pd()?;
    let mut end = End::<Rc>::new(&pd, |it| it)?;
    end.offer(GREETING.len())?;
    let outstanding = end.qp.close([&mut end.cq]).map_err(Error::from)?;
    expect("the number of receives left", outstanding.len(), 1)?;
    pd.create_srq(1, 1)?.close().map_err(Error::from)?;
    Ok(pd.expose(GREETING.len(), Access::REMOTE_READ)?.close()?)
}

fn connection_manager(context: &Context) -> Result<()> {
    let gid = context.routable_gid()?.gid;
    ensure!(!gid.is_unicast_link_local(), Lacks("routable address".into()));
    let node = context.sysfs().host.open("rdma_cm");
    ensure!(node.is_ok(), Lacks("usable /dev/infiniband/rdma_cm".into()));
    let listener = context.listen(SocketAddr::new(gid.to_canonical(), 0))?;
    let pd = context.alloc_pd()?;
    let (mut near, mut far) = (End::<Rc>::new(&pd, |it| it)?, End::new(&pd, |it| it)?);
    far.offer(GREETING.len())?;
    let address = listener.local_addr();
    let (dialled, accepted) = thread::scope(|scope| {
        let client = scope.spawn(|| near.qp.connect_to(address, GREETING, PATIENCE));
        let accepted = listener
            .next_request(PATIENCE)
            .map(|request| request.map(|request| request.accept(&mut far.qp, b"", PATIENCE)));
        (client.join(), accepted)
    });
    let dialled = dialled.map_err(|_| anyhow!("the client panicked"))??;
    let mut accepted = accepted?.context("no request came")??;
    near.run(Request::send(GREETING), Opcode::Send)?;
    far.receive(GREETING)?;
    dialled.disconnect(&near.qp)?;
    ensure!(accepted.wait_for_end(PATIENCE)?, "no disconnection came");
    Ok(())
}
