//! Rounds through the safe layer if `SAFE`, and else through the raw one.
#![expect(unsafe_code, reason = "posts through the raw layer")]

use std::time::Duration;
use std::{mem, thread};

use bnxt_re::{
    AddressHandle, Buffer, CompletionQueue, QueuePair, Rc, Request, SharedRecvQueue, Status, Ud,
};
use bnxt_re_sim::{Adapter, Profile, Side};
use parking_lot::Mutex;

use super::clock::{Meeting, time};
use super::rig::Rig;
use super::{BATCH, CHAIN, Inputs, MESSAGE_BYTES, QKEY, Row, SGES, Work};

/// Like the poller, it has cache lines of its own, for when they are on two threads.
#[repr(align(128))]
struct Poster<const SAFE: bool> {
    qp: QueuePair<Rc>,
    ud: QueuePair<Ud>,
    ah: AddressHandle,
    srq: SharedRecvQueue,
    inputs: Inputs,
    pool: Vec<Buffer>,
}

impl<const SAFE: bool> Poster<SAFE> {
    /// Posts with one doorbell. For two SGEs, the pool must hold chains of two.
    #[inline(always)]
    fn call(&mut self, work: Work, id: usize) {
        let (Self { qp, ud, ah, srq, inputs, pool }, id) = (&mut *self, id as u64);
        let Inputs { remote, immediate, qp_number, .. } = *inputs;
        macro_rules! post {
            ($queue:expr, $sges:expr, |$data:ident| $($argument:expr),*) => {
                if SAFE {
                    let $data = pool.pop().unwrap();
                    $queue.post($($argument),*).unwrap()
                } else {
                    let $data = &inputs.sges[..$sges];
                    // SAFETY: this adapter moves no data.
                    unsafe { $queue.post_raw($($argument),*) }.unwrap()
                }
            };
        }
        match work {
            Work::Write => post!(qp.send, 1, |data| Request::write(data, remote).id(id)),
            Work::WriteImmediate => post!(qp.send, 1, |data| {
                Request::write_with_immediate(data, remote, immediate).id(id)
            }),
            Work::Read => post!(qp.send, 1, |data| Request::read(data, remote).id(id)),
            Work::FetchAdd => post!(qp.send, 1, |data| Request::fetch_add(data, remote, 1).id(id)),
            Work::SendTwoSges => post!(qp.send, SGES, |data| Request::send(data).id(id)),
            Work::Datagram => {
                post!(ud.send, 1, |data| Request::datagram(data, ah, qp_number, QKEY).id(id))
            }
            // Inline data needs no `unsafe`, so the layers are one here.
            Work::Inline => qp.send.post(Request::send(&inputs.bytes).id(id)).unwrap(),
            Work::Chain => self.chain(),
            Work::Receive => post!(qp.recv, 1, |data| id, data),
            Work::ReceiveTwoSges => post!(qp.recv, SGES, |data| id, data),
            Work::SharedReceive => post!(srq, 1, |data| id, data),
        }
    }

    #[inline(always)]
    fn chain(&mut self) {
        #[inline(always)]
        fn link<D>(request: Request<Rc, D>, index: usize) -> Request<Rc, D> {
            let request = request.id(index as u64);
            if index + 1 < CHAIN { request.unsignaled() } else { request }
        }
        let mut batch = self.qp.send.batch();
        for index in 0..CHAIN {
            let Inputs { sges: [sge, ..], remote, .. } = self.inputs;
            if SAFE {
                let request = Request::write(self.pool.pop().unwrap(), remote);
                batch.add(link(request, index)).unwrap();
            } else {
                // SAFETY: this adapter moves no data.
                unsafe { batch.add_raw(link(Request::write(&[sge][..], remote), index)) }.unwrap();
            }
        }
        batch.commit();
    }

    fn post(&mut self, work: Work) -> Duration {
        // A loop for each kind, so that the choice is off the clock.
        macro_rules! loops {
            ($($kind:ident)*) => {
                match work {
                    $(Work::$kind => time(
                        self,
                        Work::$kind.calls(),
                        #[inline(always)]
                        |poster, id| poster.call(Work::$kind, id),
                    ),)*
                }
            };
        }
        loops! {
            Write WriteImmediate Read FetchAdd SendTwoSges Datagram Inline Chain Receive
            ReceiveTwoSges SharedReceive
        }
    }

    fn qp_number(&self, work: Work) -> u32 {
        if work == Work::Datagram { self.ud.number() } else { self.qp.number() }
    }
}

#[repr(align(128))]
struct Poller<const SAFE: bool> {
    cq: CompletionQueue,
    /// Gives the ids and lengths a use.
    sum: u64,
    pool: Vec<Buffer>,
}

impl<const SAFE: bool> Poller<SAFE> {
    #[inline(always)]
    fn take<const COUNT: usize>(&mut self) {
        for _ in 0..COUNT {
            let completion = self.cq.poll().unwrap().unwrap();
            assert!(completion.status() == Status::Success);
            self.sum += completion.id() + u64::from(completion.byte_len());
            if let Some(buffer) = completion.into_buffer() {
                self.pool.push(buffer);
            }
        }
    }

