//! Messages and datagrams into one SRQ, from an arena's buffers in every form, with a ledger that
//! each buffer must leave exactly once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Instant;

use bnxt_re::{
    Access, AddressHandle, Arena, Buffer, Completion, CompletionQueue, Data, FrozenBuffer,
    LentBuffer, Opcode, QueuePair, Rc, Request, SharedRecvQueue, Ud,
};
use fastrand::Rng;

use crate::support::*;

const LONGEST: usize = 1024;
const ARENA: usize = 8 << 20;

/// What a queue has been given.
struct Entry {
    address: usize,
    /// For a read: what it reads, which stays frozen until then.
    source: Option<FrozenBuffer>,
}

/// What the RC peer gets next. Its immediate is the seed of its bytes.
struct Due {
    seed: u32,
    length: usize,
    /// Where a write puts them.
    lent: Option<LentBuffer>,
}

pub struct Ledger<'a> {
    rig: &'a Rig,
    random: Rng,
    arena: Arena<Vec<u8>>,
    cq: CompletionQueue,
    srq: SharedRecvQueue,
    rc: [QueuePair<Rc>; 2],
    ud: [QueuePair<Ud>; 2],
    handle: AddressHandle,
    /// A value that many requests send at once, and its seed.
    common: (FrozenBuffer, u32),
    entries: HashMap<u64, Entry>,
    sends: HashSet<u64>,
    due: VecDeque<Due>,
    /// Requests may fail.
    doomed: bool,
    next_id: u64,
    pub requests: u64,
    pub datagrams: u64,
}

fn bytes_of(seed: u32, length: usize) -> Vec<u8> {
    let mut bytes = pattern(seed.into(), LONGEST);
    bytes.truncate(length);
    bytes
}

impl<'a> Ledger<'a> {
    pub fn new(rig: &'a Rig, seed: u64) -> Self {
        let (cq, srq) = (rig.context.create_cq(4096).unwrap(), rig.pd.create_srq(16, 1).unwrap());
        Self {
            rig,
            random: Rng::with_seed(seed),
            arena: rig.pd.create_arena(vec![0; ARENA], Access::LOCAL_WRITE).unwrap(),
            rc: [rig.qp(&cq, |it| it), rig.qp(&cq, |it| it.srq(&srq))],
            ud: [rig.qp(&cq, |it| it), rig.qp(&cq, |it| it.srq(&srq))],
            handle: rig.address_handle(),
            common: (rig.buffer(&bytes_of(0, LONGEST)).freeze(), 0),
            entries: HashMap::new(),
            sends: HashSet::new(),
            due: VecDeque::new(),
            doomed: false,
            next_id: 0,
            requests: 0,
            datagrams: 0,
            cq,
            srq,
        }
    }

    /// Brings the QPs up, sends on them, ends in one of three ways, and resets them.
    pub fn round(&mut self) {
        connect_impatiently(&self.rc[0], &self.rc[1], self.random.u32(..1 << 24), 7);
        self.ud.iter().for_each(|qp| qp.activate(QKEY).unwrap());
        self.doomed = false;
        for _ in 0..self.random.u32(..1000) {
            match self.random.u8(..100) {
                0 => self.rig.controls().pause(),
                1..6 => self.rig.controls().resume(),
                6..30 => self.poll(),
                _ => self.post(),
            }
        }
        match self.random.u8(..3) {
            0 => self.wait_until(|it| it.sends.is_empty() && it.due.is_empty()),
            1 => {
                self.doomed = true;
                self.rc[0].send.abort().and(self.ud[0].send.abort()).unwrap();
                self.wait_until(|it| it.sends.is_empty());
            }
            _ => self.doomed = true,
        }
        self.reset();
    }

    fn reset(&mut self) {
        let mut left = Vec::new();
        self.doomed = true;
        for (rc, ud) in self.rc.iter_mut().zip(&mut self.ud) {
            left.extend(rc.reset([&mut self.cq]).unwrap());
            left.extend(ud.reset([&mut self.cq]).unwrap());
            rc.init().and(ud.init()).unwrap();
        }
        left.into_iter().for_each(|completion| self.note(completion));
        assert!(self.sends.is_empty(), "a reset returns every send");
        self.due.clear();
        self.rig.controls().resume();
        self.rig.events();
    }

    /// Every buffer must be back, and the arena whole.
    pub fn close(mut self) {
        drop((self.rc, self.ud));
        for left in self.srq.close().unwrap() {
            assert!(self.entries.remove(&left.id()).is_some(), "{left:?} came back twice");
        }
        assert!(self.entries.is_empty(), "{} buffers never came back", self.entries.len());
        drop(self.common.0.thaw().unwrap());
        assert_eq!(self.arena.buffer(ARENA).unwrap().len(), ARENA);
        self.arena.close().unwrap();
    }

