//! The responder: carries out requests once and in order, and answers them.

use std::collections::VecDeque;

use super::path::{Path, Wire, psn_add, psn_distance};
use crate::wire::{Ack, Atomic, Body, ImmOrInv, MASK_24, Nak, Packet, Segment, Sge, Syndrome};

/// More reads and atomics than any requester may have under way.
const MAX_RD_ATOMIC: usize = 128;
/// PSNs further ahead than this lie behind.
const HALF_PSN_SPACE: u32 = MASK_24 / 2;

/// Why a request cannot be carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No receive is posted, so the requester may try later.
    Rnr,
    /// The connection is over.
    Fatal(Nak),
}

/// A message that has used up a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub length: u32,
    pub imm_or_inv: ImmOrInv,
    pub solicited: bool,
    /// It was a write with an immediate, and left the receive's buffers alone.
    pub is_write: bool,
}

/// A receive queue, and the memory that a peer may reach.
pub trait Target {
    /// Takes the next receive.
    fn begin_receive(&mut self) -> Result<(), Refusal>;

    /// Writes to the buffers of that receive.
    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), Refusal>;

    /// Completes that receive, after invalidating the key that the message may name.
    fn finish_receive(&mut self, message: Message) -> Result<(), Refusal>;

    /// Whether the peer may write all of `target`.
    fn check_write(&mut self, target: Sge) -> Result<(), Refusal>;

    fn write(&mut self, target: Sge, data: &[u8]) -> Result<(), Refusal>;

    /// Whether the peer may read all of `source`.
    fn check_read(&mut self, source: Sge) -> Result<(), Refusal>;

    /// Whether the peer may still read the next part of a read, as the key may have gone.
    fn recheck_read(&mut self, source: Sge) -> Result<(), Refusal>;

    /// Reads what has just passed its check.
    fn read(&mut self, source: Sge, out: &mut [u8]);

    /// Carries out an atomic, and returns the original value.
    fn atomic(&mut self, atomic: Atomic) -> Result<u64, Refusal>;

    /// The peer broke `rule` of the protocol.
    fn invalid_request(&mut self, rule: &str) -> Refusal;
}

/// A message of which more packets are to come.
#[derive(Clone, Copy)]
enum Partial {
    Send { received: u32 },
    Write { rest: Sge, length: u32 },
}

#[derive(Clone, Copy)]
enum Response {
    Read { rest: Sge, begun: bool },
    Atomic { original: u64 },
}

