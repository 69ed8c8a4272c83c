//! The requester: cuts requests into packets, matches answers, and goes back after a loss.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::path::{Path, Wire, psn_add, psn_distance};
use super::timing::rnr_delay;
use crate::wire::{Atomic, Body, ImmOrInv, Nak, Packet, Segment, Sge, Syndrome};

/// How many PSNs may wait for an answer. It bounds what one loss costs.
const WINDOW: u32 = 64;
/// A long message asks for an acknowledgement this often, to keep the window open.
const ACK_INTERVAL: u32 = WINDOW / 4;
const ENDLESS_RNR_RETRIES: u8 = 7;

/// Why the oldest request failed. The numbers are those of a send CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// A response did not fit its request.
    BadResponse = 1,
    /// The message is too long, or its buffer too short.
    LocalLength = 2,
    /// The WQE or its retransmit entry is wrong.
    LocalOperation = 3,
    /// An lkey does not allow the access.
    LocalProtection = 4,
    /// The peer found the request invalid.
    RemoteInvalidRequest = 6,
    /// The peer denied the access.
    RemoteAccess = 7,
    /// The peer failed to carry the request out.
    RemoteOperation = 8,
    /// The peer never had a receive posted.
    RnrRetriesExceeded = 9,
    /// The peer never answered.
    RetriesExceeded = 10,
}

/// What a request does at the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(ImmOrInv),
    Write(Sge, ImmOrInv),
    Read(Sge),
    Atomic(Atomic),
}

impl Operation {
    /// Whether it is a read or an atomic, which no mere acknowledgement can finish.
    pub fn is_rd_atomic(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(_))
    }
}

/// A work request, less its local buffers.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub operation: Operation,
    pub length: u32,
    pub solicited: bool,
    /// It starts only when earlier reads and atomics have finished.
    pub fenced: bool,
}

/// The PSNs from `first` up to, but without, `next`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PsnRange {
    pub first: u32,
    pub next: u32,
}

impl PsnRange {
    fn len(self) -> u32 {
        psn_distance(self.first, self.next)
    }

    fn position(self, psn: u32) -> Option<u32> {
        Some(psn_distance(self.first, psn)).filter(|&position| position < self.len())
    }
}

/// A send queue. Requests that are fetched and not yet complete are counted from the oldest.
pub trait Requests {
    /// Takes the next request, if there is one and it may start.
    fn fetch(&mut self) -> Option<Result<Request, SendError>>;

    /// The request just fetched has been given `psns`.
    fn assign(&mut self, psns: PsnRange);

    /// The PSNs that software wrote down for the oldest request, if its entry leads to it.
    fn recorded_psns(&mut self) -> Option<PsnRange>;

    /// Whether a request's buffers may still be used.
    fn check(&mut self, nth: usize) -> Result<(), SendError>;

    /// Reads from the buffers of a request that has just passed its check.
    fn gather(&mut self, nth: usize, offset: u32, out: &mut [u8]);

    /// Writes to the buffers of the oldest request.
    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), SendError>;

    /// The oldest request has succeeded.
    fn complete(&mut self);
}

/// The QP attributes that bound a requester's waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub timeout: Option<Duration>,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    /// Reads and atomics under way at once.
    pub max_rd_atomic: u8,
}

#[derive(Clone, Copy)]
struct Outstanding {
    request: Request,
    psns: PsnRange,
}

/// The next packet to send: which request, and which packet of it.
#[derive(Clone, Copy, Default)]
struct Cursor {
    nth: usize,
    packet: u32,
}

#[derive(Clone, Copy)]
enum Timer {
    Ack(Instant),
    /// The ACK timeout has passed, but the answer may be waiting for its turn at the responder.
    Turn(Instant),
    Rnr(Instant),
}

