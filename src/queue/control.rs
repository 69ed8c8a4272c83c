//! What a work queue and its poller need from their QP. All of it is on the slow path.

use crate::abi::qp_state::Mtu;
use crate::error::Result;

/// What a send queue learns when its QP is first ready to send.
#[derive(Clone, Copy)]
pub struct SendSettings {
    pub first_psn: u32,
    pub mtu: Mtu,
    pub max_message: u32,
}

/// The QP of a work queue. It keeps the rings mapped.
pub trait QpControl: Send + Sync {
    /// Fails if the QP's state takes no sends.
    fn open_for_sends(&self) -> Result<SendSettings>;

    /// Fails if the QP's state takes no receives.
    fn open_for_receives(&self) -> Result<()>;

    /// Moves the QP from RTS to RTS.
    fn prevent_stall(&self);

    /// Offers the QP a doorbell that it has diverted. Returns false if the caller is to ring it.
    ///
    /// In INIT the QP holds it until RTR. In ERR it has the new requests flushed.
    fn take_doorbell(&self, doorbell: u64) -> bool;

    /// Makes sure that the device has stopped with the QP, for the poller of the CQ `cq_id`.
    /// Returns false if the kernel refuses.
    fn stop(&self, evidence: Evidence, cq_id: u32) -> bool;

    /// Asks the kernel whether the QP has failed with nothing to show for it so far.
    fn has_failed_silently(&self) -> bool;
}

/// What shows that a QP has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// An error CQE or an async event. The device may still be at work on other requests.
    Failure,
    /// A terminal CQE. The device has stopped, as far as that CQ goes.
    Terminal,
}

/// Proof that the device has stopped with a QP, so that its buffers may be handed back.
pub struct Stopped<Handle>(Handle);

impl<Handle: Copy> Stopped<Handle> {
    /// # Safety
    /// The device must not touch the QP's requests again, nor any that are posted before this
    /// is used.
    #[expect(unsafe_code, reason = "memory safety rests on the claim")]
    pub(crate) unsafe fn new(handle: Handle) -> Self {
        Self(handle)
    }

    pub fn handle(&self) -> Handle {
        self.0
    }
}
