//! Throws the dice: requests, polls, pauses, resizes, failures and resets on one connection.

use std::sync::atomic::Ordering;
use std::time::Instant;

use bnxt_re::{
    Buffer, Completion, CompletionQueue, Data, ExposedMemory, Opcode, QpAttributes, QpConfig,
    QpState, QueuePair, Rc, Request, SendQueue, SharedRecvQueue,
};
use fastrand::Rng;

use super::model::{Message, Model, Sent};
use crate::support::*;

const LONGEST: usize = 1024;
const WINDOW: usize = 2 * LONGEST;
const DEEPEST: u32 = 200;
/// Enough for the deepest queue, once the kernel has rounded it up.
const CQ_DEPTH: u32 = 512;
/// Two for each send, and one for each receive.
const BUFFERS: usize = 3 * CQ_DEPTH as usize;

/// What outlives each connection.
pub struct Supplies {
    random: Rng,
    buffers: Vec<Buffer>,
    send_cq: CompletionQueue,
    recv_cq: CompletionQueue,
    window: ExposedMemory,
    counter: ExposedMemory,
    receives: u64,
    pub requests: u64,
    pub failures: u64,
    pub resets: u64,
}

impl Supplies {
    pub fn new(rig: &Rig, random: Rng) -> Self {
        Self {
            random,
            buffers: rig.pd.buffers(BUFFERS, LONGEST).unwrap(),
            send_cq: rig.cq(),
            recv_cq: rig.cq(),
            window: rig.window(WINDOW),
            counter: rig.window(size_of::<u64>()),
            receives: 0,
            requests: 0,
            failures: 0,
            resets: 0,
        }
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    /// A buffer, or at times a chain of two, that holds `bytes`.
    fn lend(&mut self, bytes: &[u8]) -> Buffer {
        let split = self.one_in(4).then(|| self.random.usize(..=bytes.len()));
        let mut holding = |part| {
            let mut buffer = self.buffers.pop().unwrap();
            buffer.copy_from(part).unwrap();
            buffer
        };
        match split {
            Some(at) => holding(&bytes[..at]).chain(holding(&bytes[at..])),
            None => holding(bytes),
        }
    }

    fn take_back(&mut self, mut chain: Option<Buffer>) {
        while let Some(mut buffer) = chain {
            chain = buffer.unchain();
            self.buffers.push(buffer);
        }
    }

    fn count(&self) -> u64 {
        self.counter.words()[0].load(Ordering::Acquire)
    }
}

pub struct Connection<'a> {
    rig: &'a Rig,
    supplies: &'a mut Supplies,
    near: QueuePair<Rc>,
    far: QueuePair<Rc>,
    srq: Option<SharedRecvQueue>,
    model: Model,
    /// One request in this many is signalled.
    signal_odds: u32,
}

impl<'a> Connection<'a> {
    pub fn new(rig: &'a Rig, supplies: &'a mut Supplies) -> Self {
        let (limits, random) = (rig.context.limits(), &mut supplies.random);
        let [send_depth, recv_depth] =
            [(); 2].map(|()| (random.u32(..=DEEPEST) >> random.u8(..4)).max(1));
        let srq = random.bool().then(|| rig.pd.create_srq(recv_depth, 1).unwrap());
        let near = QpConfig::new(&supplies.send_cq).depths(send_depth, 0);
        let near = near
            .sges(random.u32(2..=limits.sges), 0)
            .inline_bytes(random.u32(..=limits.inline_bytes));
        let far = QpConfig::new(&supplies.recv_cq)
            .depths(0, recv_depth)
            .sges(0, random.u32(..=limits.sges));
        let far = srq.iter().fold(far, QpConfig::srq);
        Self {
            near: rig.pd.create_qp(&near).unwrap(),
            far: rig.pd.create_qp(&far).unwrap(),
            signal_odds: 1 << random.u8(..8),
            model: Model::default(),
            rig,
            supplies,
            srq,
        }
    }

