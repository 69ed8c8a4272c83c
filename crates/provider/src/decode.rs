//! Turning an `ibv_send_wr` into a WQE's header.

use std::hint::cold_path;

use bnxt_re::Remote;
use bnxt_re::abi::hardware::wqe_type::*;
use bnxt_re::wqe::header::{Header, SendWr};
use bnxt_re::wqe::payload::Fault;

use crate::c::*;
use crate::objects::Ah;
use crate::translate::SendTables;

pub const UNFIT_FOR_UD: Fault = Fault::Invalid("a UD QP only sends, with or without an immediate");
pub const UNSUPPORTED: Fault =
    Fault::Unsupported("the adapter has no memory windows, segmentation offload or XRC");

/// All of a request but its payload.
#[inline(always)]
pub unsafe fn decode(tables: &SendTables, wr: *const ibv_send_wr) -> Result<SendWr, Fault> {
    // SAFETY: the opcode and the QP's type say which members of the union are set.
    unsafe {
        let union = &raw const (*wr).wr;
        let long = |offset| union.byte_add(offset).cast::<u64>().read();
        let short = |offset| union.byte_add(offset).cast::<u32>().read();
        let remote = |rkey| Remote { address: long(wr::REMOTE_ADDR), rkey: short(rkey) };
        let wqe_type = tables.opcodes.translate((*wr).opcode);
        let immediate =
            || if wqe_type & WITH_IMMEDIATE != 0 { u32::from_be((*wr).imm_data) } else { 0 };
        // Tests of bits, since a `match` would become an indirect jump.
        let header = if wqe_type & RDMA != 0 {
            Header::of_rdma(wqe_type, remote(wr::RDMA_RKEY), immediate())
        } else if wqe_type & !WITH_IMMEDIATE == SEND {
            let mut send = Header::of_send(wqe_type, immediate());
            if tables.is_ud {
                let ah_id = ah_id(union.byte_add(wr::AH).cast::<*mut ibv_ah>().read())?;
                send = send.addressed(ah_id, short(wr::REMOTE_QPN), short(wr::REMOTE_QKEY));
            }
            send
        } else if wqe_type & ATOMIC != 0 {
            let (word, operand) = (remote(wr::ATOMIC_RKEY), long(wr::COMPARE_ADD));
            match wqe_type == FETCH_ADD {
                true => Header::fetch_add(word, operand),
                false => Header::compare_swap(word, operand, long(wr::SWAP)),
            }
        } else if wqe_type == SEND_INVALIDATE {
            Header::send_with_invalidate((*wr).imm_data)
        } else {
            cold_path();
            return Err(match (*wr).opcode {
                _ if tables.is_ud => UNFIT_FOR_UD,
                IBV_WR_LOCAL_INV | IBV_WR_BIND_MW | IBV_WR_TSO => UNSUPPORTED,
                _ => Fault::Invalid("the opcode is not one of this adapter's"),
            });
        };
        let flags = tables.flags.translate((*wr).send_flags);
        Ok(SendWr { wr_id: (*wr).wr_id, header: header.with(flags) })
    }
}

/// The id by which WQEs name an address handle, which must be live or null.
#[inline(always)]
pub unsafe fn ah_id(ah: *mut ibv_ah) -> Result<u32, Fault> {
    if ah.is_null() {
        cold_path();
        return Err(Fault::Invalid("a datagram needs an address handle"));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { Ah::state(ah) }.id)
}