    fn wait_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !is_over(self) {
            assert!(started.elapsed() < PATIENCE, "{} sends are stuck", self.sends.len());
            self.rig.controls().resume();
            self.poll();
        }
    }

    fn enter(&mut self, bytes: &[u8], source: Option<FrozenBuffer>) -> u64 {
        self.next_id += 1;
        self.entries.insert(self.next_id, Entry { address: bytes.as_ptr().addr(), source });
        self.next_id
    }

    fn poll(&mut self) {
        while let Some(completion) = self.cq.poll().unwrap() {
            self.note(completion);
        }
        for _ in 0..self.srq.room() {
            let buffer = self.arena.buffer(GRH + LONGEST).unwrap();
            let id = self.enter(&buffer, None);
            self.srq.post(id, buffer).unwrap();
        }
    }

    fn note(&mut self, completion: Completion) {
        let entry = self.entries.remove(&completion.id()).expect("it comes back only once");
        let is_send = self.sends.remove(&completion.id());
        if completion.check().is_err() {
            assert!(self.doomed, "{completion:?} has no cause");
        } else if let Some(source) = entry.source {
            assert!(data(&completion) == source[..], "{completion:?} has wrong data");
        } else if !is_send {
            self.check_message(&completion);
        }
        let address = match completion.buffer() {
            Some(buffer) => buffer.as_ptr().addr(),
            None => completion.into_frozen().expect("it has one or the other").as_ptr().addr(),
        };
        assert_eq!(address, entry.address);
    }

    fn check_message(&mut self, completion: &Completion) {
        let (seed, mut got) = (completion.immediate().unwrap(), data(completion));
        if completion.qp_number() == self.ud[1].number() {
            self.datagrams += 1;
            got.drain(..GRH);
        } else {
            let due = self.due.pop_front().expect("a message was sent");
            assert_eq!(completion.opcode() == Opcode::ReceiveWrite, due.lent.is_some());
            got = due.lent.map_or(got, |lent| lent.reclaim().unwrap().to_vec());
            assert_eq!((seed, got.len()), (due.seed, due.length));
        }
        assert!(got == bytes_of(seed, got.len()), "{completion:?} has wrong data");
    }

    /// A buffer that shows `bytes`: whole, or as a range of a larger one, or split and then joined
    /// or chained.
    fn holding(&mut self, bytes: &[u8]) -> Buffer {
        let margin = self.random.usize(..40) / 30 * 7;
        let mut buffer = self.arena.buffer(bytes.len() + 2 * margin).unwrap();
        buffer.set_range(margin..margin + bytes.len()).and(buffer.copy_from(bytes)).unwrap();
        match buffer.split_off(self.random.usize(..4 * bytes.len())) {
            Ok(tail) if self.random.bool() => return buffer.chain(tail),
            Ok(tail) => buffer.join(tail).unwrap(),
            Err(_) => {}
        }
        buffer
    }

    fn post(&mut self) {
        self.wait_until(|it| it.rc[0].send.room().min(it.ud[0].send.room()) > 0);
        let (seed, length) = (self.random.u32(..), self.random.usize(1..=LONGEST));
        let bytes = bytes_of(seed, length);
        match self.random.u8(..20) {
            0 => {
                let mut next = self.arena.buffer(LONGEST).unwrap();
                next.copy_from(&bytes_of(seed, LONGEST)).unwrap();
                self.common = (next.freeze(), seed);
            }
            1..3 => {
                let source = self.common.0.slice(LONGEST - length..).unwrap();
                let (into, from) = (self.holding(&bytes), source.remote().unwrap());
                let id = self.enter(&into, Some(source));
                self.submit(id, Request::read(into, from));
            }
            3..8 => {
                let part = self.common.0.slice(..length).unwrap();
                let id = self.enter(&part, None);
                self.send(id, part, self.common.1, length);
            }
            8..10 => {
                let frozen = self.holding(&bytes).freeze();
                let id = self.enter(&frozen, None);
                self.send(id, frozen, seed, length);
            }
            _ => {
                let buffer = self.holding(&bytes);
                let id = self.enter(&buffer, None);
                self.send(id, buffer, seed, length);
            }
        }
    }

    fn send(&mut self, id: u64, data: impl Data, seed: u32, length: usize) {
        match self.random.u8(..6) {
            0 => {
                let lent = self.arena.buffer(length).unwrap().lend().unwrap();
                self.submit(id, Request::write_with_immediate(data, lent.remote(), seed));
                self.due.push_back(Due { seed, length, lent: Some(lent) });
            }
            1..3 => {
                self.submit(id, Request::send_with_immediate(data, seed));
                self.due.push_back(Due { seed, length, lent: None });
            }
            _ => {
                let to = self.ud[1].number();
                let request = Request::datagram_with_immediate(data, &self.handle, to, QKEY, seed);
                self.ud[0].send.post(request.id(id)).unwrap();
                self.count(id);
            }
        }
    }

    fn submit(&mut self, id: u64, request: Request<Rc, impl Data>) {
        self.rc[0].send.post(request.id(id)).unwrap();
        self.count(id);
    }

    fn count(&mut self, id: u64) {
        self.sends.insert(id);
        self.requests += 1;
    }
}