    pub fn live_and_close(mut self) {
        for _ in 0..self.supplies.random.u8(1..6) {
            self.model.restart(contents(&self.supplies.window), self.supplies.count());
            // Half of them start just before the PSNs wrap.
            let back =
                self.supplies.random.u32(..1 << 24) >> (16 * u8::from(self.supplies.one_in(2)));
            connect_impatiently(&self.near, &self.far, 0xff_ffff - back, 7);
            (0..self.supplies.random.u32(..2000)).for_each(|_| self.step());
            self.end_somehow();
            self.reset();
        }
        let Supplies { send_cq, recv_cq, .. } = &mut *self.supplies;
        assert!(self.near.close([send_cq]).unwrap().is_empty());
        assert!(self.far.close([recv_cq]).unwrap().is_empty());
        for left in self.srq.into_iter().flat_map(|srq| srq.close().unwrap()) {
            self.model.receives.retain(|id| *id != left.id());
            self.supplies.take_back(left.into_buffer());
        }
        assert!(self.model.sends.is_empty() && self.model.receives.is_empty());
        assert_eq!(self.supplies.buffers.len(), BUFFERS, "a buffer has not come back");
    }

    fn step(&mut self) {
        match self.supplies.random.u32(..1000) {
            0 if MODERN.contains(&self.rig.adapter.profile()) => {
                let Supplies { send_cq, recv_cq, random, .. } = &mut *self.supplies;
                let cq = if random.bool() { send_cq } else { recv_cq };
                cq.resize(random.u32(CQ_DEPTH..2 * CQ_DEPTH)).unwrap();
            }
            1..10 => self.rig.controls().pause(),
            10..50 => self.resume(),
            50..60 => self.abort_a_batch(),
            60..200 => {
                let most = self.supplies.random.usize(..16);
                self.poll(most);
            }
            _ => self.post_anything(),
        }
    }

    fn end_somehow(&mut self) {
        let to_error = QpAttributes::new().state(QpState::Error);
        match self.supplies.random.u8(..5) {
            0 => return,
            1 => return self.settle(),
            2 => {
                self.make_room();
                let stray = self.supplies.lend(b"stray");
                self.submit(Request::write(stray, NOWHERE), Opcode::Write, true, None);
            }
            3 => self.near.modify(&to_error).unwrap(),
            _ => spy::uncounted(|| {
                self.rig.controls().withhold_terminal_cqes(true);
                self.rig.controls().fail_qp(self.near.number());
                self.rig.controls().withhold_terminal_cqes(false);
            }),
        }
        self.rig.events();
        self.model.doomed = true;
        self.supplies.failures += 1;
        (0..self.supplies.random.u32(..50)).for_each(|_| self.step());
        self.wait_until(|it| it.model.sends.iter().all(Sent::may_be_silent));
    }

    /// Everything must succeed, and leave the peer's memory as the model has it.
    fn settle(&mut self) {
        let odds = std::mem::replace(&mut self.signal_odds, 1);
        self.post_anything();
        self.signal_odds = odds;
        self.wait_until(|it| it.model.sends.is_empty() && it.model.messages.is_empty());
        assert!(contents(&self.supplies.window) == self.model.window, "the window is wrong");
        assert_eq!(self.supplies.count(), self.model.counter);
    }

    fn reset(&mut self) {
        self.model.doomed = true;
        // A reset in mid-message gives no CQE for the SRQ's receive, but a failure does.
        if self.srq.is_some() {
            self.far.modify(&QpAttributes::new().state(QpState::Error)).unwrap();
        }
        let sends = self.near.reset([&mut self.supplies.send_cq]).unwrap();
        let receives = self.far.reset([&mut self.supplies.recv_cq]).unwrap();
        sends.into_iter().chain(receives).for_each(|it| self.note(it));
        assert!(self.srq.is_some() || self.model.receives.is_empty());
        // What is still in the model must have retired in silence.
        self.model.sends.retain(|sent| !sent.may_be_silent());
        self.resume();
        self.rig.events();
        self.near.init().and(self.far.init()).unwrap();
        self.supplies.resets += 1;
    }

    fn resume(&self) {
        spy::uncounted(|| self.rig.controls().resume());
    }

    fn note(&mut self, completion: Completion) {
        match completion.qp_number() == self.near.number() {
            true => self.model.note_send(&completion),
            false => self.model.note_receive(&completion),
        }
        self.supplies.take_back(completion.into_buffer());
    }

    /// Takes up to `most` completions from each CQ, and fills the receive queue.
    fn poll(&mut self, most: usize) {
        for _ in 0..most {
            let polled = [&mut self.supplies.send_cq, &mut self.supplies.recv_cq]
                .map(|cq| cq.poll().unwrap());
            if polled.iter().all(Option::is_none) {
                break;
            }
            polled.into_iter().flatten().for_each(|it| self.note(it));
        }
        for _ in 0..self.srq.as_ref().map_or(self.far.recv.room(), SharedRecvQueue::room) {
            let (id, buffer) = (self.supplies.receives, self.supplies.buffers.pop().unwrap());
            match &self.srq {
                Some(srq) => srq.post(id, buffer).unwrap(),
                None => self.far.recv.post(id, buffer).unwrap(),
            }
            self.model.receives.push_back(id);
            self.supplies.receives += 1;
        }
    }

