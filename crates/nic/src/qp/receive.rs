//! The receive queue and the memory that a peer reaches, as the transport sees them.

use std::fmt::Display;
use std::time::Duration;

use super::config::{QpAttributes, QpConfig, QpType};
use super::resources::Resources;
use crate::event::{Entry, Fault};
use crate::hsi::cqe::{Cqe, NO_INDEX, ReceiveStatus, Received, Sender};
use crate::mr::{Access, Denial, Domain, Keys, pieces};
use crate::queue::{ReceiveQueue, ReceiveWqe};
use crate::transport::{Message, Refusal, Target, rnr_delay};
use crate::wire::{Atomic, GRH_BYTES, ImmOrInv, Nak, Packet, Sge, is_ipv4};

/// What the CQE of a failed receive says. It counts as solicited, as every error does.
const NO_MESSAGE: Message =
    Message { length: 0, imm_or_inv: ImmOrInv::None, solicited: true, is_write: false };
/// RNR NAKs are flow control in a good program, until they add up to this long a wait.
const SUSPICIOUS_RNR_WAIT: Duration = Duration::from_secs(5);

/// Where a QP's receives come from.
pub enum Receives {
    Rq(ReceiveQueue),
    /// An SRQ, by ID.
    Srq(u32),
}

/// One QP's receive side.
pub struct ReceiveSide {
    pub receives: Receives,
    /// The receive that a message is filling.
    current: Option<ReceiveWqe>,
    /// How long senders have been told to wait, since a message first found no receive.
    rnr_wait: Option<Duration>,
}

impl ReceiveSide {
    pub fn new(receives: Receives) -> Self {
        Self { receives, current: None, rnr_wait: None }
    }

    /// Empties the RQ. An SRQ's entry that is half filled gets no CQE.
    pub fn reset(&mut self) {
        (self.current, self.rnr_wait) = (None, None);
        if let Receives::Rq(queue) = &mut self.receives {
            queue.reset();
        }
    }

    pub fn uses_srq(&self) -> bool {
        matches!(self.receives, Receives::Srq(_))
    }

    /// The index of the RQ's oldest entry that has no CQE.
    pub fn rq_cons_idx(&self) -> u16 {
        match &self.receives {
            Receives::Rq(queue) => queue.oldest_incomplete(self.current.is_some()) as u16,
            Receives::Srq(_) => NO_INDEX,
        }
    }
}

/// One QP's receive side, with what it needs to carry out a peer's requests.
pub struct Receiving<'a> {
    pub qp: &'a QpConfig,
    pub attributes: &'a QpAttributes,
    pub side: &'a mut ReceiveSide,
    pub resources: &'a mut Resources,
    /// Present on a UD QP.
    pub sender: Option<Sender>,
}

