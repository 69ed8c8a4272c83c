//! A requester and a responder, joined by a wire that loses what a test says, on virtual time.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use crate::transport::*;
use crate::wire::{Atomic, Body, Headers, Nak, Packet, Route, Sge};

pub const MTU: u32 = 256;
pub const KEY: u32 = 0x1234;
pub const MEMORY_BYTES: usize = 1 << 16;
pub const TIMEOUT: Duration = Duration::from_millis(10);
/// Two before the PSNs wrap.
pub const FIRST_PSN: u32 = 0xff_fffe;
const MAX_STEPS: usize = 1_000_000;

const PATH: Path =
    Path { route: Route::between(Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST), dest_qp: 2, mtu: MTU };

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<(Result<Request, SendError>, Vec<u8>)>,
    fetched: VecDeque<(Vec<u8>, Option<PsnRange>)>,
    /// The buffers of the requests that have succeeded.
    pub done: Vec<Vec<u8>>,
    /// Added to each first PSN that is written down.
    pub recording_error: u32,
}

impl Requests for Queue {
    fn fetch(&mut self) -> Option<Result<Request, SendError>> {
        let (request, buffer) = self.waiting.pop_front()?;
        self.fetched.push_back((buffer, None));
        Some(request)
    }

    fn assign(&mut self, psns: PsnRange) {
        let first = psn_add(psns.first, self.recording_error);
        self.fetched.back_mut().unwrap().1 = Some(PsnRange { first, ..psns });
    }

    fn recorded_psns(&mut self) -> Option<PsnRange> {
        self.fetched[0].1
    }

    fn check(&mut self, _: usize) -> Result<(), SendError> {
        Ok(())
    }

    fn gather(&mut self, nth: usize, offset: u32, out: &mut [u8]) {
        out.copy_from_slice(&self.fetched[nth].0[offset as usize..][..out.len()]);
    }

    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), SendError> {
        self.fetched[0].0[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn complete(&mut self) {
        self.done.push(self.fetched.pop_front().unwrap().0);
    }
}

pub struct Peer {
    pub memory: Vec<u8>,
    pub receives: usize,
    pub arrived: Vec<(Message, Vec<u8>)>,
    filling: Vec<u8>,
}

impl Peer {
    fn bytes(&mut self, remote: Sge) -> Result<&mut [u8], Refusal> {
        let start = remote.address as usize;
        let bytes = self.memory.get_mut(start..start + remote.length as usize);
        bytes.filter(|_| remote.key == KEY).ok_or(Refusal::Fatal(Nak::RemoteAccess))
    }
}

impl Target for Peer {
    fn begin_receive(&mut self) -> Result<(), Refusal> {
        self.receives = self.receives.checked_sub(1).ok_or(Refusal::Rnr)?;
        Ok(())
    }

    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), Refusal> {
        assert_eq!(offset as usize, self.filling.len());
        self.filling.extend(data);
        Ok(())
    }

    fn finish_receive(&mut self, message: Message) -> Result<(), Refusal> {
        self.arrived.push((message, std::mem::take(&mut self.filling)));
        Ok(())
    }

    fn check_write(&mut self, target: Sge) -> Result<(), Refusal> {
        self.bytes(target).map(drop)
    }

    fn write(&mut self, target: Sge, data: &[u8]) -> Result<(), Refusal> {
        self.bytes(target).map(|bytes| bytes.copy_from_slice(data))
    }

    fn check_read(&mut self, source: Sge) -> Result<(), Refusal> {
        self.check_write(source)
    }

    fn recheck_read(&mut self, source: Sge) -> Result<(), Refusal> {
        self.check_write(source)
    }

    fn read(&mut self, source: Sge, out: &mut [u8]) {
        if !out.is_empty() {
            out.copy_from_slice(self.bytes(source).unwrap());
        }
    }

    fn atomic(&mut self, atomic: Atomic) -> Result<u64, Refusal> {
        let word: &mut [u8; 8] = self.bytes(atomic.target())?.try_into().unwrap();
        let original = u64::from_ne_bytes(*word);
        *word = atomic.apply(original).to_ne_bytes();
        Ok(original)
    }

    fn invalid_request(&mut self, _: &str) -> Refusal {
        Refusal::Fatal(Nak::InvalidRequest)
    }
}