/// The sending side of an RC connection. After an error it must be given up.
#[derive(Default)]
pub struct Requester {
    pub limits: Limits,
    outstanding: VecDeque<Outstanding>,
    /// The request after the outstanding ones is faulty, and fails once it is the oldest.
    deferred_error: Option<SendError>,
    cursor: Cursor,
    next_psn: u32,
    unacked_psn: u32,
    /// How many PSNs from the oldest unanswered one have been on the wire.
    sent: u32,
    timer: Option<Timer>,
    retries: u8,
    rnr_retries: u8,
    /// We have gone back for the oldest PSN, so further signs of the same loss are no news.
    recovering: bool,
    /// The wire had no room for the next packet.
    held_back: bool,
    /// Packets sent again since this was last cleared.
    pub resent: u64,
}

impl Requester {
    /// Sets the PSN of the next request. None may be under way.
    pub fn start_at(&mut self, psn: u32) {
        (self.next_psn, self.unacked_psn) = (psn, psn);
    }

    pub fn next_psn(&self) -> u32 {
        self.next_psn
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timer.map(|(Timer::Ack(at) | Timer::Turn(at) | Timer::Rnr(at))| at)
    }

    /// Sends all that the window and the wire allow.
    pub fn transmit(
        &mut self,
        path: &Path,
        queue: &mut impl Requests,
        wire: &mut impl Wire,
        now: Instant,
    ) -> Result<(), SendError> {
        if matches!(self.timer, Some(Timer::Rnr(_))) {
            return Ok(());
        }
        let was_held_back = std::mem::take(&mut self.held_back);
        while (self.cursor.nth < self.outstanding.len() || self.fetch(path, queue))
            && self.may_send()
        {
            match queue.check(self.cursor.nth) {
                Err(error) if self.cursor.nth == 0 => return Err(error),
                Err(_) => break,
                Ok(()) => self.held_back = !self.send_packet(path, queue, wire),
            }
            if self.held_back {
                break;
            } else if was_held_back {
                // The wait for room was none of the responder's doing.
                self.timer = None;
            }
        }
        if self.timer.is_none() && (self.sent > 0 || self.held_back) {
            self.timer = self.limits.timeout.map(|timeout| Timer::Ack(now + timeout));
        }
        self.deferred_error.filter(|_| self.outstanding.is_empty()).map_or(Ok(()), Err)
    }

    fn fetch(&mut self, path: &Path, queue: &mut impl Requests) -> bool {
        if self.deferred_error.is_some() {
            return false;
        }
        match queue.fetch() {
            Some(Ok(request)) => {
                let first = self.next_psn;
                self.next_psn = psn_add(first, path.packets(request.length));
                let psns = PsnRange { first, next: self.next_psn };
                queue.assign(psns);
                self.outstanding.push_back(Outstanding { request, psns });
                return true;
            }
            Some(Err(error)) => self.deferred_error = Some(error),
            None => {}
        }
        false
    }

    fn may_send(&self) -> bool {
        let Outstanding { request, psns } = &self.outstanding[self.cursor.nth];
        let psn = psn_add(psns.first, self.cursor.packet);
        if psn_distance(self.unacked_psn, psn) >= WINDOW {
            return false;
        }
        let allowed = match (request.fenced, request.operation.is_rd_atomic()) {
            (true, _) => 1,
            (false, true) => self.limits.max_rd_atomic.max(1),
            (false, false) => return true,
        };
        let earlier = self.outstanding.iter().take(self.cursor.nth);
        earlier.filter(|earlier| earlier.request.operation.is_rd_atomic()).count() < allowed.into()
    }

