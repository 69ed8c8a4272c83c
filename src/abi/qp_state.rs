//! Queue pair states, and the attributes that each move between them takes.

use std::fmt;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum QpType {
    Rc = 2,
    Ud = 4,
    RawPacket = 8,
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
#[doc(alias = "ibv_qp_state")]
pub enum QpState {
    /// New, or reset. It takes no requests.
    #[doc(alias = "IBV_QPS_RESET")]
    Reset = 0,
    /// It takes receives, but does not carry them out.
    #[doc(alias = "IBV_QPS_INIT")]
    Init = 1,
    /// RTR: it receives.
    #[doc(alias = "IBV_QPS_RTR")]
    ReadyToReceive = 2,
    /// RTS: it sends and receives.
    #[doc(alias = "IBV_QPS_RTS")]
    ReadyToSend = 3,
    /// SQD: it starts no more sends.
    #[doc(alias = "IBV_QPS_SQD")]
    SendQueueDrained = 4,
    /// SQE: a datagram could not be sent.
    #[doc(alias = "IBV_QPS_SQE")]
    SendQueueError = 5,
    /// It has failed, and flushes every request.
    #[doc(alias = "IBV_QPS_ERR")]
    Error = 6,
}

impl QpState {
    pub(crate) fn from_kernel(state: u8) -> Option<Self> {
        use QpState::*;
        [Reset, Init, ReadyToReceive, ReadyToSend, SendQueueDrained, SendQueueError, Error]
            .get(usize::from(state))
            .copied()
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u8)]
#[doc(alias = "ibv_mtu")]
pub enum Mtu {
    /// 256 bytes.
    #[doc(alias = "IBV_MTU_256")]
    Bytes256 = 1,
    /// 512 bytes.
    #[doc(alias = "IBV_MTU_512")]
    Bytes512 = 2,
    /// 1024 bytes.
    #[doc(alias = "IBV_MTU_1024")]
    Bytes1024 = 3,
    /// 2048 bytes.
    #[doc(alias = "IBV_MTU_2048")]
    Bytes2048 = 4,
    /// 4096 bytes.
    #[doc(alias = "IBV_MTU_4096")]
    Bytes4096 = 5,
}

impl Mtu {
    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    pub(crate) fn from_kernel(mtu: u8) -> Option<Self> {
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096]
            .into_iter()
            .find(|known| *known as u8 == mtu)
    }
}

bitflags::bitflags! {
    /// Which attributes a modification sets.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QpMask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

macro_rules! mask {
    ($($name:ident)*) => { QpMask::empty()$(.union(QpMask::$name))* };
}

/// The required and the optional attributes of a move, if there is such a move.
fn attributes_of(qp_type: QpType, from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpState::{
        Error, Init, ReadyToReceive as Rtr, ReadyToSend as Rts, Reset, SendQueueDrained as Sqd,
        SendQueueError as Sqe,
    };
    let pick = |rc, ud| match qp_type {
        QpType::Rc => rc,
        QpType::Ud => ud,
        QpType::RawPacket => mask!(),
    };
    let initial = pick(mask!(PKEY_INDEX PORT ACCESS_FLAGS), mask!(PKEY_INDEX PORT QKEY));
    let running = pick(
        mask!(CUR_STATE ACCESS_FLAGS ALT_PATH PATH_MIG_STATE MIN_RNR_TIMER),
        mask!(CUR_STATE QKEY),
    );
    let path = mask!(AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER);
    let retries = mask!(TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC);
    let drained = mask!(PORT AV MAX_DEST_RD_ATOMIC ALT_PATH ACCESS_FLAGS PKEY_INDEX)
        | mask!(MIN_RNR_TIMER PATH_MIG_STATE)
        | retries;
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (mask!(), mask!()),
        (Reset, Init) => (initial | mask!(PORT), mask!()),
        (Init, Init) => (mask!(), initial),
        (Init, Rtr) => (
            pick(path, mask!()),
            pick(mask!(ALT_PATH ACCESS_FLAGS PKEY_INDEX), mask!(PKEY_INDEX QKEY)),
        ),
        (Rtr, Rts) => (pick(retries | mask!(SQ_PSN), mask!(SQ_PSN)), running),
        (Rts | Sqd, Rts) => (mask!(), running),
        (Rts, Sqd) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
        (Sqd, Sqd) => (mask!(), pick(drained, mask!(PKEY_INDEX QKEY))),
        (Sqe, Rts) => (mask!(), pick(mask!(), running)),
        _ => return None,
    })
}

/// Holds a modification against the state table.
///
/// The kernel driver does so only if the mask has `STATE`, and says no more than `EINVAL`.
pub fn check_move(qp_type: QpType, from: QpState, to: QpState, mask: QpMask) -> Result<()> {
    let refuse = |reason: String| Err(Error::invalid("modify_qp", reason));
    // Where a rate limit is allowed depends on the kernel's age, so the kernel decides.
    if mask == QpMask::RATE_LIMIT {
        return Ok(());
    }
    let Some((required, optional)) = attributes_of(qp_type, from, to) else {
        return refuse(format!("a QP cannot move from {from} to {to}"));
    };
    let faults = [
        ("missing", required - mask),
        ("surplus", mask - required - optional - mask!(STATE RATE_LIMIT)),
    ];
    let mut reason = String::new();
    for (fault, attributes) in faults.into_iter().filter(|(_, which)| !which.is_empty()) {
        reason += &format!("; {fault} attributes: ");
        bitflags::parser::to_writer(&attributes, &mut reason).expect("a String takes any text");
    }
    if reason.is_empty() { Ok(()) } else { refuse(format!("bad mask for {from} to {to}{reason}")) }
}
