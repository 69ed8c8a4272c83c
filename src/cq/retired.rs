//! A request that has left its queue.

use crate::abi::hardware::{Cqe, cqe_flag, cqe_type, wqe_flag};
use crate::abi::outcome::{Opcode, Status};
use crate::queue::shadow::Record;

bitflags::bitflags! {
    /// What a completion has beyond the usual, numbered as verbs numbers it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Extras: u8 {
        /// A datagram: its buffer starts with the GRH.
        const GRH = 1;
        const IMMEDIATE = 2;
        const INVALIDATED = 8;
    }
}

#[derive(Debug)]
pub struct Retired<T> {
    pub id: u64,
    pub held: T,
    pub status: Status,
    pub opcode: Opcode,
    /// The CQE's own status. It is 0 if the library flushed the request.
    pub vendor_status: u8,
    pub signaled: bool,
    pub length: u32,
    pub qp_number: u32,
    pub extras: Extras,
    pub immediate_or_key: u32,
    pub source_qp: u32,
    pub ip_version: u8,
}

impl<T> Retired<T> {
    #[inline(always)]
    fn new(id: u64, held: T, opcode: Opcode, qp_number: u32) -> Self {
        Self {
            id,
            held,
            status: Status::Success,
            opcode,
            vendor_status: 0,
            signaled: true,
            length: 0,
            qp_number,
            extras: Extras::empty(),
            immediate_or_key: 0,
            source_qp: 0,
            ip_version: 0,
        }
    }

    #[inline(always)]
    pub(super) fn sent((record, held): (Record, T), qp_number: u32) -> Self {
        Self {
            signaled: record.flags & wqe_flag::SIGNAL != 0,
            length: record.length,
            ..Self::new(record.id, held, record.opcode, qp_number)
        }
    }

    pub(super) fn received(request: (u64, T), qp_number: u32, cqe: &Cqe) -> Self {
        match cqe.cqe_type() {
            cqe_type::RECEIVE_RC => Self::message(request, qp_number, cqe),
            cqe_type::RECEIVE_UD => Self::datagram(request, qp_number, cqe),
            _ => Self::receive(request, qp_number, cqe.datagram_length()),
        }
    }

    #[inline(always)]
    fn receive((id, held): (u64, T), qp_number: u32, length: u32) -> Self {
        Self { length, ..Self::new(id, held, Opcode::Receive, qp_number) }
    }

    #[inline(always)]
    pub(super) fn message(request: (u64, T), qp_number: u32, cqe: &Cqe) -> Self {
        let plain = Self::receive(request, qp_number, cqe.message_length());
        let (flags, immediate_or_key) = (cqe.flags(), cqe.immediate_or_key());
        if flags & (cqe_flag::IMMEDIATE | cqe_flag::INVALIDATE) == 0 {
            plain
        } else if flags & cqe_flag::IMMEDIATE == 0 {
            Self { extras: Extras::INVALIDATED, immediate_or_key, ..plain }
        } else {
            let opcode =
                if flags & cqe_flag::WRITE == 0 { Opcode::Receive } else { Opcode::ReceiveWrite };
            Self { extras: Extras::IMMEDIATE, immediate_or_key, opcode, ..plain }
        }
    }

    #[inline(always)]
    pub(super) fn datagram(request: (u64, T), qp_number: u32, cqe: &Cqe) -> Self {
        let has_immediate = cqe.flags() & cqe_flag::IMMEDIATE != 0;
        Self {
            extras: if has_immediate { Extras::GRH | Extras::IMMEDIATE } else { Extras::GRH },
            immediate_or_key: if has_immediate { cqe.immediate_or_key() } else { 0 },
            source_qp: cqe.source_qp(),
            ip_version: (cqe.flags() & cqe_flag::IP_VERSION) >> 4,
            ..Self::receive(request, qp_number, cqe.datagram_length())
        }
    }

    pub(super) fn failed(self, status: Status, vendor_status: u8) -> Self {
        let opcode =
            if self.opcode == Opcode::ReceiveWrite { Opcode::Receive } else { self.opcode };
        let blank = Self::new(self.id, self.held, opcode, self.qp_number);
        Self { status, vendor_status, signaled: self.signaled, ..blank }
    }

    pub(super) fn flushed(self) -> Self {
        self.failed(Status::Flushed, 0)
    }

    /// A receive that was still in an SRQ when that was closed.
    pub fn never_received(request: (u64, T)) -> Self {
        Self::receive(request, 0, 0).flushed()
    }
}
