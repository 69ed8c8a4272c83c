//! An established connection, and its end.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::abi::qp_state::QpState;
use crate::abi::rdma_cm::{ConnParam, Event, event};
use crate::error::{Error, Refused, Result};
use crate::kernel::events::Deadline;
use crate::kernel::rdma_cm::CmId;
use crate::verbs::{Context, QpAttributes, QueuePair, Rc};

/// Keeps a queue pair connected. Dropping it disconnects, but leaves the QP's state alone.
///
/// Its descriptor becomes readable when the peer may have disconnected.
#[must_use = "dropping a connection disconnects"]
#[doc(alias = "rdma_cm_id")]
pub struct Connection {
    pub(crate) id: CmId,
    pub(super) ends: Ends,
    pub(super) private_data: Vec<u8>,
    pub(super) qp_number: u32,
    pub(super) ended: bool,
}

/// The addresses of an ID.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Ends {
    /// Fails if the ID's address has tied it to another adapter than `context`.
    pub fn of(id: &CmId, context: &Context, verb: &'static str) -> Result<Self> {
        let route = id.route().map_err(Error::kernel(verb))?;
        let ends = route.source.get().zip(route.destination.get());
        let (local, peer) = ends.ok_or_else(|| Error::device(verb, "an address is not IP"))?;
        let guid = route.node_guid.get();
        if guid != 0 && Some(guid) != context.sysfs().guid() {
            let reason = format!("{} is on another adapter than {}", local.ip(), context.name());
            return Err(Error::invalid(verb, reason));
        }
        Ok(Self { local, peer })
    }
}

/// Parameters that carry `private_data`, of which the message has room for `limit` bytes.
pub(super) fn carrying(verb: &'static str, private_data: &[u8], limit: u8) -> Result<ConnParam> {
    let length = private_data.len();
    if length > limit.into() {
        return Err(Error::limit(verb, "private_data's length", length as u64, limit.into()));
    }
    let mut param = ConnParam { private_data_len: length as u8, ..ConnParam::default() };
    param.private_data[..length].copy_from_slice(private_data);
    Ok(param)
}

/// The kernel leaves the reply to the program, and the peer waits a minute or more without it.
pub(super) fn answer_disconnection(id: &CmId, event: &Event) {
    if event.kind == event::DISCONNECTED {
        // The connection has ended whether or not this succeeds.
        _ = id.disconnect();
    }
}

impl Connection {
    /// This end's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// The other end's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.peer
    }

    /// What the peer sent with its request or acceptance. The length does not travel, so zeroes
    /// follow.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Whether the peer has disconnected or died, or does so in time. A time-out of zero never
    /// blocks.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub fn wait_for_end(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Deadline::after(timeout);
        let kernel = Error::kernel("wait_for_end");
        while !self.ended {
            let Some(event) = self.id.next_event(deadline).map_err(&kernel)? else {
                return Ok(false);
            };
            answer_disconnection(&self.id, &event);
            self.ended =
                matches!(event.kind, event::DISCONNECTED | event::REJECTED | event::DEVICE_REMOVAL);
        }
        Ok(true)
    }

    /// Disconnects, and moves the connection's `qp` to the error state, which flushes its requests.
    #[expect(clippy::result_large_err, reason = "the error is the connection itself")]
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(self, qp: &QueuePair<Rc>) -> Result<(), Refused<Self>> {
        self.end(qp).map_err(|error| Refused::new(error, self))
    }

    fn end(&self, qp: &QueuePair<Rc>) -> Result<()> {
        const VERB: &str = "disconnect";
        if qp.number() != self.qp_number {
            let reason =
                format!("the connection is of QP {:#x}, not {:#x}", self.qp_number, qp.number());
            return Err(Error::invalid(VERB, reason));
        }
        qp.modify(&QpAttributes::new().state(QpState::Error))?;
        if self.ended {
            return Ok(());
        }
        self.id.disconnect().map_err(Error::kernel(VERB))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.ends.local).field(&self.ends.peer).finish()
    }
}
