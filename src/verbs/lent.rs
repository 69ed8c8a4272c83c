//! Lending a buffer to a peer, which writes into it.

use std::fmt;

use super::buffer::{Buffer, Exposed};
use crate::error::{Refused, Result};
use crate::wqe::header::Remote;

/// A [`Buffer`] that peers may write to. It shows no bytes until it is reclaimed.
///
/// Dropping it ends the peers' access, and then drops the buffer.
///
/// ```
/// # use bnxt_re::{QpConfig, Rc, Request};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(256)?);
/// # let mut peer = pd.create_qp::<Rc>(&QpConfig::new(&cq))?;
/// # peer.connect(&peer.endpoint()?, &peer.endpoint()?)?;
/// let lent = pd.buffer(8)?.lend()?;
/// peer.send.post(Request::write(b"in place", lent.remote()))?;
/// cq.wait(std::time::Duration::MAX)?;
/// assert_eq!(&lent.reclaim()?[..], b"in place");
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[must_use = "dropping a lent buffer ends the peers' access"]
pub struct LentBuffer(Exposed);

impl Buffer {
    /// Lets peers write to the bytes that the buffer derefs to, and to no others.
    ///
    /// This registers those bytes under a key of their own, which is a system call. It pays for
    /// large values; small ones are cheaper to receive.
    #[doc(alias("rdma_reg_write", "ibv_bind_mw"))]
    pub fn lend(self) -> Result<LentBuffer, Refused<Buffer>> {
        self.expose_for_writes().map(LentBuffer)
    }
}

impl LentBuffer {
    /// The address and the rkey by which a peer writes to the first byte.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> Remote {
        self.0.remote()
    }

    /// Kills the key, and gives the buffer back with whatever peers have written so far.
    ///
    /// Call it when the peer has said that it is done, as by a write with an immediate. A write that
    /// comes later changes nothing, and fails the QP that carries it.
    #[doc(alias("ibv_dereg_mr", "rdma_dereg_mr"))]
    pub fn reclaim(self) -> Result<Buffer, Refused<Self>> {
        self.0.close().map_err(|refused| refused.map(Self))
    }
}

impl fmt::Debug for LentBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LentBuffer").field(&self.remote()).finish()
    }
}