/// The receiving side of an RC connection.
#[derive(Default)]
pub struct Responder {
    /// The code of the time that a requester is told to wait for a receive.
    pub min_rnr_timer: u8,
    expected_psn: u32,
    msn: u32,
    partial: Option<Partial>,
    /// Data to send back, by PSN. It goes before the ACK.
    responses: VecDeque<(u32, Response)>,
    /// One acknowledgement answers all that came since the last.
    ack_due: Option<(u32, Syndrome)>,
    /// The expected PSN has been asked for, so later ones are dropped in silence.
    nak_sent: bool,
    /// An atomic that comes again gets its first result.
    atomic_results: VecDeque<(u32, u64)>,
    failure: Option<Nak>,
    /// Packets that came again since this was last cleared.
    pub duplicates: u64,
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
            0 if self.responses.len() >= MAX_RD_ATOMIC => {}
            0 => match self.execute(path, packet, target) {
                Ok(psns) => self.accept(packet, psns),
                Err(refusal) => self.refuse(psn, refusal),
            },
            1..=HALF_PSN_SPACE if self.nak_sent => {}
            1..=HALF_PSN_SPACE => self.nak_expected(Syndrome::Nak(Nak::Sequence)),
            _ => self.repeat(packet),
        }
    }

    fn accept(&mut self, packet: &Packet, psns: u32) {
        self.expected_psn = psn_add(self.expected_psn, psns);
        if self.partial.is_none() {
            self.msn = psn_add(self.msn, 1);
        }
        let rd_atomic = matches!(packet.headers.body, Body::Read(_) | Body::Atomic(_));
        if std::mem::take(&mut self.nak_sent) || rd_atomic {
            self.ack_due = None;
        }
        if packet.headers.ack_request && !rd_atomic {
            self.ack_due = Some((packet.headers.psn, Syndrome::Ack));
        }
    }

    fn refuse(&mut self, psn: u32, refusal: Refusal) {
        match refusal {
            Refusal::Rnr => self.nak_expected(Syndrome::Rnr(self.min_rnr_timer)),
            Refusal::Fatal(nak) => {
                self.ack_due = Some((psn, Syndrome::Nak(nak)));
                self.failure = Some(nak);
            }
        }
    }

    fn nak_expected(&mut self, syndrome: Syndrome) {
        self.ack_due = Some((self.expected_psn, syndrome));
        self.nak_sent = true;
    }

    /// Answers a packet that has been carried out before.
    fn repeat(&mut self, packet: &Packet) {
        self.duplicates += 1;
        let psn = packet.headers.psn;
        let response = match packet.headers.body {
            Body::Read(rest) => Response::Read { rest, begun: false },
            Body::Atomic(_) => match self.atomic_results.iter().rfind(|result| result.0 == psn) {
                Some(&(_, original)) => Response::Atomic { original },
                None => return,
            },
            _ => {
                let latest = psn_add(self.expected_psn, MASK_24);
                self.ack_due.get_or_insert((latest, Syndrome::Ack));
                return;
            }
        };
        // The requester has gone back, and will ask again for all that follows.
        self.responses.retain(|&(queued, _)| psn_distance(psn, queued) > HALF_PSN_SPACE);
        if self.responses.len() < MAX_RD_ATOMIC {
            self.responses.push_back((psn, response));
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
        if let Body::Send(segment, _) | Body::Write(segment, ..) = packet.headers.body {
            let (length, mtu) = (packet.payload.len(), path.mtu as usize);
            if length > mtu || length < mtu && !segment.is_last() {
                return Err(target.invalid_request("the two ends have different path MTUs"));
            }
        }
        self.partial = match (packet.headers.body, self.partial) {
            (Body::Send(segment, imm_or_inv), None) if segment.is_first() => {
                target.begin_receive()?;
                take_send(packet, segment, imm_or_inv, 0, target)?
            }
            (Body::Send(segment, imm_or_inv), Some(Partial::Send { received }))
                if !segment.is_first() =>
            {
                take_send(packet, segment, imm_or_inv, received, target)?
            }
            (Body::Write(segment, whole, imm_or_inv), None) if segment.is_first() => {
                take_write(packet, segment, imm_or_inv, (whole, whole.length), target)?
            }
            (Body::Write(segment, _, imm_or_inv), Some(Partial::Write { rest, length }))
                if !segment.is_first() =>
            {
                take_write(packet, segment, imm_or_inv, (rest, length), target)?
            }
            (Body::Read(rest), None) => {
                target.check_read(rest)?;
                self.responses.push_back((psn, Response::Read { rest, begun: false }));
                return Ok(path.packets(rest.length));
            }
            (Body::Atomic(atomic), None) => {
                self.remember_atomic(psn, target.atomic(atomic)?);
                None
            }
            _ => return Err(target.invalid_request("a packet is out of order in its message")),
        };
        Ok(1)
    }

    fn remember_atomic(&mut self, psn: u32, original: u64) {
        if self.atomic_results.len() == MAX_RD_ATOMIC {
            self.atomic_results.pop_front();
        }
        self.atomic_results.push_back((psn, original));
        self.responses.push_back((psn, Response::Atomic { original }));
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
        if let Some((psn, syndrome)) = self.ack_due {
            let body = Body::Acknowledge(Ack { syndrome, msn: self.msn });
            if !wire.send(&path.headers(psn, body), 0, |_| {}) {
                return Ok(());
            }
            self.ack_due = None;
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
        let (psn, response) = self.responses[0];
        let ack = Ack::positive(self.msn);
        let (body, share, rest) = match response {
            Response::Atomic { original } => {
                (Body::AtomicAcknowledge(ack, original), Sge::default(), None)
            }
            Response::Read { rest, begun } => {
                let share = rest.limit(path.mtu);
                if let Err(refusal) = target.recheck_read(share) {
                    self.responses.clear();
                    self.refuse(psn, refusal);
                    return true;
                }
                let rest = Some(rest.skip(path.mtu)).filter(|rest| rest.length > 0);
                (Body::ReadResponse(Segment::new(!begun, rest.is_none()), ack), share, rest)
            }
        };
        if !wire
            .send(&path.headers(psn, body), share.length as usize, |out| target.read(share, out))
        {
            return false;
        }
        match rest {
            Some(rest) => {
                self.responses[0] = (psn_add(psn, 1), Response::Read { rest, begun: true })
            }
            None => _ = self.responses.pop_front(),
        }
        true
    }
}

fn take_send(
    packet: &Packet,
    segment: Segment,
    imm_or_inv: ImmOrInv,
    offset: u32,
    target: &mut impl Target,
) -> Result<Option<Partial>, Refusal> {
    target.scatter(offset, packet.payload)?;
    let length = offset.saturating_add(packet.payload.len() as u32);
    if !segment.is_last() {
        return Ok(Some(Partial::Send { received: length }));
    }
    let solicited = packet.headers.solicited;
    target.finish_receive(Message { length, imm_or_inv, solicited, is_write: false })?;
    Ok(None)
}

fn take_write(
    packet: &Packet,
    segment: Segment,
    imm_or_inv: ImmOrInv,
    (rest, length): (Sge, u32),
    target: &mut impl Target,
) -> Result<Option<Partial>, Refusal> {
    let share = packet.payload.len() as u32;
    if share > rest.length || segment.is_last() != (share == rest.length) {
        return Err(target.invalid_request("a write's packets do not add up to its length"));
    }
    if imm_or_inv != ImmOrInv::None {
        target.begin_receive()?;
    }
    // After the receive is taken, so that a denial ends it with a local access error.
    if segment.is_first() {
        target.check_write(rest)?;
    }
    target.write(rest.limit(share), packet.payload)?;
    if imm_or_inv != ImmOrInv::None {
        let solicited = packet.headers.solicited;
        target.finish_receive(Message { length, imm_or_inv, solicited, is_write: true })?;
    }
    Ok((!segment.is_last()).then(|| Partial::Write { rest: rest.skip(share), length }))
}