    fn send_packet(
        &mut self,
        path: &Path,
        queue: &mut impl Requests,
        wire: &mut impl Wire,
    ) -> bool {
        let Cursor { nth, packet } = self.cursor;
        let Outstanding { request, psns } = self.outstanding[nth];
        let offset = packet * path.mtu;
        let last = request.operation.is_rd_atomic() || packet + 1 == psns.len();
        let segment = Segment::new(packet == 0, last);
        let if_last = |imm_or_inv| if last { imm_or_inv } else { ImmOrInv::None };
        let share = (request.length - offset).min(path.mtu);
        let (body, length) = match request.operation {
            Operation::Send(imm_or_inv) => (Body::Send(segment, if_last(imm_or_inv)), share),
            Operation::Write(target, imm_or_inv) => {
                (Body::Write(segment, target, if_last(imm_or_inv)), share)
            }
            Operation::Read(source) => (Body::Read(source.skip(offset)), 0),
            Operation::Atomic(atomic) => (Body::Atomic(atomic), 0),
        };
        let mut headers = path.headers(psn_add(psns.first, packet), body);
        headers.solicited = last && request.solicited;
        headers.ack_request = last || (packet + 1).is_multiple_of(ACK_INTERVAL);
        if !wire.send(&headers, length as usize, |out| queue.gather(nth, offset, out)) {
            return false;
        }
        let (cursor, end) = match last {
            true => (Cursor { nth: nth + 1, packet: 0 }, psns.next),
            false => (Cursor { nth, packet: packet + 1 }, psn_add(headers.psn, 1)),
        };
        self.cursor = cursor;
        self.resent += u64::from(psn_distance(self.unacked_psn, headers.psn) < self.sent);
        self.sent = self.sent.max(psn_distance(self.unacked_psn, end));
        true
    }

    /// Takes a response. Call [`transmit`](Self::transmit) afterwards.
    pub fn receive(
        &mut self,
        path: &Path,
        packet: &Packet,
        queue: &mut impl Requests,
        now: Instant,
    ) -> Result<(), SendError> {
        let earlier = psn_distance(self.unacked_psn, packet.headers.psn);
        if earlier >= self.sent {
            return Ok(());
        }
        let body = packet.headers.body;
        let positive = matches!(body, Body::Acknowledge(ack) if ack.syndrome == Syndrome::Ack);
        if !self.acknowledge(earlier + u32::from(positive), queue) {
            return self.recover(queue);
        }
        match body {
            Body::Acknowledge(ack) => self.take_ack(ack.syndrome, queue, now),
            _ => self.take_data(path, packet, queue),
        }
    }

    /// Counts `count` more PSNs as answered, unless a response among them has gone missing.
    fn acknowledge(&mut self, mut count: u32, queue: &mut impl Requests) -> bool {
        while count > 0 {
            let oldest = &self.outstanding[0];
            if oldest.request.operation.is_rd_atomic() {
                return false;
            }
            let step = count.min(psn_distance(self.unacked_psn, oldest.psns.next));
            self.advance(step, queue);
            count -= step;
        }
        true
    }

    /// Moves on by `count` PSNs within the oldest request.
    fn advance(&mut self, count: u32, queue: &mut impl Requests) {
        self.unacked_psn = psn_add(self.unacked_psn, count);
        self.sent -= count;
        (self.timer, self.retries, self.rnr_retries, self.recovering) = (None, 0, 0, false);
        match self.outstanding[0].psns.position(self.unacked_psn) {
            Some(answered) if self.cursor.nth == 0 => {
                self.cursor.packet = self.cursor.packet.max(answered);
            }
            Some(_) => {}
            None => {
                self.outstanding.pop_front();
                queue.complete();
                self.cursor = match self.cursor.nth.checked_sub(1) {
                    Some(nth) => Cursor { nth, ..self.cursor },
                    None => Cursor::default(),
                };
            }
        }
    }

    fn take_ack(
        &mut self,
        syndrome: Syndrome,
        queue: &mut impl Requests,
        now: Instant,
    ) -> Result<(), SendError> {
        match syndrome {
            Syndrome::Ack => Ok(()),
            Syndrome::Rnr(code) => self.back_off(now + rnr_delay(code), queue),
            Syndrome::Nak(Nak::Sequence) => self.recover(queue),
            Syndrome::Nak(Nak::InvalidRequest) => Err(SendError::RemoteInvalidRequest),
            Syndrome::Nak(Nak::RemoteAccess) => Err(SendError::RemoteAccess),
            Syndrome::Nak(Nak::RemoteOperation) => Err(SendError::RemoteOperation),
        }
    }

