//! The RoCE firmware's commands and responses, as in Linux's `roce_hsi.h`.

use crate::layout::layouts;

pub const CREATE_QP: u8 = 0x01;
pub const DESTROY_QP: u8 = 0x02;
pub const MODIFY_QP: u8 = 0x03;
pub const QUERY_QP: u8 = 0x04;
pub const CREATE_SRQ: u8 = 0x05;
pub const DESTROY_SRQ: u8 = 0x06;
pub const QUERY_SRQ: u8 = 0x08;
pub const CREATE_CQ: u8 = 0x09;
pub const DESTROY_CQ: u8 = 0x0a;
pub const RESIZE_CQ: u8 = 0x0c;
pub const ALLOCATE_MRW: u8 = 0x0d;
pub const DEALLOCATE_KEY: u8 = 0x0e;
pub const REGISTER_MR: u8 = 0x0f;
pub const DEREGISTER_MR: u8 = 0x10;
pub const ADD_GID: u8 = 0x11;
pub const DELETE_GID: u8 = 0x12;
pub const CREATE_AH: u8 = 0x15;
pub const DESTROY_AH: u8 = 0x16;
pub const INITIALIZE_FW: u8 = 0x80;
pub const DEINITIALIZE_FW: u8 = 0x81;
pub const QUERY_FUNC: u8 = 0x83;
pub const SET_FUNC_RESOURCES: u8 = 0x84;
pub const MAP_TC_TO_COS: u8 = 0x8a;
pub const QUERY_VERSION: u8 = 0x8b;
pub const MODIFY_ROCE_CC: u8 = 0x8c;
pub const QUERY_ROCE_CC: u8 = 0x8d;
pub const QUERY_ROCE_STATS: u8 = 0x8e;

/// A command that starts so has a slot of header before it.
pub const TLV_ENCAP: u16 = 0x8000;
/// In the producer index, with the first command after the driver has loaded.
pub const FIRST_COMMAND: u32 = 1 << 31;

pub const INITIALIZE_DRV_VERSION: u16 = 0x4;

pub const CREQ_QP_EVENT: u8 = 0x38;
pub const EVENT_QP_ERROR: u8 = 0xc0;
pub const EVENT_CQ_ERROR: u8 = 0xc1;
pub const CQ_OVERFLOW_ERROR: u8 = 2;
pub const NQ_SRQ_EVENT: u8 = 0x32;
pub const SRQ_THRESHOLD_EVENT: u8 = 1;
pub const NQ_TOGGLE_SHIFT: u8 = 6;
pub const NQ_ID_MASK: u16 = 0xfff;

pub const REQ_TIMEOUT_RETRY_LIMIT: u8 = 0x02;
pub const REQ_RNR_TIMEOUT_RETRY_LIMIT: u8 = 0x03;
pub const REQ_NAK_ARRIVAL_1: u8 = 0x04;
pub const REQ_NAK_ARRIVAL_2: u8 = 0x05;
pub const REQ_NAK_ARRIVAL_3: u8 = 0x06;
pub const REQ_TX_MEMORY_ERROR: u8 = 0x09;
pub const REQ_READ_RESP_LENGTH: u8 = 0x0a;
pub const REQ_CMP_ERROR: u8 = 0x0f;
pub const REQ_WQE_FORMAT_ERROR: u8 = 0x11;
pub const RES_OPCODE_ERROR: u8 = 0x04;
pub const RES_RX_INVALID_R_KEY: u8 = 0x06;
pub const RES_MEMORY_ERROR: u8 = 0x12;

pub const QP_TYPE_RC: u8 = 2;
pub const QP_TYPE_UD: u8 = 4;
pub const QP_TYPE_RAW_ETHERTYPE: u8 = 6;
pub const QP_TYPE_GSI: u8 = 7;
pub const QP_SRQ_USED: u32 = 0x1;
pub const QP_FORCE_COMPLETION: u32 = 0x2;
pub const QP_RESERVED_LKEY_ENABLE: u32 = 0x4;
pub const QP_VARIABLE_SIZED_WQE_ENABLED: u32 = 0x10;

