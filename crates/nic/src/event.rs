//! What the NIC tells its front end.

use std::collections::VecDeque;
use std::fmt::Arguments;

use crate::transport::SendError;
use crate::wire::Nak;

/// A notification, an error, or an explanation that hardware would not give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed CQ has a new CQE. It gives no other notification until the next ARMENA.
    CqNotification {
        /// The CQ's ID.
        cq: u32,
        /// What the next arm must carry.
        toggle: u8,
    },
    /// An armed SRQ has fallen below its limit. It gives no other event until the next ARMENA.
    SrqLimit {
        /// The SRQ's ID.
        srq: u32,
        /// What the next arm must carry.
        toggle: u8,
    },
    /// A CQE found no room, and the CQ takes no more.
    CqOverflow {
        /// The CQ's ID.
        cq: u32,
    },
    /// A QP has entered the error state.
    QpError {
        /// The QP's number.
        qp: u32,
        /// Absent if the QP uses an SRQ and was told to stop: "last WQE reached".
        cause: Option<QpError>,
        /// How many send WQEs have completed, modulo the ring's depth.
        sq_cons_idx: u16,
        /// The oldest entry of the RQ that has no CQE.
        rq_cons_idx: u16,
    },
    /// A rule was broken.
    Violation {
        /// Who broke it.
        kind: Fault,
        /// The queue and request at fault, and the rule.
        message: String,
    },
    /// The NIC has read an entry of a ring. It says so only after `set_tracing`.
    Fetched {
        /// The QP's number.
        qp: u32,
        /// What kind of entry it is.
        entry: Entry,
        /// All of it, as far as its size says.
        bytes: Vec<u8>,
    },
}

/// Why a QP has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpError {
    /// One of its own requests has failed.
    Requester(SendError),
    /// It has refused a peer's request with this NAK.
    Responder(Nak),
    /// One of its CQEs found no room.
    CqOverflow,
    /// A test has asked for it.
    Internal,
}

/// Who is to blame for a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A well-formed request broke a rule of verbs.
    Program,
    /// A WQE, retransmit entry or doorbell was malformed.
    Provider,
    /// An RC message found no receive posted. Its sender tries again, so good programs do this.
    Rnr,
}

/// A kind of entry that software writes for the NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A send WQE.
    SendWqe,
    /// The PSN or MSN entry of the send WQE before it.
    Retransmit,
    /// A receive WQE.
    ReceiveWqe,
}

/// The events that the front end has not taken yet.
#[derive(Default)]
pub struct Events {
    pub queue: VecDeque<Event>,
    pub tracing: bool,
}

impl Events {
    pub fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    #[cold]
    pub fn report(&mut self, kind: Fault, message: Arguments) {
        self.push(Event::Violation { kind, message: message.to_string() });
    }

    pub fn trace(&mut self, qp: u32, entry: Entry, bytes: impl FnOnce() -> Vec<u8>) {
        if self.tracing {
            self.push(Event::Fetched { qp, entry, bytes: bytes() });
        }
    }
}