    fn poll(&mut self, work: Work) -> Duration {
        // An unsignalled request gives a completion only to return its buffer.
        let completions = if work == Work::Chain && !SAFE { BATCH / CHAIN } else { BATCH };
        time(
            self,
            completions / CHAIN,
            #[inline(always)]
            |poller, _| poller.take::<CHAIN>(),
        )
    }

    fn poll_singly(&mut self) -> Duration {
        time(
            self,
            BATCH,
            #[inline(always)]
            |poller, _| poller.take::<1>(),
        )
    }

    fn poll_empty(&mut self) -> Duration {
        time(
            self,
            BATCH,
            #[inline(always)]
            |poller, _| assert!(poller.cq.poll().unwrap().is_none()),
        )
    }
}

struct Bench<const SAFE: bool> {
    poster: Poster<SAFE>,
    poller: Poller<SAFE>,
    /// The QPs whose turn is to come.
    others: std::collections::VecDeque<QueuePair<Rc>>,
    adapter: Adapter,
}

impl<const SAFE: bool> Bench<SAFE> {
    /// Posts a batch and has the adapter complete it, off the clock.
    fn fill(&mut self, work: Work) {
        (0..work.calls()).for_each(|id| self.poster.call(work, id));
        self.complete(work, BATCH);
    }

    fn fill_in_turns(&mut self) {
        for id in 0..BATCH {
            self.poster.call(Work::Write, id);
            self.complete(Work::Write, 1);
            if let Some(next) = self.others.pop_front() {
                self.others.push_back(mem::replace(&mut self.poster.qp, next));
            }
        }
    }

    fn complete(&self, work: Work, count: usize) {
        let side = match work {
            Work::Receive | Work::ReceiveTwoSges | Work::SharedReceive => Side::Receive,
            _ => Side::Send,
        };
        let controls = self.adapter.controls();
        assert!(controls.complete(self.poster.qp_number(work), side, count as u32));
    }

    fn round(&mut self, row: Row) -> Duration {
        let elapsed = match row {
            Row::Post(work) => {
                let elapsed = self.poster.post(work);
                self.complete(work, BATCH);
                elapsed
            }
            Row::Poll(work) => {
                self.fill(work);
                self.poller.poll(work)
            }
            Row::PollSingly => {
                self.fill(Work::Write);
                self.poller.poll_singly()
            }
            Row::PollQps(_) => {
                self.fill_in_turns();
                self.poller.poll(Work::Write)
            }
            Row::PollEmpty => self.poller.poll_empty(),
            Row::TwoThreads => unreachable!("its rounds overlap"),
        };
        while let Some(completion) = self.poller.cq.poll().unwrap() {
            assert!(matches!(row, Row::Post(_)) && completion.status() == Status::Success);
            self.poller.pool.extend(completion.into_buffer());
        }
        self.poster.pool.append(&mut self.poller.pool);
        elapsed
    }

    /// One thread posts a batch while the other polls the one before. A round costs both times.
    fn rounds_on_two_threads(mut self, rounds: usize) -> Vec<Duration> {
        self.fill(Work::Write);
        let Self { poster, poller, adapter, .. } = &mut self;
        let (meeting, returned) = (Meeting::default(), Mutex::new(Vec::new()));
        let polling = || {
            let round = |_| {
                meeting.attend();
                let elapsed = poller.poll(Work::Write);
                returned.lock().append(&mut poller.pool);
                meeting.attend();
                elapsed
            };
            (0..rounds).map(round).collect::<Vec<_>>()
        };
        let round = |_| {
            meeting.attend();
            let elapsed = poster.post(Work::Write);
            meeting.attend();
            poster.pool.append(&mut returned.lock());
            let controls = adapter.controls();
            assert!(controls.complete(poster.qp.number(), Side::Send, BATCH as u32));
            elapsed
        };
        thread::scope(|scope| {
            let polls = scope.spawn(polling);
            let posts: Vec<_> = (0..rounds).map(round).collect();
            let both = posts.into_iter().zip(polls.join().unwrap());
            both.map(|(post, poll)| post + poll).collect()
        })
    }
}

pub fn rounds<const SAFE: bool>(profile: Profile, row: Row, rounds: usize) -> Vec<Duration> {
    let Rig { mut qps, ud, ah, srq, cq, pd, adapter } = Rig::new(profile, row).unwrap();
    let buffers = || pd.buffers(2 * BATCH, MESSAGE_BYTES).unwrap();
    let pool = match row {
        Row::Post(Work::SendTwoSges | Work::ReceiveTwoSges) => buffers()
            .into_iter()
            .zip(buffers())
            .map(|(first, second)| first.chain(second))
            .collect(),
        _ => buffers(),
    };
    let mut bench = Bench::<SAFE> {
        poller: Poller { cq, sum: 0, pool: Vec::with_capacity(pool.len()) },
        poster: Poster { qp: qps.remove(0), ud, ah, srq, inputs: Inputs::ANY, pool },
        others: qps.into(),
        adapter,
    };
    match row {
        Row::TwoThreads => bench.rounds_on_two_threads(rounds),
        _ => (0..rounds).map(|_| bench.round(row)).collect(),
    }
}
