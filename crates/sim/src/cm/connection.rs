//! The state machine of one connection, or of one service ID resolution (SIDR).

use std::time::{Duration, Instant};

use bnxt_re::abi::rdma_cm::reject_reason as reason;

use super::message::{
    CommId, Disconnect, DisconnectReply, Message, Mra, Ready, Reject, Reply, SidrReply,
    sidr_status, subject,
};
use crate::gsi::{Datagram, Retry, Route, Sender};

/// The wait before a message is repeated: about a second, a quarter of Linux's.
pub const RESPONSE_TIMEOUT: u8 = 18;
pub const MAX_RETRIES: u8 = 15;
/// The wait that an MRA asks for while the program makes up its mind: about a minute.
const SERVICE_TIMEOUT: u8 = 24;

const RETRY: Retry = Retry { interval: duration(RESPONSE_TIMEOUT), retries: MAX_RETRIES };

/// How long a peer may go on repeating one message.
pub const REPEAT_SPAN: Duration = RETRY.interval.saturating_mul(MAX_RETRIES as u32 + 1);

/// Times on the wire are 4.096 µs × 2^`exponent`.
const fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    /// Packets of the ended connection may be under way until this time.
    TimeWait(Instant),
    LookupSent,
    LookupReceived,
    Over,
}

/// What a connection's owner is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Replied(Reply),
    SidrReplied(SidrReply),
    Established,
    Rejected(Reject),
    Unreachable,
    Disconnected,
    DisconnectTimedOut,
    TimeWaitOver,
}

/// The connection's state does not allow the call.
#[derive(Debug, PartialEq, Eq)]
pub struct WrongState;

/// What the handshake has settled for this end's QP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub remote_qp_number: u32,
    pub send_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub ack_timeout: u8,
}

pub struct Connection {
    pub id: CommId,
    /// 0 until the peer has answered.
    pub remote_id: CommId,
    pub route: Route,
    pub state: State,
    pub terms: Terms,
    guid: u64,
    transaction: u64,
    /// Our answer to the peer's request, sent again if that is repeated.
    response: Option<Message>,
}

impl Connection {
    /// The active end, which sends `opening`: a request or a SIDR_REQ.
    pub fn start(wire: &mut Sender, id: CommId, route: Route, mut opening: Message) -> Self {
        let mut connection = Self::new(id, route, State::LookupSent, wire.transaction());
        if let Message::SidrRequest(lookup) = &mut opening {
            lookup.local_id = id;
        }
        if let Message::Request(request) = &mut opening {
            request.local_id = id;
            connection.state = State::RequestSent;
            connection.guid = request.guid;
            connection.terms = Terms {
                responder_resources: request.responder_resources,
                retry_count: request.retry_count,
                ack_timeout: request.ack_timeout,
                ..Terms::default()
            };
        }
        connection.send_with_retries(wire, opening);
        connection
    }

    /// The passive end, if `message` opens an exchange.
    pub fn opened_by(id: CommId, datagram: &Datagram, message: &Message) -> Option<Self> {
        let transaction = datagram.mad.transaction.get();
        let mut connection = Self::new(id, datagram.route, State::LookupReceived, transaction);
        connection.remote_id = message.ids().0;
        match message {
            Message::SidrRequest(_) => Some(connection),
            Message::Request(request) => {
                connection.state = State::RequestReceived;
                connection.terms = Terms {
                    remote_qp_number: request.qp_number,
                    send_psn: request.starting_psn,
                    responder_resources: request.initiator_depth,
                    initiator_depth: request.responder_resources,
                    retry_count: request.retry_count,
                    rnr_retry_count: request.rnr_retry_count,
                    ack_timeout: request.ack_timeout,
                };
                Some(connection)
            }
            _ => None,
        }
    }

    fn new(id: CommId, route: Route, state: State, transaction: u64) -> Self {
        Self {
            id,
            remote_id: 0,
            route,
            state,
            terms: Terms::default(),
            guid: 0,
            transaction,
            response: None,
        }
    }

    /// Accepts the peer's request.
    pub fn reply(&mut self, wire: &mut Sender, mut reply: Reply) -> Result<(), WrongState> {
        self.step(State::RequestReceived, State::ReplySent)?;
        (reply.local_id, reply.remote_id) = (self.id, self.remote_id);
        self.terms.responder_resources = reply.responder_resources;
        self.terms.initiator_depth = reply.initiator_depth;
        self.send_with_retries(wire, reply.into());
        Ok(())
    }

