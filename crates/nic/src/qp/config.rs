//! What a QP is created with, and what can be modified.

use std::fmt;
use std::net::Ipv6Addr;

use crate::mr::{Access, Domain};
use crate::wire::{MAX_MTU, Route};

/// The transport service of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    /// Reliable connection.
    Rc,
    /// Unreliable datagram.
    Ud,
    /// Raw Ethernet. It can be made and modified, but no frame ever comes.
    RawPacket,
}

/// Numbered as in `enum ibv_qp_state`, and in firmware's commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QpState {
    /// Its queues are empty.
    Reset,
    /// It takes receives.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Send queue drained: it starts no new request.
    Sqd,
    /// Send queue error.
    Sqe,
    /// It has stopped, and writes no more CQEs.
    Error,
}

impl QpState {
    /// The state with this number.
    pub fn from_code(code: u8) -> Option<Self> {
        use QpState::*;
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(usize::from(code)).copied()
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// What a QP is for its whole life.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    /// The front end chooses it, as it knows who else is on the network.
    pub number: u32,
    /// The transport service.
    pub qp_type: QpType,
    /// The protection domain. The NIC only compares these.
    pub pd: u32,
    /// The doorbell page that may ring it.
    pub dpi: u32,
    /// What software wants to find in the QP's CQEs.
    pub qp_handle: u64,
    /// The ID of the CQ for sends.
    pub send_cq: u32,
    /// The ID of the CQ for receives.
    pub recv_cq: u32,
    /// Every send counts as signaled.
    pub sq_sig_all: bool,
    /// Its WQEs may name physical addresses by the lkey `0xffffffff`.
    pub reserved_lkey: bool,
}

impl QpConfig {
    pub(crate) fn domain(&self) -> Domain {
        Domain { pd: self.pd, privileged: self.reserved_lkey }
    }
}

/// The attributes of a QP that the NIC works by, as in `struct ibv_qp_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields have verbs' names and codes")]
pub struct QpAttributes {
    pub state: QpState,
    pub access: Access,
    pub qkey: u32,
    pub route: Route,
    /// In bytes.
    pub path_mtu: u32,
    pub dest_qp: u32,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_rd_atomic: u8,
    pub sq_psn: u32,
    pub rq_psn: u32,
}

impl QpAttributes {
    pub(crate) const NEW: Self = Self {
        state: QpState::Reset,
        access: Access::empty(),
        qkey: 0,
        route: Route::between(Ipv6Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        path_mtu: MAX_MTU as u32,
        dest_qp: 0,
        timeout: 0,
        retry_cnt: 0,
        rnr_retry: 0,
        min_rnr_timer: 0,
        max_rd_atomic: 0,
        sq_psn: 0,
        rq_psn: 0,
    };
}
