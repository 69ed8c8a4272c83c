//! A queue pair's state, and the work that each state allows.

use std::time::{Duration, Instant};

use super::config::{QpAttributes, QpConfig, QpState, QpType};
use super::receive::{ReceiveSide, Receives, Receiving};
use super::resources::Resources;
use super::send::Sending;
use crate::chip::Chip;
use crate::event::{Event, Fault, QpError};
use crate::hsi::cqe::{Cqe, NO_INDEX, Sender};
use crate::queue::SendQueue;
use crate::transport::{Limits, Path, Requester, Responder, SendError, Wire, ack_timeout, psn_add};
use crate::wire::{Body, Packet};

/// P4 stops after this many UD sends, unless the QP is moved from RTS to RTS in between.
const UD_STALL: u32 = 1 << 23;

pub struct Qp {
    pub config: QpConfig,
    pub sq: SendQueue,
    pub rq: ReceiveSide,
    /// Its PSNs are those that were set. The transport has the current ones.
    attributes: QpAttributes,
    requester: Requester,
    responder: Responder,
    datagrams_towards_stall: u32,
}

impl Qp {
    pub fn new(config: QpConfig, sq: SendQueue, receives: Receives) -> Self {
        Self {
            config,
            sq,
            rq: ReceiveSide::new(receives),
            attributes: QpAttributes::NEW,
            requester: Requester::default(),
            responder: Responder::default(),
            datagrams_towards_stall: 0,
        }
    }

    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    pub fn attributes(&self) -> QpAttributes {
        let (sq_psn, rq_psn) = (self.requester.next_psn(), self.responder.expected_psn());
        QpAttributes { sq_psn, rq_psn, ..self.attributes }
    }

    fn is_active(&self) -> bool {
        matches!(self.state(), QpState::Rtr | QpState::Rts | QpState::Sqd)
    }

    fn path(&self) -> Path {
        let QpAttributes { route, dest_qp, path_mtu, .. } = self.attributes;
        Path { route, dest_qp, mtu: path_mtu }
    }

    /// Changes state at software's wish.
    pub fn move_to(&mut self, state: QpState, resources: &mut Resources) {
        match state {
            QpState::Error => self.stop(None, resources),
            QpState::Reset if self.state() != QpState::Reset => {
                self.sq.reset();
                self.rq.reset();
                (self.requester, self.responder) = Default::default();
            }
            _ => self.datagrams_towards_stall = 0,
        }
        self.attributes.state = state;
    }

    /// Takes new attributes, but for the state. A PSN may differ only while its side is idle.
    pub fn configure(&mut self, new: QpAttributes, resources: &Resources) {
        if new.sq_psn != self.requester.next_psn() {
            self.requester.start_at(new.sq_psn);
        }
        self.responder.start_at(new.rq_psn);
        self.responder.min_rnr_timer = new.min_rnr_timer;
        self.requester.limits = Limits {
            timeout: ack_timeout(new.timeout).map(|it| it.max(resources.config.shortest_timeout)),
            retry_cnt: new.retry_cnt,
            rnr_retry: new.rnr_retry,
            max_rd_atomic: new.max_rd_atomic,
        };
        self.attributes = QpAttributes { state: self.state(), ..new };
    }

    /// Enters the error state, and ends the QP's CQEs with terminal ones.
    pub fn stop(&mut self, cause: Option<QpError>, resources: &mut Resources) {
        if std::mem::replace(&mut self.attributes.state, QpState::Error) == QpState::Error {
            return;
        }
        self.sending(resources).0.report_completions();
        self.receiving(resources).0.flush_srq_entry();
        let QpConfig { number: qp, qp_handle, send_cq, recv_cq, .. } = self.config;
        let (sq_cons_idx, rq_cons_idx) =
            (self.sq.sq_cons_idx(self.sq.completed), self.rq.rq_cons_idx());
        if !resources.switches.withhold_terminal {
            let mut end =
                |cq, sq, rq| resources.complete(qp, cq, Cqe::terminal(qp_handle, sq, rq), true);
            if send_cq == recv_cq {
                end(send_cq, sq_cons_idx, rq_cons_idx);
            } else {
                end(send_cq, sq_cons_idx, NO_INDEX);
                end(recv_cq, NO_INDEX, rq_cons_idx);
            }
        }
        if cause.is_some() || self.rq.uses_srq() {
            resources.events.push(Event::QpError { qp, cause, sq_cons_idx, rq_cons_idx });
        }
    }

