//! What a completion says, numbered as verbs numbers it.

use std::fmt;

/// What a completed request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
#[doc(alias = "ibv_wc_opcode")]
pub enum Opcode {
    /// A send of any kind.
    #[doc(alias = "IBV_WC_SEND")]
    Send = 0,
    /// An RDMA write.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write = 1,
    /// An RDMA read.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read = 2,
    /// An atomic compare and swap.
    #[doc(alias = "IBV_WC_COMP_SWAP")]
    CompareSwap = 3,
    /// An atomic fetch and add.
    #[doc(alias = "IBV_WC_FETCH_ADD")]
    FetchAdd = 4,
    /// A receive.
    #[doc(alias = "IBV_WC_RECV")]
    Receive = 128,
    /// A receive that a write with an immediate used up. Its buffer got no data.
    #[doc(alias = "IBV_WC_RECV_RDMA_WITH_IMM")]
    ReceiveWrite = 129,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
#[doc(alias("ibv_wc_status", "ibv_wc_status_str"))]
pub enum Status {
    /// It succeeded.
    #[doc(alias = "IBV_WC_SUCCESS")]
    Success = 0,
    /// The message did not fit the receive buffer, or was too long to send.
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    LocalLength = 1,
    /// The adapter found the request inconsistent with the QP.
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    LocalOperation = 2,
    /// A local buffer's key, bounds or access rights were wrong.
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    LocalProtection = 4,
    /// The QP failed or was reset before the request was done.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    Flushed = 5,
    /// A key could not be bound or invalidated.
    #[doc(alias = "IBV_WC_MW_BIND_ERR")]
    MemoryOperation = 6,
    /// The peer sent a response that made no sense.
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    BadResponse = 7,
    /// A write with an immediate was aimed at memory that it may not touch.
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    LocalAccess = 8,
    /// The responder found the request invalid, or too long for its buffer.
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    RemoteInvalidRequest = 9,
    /// The remote key, bounds or access rights were wrong.
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    RemoteAccess = 10,
    /// The responder failed for a reason of its own.
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    RemoteOperation = 11,
    /// The peer did not answer.
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    RetryExceeded = 12,
    /// The peer had no receive posted.
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    RnrRetryExceeded = 13,
    /// Some other error.
    #[doc(alias = "IBV_WC_GENERAL_ERR")]
    General = 21,
}

impl Status {
    pub(crate) fn of_send(status: u8) -> Self {
        match status {
            0 => Self::Success,
            1 => Self::BadResponse,
            2 => Self::LocalLength,
            3 => Self::LocalOperation,
            4 => Self::LocalProtection,
            5 => Self::MemoryOperation,
            6 => Self::RemoteInvalidRequest,
            7 => Self::RemoteAccess,
            8 => Self::RemoteOperation,
            9 => Self::RnrRetryExceeded,
            10 => Self::RetryExceeded,
            11 => Self::Flushed,
            _ => Self::General,
        }
    }

    pub(crate) fn of_receive(status: u8) -> Self {
        match status {
            0 => Self::Success,
            1 => Self::LocalAccess,
            2 => Self::LocalLength,
            3 => Self::LocalProtection,
            4 => Self::LocalOperation,
            5 => Self::MemoryOperation,
            6 => Self::RemoteInvalidRequest,
            7 | 8 => Self::Flushed,
            _ => Self::General,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::LocalLength => "the message is too long for the buffer or the QP",
            Self::LocalOperation => "the request does not suit the QP",
            Self::LocalProtection => "a local buffer's key, bounds or access rights are wrong",
            Self::Flushed => "flushed, because the QP failed or was reset",
            Self::MemoryOperation => "a key could not be bound or invalidated",
            Self::BadResponse => "the peer's response makes no sense",
            Self::LocalAccess => "the peer wrote to memory that it may not touch",
            Self::RemoteInvalidRequest => "the responder found the request invalid or too long",
            Self::RemoteAccess => "the remote key, bounds or access rights are wrong",
            Self::RemoteOperation => "the responder could not carry out the request",
            Self::RetryExceeded => "the peer does not answer; check its QP number, GID and state",
            Self::RnrRetryExceeded => "the peer has no receive posted",
            Self::General => "the adapter reports an unknown error",
        })
    }
}

impl std::error::Error for Status {}