impl Receiving<'_> {
    pub fn report(&mut self, kind: Fault, request: &str, rule: impl Display) {
        let qp = self.qp.number;
        self.resources.events.report(kind, format_args!("QP {qp:#x}, incoming {request}: {rule}"));
    }

    fn end_receive(&mut self, status: ReceiveStatus, message: Message) {
        let Some(receive) = self.side.current.take() else {
            return;
        };
        let cqe = Cqe::receive(&Received {
            qp_handle: self.qp.qp_handle,
            wr_id: receive.header.wr_id(),
            from_srq: self.side.uses_srq(),
            status,
            message,
            sender: self.sender,
        });
        self.resources.complete(self.qp.number, self.qp.recv_cq, cqe, message.solicited);
    }

    /// Reports the first message in a row that finds no receive, and a long wait for one.
    fn report_no_receive(&mut self) {
        const RULE: &str = "no receive is posted";
        self.resources.counters.rx_out_of_buffer += 1;
        let (before, is_rc) = (self.side.rnr_wait, self.qp.qp_type == QpType::Rc);
        let wait = before.unwrap_or_default() + rnr_delay(self.attributes.min_rnr_timer);
        self.side.rnr_wait = Some(wait);
        match before {
            None => self.report(if is_rc { Fault::Rnr } else { Fault::Program }, "message", RULE),
            Some(before) if is_rc && (before..wait).contains(&SUSPICIOUS_RNR_WAIT) => {
                let rule =
                    format_args!("{RULE}, and its sender has waited {SUSPICIOUS_RNR_WAIT:?}");
                self.report(Fault::Program, "message", rule);
            }
            Some(_) => {}
        }
    }

    /// Fails the receive being filled, if there is one.
    fn refuse(&mut self, status: ReceiveStatus, nak: Nak) -> Refusal {
        self.end_receive(status, NO_MESSAGE);
        Refusal::Fatal(nak)
    }

    /// Gives back an SRQ entry that is half filled, since the provider flushes none of those.
    pub fn flush_srq_entry(&mut self) {
        if self.side.uses_srq() {
            self.end_receive(ReceiveStatus::Flushed, NO_MESSAGE);
        }
    }

    /// Checks the QP's rights, and then lets `action` use the peer's rkey.
    fn with_rkey<T>(
        &mut self,
        access: Access,
        action: impl FnOnce(&Keys, Domain) -> Result<T, Denial>,
    ) -> Result<T, Refusal> {
        let request = match access {
            Access::REMOTE_READ => "read",
            Access::REMOTE_WRITE => "write",
            _ => "atomic",
        };
        if !self.attributes.access.contains(access) {
            self.report(Fault::Program, request, format_args!("the QP lacks {access} access"));
        } else {
            match action(&self.resources.keys, Domain { pd: self.qp.pd, privileged: false }) {
                Ok(result) => return Ok(result),
                Err(denial) => self.report(Fault::Program, request, denial),
            }
        }
        Err(self.refuse(ReceiveStatus::LocalAccess, Nak::RemoteAccess))
    }

    fn admit(&mut self, wanted: Sge, access: Access) -> Result<(), Refusal> {
        self.with_rkey(access, |keys, domain| keys.admit(domain, wanted, access).map(drop))
    }

    /// Takes a datagram with the right Q_Key. One that finds no receive, or too short a one, is
    /// no reason for the QP to fail.
    pub fn take_datagram(
        &mut self,
        packet: &Packet,
        (qp, mac): (u32, [u8; 6]),
        imm_or_inv: ImmOrInv,
    ) -> Result<(), Nak> {
        self.sender = Some(Sender { qp, mac, ipv6: !is_ipv4(packet.headers.route.source) });
        let mut grh = [0; GRH_BYTES];
        grh[GRH_BYTES - packet.ip_header.len()..].copy_from_slice(packet.ip_header);
        let length = (GRH_BYTES + packet.payload.len()) as u32;
        let message =
            Message { length, imm_or_inv, solicited: packet.headers.solicited, is_write: false };
        let taken = self.begin_receive().and_then(|()| {
            self.check_room(length.into())?;
            self.scatter(0, &grh)?;
            self.scatter(GRH_BYTES as u32, packet.payload)?;
            self.finish_receive(message)
        });
        match taken {
            Ok(()) | Err(Refusal::Rnr | Refusal::Fatal(Nak::InvalidRequest)) => Ok(()),
            Err(Refusal::Fatal(nak)) => Err(nak),
        }
    }

    fn check_room(&mut self, needed: u64) -> Result<(), Refusal> {
        let capacity = self.side.current.as_ref().map_or(0, ReceiveWqe::capacity);
        if needed <= capacity {
            return Ok(());
        }
        self.report(
            Fault::Program,
            "send",
            format_args!("it needs {needed} bytes or more, and the receive has {capacity}"),
        );
        Err(self.refuse(ReceiveStatus::LocalLength, Nak::InvalidRequest))
    }

    fn copy_in(&self, offset: u32, data: &[u8]) -> Result<(), Denial> {
        let (Some(receive), keys) = (&self.side.current, &self.resources.keys) else {
            return Ok(());
        };
        let domain = Domain { pd: receive.pd, ..self.qp.domain() };
        // A message's length is unknown until it ends, so only each buffer's start is checked.
        let pieces = pieces(receive.sges(), offset, data.len() as u32);
        for (piece, buffer) in pieces.zip(receive.sges()) {
            if piece.address == buffer.address {
                keys.admit(domain, piece, Access::LOCAL_WRITE)?;
            }
        }
        keys.scatter(domain, receive.sges(), offset, data)
    }
}

