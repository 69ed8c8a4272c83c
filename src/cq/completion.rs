//! A work completion, and how each type of CQE is decoded into one.

use crate::abi::hardware::{Cqe, cqe_flag, cqe_type, wqe_flag, wqe_type};
use crate::abi::outcome::{Opcode, Status};
use crate::queue::shadow::{Held, SendRecord};

bitflags::bitflags! {
    /// A work completion's flags, numbered as `ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct WcFlags: u8 {
        /// A datagram: its buffer starts with the GRH.
        const GRH = 1;
        const WITH_IMM = 2;
        const WITH_INV = 8;
    }
}

/// A request that has left its queue, with what it held. The fields are named as in `ibv_wc`.
#[derive(Debug)]
pub struct WorkCompletion<T> {
    pub wr_id: u64,
    pub held: T,
    pub status: Status,
    pub opcode: Opcode,
    /// The CQE's own status. It is 0 if the library flushed the request.
    pub vendor_err: u8,
    pub signaled: bool,
    pub byte_len: u32,
    pub qp_num: u32,
    pub wc_flags: WcFlags,
    /// The immediate in network order, or the invalidated key.
    pub imm_data_or_rkey: u32,
    pub src_qp: u32,
    pub ip_version: u8,
}

/// The completion's opcode for each type of send WQE.
const OPCODES: [Opcode; 16] = {
    let mut opcodes = [Opcode::Send; 16];
    opcodes[wqe_type::WRITE as usize] = Opcode::Write;
    opcodes[wqe_type::WRITE_IMMEDIATE as usize] = Opcode::Write;
    opcodes[wqe_type::READ as usize] = Opcode::Read;
    opcodes[wqe_type::COMPARE_SWAP as usize] = Opcode::CompareSwap;
    opcodes[wqe_type::FETCH_ADD as usize] = Opcode::FetchAdd;
    opcodes
};

/// The opcode that a send WQE of this type completes with.
#[inline]
pub fn opcode_of(wqe_type: u8) -> Opcode {
    OPCODES[usize::from(wqe_type) % OPCODES.len()]
}

impl<T> WorkCompletion<T> {
    /// A receive that has succeeded with no bytes.
    #[inline]
    pub(super) fn of_receive((wr_id, held): (u64, T), qp_num: u32) -> Self {
        Self {
            wr_id,
            held,
            status: Status::Success,
            opcode: Opcode::Receive,
            vendor_err: 0,
            signaled: true,
            byte_len: 0,
            qp_num,
            wc_flags: WcFlags::empty(),
            imm_data_or_rkey: 0,
            src_qp: 0,
            ip_version: 0,
        }
    }

    /// A send that has succeeded. Its CQE adds nothing to what was posted.
    #[inline]
    pub(super) fn of_send((record, held): (SendRecord, T), qp_num: u32) -> Self {
        Self {
            opcode: opcode_of(record.wqe_type),
            signaled: record.flags & wqe_flag::SIGNAL != 0,
            byte_len: record.byte_len,
            ..Self::of_receive((record.wr_id, held), qp_num)
        }
    }

    /// Whether the program gets it: an unsignalled send that holds nothing retires unseen.
    #[inline]
    pub(super) fn is_reported(&self) -> bool
    where
        T: Held,
    {
        self.signaled || !self.held.is_nothing()
    }

    /// Adds what an RC receive CQE says.
    #[inline]
    pub(super) fn with_message(self, cqe: &Cqe) -> Self {
        let cqe = cqe.recv_rc();
        let plain = Self { byte_len: cqe.length, ..self };
        let imm_data_or_rkey = cqe.imm_data_or_inv_r_key;
        if cqe.flags & (cqe_flag::IMMEDIATE | cqe_flag::INVALIDATE) == 0 {
            plain
        } else if cqe.flags & cqe_flag::IMMEDIATE == 0 {
            std::hint::cold_path();
            Self { wc_flags: WcFlags::WITH_INV, imm_data_or_rkey, ..plain }
        } else {
            let is_write = cqe.flags & cqe_flag::WRITE != 0;
            let opcode = if is_write { Opcode::ReceiveWrite } else { Opcode::Receive };
            let imm_data_or_rkey = imm_data_or_rkey.to_be();
            Self { wc_flags: WcFlags::WITH_IMM, imm_data_or_rkey, opcode, ..plain }
        }
    }

