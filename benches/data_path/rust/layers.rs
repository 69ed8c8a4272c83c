//! Rounds through the safe layer if `SAFE`, and else through the raw one.
#![expect(unsafe_code, reason = "posts through the raw layer")]

use std::time::Duration;
use std::{mem, thread};

use bnxt_re::{Buffer, CompletionQueue, QueuePair, Rc, Request, SharedRecvQueue, Status};
use bnxt_re_sim::{Adapter, Profile, Side};
use parking_lot::Mutex;

use super::clock::{Meeting, time};
use super::rig::Rig;
use super::{BATCH, CHAIN, Inputs, MESSAGE_BYTES, Row, Work};

/// Like the poller, it has cache lines of its own, for when they are on two threads.
#[repr(align(128))]
struct Poster<const SAFE: bool> {
    qp: QueuePair<Rc>,
    srq: SharedRecvQueue,
    inputs: Inputs,
    pool: Vec<Buffer>,
}

impl<const SAFE: bool> Poster<SAFE> {
    #[inline(always)]
    fn write(&mut self, id: usize) {
        let (Inputs { sge, remote, .. }, id) = (self.inputs, id as u64);
        if SAFE {
            let request = Request::write(self.pool.pop().unwrap(), remote).id(id);
            self.qp.send.post(request).unwrap();
        } else {
            // SAFETY: this adapter moves no data.
            unsafe { self.qp.send.post_raw(Request::write(&[sge][..], remote).id(id)) }.unwrap();
        }
    }

    /// Inline data needs no `unsafe`, so the layers are one here.
    #[inline(always)]
    fn inline(&mut self, id: usize) {
        let request = Request::send(&self.inputs.bytes).id(id as u64);
        self.qp.send.post(request).unwrap();
    }

    #[inline(always)]
    fn chain(&mut self, _: usize) {
        #[inline(always)]
        fn link<D>(request: Request<Rc, D>, index: usize) -> Request<Rc, D> {
            let request = request.id(index as u64);
            if index + 1 < CHAIN { request.unsignaled() } else { request }
        }
        let mut batch = self.qp.send.batch();
        for index in 0..CHAIN {
            let Inputs { sge, remote, .. } = self.inputs;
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

    #[inline(always)]
    fn receive(&mut self, id: usize) {
        if SAFE {
            self.qp.recv.post(id as u64, self.pool.pop().unwrap()).unwrap();
        } else {
            // SAFETY: this adapter moves no data.
            unsafe { self.qp.recv.post_raw(id as u64, &[self.inputs.sge]) }.unwrap();
        }
    }

    #[inline(always)]
    fn shared_receive(&mut self, id: usize) {
        if SAFE {
            self.srq.post(id as u64, self.pool.pop().unwrap()).unwrap();
        } else {
            // SAFETY: this adapter moves no data.
            unsafe { self.srq.post_raw(id as u64, &[self.inputs.sge]) }.unwrap();
        }
    }

    fn post(&mut self, work: Work) -> Duration {
        match work {
            Work::Write => time(
                self,
                BATCH,
                #[inline(always)]
                |poster, id| poster.write(id),
            ),
            Work::Inline => time(
                self,
                BATCH,
                #[inline(always)]
                |poster, id| poster.inline(id),
            ),
            Work::Chain => time(
                self,
                BATCH / CHAIN,
                #[inline(always)]
                |poster, id| poster.chain(id),
            ),
            Work::Receive => time(
                self,
                BATCH,
                #[inline(always)]
                |poster, id| poster.receive(id),
            ),
            Work::SharedReceive => time(
                self,
                BATCH,
                #[inline(always)]
                |poster, id| poster.shared_receive(id),
            ),
        }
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
        for index in 0..BATCH {
            match work {
                Work::Write => self.poster.write(index),
                Work::Inline => self.poster.inline(index),
                Work::Chain if index % CHAIN == 0 => self.poster.chain(index),
                Work::Chain => {}
                Work::Receive => self.poster.receive(index),
                Work::SharedReceive => self.poster.shared_receive(index),
            }
        }
        self.complete(work, BATCH);
    }

    fn fill_in_turns(&mut self) {
        for id in 0..BATCH {
            self.poster.write(id);
            self.complete(Work::Write, 1);
            if let Some(next) = self.others.pop_front() {
                self.others.push_back(mem::replace(&mut self.poster.qp, next));
            }
        }
    }

    fn complete(&self, work: Work, count: usize) {
        let side = match work {
            Work::Receive | Work::SharedReceive => Side::Receive,
            Work::Write | Work::Inline | Work::Chain => Side::Send,
        };
        let controls = self.adapter.controls();
        assert!(controls.complete(self.poster.qp.number(), side, count as u32));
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
    let Rig { mut qps, srq, cq, pd, adapter } = Rig::new(profile, row).unwrap();
    let pool = pd.buffers(2 * BATCH, MESSAGE_BYTES).unwrap();
    let mut bench = Bench::<SAFE> {
        poller: Poller { cq, sum: 0, pool: Vec::with_capacity(pool.len()) },
        poster: Poster { qp: qps.remove(0), srq, inputs: Inputs::ANY, pool },
        others: qps.into(),
        adapter,
    };
    match row {
        Row::TwoThreads => bench.rounds_on_two_threads(rounds),
        _ => (0..rounds).map(|_| bench.round(row)).collect(),
    }
}