    /// Accepts the peer's reply.
    pub fn confirm(&mut self, wire: &mut Sender) -> Result<(), WrongState> {
        self.step(State::ReplyReceived, State::Established)?;
        self.send_ready(wire);
        Ok(())
    }

    /// Takes the arrival of data in place of an RTU that is late.
    pub fn establish(&mut self, wire: &mut Sender) -> Result<(), WrongState> {
        self.step(State::ReplySent, State::Established)?;
        wire.cancel(self.id);
        Ok(())
    }

    /// Answers the peer's SIDR_REQ.
    pub fn answer(&mut self, wire: &mut Sender, mut reply: SidrReply) -> Result<(), WrongState> {
        self.step(State::LookupReceived, State::Over)?;
        reply.remote_id = self.remote_id;
        self.send_response(wire, reply.into());
        Ok(())
    }

    /// Breaks off the handshake.
    pub fn reject(&mut self, wire: &mut Sender, mut reject: Reject) -> Result<(), WrongState> {
        reject.subject = match self.state {
            State::RequestReceived => subject::REQUEST,
            State::ReplyReceived => subject::REPLY,
            State::RequestSent | State::ReplySent => subject::OTHER,
            _ => return Err(WrongState),
        };
        (reject.local_id, reject.remote_id) = (self.id, self.remote_id);
        self.end(wire);
        self.send_response(wire, reject.into());
        Ok(())
    }

    /// Starts a disconnection, or agrees to the peer's. In other states it does nothing.
    pub fn disconnect(&mut self, wire: &mut Sender) {
        match self.state {
            State::Established => {
                self.state = State::DisconnectSent;
                self.transaction = wire.transaction();
                let request = Disconnect {
                    local_id: self.id,
                    remote_id: self.remote_id,
                    remote_qp_number: self.terms.remote_qp_number,
                };
                self.send_with_retries(wire, request.into());
            }
            State::DisconnectReceived => {
                self.send_disconnect_reply(wire);
                self.enter_time_wait(wire);
            }
            _ => {}
        }
    }

    /// Ends the exchange for an owner that has gone, whatever the state.
    pub fn abandon(&mut self, wire: &mut Sender) {
        let mut reject = Reject::because(reason::CONSUMER);
        if self.state == State::RequestSent {
            // The peer's ID is unknown, so the standard has it find ours by our GUID.
            reject.reason = reason::TIMEOUT;
            (reject.info, reject.info_length) = (self.guid, size_of::<u64>() as u8);
        }
        let refusal = SidrReply::with_status(sidr_status::REJECTED);
        if self.state == State::LookupSent {
            self.end(wire);
        } else if self.reject(wire, reject).is_err() && self.answer(wire, refusal).is_err() {
            self.disconnect(wire);
        }
    }

    /// Takes a message from the peer.
    pub fn receive(
        &mut self,
        wire: &mut Sender,
        transaction: u64,
        message: Message,
    ) -> Option<Notice> {
        use State::*;
        match (message, self.state) {
            (Message::Request(_), RequestReceived) => self.send_mra(wire, subject::REQUEST),
            (Message::Reply(_), ReplyReceived) => self.send_mra(wire, subject::REPLY),
            (Message::Reply(_), Established | DisconnectSent) => self.send_ready(wire),
            (
                Message::Request(_) | Message::Reply(_) | Message::SidrRequest(_),
                TimeWait(_) | Over,
            ) => {
                self.repeat_response(wire);
            }
            (Message::Mra(receipt), state) => {
                if let (subject::REQUEST, RequestSent) | (subject::REPLY, ReplySent) =
                    (receipt.subject, state)
                {
                    wire.slow_down(self.id, duration(receipt.service_timeout));
                }
            }
            (Message::Reply(reply), RequestSent) => return Some(self.take_reply(wire, reply)),
            (Message::Ready(_), _) => {
                return self.establish(wire).ok().map(|()| Notice::Established);
            }
            (Message::Reject(reject), _) => return self.take_reject(wire, reject),
            (Message::Disconnect(_), _) => return self.take_disconnect(wire, transaction),
            (Message::DisconnectReply(_), DisconnectSent) => {
                self.enter_time_wait(wire);
                return Some(Notice::Disconnected);
            }
            (Message::SidrReply(reply), LookupSent) => {
                self.end(wire);
                return Some(Notice::SidrReplied(reply));
            }
            _ => {}
        }
        None
    }

