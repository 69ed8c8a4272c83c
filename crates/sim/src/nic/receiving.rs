//! The receive queue and the memory that a peer reaches, as the transport sees them.

use std::fmt::Display;

use super::cqe::{Cqe, ReceiveStatus, Received, Sender};
use super::keys::{Access, Denial, pieces};
use super::receive_queue::{Receive, ReceiveQueue};
use super::resources::{Identity, Resources};
use crate::ViolationKind::{self, Malformed, Request as Broken};
use crate::events::Event;
use crate::log::Traced;
use crate::memory::Span;
use crate::transport::{Arrival, Refusal, Target};
use crate::wire::{Atomic, Extra, GRH_BYTES, Nak, Packet, Remote, is_ipv4};

const NOTHING: Arrival = Arrival { length: 0, extra: Extra::None, solicited: true, written: false };

/// Where a QP's receives come from.
pub enum Source {
    Own(ReceiveQueue),
    /// An SRQ, by ID.
    Shared(u32),
}

/// One QP's receive side.
pub struct Inbox {
    pub source: Source,
    /// The receive that a message is filling.
    current: Option<Receive>,
    /// The lack of a receive has been reported.
    starved: bool,
}

impl Inbox {
    pub fn new(source: Source) -> Self {
        Self { source, current: None, starved: false }
    }

    pub fn reset(&mut self) {
        (self.current, self.starved) = (None, false);
        if let Source::Own(queue) = &mut self.source {
            queue.reset();
        }
    }

    /// The receive index of a terminal CQE.
    pub fn terminal_index(&self) -> Option<u32> {
        match &self.source {
            Source::Own(queue) => Some(queue.oldest_incomplete(self.current.is_some())),
            Source::Shared(_) => None,
        }
    }
}

/// The async event for a QP that has refused a request.
pub fn event_for(nak: Nak) -> Event {
    match nak {
        Nak::RemoteAccess => Event::QpAccessError,
        Nak::InvalidRequest => Event::QpRequestError,
        Nak::Sequence | Nak::RemoteOperation => Event::QpFatal,
    }
}

/// One QP's receive side, at work.
pub struct Receiving<'a> {
    pub qp: &'a Identity,
    pub access: Access,
    pub inbox: &'a mut Inbox,
    pub resources: &'a mut Resources,
    /// Present on a UD QP.
    pub sender: Option<Sender>,
}

impl Receiving<'_> {
    pub fn report(&mut self, kind: ViolationKind, request: &str, rule: impl Display) {
        let qp = self.qp.number;
        self.resources.log.report(kind, format_args!("QP {qp:#x}, incoming {request}: {rule}"));
    }

    fn end_receive(&mut self, status: ReceiveStatus, arrival: Arrival) {
        let Some(receive) = self.inbox.current.take() else {
            return;
        };
        let cqe = Cqe::receive(&Received {
            qp_handle: self.qp.handle,
            tag: receive.header.tag(),
            from_srq: matches!(self.inbox.source, Source::Shared(_)),
            status,
            arrival,
            sender: self.sender,
        });
        self.resources.complete(self.qp.number, self.qp.receive_cq, cqe, arrival.solicited);
    }

    /// Fails the receive being filled, if there is one.
    fn refuse(&mut self, status: ReceiveStatus, nak: Nak) -> Refusal {
        self.end_receive(status, NOTHING);
        Refusal::Fatal(nak)
    }

    /// Gives back an SRQ entry that is half filled, since the provider flushes none of those.
    pub fn flush_shared(&mut self) {
        if matches!(self.inbox.source, Source::Shared(_)) {
            self.end_receive(ReceiveStatus::Flushed, NOTHING);
        }
    }

    /// Checks the QP's rights, then the key's by `look_up`.
    fn reach(
        &mut self,
        access: Access,
        look_up: impl FnOnce(&Resources) -> Result<Span, Denial>,
    ) -> Result<Span, Refusal> {
        let request = match access {
            Access::REMOTE_READ => "read",
            Access::REMOTE_WRITE => "write",
            _ => "atomic",
        };
        if !self.access.contains(access) {
            self.report(Broken, request, format_args!("the QP lacks {access} access"));
            return Err(self.refuse(ReceiveStatus::LocalAccess, Nak::RemoteAccess));
        }
        look_up(self.resources).map_err(|denial| {
            self.report(Broken, request, denial);
            self.refuse(ReceiveStatus::LocalAccess, Nak::RemoteAccess)
        })
    }

    fn admit(&mut self, wanted: Remote, access: Access) -> Result<Span, Refusal> {
        let pd = self.qp.pd;
        self.reach(access, |resources| resources.keys.admit(pd, wanted, access))
    }

    fn resolve(&mut self, wanted: Remote, access: Access) -> Result<Span, Refusal> {
        let pd = self.qp.pd;
        self.reach(access, |resources| resources.keys.resolve(pd, wanted, access))
    }

    /// Takes a datagram with the right Q_Key. One that finds no receive, or too short a one, is
    /// no reason for the QP to fail.
    pub fn take_datagram(
        &mut self,
        packet: &Packet,
        source_qp: u32,
        extra: Extra,
    ) -> Result<(), Nak> {
        self.sender = Some(Sender { qp: source_qp, ipv4: is_ipv4(packet.headers.route.source) });
        let mut grh = [0; GRH_BYTES];
        grh[GRH_BYTES - packet.ip_header.len()..].copy_from_slice(packet.ip_header);
        let length = (GRH_BYTES + packet.payload.len()) as u32;
        let arrival =
            Arrival { length, extra, solicited: packet.headers.solicited, written: false };
        let taken = self.begin_receive().and_then(|()| {
            self.check_room(length.into())?;
            self.scatter(0, &grh)?;
            self.scatter(GRH_BYTES as u32, packet.payload)?;
            self.finish_receive(arrival)
        });
        match taken {
            Ok(()) | Err(Refusal::NotReady | Refusal::Fatal(Nak::InvalidRequest)) => Ok(()),
            Err(Refusal::Fatal(nak)) => Err(nak),
        }
    }

    fn check_room(&mut self, needed: u64) -> Result<(), Refusal> {
        let capacity = self.inbox.current.as_ref().map_or(0, Receive::capacity);
        if needed <= capacity {
            return Ok(());
        }
        self.report(
            Broken,
            "send",
            format_args!("it needs {needed} bytes or more, and the receive has {capacity}"),
        );
        Err(self.refuse(ReceiveStatus::LocalLength, Nak::InvalidRequest))
    }

    fn copy_in(&self, offset: u32, data: &[u8]) -> Result<(), Denial> {
        let (Some(receive), keys) = (&self.inbox.current, &self.resources.keys) else {
            return Ok(());
        };
        // A message's length is unknown until it ends, so only each buffer's start is vouched for.
        let pieces = pieces(receive.buffers(), offset, data.len() as u32);
        for (piece, buffer) in pieces.zip(receive.buffers()) {
            if piece.address == buffer.address {
                keys.admit(receive.pd, piece, Access::LOCAL_WRITE)?;
            }
        }
        keys.scatter(receive.pd, receive.buffers(), offset, data)
    }
}

