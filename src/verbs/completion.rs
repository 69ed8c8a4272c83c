//! What a poll returns.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::buffer::{Buffer, FrozenBuffer};
use super::stage::Loan;
use crate::abi::outcome::{Opcode, Status};
use crate::cq::completion::{WcFlags, WorkCompletion};

/// A request that is over, with the buffer that it was given.
#[derive(Debug)]
pub struct Completion(WorkCompletion<Loan>);

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sender {
    /// The sender's GID.
    pub gid: Ipv6Addr,
    /// The number of the sender's QP.
    pub qp_number: u32,
}

impl Completion {
    /// How many bytes at the start of a datagram's buffer hold its routing header.
    pub const GRH_BYTES: usize = 40;

    #[inline(always)]
    pub(super) fn new(mut wc: WorkCompletion<Loan>) -> Self {
        if let (Some(buffer), Opcode::Receive | Opcode::ReceiveWrite) = (&mut wc.held, wc.opcode) {
            let length = if wc.opcode == Opcode::Receive { wc.byte_len } else { 0 };
            // A length that the buffer cannot hold is the device's fault, but is not passed on.
            if !buffer.note_received(length) {
                std::hint::cold_path();
                buffer.note_received(0);
                (wc.status, wc.byte_len) = (Status::LocalLength, 0);
            }
        }
        Self(wc)
    }

    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.0.status
    }

    /// The status as a result, for use with `?`.
    #[inline]
    pub fn check(&self) -> Result<(), Status> {
        if self.0.status == Status::Success { Ok(()) } else { Err(self.0.status) }
    }

    /// The adapter's own status code. It is 0 for success, and where the library flushed.
    #[inline]
    pub fn vendor_status(&self) -> u8 {
        self.0.vendor_err
    }

    /// What the request was.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        self.0.opcode
    }

    /// False for an unsignalled send, which is reported because it failed or had a buffer.
    #[inline]
    pub fn is_signaled(&self) -> bool {
        self.0.signaled
    }

    /// The message's length, with the GRH for a received datagram. It is 0 after a failure.
    #[inline]
    pub fn byte_len(&self) -> u32 {
        self.0.byte_len
    }

    /// The number of the local QP.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    /// The immediate that came with a message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.0.wc_flags.contains(WcFlags::WITH_IMM).then_some(u32::from_be(self.0.imm_data_or_rkey))
    }

    /// The remote key that a message invalidated.
    #[inline]
    pub fn invalidated_rkey(&self) -> Option<u32> {
        self.0.wc_flags.contains(WcFlags::WITH_INV).then_some(self.0.imm_data_or_rkey)
    }

    /// The number of the QP that sent a datagram.
    #[inline]
    pub fn source_qp(&self) -> Option<u32> {
        self.0.wc_flags.contains(WcFlags::GRH).then_some(self.0.src_qp)
    }

    /// Who sent a datagram, if the first buffer has its whole GRH.
    pub fn sender(&self) -> Option<Sender> {
        const IPV4: u8 = 2;
        let qp_number = self.source_qp()?;
        let grh = self.buffer()?.first_chunk::<{ Self::GRH_BYTES }>()?;
        // An IPv4 header fills the GRH's second half.
        let gid = match self.0.ip_version {
            IPV4 => Ipv4Addr::from(*grh[32..].first_chunk::<4>()?).to_ipv6_mapped(),
            _ => Ipv6Addr::from(*grh[8..].first_chunk::<16>()?),
        };
        Some(Sender { gid, qp_number })
    }

    /// The request's buffer. Inline, frozen and raw requests have none.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.0.held.as_ref().filter(|buffer| !buffer.is_frozen())
    }

    /// Takes the buffer back.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.0.held.filter(|buffer| !buffer.is_frozen())
    }

    /// Takes back the frozen buffer that a send or a write was given.
    #[inline]
    pub fn into_frozen(self) -> Option<FrozenBuffer> {
        self.0.held.and_then(FrozenBuffer::from_posted)
    }
}
