//! The requester: cuts requests into packets, matches answers, and goes back after a loss.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::timing::rnr_delay;
use super::{Path, Wire, psn_add, psn_distance};
use crate::wire::{Atomic, Body, Extra, Nak, Packet, Place, Remote, Syndrome};

/// How many PSNs may wait for an answer. It bounds what one loss costs.
const WINDOW: u32 = 64;
/// A long message asks for an acknowledgement this often, to keep the window open.
const ACK_INTERVAL: u32 = WINDOW / 4;
const ENDLESS_RNR_RETRIES: u8 = 7;

/// Why the oldest request failed. The numbers are those of a send CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    BadResponse = 1,
    LocalLength = 2,
    LocalOperation = 3,
    LocalProtection = 4,
    RemoteInvalidRequest = 6,
    RemoteAccess = 7,
    RemoteOperation = 8,
    RnrRetriesExceeded = 9,
    RetriesExceeded = 10,
}

/// What a request does at the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(Extra),
    Write(Remote, Extra),
    Read(Remote),
    Atomic(Atomic),
}

impl Operation {
    /// Whether data comes back, so that no mere acknowledgement can finish it.
    pub fn fetches(&self) -> bool {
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

/// How patient a requester is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub timeout: Option<Duration>,
    pub retries: u8,
    pub rnr_retries: u8,
    /// Reads and atomics under way at once.
    pub fetches: u8,
}

#[derive(Clone, Copy)]
struct Flight {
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
    Answer(Instant),
    NotReady(Instant),
}

/// The sending side of an RC connection. After an error it must be given up.
#[derive(Default)]
pub struct Requester {
    pub limits: Limits,
    flights: VecDeque<Flight>,
    /// The request after the last flight is faulty, and fails once it is the oldest.
    doomed: Option<SendError>,
    cursor: Cursor,
    next_psn: u32,
    oldest_unanswered: u32,
    /// How many PSNs from the oldest unanswered one have been on the wire.
    sent: u32,
    timer: Option<Timer>,
    retries: u8,
    rnr_retries: u8,
    /// We have gone back for the oldest PSN, so further signs of the same loss are no news.
    recovering: bool,
}

impl Requester {
    /// Sets the PSN of the next request. None may be under way.
    pub fn start_at(&mut self, psn: u32) {
        (self.next_psn, self.oldest_unanswered) = (psn, psn);
    }

    pub fn next_psn(&self) -> u32 {
        self.next_psn
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timer.map(|(Timer::Answer(at) | Timer::NotReady(at))| at)
    }

    /// Sends all that the window and the wire allow.
    pub fn transmit(
        &mut self,
        path: &Path,
        queue: &mut impl Requests,
        wire: &mut impl Wire,
        now: Instant,
    ) -> Result<(), SendError> {
        if matches!(self.timer, Some(Timer::NotReady(_))) {
            return Ok(());
        }
        while (self.cursor.nth < self.flights.len() || self.fetch(path, queue)) && self.may_send() {
            match queue.check(self.cursor.nth) {
                Err(error) if self.cursor.nth == 0 => return Err(error),
                Ok(()) if self.send_packet(path, queue, wire) => {}
                _ => break,
            }
        }
        if self.timer.is_none() && self.sent > 0 {
            self.timer = self.limits.timeout.map(|timeout| Timer::Answer(now + timeout));
        }
        self.doomed.filter(|_| self.flights.is_empty()).map_or(Ok(()), Err)
    }

    fn fetch(&mut self, path: &Path, queue: &mut impl Requests) -> bool {
        if self.doomed.is_some() {
            return false;
        }
        match queue.fetch() {
            Some(Ok(request)) => {
                let first = self.next_psn;
                self.next_psn = psn_add(first, path.packets(request.length));
                let psns = PsnRange { first, next: self.next_psn };
                queue.assign(psns);
                self.flights.push_back(Flight { request, psns });
                return true;
            }
            Some(Err(error)) => self.doomed = Some(error),
            None => {}
        }
        false
    }

    fn may_send(&self) -> bool {
        let Flight { request, psns } = &self.flights[self.cursor.nth];
        let psn = psn_add(psns.first, self.cursor.packet);
        if psn_distance(self.oldest_unanswered, psn) >= WINDOW {
            return false;
        }
        let allowed = match (request.fenced, request.operation.fetches()) {
            (true, _) => 1,
            (false, true) => self.limits.fetches.max(1),
            (false, false) => return true,
        };
        let earlier = self.flights.iter().take(self.cursor.nth);
        earlier.filter(|flight| flight.request.operation.fetches()).count() < allowed.into()
    }