impl Target for Receiving<'_> {
    fn begin_receive(&mut self) -> Result<(), Refusal> {
        self.inbox.current = match &mut self.inbox.source {
            Source::Own(queue) => queue.take(),
            Source::Shared(id) => self.resources.srqs.get_mut(id).and_then(|srq| srq.take()),
        };
        let was_starved = std::mem::replace(&mut self.inbox.starved, self.inbox.current.is_none());
        let Some(receive) = &self.inbox.current else {
            if !was_starved {
                self.report(Broken, "message", "no receive is posted");
            }
            return Err(Refusal::NotReady);
        };
        self.resources.log.trace(|| Traced::Receive { qp: self.qp.number, bytes: receive.bytes() });
        receive.check().map_err(|rule| {
            self.report(Malformed, "message, at its receive WQE", rule);
            self.refuse(ReceiveStatus::LocalOperation, Nak::RemoteOperation)
        })
    }

    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), Refusal> {
        self.check_room(u64::from(offset) + data.len() as u64)?;
        self.copy_in(offset, data).map_err(|denial| {
            self.report(Broken, "send, at its receive", denial);
            self.refuse(ReceiveStatus::LocalProtection, Nak::RemoteOperation)
        })
    }

    fn finish_receive(&mut self, arrival: Arrival) -> Result<(), Refusal> {
        if let Extra::Invalidate(key) = arrival.extra
            && let Err(denial) = self.resources.keys.invalidate(self.qp.pd, key)
        {
            self.report(Broken, "send with invalidate", denial);
            return Err(self.refuse(ReceiveStatus::MemoryOperation, Nak::InvalidRequest));
        }
        self.end_receive(ReceiveStatus::Ok, arrival);
        Ok(())
    }

    fn check_write(&mut self, target: Remote) -> Result<(), Refusal> {
        self.admit(target, Access::REMOTE_WRITE).map(drop)
    }

    fn write(&mut self, target: Remote, data: &[u8]) -> Result<(), Refusal> {
        self.resolve(target, Access::REMOTE_WRITE).map(|span| span.write(0, data))
    }

    fn check_read(&mut self, source: Remote) -> Result<(), Refusal> {
        self.admit(source, Access::REMOTE_READ).map(drop)
    }

    fn recheck_read(&mut self, source: Remote) -> Result<(), Refusal> {
        self.resolve(source, Access::REMOTE_READ).map(drop)
    }

    fn read(&mut self, source: Remote, out: &mut [u8]) {
        self.resources.keys.gather(self.qp.pd, [source].into_iter(), 0, out);
    }

    fn atomic(&mut self, atomic: Atomic) -> Result<u64, Refusal> {
        const UNALIGNED: &str = "an atomic's address must be a multiple of 8";
        if !self.resources.model.has_atomics() {
            return Err(self.invalid_request("this chip has no atomics"));
        }
        if !atomic.address.is_multiple_of(Atomic::BYTES.into()) {
            return Err(self.invalid_request(UNALIGNED));
        }
        let word = self.admit(atomic.target(), Access::REMOTE_ATOMIC)?;
        word.update(|original| atomic.apply(original))
            .ok_or_else(|| self.invalid_request(UNALIGNED))
    }

    fn invalid_request(&mut self, rule: &str) -> Refusal {
        self.report(Broken, "request", rule);
        self.refuse(ReceiveStatus::RemoteInvalidRequest, Nak::InvalidRequest)
    }
}