    /// Adds what a UD receive CQE says.
    #[inline]
    pub(super) fn with_datagram(self, cqe: &Cqe) -> Self {
        let cqe = cqe.recv_ud();
        let plain = Self {
            byte_len: (cqe.length & DATAGRAM_LENGTH).into(),
            wc_flags: WcFlags::GRH,
            src_qp: cqe.src_qp_high_srq_or_rq_wr_id >> 24 << 16 | u32::from(cqe.src_qp_low),
            ip_version: ((cqe.flags & cqe_flag::IP_VERSION) >> 4) as u8,
            ..self
        };
        if cqe.flags & cqe_flag::IMMEDIATE == 0 {
            return plain;
        }
        // A branch that the compiler keeps costs less than choosing each field.
        std::hint::cold_path();
        let wc_flags = WcFlags::GRH | WcFlags::WITH_IMM;
        Self { wc_flags, imm_data_or_rkey: cqe.imm_data.to_be(), ..plain }
    }

    /// Adds what a receive CQE of any type and status says.
    pub(super) fn with_cqe(self, cqe: &Cqe) -> Self {
        match (cqe.status(), cqe.cqe_type()) {
            (0, cqe_type::RECEIVE_RC) => self.with_message(cqe),
            (0, cqe_type::RECEIVE_UD) => self.with_datagram(cqe),
            (0, _) => Self { byte_len: (cqe.recv_ud().length & DATAGRAM_LENGTH).into(), ..self },
            (status, _) => self.failed(Status::of_receive(status), status),
        }
    }

    pub(super) fn failed(self, status: Status, vendor_err: u8) -> Self {
        Self { status, vendor_err, byte_len: 0, ..self }
    }

    pub(super) fn flushed(self) -> Self {
        self.failed(Status::Flushed, 0)
    }

    /// A receive that was still in an SRQ when that was closed.
    pub fn never_received(request: (u64, T)) -> Self {
        Self::of_receive(request, 0).flushed()
    }
}

const DATAGRAM_LENGTH: u16 = 0x3fff;

#[cfg(test)]
mod tests {
    use super::*;

    /// A receive CQE with this type, status and flags, whose other bits are all set.
    fn decode(cqe_type: u8, status: u8, flags: u16) -> WorkCompletion<()> {
        let trailer =
            u64::from(cqe_type) << 1 | u64::from(status) << 8 | u64::from(flags) << 16 | 0xab << 56;
        let cqe = Cqe { body: [0x1234_5678_ffff_ffff, 0, 0xcdef << 48], trailer };
        WorkCompletion::of_receive((1, ()), 2).with_cqe(&cqe)
    }

    #[test]
    fn a_message_tells_its_immediate_or_its_invalidated_key() {
        for (flags, wanted) in [
            (1, (Opcode::Receive, WcFlags::empty(), 0)),
            (2, (Opcode::Receive, WcFlags::WITH_IMM, 0x7856_3412)),
            (4, (Opcode::Receive, WcFlags::WITH_INV, 0x1234_5678)),
            (10, (Opcode::ReceiveWrite, WcFlags::WITH_IMM, 0x7856_3412)),
        ] {
            let wc = decode(cqe_type::RECEIVE_RC, 0, flags);
            assert_eq!(((wc.opcode, wc.wc_flags, wc.imm_data_or_rkey), wc.byte_len), (wanted, !0));
        }
    }

    #[test]
    fn a_datagram_has_a_14_bit_length_and_a_24_bit_source() {
        let wc = decode(cqe_type::RECEIVE_UD, 0, 0x30);
        assert_eq!((wc.byte_len, wc.src_qp, wc.ip_version), (0x3fff, 0xab_cdef, 3));
        assert_eq!((wc.wc_flags, wc.imm_data_or_rkey), (WcFlags::GRH, 0));
    }

    #[test]
    fn a_failed_receive_has_no_length_and_no_flags() {
        let wc = decode(cqe_type::RECEIVE_RC, 2, 10);
        assert_eq!(
            (wc.status, wc.vendor_err, wc.opcode),
            (Status::LocalLength, 2, Opcode::Receive)
        );
        assert_eq!((wc.byte_len, wc.wc_flags), (0, WcFlags::empty()));
    }
}