    fn take_reply(&mut self, wire: &mut Sender, reply: Reply) -> Notice {
        wire.cancel(self.id);
        self.state = State::ReplyReceived;
        self.remote_id = reply.local_id;
        self.terms = Terms {
            remote_qp_number: reply.qp_number,
            send_psn: reply.starting_psn,
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            rnr_retry_count: reply.rnr_retry_count,
            ..self.terms
        };
        Notice::Replied(reply)
    }

    fn take_reject(&mut self, wire: &mut Sender, reject: Reject) -> Option<Notice> {
        use State::*;
        match self.state {
            RequestSent | RequestReceived | ReplySent => self.end(wire),
            ReplyReceived | Established | DisconnectSent => self.enter_time_wait(wire),
            _ => return None,
        }
        Some(Notice::Rejected(reject))
    }

    fn take_disconnect(&mut self, wire: &mut Sender, transaction: u64) -> Option<Notice> {
        use State::*;
        let notice = match self.state {
            ReplySent | Established => {
                wire.cancel(self.id);
                (self.state, self.transaction) = (DisconnectReceived, transaction);
                return Some(Notice::Disconnected);
            }
            // Both ends have asked at once, so there is nothing left to agree to.
            DisconnectSent => {
                self.enter_time_wait(wire);
                Some(Notice::Disconnected)
            }
            TimeWait(_) | Over => None,
            _ => return None,
        };
        self.transaction = transaction;
        self.send_disconnect_reply(wire);
        notice
    }

    /// The last message was repeated in vain.
    pub fn time_out(&mut self, wire: &mut Sender) -> Notice {
        if self.state == State::DisconnectSent {
            self.enter_time_wait(wire);
            return Notice::DisconnectTimedOut;
        }
        self.end(wire);
        Notice::Unreachable
    }

    /// The peer's process has died, and its adapter with it. A kernel would have outlived it
    /// and wound the connection up: this is what it would have sent.
    pub fn final_message(&self) -> Option<Message> {
        use State::*;
        let refusal = SidrReply::with_status(sidr_status::REJECTED);
        match self.state {
            RequestReceived => Some(Reject::because(reason::TIMEOUT).into()),
            RequestSent | ReplySent | ReplyReceived => {
                Some(Reject::because(reason::CONSUMER).into())
            }
            Established | DisconnectSent => Some(Disconnect::default().into()),
            LookupSent => Some(refusal.into()),
            DisconnectReceived | TimeWait(_) | LookupReceived | Over => None,
        }
    }

    fn step(&mut self, from: State, to: State) -> Result<(), WrongState> {
        if self.state != from {
            return Err(WrongState);
        }
        self.state = to;
        Ok(())
    }

    fn end(&mut self, wire: &mut Sender) {
        wire.cancel(self.id);
        self.state = State::Over;
    }

    fn enter_time_wait(&mut self, wire: &mut Sender) {
        wire.cancel(self.id);
        self.state = State::TimeWait(wire.now() + duration(self.terms.ack_timeout));
    }

    fn send_response(&mut self, wire: &mut Sender, message: Message) {
        self.response = Some(message);
        self.repeat_response(wire);
    }

    fn repeat_response(&self, wire: &mut Sender) {
        let stale = Reject {
            local_id: self.id,
            remote_id: self.remote_id,
            subject: subject::OTHER,
            ..Reject::because(reason::STALE_CONNECTION)
        };
        match &self.response {
            Some(message) => self.send(wire, message.clone()),
            None if self.state == State::Over => self.send(wire, stale.into()),
            None => {}
        }
    }

    fn send_mra(&self, wire: &mut Sender, subject: u8) {
        let receipt = Mra {
            local_id: self.id,
            remote_id: self.remote_id,
            subject,
            service_timeout: SERVICE_TIMEOUT,
        };
        self.send(wire, receipt.into());
    }

    fn send_ready(&self, wire: &mut Sender) {
        let (local_id, remote_id) = (self.id, self.remote_id);
        self.send(wire, Message::Ready(Ready { local_id, remote_id }));
    }

    fn send_disconnect_reply(&self, wire: &mut Sender) {
        let (local_id, remote_id) = (self.id, self.remote_id);
        self.send(wire, DisconnectReply { local_id, remote_id }.into());
    }

    fn send(&self, wire: &mut Sender, message: Message) {
        wire.send(self.datagram(&message));
    }

    /// Sends `message` until it is answered.
    fn send_with_retries(&self, wire: &mut Sender, message: Message) {
        wire.request(self.id, self.datagram(&message), RETRY);
    }

    fn datagram(&self, message: &Message) -> Datagram {
        Datagram { route: self.route, mad: message.to_mad(self.transaction) }
    }
}
