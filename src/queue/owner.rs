//! What a queue needs from its QP. None of it is on the common path.

use crate::abi::qp_state::Mtu;
use crate::error::Result;

/// What a send queue learns when its QP is first ready to send.
#[derive(Clone, Copy)]
pub struct SendSettings {
    pub first_psn: u32,
    pub mtu: Mtu,
    pub max_message: u32,
}

/// The QP of a queue. It keeps the rings mapped.
pub trait Owner: Send + Sync {
    /// Fails if the QP's state takes no sends.
    fn open_for_sends(&self) -> Result<SendSettings>;

    /// Fails if the QP's state takes no receives.
    fn open_for_receives(&self) -> Result<()>;

    /// Moves the QP from RTS to RTS.
    fn prevent_stall(&self);

    /// Makes sure that the device has stopped with the QP. Returns false if the kernel refuses.
    fn stop(&self, evidence: Evidence) -> bool;
}

/// What shows that a QP has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    /// An error CQE or an async event. The device may still be at work on other requests.
    Failure,
    /// A terminal CQE. The device has stopped, as far as that CQ goes.
    Terminal,
}
