//! A queue pair: its state, and the work that each state allows.

use std::net::Ipv6Addr;
use std::time::Instant;

use super::cqe::{Cqe, Sender};
use super::keys::Access;
use super::receiving::{Inbox, Receiving, Source, event_for};
use super::resources::{Identity, Resources, Service};
use super::send_queue::SendQueue;
use super::sending::Sending;
use crate::ViolationKind::Request as Broken;
use crate::events::{Event, EventSource};
use crate::model::Chip;
use crate::transport::{Path, Requester, Responder, SendError, Wire};
use crate::wire::{Body, MASK_24, MAX_MTU, Packet, Route};

/// P4 stops after this many UD sends, unless the QP is moved from RTS to RTS in between.
const UD_STALL: u32 = 1 << 23;

/// Numbered as in `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    SendDrained,
    SendError,
    Error,
}

const NO_PATH: Path = Path {
    route: Route::between(Ipv6Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
    remote_qp: 0,
    mtu: MAX_MTU as u32,
};

pub struct Qp {
    pub identity: Identity,
    pub events: EventSource,
    pub send_queue: SendQueue,
    pub inbox: Inbox,
    pub access: Access,
    pub qkey: u32,
    pub path: Path,
    pub requester: Requester,
    pub responder: Responder,
    /// It is in the NIC's list of QPs with something to send.
    pub(super) scheduled: bool,
    state: State,
    datagrams_towards_stall: u32,
}

impl Qp {
    pub fn new(
        identity: Identity,
        send_queue: SendQueue,
        source: Source,
        events: EventSource,
    ) -> Self {
        Self {
            identity,
            events,
            send_queue,
            inbox: Inbox::new(source),
            access: Access::empty(),
            qkey: 0,
            path: NO_PATH,
            requester: Requester::default(),
            responder: Responder::default(),
            scheduled: false,
            state: State::Reset,
            datagrams_towards_stall: 0,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    fn is_active(&self) -> bool {
        matches!(self.state, State::ReadyToReceive | State::ReadyToSend | State::SendDrained)
    }

    /// Changes state at the program's wish.
    pub fn move_to(&mut self, state: State, resources: &mut Resources) {
        match state {
            State::Error => {
                let shared =
                    matches!(self.inbox.source, Source::Shared(_)) && resources.model.is_modern();
                self.stop(shared.then_some(Event::LastWqeReached), resources);
            }
            State::Reset if self.state != State::Reset => {
                self.send_queue.reset();
                self.inbox.reset();
                (self.requester, self.responder) = Default::default();
            }
            _ => self.datagrams_towards_stall = 0,
        }
        self.state = state;
    }

    /// Enters the error state, and ends the QP's CQEs with terminal ones.
    pub fn stop(&mut self, event: Option<Event>, resources: &mut Resources) {
        if std::mem::replace(&mut self.state, State::Error) == State::Error {
            return;
        }
        self.sending(resources).0.report_completions();
        self.receiving(resources).0.flush_shared();
        if !resources.switches.withhold_terminal {
            self.write_terminal_cqes(resources);
        }
        resources.lost_cqe = false;
        if let Some(event) = event {
            self.events.raise(if resources.model.is_modern() { event } else { Event::QpFatal });
        }
    }

    fn write_terminal_cqes(&self, resources: &mut Resources) {
        let Identity { number, handle, send_cq, receive_cq, .. } = self.identity;
        let sends = Some(self.send_queue.cqe_index(self.send_queue.completed));
        let receives = self.inbox.terminal_index();
        if send_cq == receive_cq {
            resources.complete(number, send_cq, Cqe::terminal(handle, sends, receives), true);
        } else {
            resources.complete(number, send_cq, Cqe::terminal(handle, sends, None), true);
            resources.complete(number, receive_cq, Cqe::terminal(handle, None, receives), true);
        }
    }

    fn sending<'a>(&'a mut self, resources: &'a mut Resources) -> (Sending<'a>, &'a mut Requester) {
        let open = self.state == State::ReadyToSend;
        (
            Sending { qp: &self.identity, queue: &mut self.send_queue, resources, open },
            &mut self.requester,
        )
    }

    fn receiving<'a>(
        &'a mut self,
        resources: &'a mut Resources,
    ) -> (Receiving<'a>, &'a mut Responder) {
        let (qp, access, inbox) = (&self.identity, self.access, &mut self.inbox);
        let sender = (qp.service == Service::Datagram).then_some(Sender { qp: 0, ipv4: true });
        (Receiving { qp, access, inbox, resources, sender }, &mut self.responder)
    }

    /// Acts on how a piece of the send side's work went.
    fn settle(&mut self, outcome: Result<(), SendError>, resources: &mut Resources) {
        if let Err(error) = outcome {
            self.sending(resources).0.fail(error);
            self.stop(Some(event_for_sender(error)), resources);
        } else if resources.lost_cqe {
            self.stop(Some(Event::QpFatal), resources);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.requester.deadline().filter(|_| self.is_active())
    }

    /// Acts on a deadline that has passed.
    pub(super) fn expire(&mut self, resources: &mut Resources, now: Instant) {
        let (mut sending, requester) = self.sending(resources);
        let outcome = requester.expire(&mut sending, now);
        self.settle(outcome, resources);
    }

    /// Sends all that is due, and reports the sends that have finished.
    pub(super) fn transmit(
        &mut self,
        resources: &mut Resources,
        wire: &mut impl Wire,
        now: Instant,
    ) {
        if !self.is_active() {
            return;
        }
        let path = self.path;
        let outcome = if self.identity.service == Service::Reliable {
            let (mut receiving, responder) = self.receiving(resources);
            if let Err(nak) = responder.transmit(&path, &mut receiving, wire) {
                return self.stop(Some(event_for(nak)), resources);
            }
            let (mut sending, requester) = self.sending(resources);
            requester.transmit(&path, &mut sending, wire, now)
        } else {
            self.send_datagrams(resources, wire)
        };
        self.sending(resources).0.report_completions();
        self.settle(outcome, resources);
    }

    fn send_datagrams(
        &mut self,
        resources: &mut Resources,
        wire: &mut impl Wire,
    ) -> Result<(), SendError> {
        let (qkey, stalls) = (self.qkey, resources.model.chip == Chip::P4);
        while self.datagrams_towards_stall < UD_STALL {
            let (mut sending, requester) = self.sending(resources);
            if !sending.send_datagram(qkey, requester.next_psn(), wire)? {
                break;
            }
            requester.start_at((requester.next_psn() + 1) & MASK_24);
            self.datagrams_towards_stall += u32::from(stalls);
            if self.datagrams_towards_stall == UD_STALL {
                let qp = self.identity.number;
                resources.log.malformed(format_args!(
                    "QP {qp:#x} has stalled after {UD_STALL} UD sends with no move from RTS to RTS"
                ));
            }
        }
        Ok(())
    }

    /// Takes a packet. Call [`transmit`](Self::transmit) afterwards.
    pub(super) fn receive(&mut self, packet: &Packet, resources: &mut Resources, now: Instant) {
        if !self.is_active() {
            return;
        }
        let (path, own_qkey) = (self.path, self.qkey);
        let mut outcome = Ok(());
        match (self.identity.service, packet.headers.body) {
            (Service::Datagram, Body::Datagram { qkey, source_qp, extra }) => {
                let mut receiving = self.receiving(resources).0;
                if qkey != own_qkey {
                    receiving.report(
                        Broken,
                        "send",
                        format_args!("its Q_Key is {qkey:#x}, and the QP's {own_qkey:#x}"),
                    );
                } else if let Err(nak) = receiving.take_datagram(packet, source_qp, extra) {
                    self.stop(Some(event_for(nak)), resources);
                }
            }
            (Service::Datagram | Service::Raw, _) | (_, Body::Datagram { .. }) => {
                self.receiving(resources).0.report(
                    Broken,
                    "packet",
                    "it is for another type of QP",
                );
            }
            (_, body) if body.is_response() => {
                let (mut sending, requester) = self.sending(resources);
                outcome = requester.receive(&path, packet, &mut sending, now);
            }
            _ => {
                // A reply must not overtake the completion of the send that it answers.
                self.sending(resources).0.report_completions();
                let (mut receiving, responder) = self.receiving(resources);
                responder.receive(&path, packet, &mut receiving);
            }
        }
        self.settle(outcome, resources);
    }
}

/// The async event that the kernel driver makes of a requester's error.
fn event_for_sender(error: SendError) -> Event {
    use SendError::*;
    match error {
        RetriesExceeded | RnrRetriesExceeded | RemoteAccess | RemoteOperation => {
            Event::QpAccessError
        }
        RemoteInvalidRequest | BadResponse | LocalLength | LocalOperation => Event::QpRequestError,
        LocalProtection => Event::QpFatal,
    }
}