pub const MASK_STATE: u32 = 0x1;
pub const MASK_ACCESS: u32 = 0x4;
pub const MASK_PKEY: u32 = 0x8;
pub const MASK_QKEY: u32 = 0x10;
pub const MASK_DGID: u32 = 0x20;
pub const MASK_FLOW_LABEL: u32 = 0x40;
pub const MASK_SGID_INDEX: u32 = 0x80;
pub const MASK_HOP_LIMIT: u32 = 0x100;
pub const MASK_TRAFFIC_CLASS: u32 = 0x200;
pub const MASK_DEST_MAC: u32 = 0x400;
pub const MASK_PATH_MTU: u32 = 0x1000;
pub const MASK_TIMEOUT: u32 = 0x2000;
pub const MASK_RETRY_CNT: u32 = 0x4000;
pub const MASK_RNR_RETRY: u32 = 0x8000;
pub const MASK_RQ_PSN: u32 = 0x1_0000;
pub const MASK_MAX_RD_ATOMIC: u32 = 0x2_0000;
pub const MASK_MIN_RNR_TIMER: u32 = 0x4_0000;
pub const MASK_SQ_PSN: u32 = 0x8_0000;
pub const MASK_MAX_DEST_RD_ATOMIC: u32 = 0x10_0000;
pub const MASK_DEST_QP_ID: u32 = 0x400_0000;

pub const MR_ALLOC_MR: u16 = 0x1;
pub const MR_LOCAL_WRITE: u8 = 0x1;
pub const MR_REMOTE_READ: u8 = 0x2;
pub const MR_REMOTE_WRITE: u8 = 0x4;
pub const MR_REMOTE_ATOMIC: u8 = 0x8;
pub const MR_ZERO_BASED: u8 = 0x20;

pub const CAP_MR_REGISTER_ALLOC: u16 = 0x20;
pub const CAP_HW_REQUESTER_RETX_ENABLED: u16 = 0x200;
pub const CAP_EXT_DRV_VERSION_RGTR_SUPPORTED: u8 = 0x2;
pub const CAP2_HOST_MSN_TABLE: u16 = 0x10;

