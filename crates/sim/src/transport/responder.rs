//! The responder: carries out requests once and in order, and answers them.

use std::collections::VecDeque;

use super::{Path, Wire, psn_add, psn_distance};
use crate::wire::{Ack, Atomic, Body, Extra, MASK_24, Nak, Packet, Place, Remote, Syndrome};

/// More reads and atomics than any requester may have under way.
const MAX_FETCHES: usize = 128;
/// PSNs further ahead than this lie behind.
const HALF_PSN_SPACE: u32 = MASK_24 / 2;

/// Why a request cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No receive is posted, so the requester may try later.
    NotReady,
    /// The connection is over.
    Fatal(Nak),
}

/// A message that has used up a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub length: u32,
    pub extra: Extra,
    pub solicited: bool,
    /// It was a write with an immediate, and left the receive's buffers alone.
    pub written: bool,
}

/// A receive queue, and the memory that a peer may reach.
pub trait Target {
    /// Takes the next receive.
    fn begin_receive(&mut self) -> Result<(), Refusal>;

    /// Writes to the buffers of that receive.
    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), Refusal>;

    /// Completes that receive, after invalidating the key that the message may name.
    fn finish_receive(&mut self, arrival: Arrival) -> Result<(), Refusal>;

    /// Whether the peer may write all of `target`.
    fn check_write(&mut self, target: Remote) -> Result<(), Refusal>;

    fn write(&mut self, target: Remote, data: &[u8]) -> Result<(), Refusal>;

    /// Whether the peer may read all of `source`.
    fn check_read(&mut self, source: Remote) -> Result<(), Refusal>;

    /// The same for a part of it that is about to be read, as the key may have gone since.
    fn recheck_read(&mut self, source: Remote) -> Result<(), Refusal>;

    /// Reads what has just passed its check.
    fn read(&mut self, source: Remote, out: &mut [u8]);

    /// Returns the original value.
    fn atomic(&mut self, atomic: Atomic) -> Result<u64, Refusal>;

    /// The peer broke `rule` of the protocol.
    fn invalid_request(&mut self, rule: &str) -> Refusal;
}

/// A message of which more packets are to come.
#[derive(Clone, Copy)]
enum Partial {
    Send { received: u32 },
    Write { rest: Remote, length: u32 },
}

#[derive(Clone, Copy)]
enum Fetched {
    Read { rest: Remote, begun: bool },
    Atomic { original: u64 },
}

/// The receiving side of an RC connection.
#[derive(Default)]
pub struct Responder {
    /// The code of the time that a requester is told to wait for a receive.
    pub rnr_timer: u8,
    expected_psn: u32,
    msn: u32,
    partial: Option<Partial>,
    /// Data to send back, by PSN. It goes before the verdict.
    responses: VecDeque<(u32, Fetched)>,
    /// One acknowledgement answers all that came since the last.
    verdict: Option<(u32, Syndrome)>,
    /// The expected PSN has been asked for, so later ones are dropped in silence.
    asked_again: bool,
    /// An atomic that comes again gets its first result.
    atomic_results: VecDeque<(u32, u64)>,
    failure: Option<Nak>,
}

impl Responder {
    pub fn start_at(&mut self, psn: u32) {
        self.expected_psn = psn;
    }

    pub fn expected_psn(&self) -> u32 {
        self.expected_psn
    }

    /// Takes a request packet. Call [`transmit`](Self::transmit) afterwards.
    pub fn receive(&mut self, path: &Path, packet: &Packet, target: &mut impl Target) {
        if self.failure.is_some() {
            return;
        }
        let psn = packet.headers.psn;
        match psn_distance(self.expected_psn, psn) {
            0 if self.responses.len() >= MAX_FETCHES => {}
            0 => match self.execute(path, packet, target) {
                Ok(psns) => self.accept(packet, psns),
                Err(refusal) => self.refuse(psn, refusal),
            },
            1..=HALF_PSN_SPACE if self.asked_again => {}
            1..=HALF_PSN_SPACE => self.ask_again(Syndrome::Nak(Nak::Sequence)),
            _ => self.repeat(packet),
        }
    }

    fn accept(&mut self, packet: &Packet, psns: u32) {
        self.expected_psn = psn_add(self.expected_psn, psns);
        if self.partial.is_none() {
            self.msn = psn_add(self.msn, 1);
        }
        let fetch = matches!(packet.headers.body, Body::Read(_) | Body::Atomic(_));
        if std::mem::take(&mut self.asked_again) || fetch {
            self.verdict = None;
        }
        if packet.headers.ack_request && !fetch {
            self.verdict = Some((packet.headers.psn, Syndrome::Ack));
        }
    }

    fn refuse(&mut self, psn: u32, refusal: Refusal) {
        match refusal {
            Refusal::NotReady => self.ask_again(Syndrome::NotReady(self.rnr_timer)),
            Refusal::Fatal(nak) => {
                self.verdict = Some((psn, Syndrome::Nak(nak)));
                self.failure = Some(nak);
            }
        }
    }

    fn ask_again(&mut self, syndrome: Syndrome) {
        self.verdict = Some((self.expected_psn, syndrome));
        self.asked_again = true;
    }

    /// Answers a packet that has been carried out before.
    fn repeat(&mut self, packet: &Packet) {
        let psn = packet.headers.psn;
        let fetched = match packet.headers.body {
            Body::Read(rest) => Fetched::Read { rest, begun: false },
            Body::Atomic(_) => match self.atomic_results.iter().rfind(|result| result.0 == psn) {
                Some(&(_, original)) => Fetched::Atomic { original },
                None => return,
            },
            _ => {
                let latest = psn_add(self.expected_psn, MASK_24);
                self.verdict.get_or_insert((latest, Syndrome::Ack));
                return;
            }
        };
        // The requester has gone back, and will ask again for all that follows.
        self.responses.retain(|&(queued, _)| psn_distance(psn, queued) > HALF_PSN_SPACE);
        if self.responses.len() < MAX_FETCHES {
            self.responses.push_back((psn, fetched));
        }
    }