    fn take_data(
        &mut self,
        path: &Path,
        packet: &Packet,
        queue: &mut impl Requests,
    ) -> Result<(), SendError> {
        let Outstanding { request, psns } = self.outstanding[0];
        match (request.operation, packet.headers.body) {
            (Operation::Read(_), Body::ReadResponse(..)) => {
                let offset = psn_distance(psns.first, packet.headers.psn) * path.mtu;
                if packet.payload.len() != (request.length - offset).min(path.mtu) as usize {
                    return Err(SendError::BadResponse);
                }
                queue.scatter(offset, packet.payload)?;
            }
            (Operation::Atomic(_), Body::AtomicAcknowledge(_, original)) => {
                queue.scatter(0, &original.to_ne_bytes())?;
            }
            _ => return Err(SendError::BadResponse),
        }
        self.advance(1, queue);
        Ok(())
    }

    /// Acts on a deadline that has passed. Call [`transmit`](Self::transmit) afterwards.
    /// True if a retry has begun.
    ///
    /// `wire_moved` is when the full wire last took a packet of any QP. Waiting for a turn on it
    /// costs no retry, but waiting for a peer that has stopped does. `round` is how much longer
    /// a busy responder may need, to give each of its QPs a turn.
    pub fn expire(
        &mut self,
        queue: &mut impl Requests,
        wire_moved: Option<Instant>,
        round: Duration,
        now: Instant,
    ) -> Result<bool, SendError> {
        let respite = wire_moved.zip(self.limits.timeout).map(|(at, timeout)| at + timeout);
        match (self.timer, respite) {
            (Some(Timer::Ack(_) | Timer::Turn(_)), Some(until))
                if self.held_back && until > now =>
            {
                self.timer = Some(Timer::Ack(until))
            }
            (Some(Timer::Ack(at)), _) if at <= now && now < at + round => {
                self.timer = Some(Timer::Turn(at + round))
            }
            (Some(Timer::Ack(at) | Timer::Turn(at)), _) if at <= now => {
                return self.retry(queue).map(|()| true);
            }
            (Some(Timer::Rnr(at)), _) if at <= now => self.timer = None,
            _ => {}
        }
        Ok(false)
    }

    fn back_off(&mut self, until: Instant, queue: &mut impl Requests) -> Result<(), SendError> {
        if matches!(self.timer, Some(Timer::Rnr(_))) {
            return Ok(());
        }
        if self.limits.rnr_retry < ENDLESS_RNR_RETRIES {
            if self.rnr_retries >= self.limits.rnr_retry {
                return Err(SendError::RnrRetriesExceeded);
            }
            self.rnr_retries += 1;
        }
        (self.timer, self.retries) = (Some(Timer::Rnr(until)), 0);
        self.go_back(queue)
    }

    fn recover(&mut self, queue: &mut impl Requests) -> Result<(), SendError> {
        if self.recovering { Ok(()) } else { self.retry(queue) }
    }

    fn retry(&mut self, queue: &mut impl Requests) -> Result<(), SendError> {
        if self.retries >= self.limits.retry_cnt {
            return Err(SendError::RetriesExceeded);
        }
        self.retries += 1;
        self.timer = None;
        self.go_back(queue)
    }

    /// Finds the oldest unanswered packet as the NIC does, by what software wrote down.
    ///
    /// Hardware would send the wrong bytes for a wrong entry. Here the request fails.
    fn go_back(&mut self, queue: &mut impl Requests) -> Result<(), SendError> {
        let psns = queue.recorded_psns().filter(|&psns| psns == self.outstanding[0].psns);
        let packet = psns.and_then(|psns| psns.position(self.unacked_psn));
        self.cursor = Cursor { nth: 0, packet: packet.ok_or(SendError::LocalOperation)? };
        self.recovering = true;
        Ok(())
    }
}
