//! The passive end: listening, and answering requests.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::connection::{Connection, Ends, carrying};
use super::handshake::{Handshake, param_of};
use crate::abi::rdma_cm::{ConnParam, event};
use crate::error::{Error, Result};
use crate::kernel::events::Deadline;
use crate::kernel::rdma_cm::CmId;
use crate::verbs::{Context, QueuePair, Rc};

/// The room for private data in a rejection.
const REJECT_DATA: u8 = 148;

/// Takes connection requests on a port. Its descriptor is readable when one is waiting.
///
/// ```
/// # use std::time::Duration;
/// # use bnxt_re::{QpConfig, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_cq(512)?);
/// # let (mut client, mut server) = (pd.create_qp::<Rc>(&QpConfig::new(&cq))?, pd.create_qp(&QpConfig::new(&cq))?);
/// const PATIENCE: Duration = Duration::from_secs(60);
/// let listener = context.listen(([127, 0, 0, 1], 0).into())?;
/// let address = listener.local_addr();
/// let calling = std::thread::spawn(move || client.connect_to(address, b"hello", PATIENCE));
///
/// let request = listener.next_request(PATIENCE)?.expect("the client calls");
/// assert!(request.private_data().starts_with(b"hello"));
/// let mut connection = request.accept(&mut server, b"welcome", PATIENCE)?;
///
/// drop(calling.join());
/// assert!(connection.wait_for_end(PATIENCE)?);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias = "rdma_cm_id")]
pub struct Listener {
    pub(crate) id: CmId,
    address: SocketAddr,
    context: Context,
}

/// A peer's request to connect, from a [`Listener`]. Dropping it refuses the peer.
#[must_use = "dropping a request refuses it"]
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct ConnectRequest {
    id: CmId,
    ends: Ends,
    theirs: ConnParam,
}

impl Context {
    /// Listens on one of this adapter's addresses, or with the wildcard on all of them.
    ///
    /// The ports are RDMA's own, not TCP's. Port 0 picks a free one.
    #[doc(alias("rdma_listen", "rdma_bind_addr"))]
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        const VERB: &str = "listen";
        let id = CmId::new(self.sysfs().host.clone()).map_err(Error::kernel("open_rdma_cm"))?;
        id.bind(address).map_err(Error::kernel(VERB))?;
        let address = Ends::of(&id, self, VERB)?.local;
        id.listen().map_err(Error::kernel(VERB))?;
        Ok(Listener { id, address, context: self.clone() })
    }
}

impl Listener {
    /// The address that it listens on, with the port that was picked.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next request, or `None` if none comes in time. A time-out of zero never blocks.
    #[doc(alias("rdma_get_request", "rdma_get_cm_event"))]
    pub fn next_request(&self, timeout: Duration) -> Result<Option<ConnectRequest>> {
        const VERB: &str = "next_request";
        let deadline = Deadline::after(timeout);
        while let Some(event) = self.id.next_event(deadline).map_err(Error::kernel(VERB))? {
            match event.kind {
                event::CONNECT_REQUEST => {}
                event::DEVICE_REMOVAL => return Err(Error::from_errno(VERB, libc::ENODEV)),
                _ => continue,
            }
            let id = self.id.adopt(event.id).map_err(Error::kernel(VERB))?;
            match Ends::of(&id, &self.context, VERB) {
                Ok(ends) => {
                    return Ok(Some(ConnectRequest { id, ends, theirs: param_of(&event) }));
                }
                // The wildcard takes in the machine's other adapters too.
                Err(error) => tracing::warn!(%error, "refusing a connection request"),
            }
        }
        Ok(None)
    }
}

impl ConnectRequest {
    /// The address that the peer has called.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.ends.local
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.ends.peer
    }

    /// What the peer sent along. The length does not travel, so zeroes follow.
    pub fn private_data(&self) -> &[u8] {
        self.theirs.private_data()
    }

    /// Moves `qp` from INIT to RTS, connected to the peer, and waits for the peer to confirm.
    ///
    /// Post the receives for the peer's first messages before. The peer gets `private_data`, of up
    /// to 196 bytes. After any failure the peer is refused or disconnected, and the QP may need a
    /// [reset](QueuePair::reset).
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        self,
        qp: &mut QueuePair<Rc>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        self.start(qp, private_data)?.finish(qp, timeout)
    }

    pub(crate) fn start(self, qp: &QueuePair<Rc>, private_data: &[u8]) -> Result<Handshake> {
        Handshake::accept(qp, self.id, self.theirs, private_data)
    }

    /// Refuses the request. The peer gets `private_data`, of up to 148 bytes, in its [`Error::Rejected`].
    /// If this fails, the peer is refused without it.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        const VERB: &str = "reject";
        let param = carrying(VERB, private_data, REJECT_DATA)?;
        self.id.reject(param).map_err(Error::kernel(VERB))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectRequest").field(&self.ends.peer).finish()
    }
}
