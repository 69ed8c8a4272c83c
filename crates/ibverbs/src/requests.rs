//! Work requests and completions.

use bnxt_re::Sge;

c_constants! {
    IBV_WR_RDMA_WRITE = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM = 1;
    IBV_WR_SEND = 2;
    IBV_WR_SEND_WITH_IMM = 3;
    IBV_WR_RDMA_READ = 4;
    IBV_WR_ATOMIC_CMP_AND_SWP = 5;
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6;
    IBV_WR_LOCAL_INV = 7;
    IBV_WR_BIND_MW = 8;
    IBV_WR_SEND_WITH_INV = 9;
    IBV_WR_TSO = 10;

    IBV_SEND_FENCE = 1;
    IBV_SEND_SIGNALED = 2;
    IBV_SEND_SOLICITED = 4;
    IBV_SEND_INLINE = 8;
}

c_structs! {
    /// `wr` is a union. Its words are read one by one, since a caller need not set them all.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut Sge,
        num_sge: u32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: [u64; 4],
        qp_type: u32,
        bind_mw: [u64; 6],
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut Sge,
        num_sge: u32,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }
}

/// Byte offsets in the union `ibv_send_wr.wr`.
pub mod wr {
    pub const REMOTE_ADDR: usize = 0;
    pub const RDMA_RKEY: usize = 8;
    pub const COMPARE_ADD: usize = 8;
    pub const SWAP: usize = 16;
    pub const ATOMIC_RKEY: usize = 24;
    pub const AH: usize = 0;
    pub const REMOTE_QPN: usize = 8;
    pub const REMOTE_QKEY: usize = 12;
}