    fn send_packet(
        &mut self,
        path: &Path,
        queue: &mut impl Requests,
        wire: &mut impl Wire,
    ) -> bool {
        let Cursor { nth, packet } = self.cursor;
        let Flight { request, psns } = self.flights[nth];
        let offset = packet * path.mtu;
        let last = request.operation.fetches() || packet + 1 == psns.len();
        let place = Place::new(packet == 0, last);
        let if_last = |extra| if last { extra } else { Extra::None };
        let share = (request.length - offset).min(path.mtu);
        let (body, length) = match request.operation {
            Operation::Send(extra) => (Body::Send(place, if_last(extra)), share),
            Operation::Write(target, extra) => (Body::Write(place, target, if_last(extra)), share),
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
        self.sent = self.sent.max(psn_distance(self.oldest_unanswered, end));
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
        let earlier = psn_distance(self.oldest_unanswered, packet.headers.psn);
        if earlier >= self.sent {
            return Ok(());
        }
        let body = packet.headers.body;
        let positive = matches!(body, Body::Acknowledge(ack) if ack.syndrome == Syndrome::Ack);
        if !self.acknowledge(earlier + u32::from(positive), queue) {
            return self.recover(queue);
        }
        match body {
            Body::Acknowledge(ack) => self.take_verdict(ack.syndrome, queue, now),
            _ => self.take_data(path, packet, queue),
        }
    }

    /// Counts `count` more PSNs as answered, unless a response among them has gone missing.
    fn acknowledge(&mut self, mut count: u32, queue: &mut impl Requests) -> bool {
        while count > 0 {
            let oldest = &self.flights[0];
            if oldest.request.operation.fetches() {
                return false;
            }
            let step = count.min(psn_distance(self.oldest_unanswered, oldest.psns.next));
            self.advance(step, queue);
            count -= step;
        }
        true
    }

    /// Moves on by `count` PSNs within the oldest request.
    fn advance(&mut self, count: u32, queue: &mut impl Requests) {
        self.oldest_unanswered = psn_add(self.oldest_unanswered, count);
        self.sent -= count;
        (self.timer, self.retries, self.rnr_retries, self.recovering) = (None, 0, 0, false);
        match self.flights[0].psns.position(self.oldest_unanswered) {
            Some(answered) if self.cursor.nth == 0 => {
                self.cursor.packet = self.cursor.packet.max(answered);
            }
            Some(_) => {}
            None => {
                self.flights.pop_front();
                queue.complete();
                self.cursor = match self.cursor.nth.checked_sub(1) {
                    Some(nth) => Cursor { nth, ..self.cursor },
                    None => Cursor::default(),
                };
            }
        }
    }

    fn take_verdict(
        &mut self,
        syndrome: Syndrome,
        queue: &mut impl Requests,
        now: Instant,
    ) -> Result<(), SendError> {
        match syndrome {
            Syndrome::Ack => Ok(()),
            Syndrome::NotReady(code) => self.back_off(now + rnr_delay(code), queue),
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
        let Flight { request, psns } = self.flights[0];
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
    pub fn expire(&mut self, queue: &mut impl Requests, now: Instant) -> Result<(), SendError> {
        match self.timer {
            Some(Timer::Answer(at)) if at <= now => return self.retry(queue),
            Some(Timer::NotReady(at)) if at <= now => self.timer = None,
            _ => {}
        }
        Ok(())
    }

    fn back_off(&mut self, until: Instant, queue: &mut impl Requests) -> Result<(), SendError> {
        if matches!(self.timer, Some(Timer::NotReady(_))) {
            return Ok(());
        }
        if self.limits.rnr_retries < ENDLESS_RNR_RETRIES {
            if self.rnr_retries >= self.limits.rnr_retries {
                return Err(SendError::RnrRetriesExceeded);
            }
            self.rnr_retries += 1;
        }
        (self.timer, self.retries) = (Some(Timer::NotReady(until)), 0);
        self.go_back(queue)
    }

    fn recover(&mut self, queue: &mut impl Requests) -> Result<(), SendError> {
        if self.recovering { Ok(()) } else { self.retry(queue) }
    }

    fn retry(&mut self, queue: &mut impl Requests) -> Result<(), SendError> {
        if self.retries >= self.limits.retries {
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
        let psns = queue.recorded_psns().filter(|&psns| psns == self.flights[0].psns);
        let packet = psns.and_then(|psns| psns.position(self.oldest_unanswered));
        self.cursor = Cursor { nth: 0, packet: packet.ok_or(SendError::LocalOperation)? };
        self.recovering = true;
        Ok(())
    }
}