layouts! {
    /// The mailbox in BAR 0.
    struct CmdqInit {
        0 => cmdq_pbl: u64,
        /// The depth in slots, from bit 2.
        8 => cmdq_size_cmdq_lvl: u16,
        10 => creq_ring_id: u16,
        12 => prod_idx: u32,
    }

    struct Tlv {
        0 => cmd_discr: u16,
        /// In slots, with this header.
        8 => total_size: u8,
    }

    struct CmdqBase {
        0 => opcode: u8,
        /// In slots.
        1 => cmd_size: u8,
        2 => flags: u16,
        4 => cookie: u16,
        /// Of the side buffer, in slots.
        6 => resp_size: u8,
        8 => resp_addr: u64,
    }

    /// A command that names one object, and needs nothing else.
    struct CmdqObject {
        16 => id: u32,
    }

    struct CreqResponse {
        0 => kind: u8,
        1 => status: u8,
        2 => cookie: u16,
        4 => xid: u32,
        9 => event: u8,
        /// Of a destroyed CQ. The driver waits until it has seen so many.
        12 => total_cnq_events: u16,
    }

    struct CreqQpError {
        0 => kind: u8,
        3 => req_err_state_reason: u8,
        4 => xid: u32,
        9 => event: u8,
        11 => res_err_state_reason: u8,
        12 => sq_cons_idx: u16,
        14 => rq_cons_idx: u16,
    }

    struct CreqCqError {
        0 => kind: u8,
        2 => cq_err_reason: u8,
        4 => xid: u32,
        9 => event: u8,
    }

    struct QueryFuncResponse {
        8 => max_mr_size: u64,
        16 => max_qp: u32,
        20 => max_qp_wr: u16,
        22 => dev_cap_flags: u16,
        24 => max_cq: u32,
        28 => max_cqe: u32,
        32 => max_pd: u32,
        36 => max_sge: u8,
        37 => max_srq_sge: u8,
        38 => max_qp_rd_atom: u8,
        39 => max_qp_init_rd_atom: u8,
        40 => max_mr: u32,
        44 => max_mw: u32,
        48 => max_raw_eth_qp: u32,
        52 => max_ah: u32,
        60 => max_srq_wr: u32,
        64 => max_pkeys: u32,
        68 => max_inline_data: u32,
        73 => l2_db_space_size: u8,
        74 => max_srq: u16,
        76 => max_gid: u32,
        128 => max_dpi: u32,
        132 => max_sge_var_wqe: u8,
        133 => dev_cap_ext_flags: u8,
        134 => max_inline_data_var_wqe: u16,
        142 => dev_cap_ext_flags_2: u16,
    }

    struct QueryRoceStatsResponse {
        16 => to_retransmits: u64,
        24 => seq_err_naks_rcvd: u64,
        32 => max_retry_exceeded: u64,
        40 => rnr_naks_rcvd: u64,
        80 => local_protection_err: u64,
        96 => remote_invalid_req_err: u64,
        104 => remote_access_err: u64,
        112 => remote_op_err: u64,
        120 => dup_req: u64,
    }

    struct AddGid {
        /// Last byte first.
        16 => gid: [u8; 16],
    }

    struct DeleteGid {
        16 => gid_index: u16,
    }

    struct CreateAh {
        24 => dgid: [u8; 16],
        41 => hop_limit: u8,
        42 => sgid_index: u16,
        44 => dest_vlan_id_flow_label: u32,
        48 => pd_id: u32,
        56 => dest_mac: [u8; 6],
        62 => traffic_class: u8,
    }

    struct AllocateMrw {
        28 => pd_id: u32,
    }

    struct DeallocateKey {
        20 => key: u32,
    }

    struct RegisterMr {
        2 => flags: u16,
        16 => log2_pg_size_lvl: u8,
        17 => access: u8,
        /// With `MR_ALLOC_MR`, the PD.
        20 => key: u32,
        24 => pbl: u64,
        32 => va: u64,
        40 => mr_size: u64,
    }

    struct CreateCq {
        16 => cq_handle: u64,
        24 => pg_size_lvl: u8,
        28 => cnq_id: u16,
        32 => dpi: u32,
        36 => cq_size: u32,
        40 => pbl: u64,
    }

    struct ResizeCq {
        16 => cq_cid: u32,
        20 => new_cq_size_pg_size_lvl: u32,
        24 => new_pbl: u64,
    }

    struct CreateSrq {
        16 => srq_handle: u64,
        24 => pg_size_lvl: u8,
        26 => eventq_id: u16,
        28 => srq_size: u16,
        32 => dpi: u32,
        36 => pd_id: u32,
        40 => pbl: u64,
    }

    struct QuerySrqResponse {
        8 => xid: u32,
        12 => srq_limit: u16,
    }

    struct CreateQp {
        16 => qp_handle: u64,
        24 => qp_flags: u32,
        28 => qp_type: u8,
        29 => sq_pg_size_sq_lvl: u8,
        30 => rq_pg_size_rq_lvl: u8,
        32 => dpi: u32,
        36 => sq_size: u32,
        40 => rq_size: u32,
        44 => sq_fwo_sq_sge: u16,
        46 => rq_fwo_rq_sge: u16,
        48 => scq_cid: u32,
        52 => rcq_cid: u32,
        56 => srq_cid: u32,
        60 => pd_id: u32,
        64 => sq_pbl: u64,
        72 => rq_pbl: u64,
    }

    struct ModifyQp {
        16 => modify_mask: u32,
        20 => qp_cid: u32,
        /// In the low four bits.
        24 => new_state: u8,
        25 => access: u8,
        26 => pkey: u16,
        28 => qkey: u32,
        32 => dgid: [u8; 16],
        48 => flow_label: u32,
        52 => sgid_index: u16,
        54 => hop_limit: u8,
        55 => traffic_class: u8,
        56 => dest_mac: [u8; 6],
        /// From bit 4: 0 for 256 bytes, 1 for 512, and so on.
        63 => path_mtu: u8,
        64 => timeout: u8,
        65 => retry_cnt: u8,
        66 => rnr_retry: u8,
        67 => min_rnr_timer: u8,
        68 => rq_psn: u32,
        72 => sq_psn: u32,
        /// One more than the limit.
        76 => max_rd_atomic: u8,
        /// Two more than the limit.
        77 => max_dest_rd_atomic: u8,
        92 => max_inline_data: u32,
        96 => dest_qp_id: u32,
    }

    /// Its fields are coded as those of `ModifyQp`.
    struct QueryQpResponse {
        8 => xid: u32,
        12 => state: u8,
        13 => access: u8,
        14 => pkey: u16,
        16 => qkey: u32,
        24 => dgid: [u8; 16],
        40 => flow_label: u32,
        44 => sgid_index: u16,
        46 => hop_limit: u8,
        47 => traffic_class: u8,
        48 => dest_mac: [u8; 6],
        55 => path_mtu: u8,
        56 => timeout: u8,
        57 => retry_cnt: u8,
        58 => rnr_retry: u8,
        59 => min_rnr_timer: u8,
        60 => rq_psn: u32,
        64 => sq_psn: u32,
        68 => max_rd_atomic: u8,
        69 => max_dest_rd_atomic: u8,
        72 => sq_size: u32,
        76 => rq_size: u32,
        80 => sq_sge: u16,
        82 => rq_sge: u16,
        84 => max_inline_data: u32,
        88 => dest_qp_id: u32,
    }
}