pub struct Cable {
    /// Is asked about each packet, with its number from 0.
    pub loses: Box<dyn FnMut(usize) -> bool>,
    pub capacity: usize,
    /// Every packet that was sent.
    pub log: Vec<Headers>,
    frames: VecDeque<Vec<u8>>,
}

impl Wire for Cable {
    fn send(&mut self, headers: &Headers, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if self.frames.len() == self.capacity {
            return false;
        }
        let mut frame = vec![0; headers.frame_length(length)];
        fill(headers.emit(&mut frame, length));
        self.frames.extend((!(self.loses)(self.log.len())).then_some(frame));
        self.log.push(*headers);
        true
    }
}

pub struct Rig {
    pub requester: Requester,
    pub responder: Responder,
    pub responder_mtu: u32,
    pub queue: Queue,
    pub peer: Peer,
    pub cable: Cable,
    pub elapsed: Duration,
    start: Instant,
}

impl Rig {
    pub fn new() -> Self {
        let mut rig = Self {
            requester: Requester::default(),
            responder: Responder::default(),
            responder_mtu: MTU,
            queue: Queue::default(),
            peer: Peer {
                memory: vec![0; MEMORY_BYTES],
                receives: usize::MAX,
                arrived: Vec::new(),
                filling: Vec::new(),
            },
            cable: Cable {
                loses: Box::new(|_| false),
                capacity: usize::MAX,
                log: Vec::new(),
                frames: VecDeque::new(),
            },
            elapsed: Duration::ZERO,
            start: Instant::now(),
        };
        rig.requester.limits =
            Limits { timeout: Some(TIMEOUT), retry_cnt: 7, rnr_retry: 7, max_rd_atomic: 4 };
        rig.requester.start_at(FIRST_PSN);
        rig.responder.start_at(FIRST_PSN);
        rig
    }

    pub fn post(&mut self, operation: Operation, buffer: Vec<u8>, fenced: bool) {
        let request = Request { operation, length: buffer.len() as u32, solicited: false, fenced };
        self.queue.waiting.push_back((Ok(request), buffer));
    }

    pub fn post_faulty(&mut self, error: SendError) {
        self.queue.waiting.push_back((Err(error), Vec::new()));
    }

    /// Carries packets until none is left, while time stands still.
    pub fn settle(&mut self) -> Result<(), SendError> {
        let (now, theirs) = (self.start + self.elapsed, Path { mtu: self.responder_mtu, ..PATH });
        for _ in 0..MAX_STEPS {
            _ = self.responder.transmit(&theirs, &mut self.peer, &mut self.cable);
            self.requester.transmit(&PATH, &mut self.queue, &mut self.cable, now)?;
            let Some(frame) = self.cable.frames.pop_front() else {
                return Ok(());
            };
            let packet = Packet::parse(&frame).unwrap();
            if packet.headers.body.is_response() {
                self.requester.receive(&PATH, &packet, &mut self.queue, now)?;
            } else {
                self.responder.receive(&theirs, &packet, &mut self.peer);
            }
        }
        panic!("the packets never end");
    }

    /// Jumps to the next deadline. False if there is none.
    pub fn wait(&mut self) -> Result<bool, SendError> {
        let Some(deadline) = self.requester.deadline() else {
            return Ok(false);
        };
        self.elapsed = deadline - self.start;
        self.requester.expire(&mut self.queue, None, Duration::ZERO, deadline).map(|_| true)
    }

    /// Goes on until all is done or a request fails.
    pub fn finish(&mut self) -> Result<(), SendError> {
        for _ in 0..MAX_STEPS {
            self.settle()?;
            if !self.wait()? {
                return Ok(());
            }
        }
        panic!("the timers never end");
    }

    /// What the requester has sent.
    pub fn requests(&self) -> Vec<(u32, Body)> {
        let requests = self.cable.log.iter().filter(|headers| !headers.body.is_response());
        requests.map(|headers| (headers.psn, headers.body)).collect()
    }
}