impl Target for Receiving<'_> {
    fn begin_receive(&mut self) -> Result<(), Refusal> {
        let Resources { srqs, events, .. } = self.resources;
        self.side.current = match &mut self.side.receives {
            Receives::Rq(queue) => queue.take(),
            Receives::Srq(id) => srqs.get_mut(id).and_then(|srq| srq.take(events)),
        };
        let Some(receive) = &self.side.current else {
            self.report_no_receive();
            return Err(Refusal::Rnr);
        };
        self.side.rnr_wait = None;
        events.trace(self.qp.number, Entry::ReceiveWqe, || receive.bytes());
        receive.check().map_err(|rule| {
            self.report(Fault::Provider, "message, at its receive WQE", rule);
            self.refuse(ReceiveStatus::LocalOperation, Nak::RemoteOperation)
        })
    }

    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), Refusal> {
        self.check_room(u64::from(offset) + data.len() as u64)?;
        self.copy_in(offset, data).map_err(|denial| {
            self.report(Fault::Program, "send, at its receive", denial);
            self.refuse(ReceiveStatus::LocalProtection, Nak::RemoteOperation)
        })
    }

    fn finish_receive(&mut self, message: Message) -> Result<(), Refusal> {
        if let ImmOrInv::Invalidate(key) = message.imm_or_inv
            && let Err(denial) = self.resources.keys.invalidate(self.qp.pd, key)
        {
            self.report(Fault::Program, "send with invalidate", denial);
            return Err(self.refuse(ReceiveStatus::MemoryOperation, Nak::InvalidRequest));
        }
        self.end_receive(ReceiveStatus::Ok, message);
        Ok(())
    }

    fn check_write(&mut self, target: Sge) -> Result<(), Refusal> {
        self.admit(target, Access::REMOTE_WRITE)
    }

    fn write(&mut self, target: Sge, data: &[u8]) -> Result<(), Refusal> {
        let access = Access::REMOTE_WRITE;
        self.with_rkey(access, |keys, domain| {
            keys.resolve(domain, target, access).map(|span| span.write(data))
        })
    }

    fn check_read(&mut self, source: Sge) -> Result<(), Refusal> {
        self.admit(source, Access::REMOTE_READ)
    }

    fn recheck_read(&mut self, source: Sge) -> Result<(), Refusal> {
        let access = Access::REMOTE_READ;
        self.with_rkey(access, |keys, domain| keys.resolve(domain, source, access).map(drop))
    }

    fn read(&mut self, source: Sge, out: &mut [u8]) {
        self.resources.keys.gather(self.qp.domain(), [source].into_iter(), 0, out);
    }

    fn atomic(&mut self, atomic: Atomic) -> Result<u64, Refusal> {
        const UNALIGNED: &str = "an atomic's address must be a multiple of 8";
        if !self.resources.config.chip.has_atomics() {
            return Err(self.invalid_request("this chip has no atomics"));
        }
        if !atomic.address.is_multiple_of(Atomic::BYTES.into()) {
            return Err(self.invalid_request(UNALIGNED));
        }
        let original = self.with_rkey(Access::REMOTE_ATOMIC, |keys, domain| {
            let word = keys.admit(domain, atomic.target(), Access::REMOTE_ATOMIC)?;
            Ok(word.update(|original| atomic.apply(original)))
        })?;
        original.ok_or_else(|| self.invalid_request(UNALIGNED))
    }

    fn invalid_request(&mut self, rule: &str) -> Refusal {
        self.report(Fault::Program, "request", rule);
        self.refuse(ReceiveStatus::RemoteInvalidRequest, Nak::InvalidRequest)
    }
}