    /// Carries out the expected packet, and returns how many PSNs it stands for.
    fn execute(
        &mut self,
        path: &Path,
        packet: &Packet,
        target: &mut impl Target,
    ) -> Result<u32, Refusal> {
        let psn = packet.headers.psn;
        if let Body::Send(place, _) | Body::Write(place, ..) = packet.headers.body {
            let (length, mtu) = (packet.payload.len(), path.mtu as usize);
            if length > mtu || length < mtu && !place.is_last() {
                return Err(target.invalid_request("the two ends have different path MTUs"));
            }
        }
        self.partial = match (packet.headers.body, self.partial) {
            (Body::Send(place, extra), None) if place.is_first() => {
                target.begin_receive()?;
                take_send(packet, place, extra, 0, target)?
            }
            (Body::Send(place, extra), Some(Partial::Send { received })) if !place.is_first() => {
                take_send(packet, place, extra, received, target)?
            }
            (Body::Write(place, whole, extra), None) if place.is_first() => {
                target.check_write(whole)?;
                take_write(packet, place, extra, (whole, whole.length), target)?
            }
            (Body::Write(place, _, extra), Some(Partial::Write { rest, length }))
                if !place.is_first() =>
            {
                take_write(packet, place, extra, (rest, length), target)?
            }
            (Body::Read(rest), None) => {
                target.check_read(rest)?;
                self.responses.push_back((psn, Fetched::Read { rest, begun: false }));
                return Ok(path.packets(rest.length));
            }
            (Body::Atomic(atomic), None) => {
                self.remember_atomic(psn, target.atomic(atomic)?);
                None
            }
            _ => return Err(target.invalid_request("a packet is out of place in its message")),
        };
        Ok(1)
    }

    fn remember_atomic(&mut self, psn: u32, original: u64) {
        if self.atomic_results.len() == MAX_FETCHES {
            self.atomic_results.pop_front();
        }
        self.atomic_results.push_back((psn, original));
        self.responses.push_back((psn, Fetched::Atomic { original }));
    }

    /// Sends the answers that are due. It fails once a fatal refusal has gone out.
    pub fn transmit(
        &mut self,
        path: &Path,
        target: &mut impl Target,
        wire: &mut impl Wire,
    ) -> Result<(), Nak> {
        while !self.responses.is_empty() {
            if !self.send_response(path, target, wire) {
                return Ok(());
            }
        }
        if let Some((psn, syndrome)) = self.verdict {
            let body = Body::Acknowledge(Ack { syndrome, msn: self.msn });
            if !wire.send(&path.headers(psn, body), 0, |_| {}) {
                return Ok(());
            }
            self.verdict = None;
        }
        self.failure.map_or(Ok(()), Err)
    }

    /// Sends one packet of the oldest response, unless the wire is full.
    fn send_response(
        &mut self,
        path: &Path,
        target: &mut impl Target,
        wire: &mut impl Wire,
    ) -> bool {
        let (psn, fetched) = self.responses[0];
        let ack = Ack::positive(self.msn);
        let (body, share, rest) = match fetched {
            Fetched::Atomic { original } => {
                (Body::AtomicAcknowledge(ack, original), Remote::default(), None)
            }
            Fetched::Read { rest, begun } => {
                let share = rest.limit(path.mtu);
                if let Err(refusal) = target.recheck_read(share) {
                    self.responses.clear();
                    self.refuse(psn, refusal);
                    return true;
                }
                let rest = Some(rest.skip(path.mtu)).filter(|rest| rest.length > 0);
                (Body::ReadResponse(Place::new(!begun, rest.is_none()), ack), share, rest)
            }
        };
        if !wire
            .send(&path.headers(psn, body), share.length as usize, |out| target.read(share, out))
        {
            return false;
        }
        match rest {
            Some(rest) => {
                self.responses[0] = (psn_add(psn, 1), Fetched::Read { rest, begun: true })
            }
            None => _ = self.responses.pop_front(),
        }
        true
    }
}

fn take_send(
    packet: &Packet,
    place: Place,
    extra: Extra,
    offset: u32,
    target: &mut impl Target,
) -> Result<Option<Partial>, Refusal> {
    target.scatter(offset, packet.payload)?;
    let length = offset.saturating_add(packet.payload.len() as u32);
    if !place.is_last() {
        return Ok(Some(Partial::Send { received: length }));
    }
    let solicited = packet.headers.solicited;
    target.finish_receive(Arrival { length, extra, solicited, written: false })?;
    Ok(None)
}

fn take_write(
    packet: &Packet,
    place: Place,
    extra: Extra,
    (rest, length): (Remote, u32),
    target: &mut impl Target,
) -> Result<Option<Partial>, Refusal> {
    let share = packet.payload.len() as u32;
    if share > rest.length || place.is_last() != (share == rest.length) {
        return Err(target.invalid_request("a write's packets do not add up to its length"));
    }
    if extra != Extra::None {
        target.begin_receive()?;
    }
    target.write(rest.limit(share), packet.payload)?;
    if extra != Extra::None {
        let solicited = packet.headers.solicited;
        target.finish_receive(Arrival { length, extra, solicited, written: true })?;
    }
    Ok((!place.is_last()).then(|| Partial::Write { rest: rest.skip(share), length }))
}