    fn sending<'a>(&'a mut self, resources: &'a mut Resources) -> (Sending<'a>, &'a mut Requester) {
        let open = self.state() == QpState::Rts;
        (Sending { qp: &self.config, queue: &mut self.sq, resources, open }, &mut self.requester)
    }

    fn receiving<'a>(
        &'a mut self,
        resources: &'a mut Resources,
    ) -> (Receiving<'a>, &'a mut Responder) {
        let (qp, attributes, side) = (&self.config, &self.attributes, &mut self.rq);
        let sender = (qp.qp_type == QpType::Ud).then(Sender::default);
        (Receiving { qp, attributes, side, resources, sender }, &mut self.responder)
    }

    /// Fails the oldest request, and with it the QP.
    fn fail(&mut self, error: SendError, resources: &mut Resources) {
        self.sending(resources).0.fail(error);
        self.stop(Some(QpError::Requester(error)), resources);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.requester.deadline().filter(|_| self.is_active())
    }

    /// Acts on a deadline that has passed, as [`Requester::expire`] says.
    pub fn expire(
        &mut self,
        resources: &mut Resources,
        link_moved: Option<Instant>,
        round: Duration,
        now: Instant,
    ) {
        let (mut sending, requester) = self.sending(resources);
        match requester.expire(&mut sending, link_moved, round, now) {
            Ok(timed_out) => resources.counters.to_retransmits += u64::from(timed_out),
            Err(error) => self.fail(error, resources),
        }
    }

    /// Sends all that is due, and reports the sends that have finished.
    pub fn transmit(&mut self, resources: &mut Resources, wire: &mut impl Wire, now: Instant) {
        if !self.is_active() {
            return;
        }
        let path = self.path();
        let outcome = if self.config.qp_type == QpType::Rc {
            let (mut receiving, responder) = self.receiving(resources);
            if let Err(nak) = responder.transmit(&path, &mut receiving, wire) {
                return self.stop(Some(QpError::Responder(nak)), resources);
            }
            let (mut sending, requester) = self.sending(resources);
            requester.transmit(&path, &mut sending, wire, now)
        } else {
            self.send_datagrams(resources, wire)
        };
        resources.counters.resent_pkts += std::mem::take(&mut self.requester.resent);
        resources.counters.dup_req += std::mem::take(&mut self.responder.duplicates);
        match outcome {
            Ok(()) => self.sending(resources).0.report_completions(),
            Err(error) => self.fail(error, resources),
        }
    }

    fn send_datagrams(
        &mut self,
        resources: &mut Resources,
        wire: &mut impl Wire,
    ) -> Result<(), SendError> {
        let (qkey, stalls) = (self.attributes.qkey, resources.config.chip == Chip::P4);
        while self.datagrams_towards_stall < UD_STALL {
            let (mut sending, requester) = self.sending(resources);
            if !sending.send_datagram(qkey, requester.next_psn(), wire)? {
                break;
            }
            requester.start_at(psn_add(requester.next_psn(), 1));
            self.datagrams_towards_stall += u32::from(stalls);
            if self.datagrams_towards_stall == UD_STALL {
                let qp = self.config.number;
                let message = format_args!(
                    "QP {qp:#x} has stalled after {UD_STALL} UD sends with no move from RTS to RTS"
                );
                resources.events.report(Fault::Provider, message);
            }
        }
        Ok(())
    }

    /// Takes a packet that came from `mac`. Call [`transmit`](Self::transmit) afterwards.
    pub fn receive(
        &mut self,
        packet: &Packet,
        mac: [u8; 6],
        resources: &mut Resources,
        now: Instant,
    ) {
        if !self.is_active() {
            return;
        }
        let (path, own_qkey) = (self.path(), self.attributes.qkey);
        match (self.config.qp_type, packet.headers.body) {
            (QpType::Ud, Body::Datagram { qkey, source_qp, imm_or_inv }) => {
                let mut receiving = self.receiving(resources).0;
                if qkey != own_qkey {
                    let rule = format_args!("its Q_Key is {qkey:#x}, and the QP's {own_qkey:#x}");
                    receiving.report(Fault::Program, "send", rule);
                } else if let Err(nak) =
                    receiving.take_datagram(packet, (source_qp, mac), imm_or_inv)
                {
                    self.stop(Some(QpError::Responder(nak)), resources);
                }
            }
            (QpType::Ud | QpType::RawPacket, _) | (_, Body::Datagram { .. }) => {
                let rule = "it is for another type of QP";
                self.receiving(resources).0.report(Fault::Program, "packet", rule);
            }
            (_, body) if body.is_response() => {
                let (mut sending, requester) = self.sending(resources);
                if let Err(error) = requester.receive(&path, packet, &mut sending, now) {
                    self.fail(error, resources);
                }
            }
            _ => {
                // A reply must not overtake the completion of the send that it answers.
                self.sending(resources).0.report_completions();
                let (mut receiving, responder) = self.receiving(resources);
                responder.receive(&path, packet, &mut receiving);
            }
        }
    }
}