    fn wait_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        self.resume();
        while !is_over(self) {
            assert!(started.elapsed() < PATIENCE, "{} sends are stuck", self.model.sends.len());
            self.poll(CQ_DEPTH as usize);
        }
    }

    fn make_room(&mut self) {
        if self.near.send.room() == 0 {
            self.wait_until(|it| it.near.send.room() > 0);
        }
    }

    fn abort_a_batch(&mut self) {
        let (count, place) =
            (self.supplies.random.u32(..=self.near.send.room()), self.supplies.window.remote());
        let mut batch = self.near.send.batch();
        (0..count)
            .for_each(|_| batch.add(Request::write(self.supplies.lend(b"never"), place)).unwrap());
        batch.abort().into_iter().for_each(|chain| self.supplies.take_back(Some(chain)));
    }

    fn post_anything(&mut self) {
        self.make_room();
        let random = &mut self.supplies.random;
        let length = random.usize(..=LONGEST) >> random.u8(..6);
        let (bytes, choice) = (pattern(random.u64(..), length), random.u8(..8));
        let offset = random.usize(..=WINDOW - length);
        let place = self.supplies.window.remote().offset(offset as u64);
        match choice {
            0 if self.rig.context.limits().atomics => {
                let mut old = self.supplies.buffers.pop().unwrap();
                old.set_len(size_of::<u64>()).unwrap();
                let request =
                    Request::fetch_add(old, self.supplies.counter.remote(), length as u64);
                self.submit(
                    request,
                    Opcode::FetchAdd,
                    true,
                    Some(self.model.counter.to_ne_bytes().into()),
                );
                self.model.counter += length as u64;
            }
            0..2 => {
                let request = Request::read(self.supplies.lend(&bytes), place);
                self.submit(
                    request,
                    Opcode::Read,
                    true,
                    Some(self.model.window[offset..][..length].into()),
                );
            }
            _ if length <= self.near.capacity().inline_bytes as usize => {
                self.send_or_write(&bytes[..], false, bytes.clone(), offset);
            }
            _ => {
                let buffer = self.supplies.lend(&bytes);
                self.send_or_write(buffer, true, bytes, offset);
            }
        }
    }

    fn send_or_write(&mut self, data: impl Data, has_buffer: bool, bytes: Vec<u8>, offset: usize) {
        let immediate = self.supplies.one_in(3).then(|| self.supplies.random.u32(..));
        if self.supplies.one_in(2) {
            self.model.messages.push_back(Message { bytes: bytes.clone(), immediate });
            let request = match immediate {
                Some(number) => Request::send_with_immediate(data, number),
                None => Request::send(data),
            };
            return self.submit(request, Opcode::Send, has_buffer, Some(bytes));
        }
        let place = self.supplies.window.remote().offset(offset as u64);
        self.model.window[offset..][..bytes.len()].copy_from_slice(&bytes);
        self.model.messages.extend(immediate.map(|_| Message { bytes: vec![], immediate }));
        let request = match immediate {
            Some(number) => Request::write_with_immediate(data, place, number),
            None => Request::write(data, place),
        };
        // Without the fence, an earlier read that is sent again could see this write.
        self.submit(request.fenced(), Opcode::Write, has_buffer, Some(bytes));
    }

    fn submit(
        &mut self,
        request: Request<Rc, impl Data>,
        opcode: Opcode,
        has_buffer: bool,
        bytes: Option<Vec<u8>>,
    ) {
        let (id, signaled) = (self.supplies.requests, self.supplies.one_in(self.signal_odds));
        let request = if signaled { request } else { request.unsignaled() };
        post(&mut self.near.send, request.id(id), self.supplies.one_in(4));
        self.model.sends.push_back(Sent { id, opcode, signaled, has_buffer, bytes });
        self.supplies.requests += 1;
    }
}

fn post(queue: &mut SendQueue<Rc>, request: Request<Rc, impl Data>, as_batch: bool) {
    if as_batch {
        let mut batch = queue.batch();
        batch.add(request).unwrap();
        batch.commit();
    } else {
        queue.post(request).unwrap();
    }
}
