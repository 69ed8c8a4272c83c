//! The commands of `<rdma/ib_user_verbs.h>`, which every RDMA driver shares.
//!
//! A plain command that has a reply starts with `response`, the address to store it at.

pub const ABI_VERSION: u32 = 6;
/// The adapter's only port.
pub const PORT: u8 = 1;

/// Command numbers.
pub mod command {
    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const DEREG_MR: u32 = 13;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const RESIZE_CQ: u32 = 19;
    pub const DESTROY_CQ: u32 = 20;
    pub const POLL_CQ: u32 = 21;
    pub const CREATE_QP: u32 = 24;
    pub const QUERY_QP: u32 = 25;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    pub const CREATE_SRQ: u32 = 32;
    pub const MODIFY_SRQ: u32 = 33;
    pub const QUERY_SRQ: u32 = 34;
    pub const DESTROY_SRQ: u32 = 35;

    pub const EXTENDED: u32 = 1 << 31;
    pub const EX_QUERY_DEVICE: u32 = EXTENDED | QUERY_DEVICE;
    pub const EX_MODIFY_QP: u32 = EXTENDED | MODIFY_QP;
    pub const EX_CREATE_FLOW: u32 = EXTENDED | 50;
    pub const EX_DESTROY_FLOW: u32 = EXTENDED | 51;
}

/// Values of [`AsyncEvent::event_type`].
pub mod event {
    pub const CQ_ERROR: u32 = 0;
    pub const QP_FATAL: u32 = 1;
    pub const QP_REQUEST_ERROR: u32 = 2;
    pub const QP_ACCESS_ERROR: u32 = 3;
    pub const COMMUNICATION_ESTABLISHED: u32 = 4;
    pub const SQ_DRAINED: u32 = 5;
    pub const PATH_MIGRATION_ERROR: u32 = 7;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERROR: u32 = 10;
    pub const SRQ_ERROR: u32 = 14;
    pub const SRQ_LIMIT_REACHED: u32 = 15;
    pub const LAST_WQE_REACHED: u32 = 16;
    pub const GID_CHANGE: u32 = 18;

    /// Those after which a QP is in the error state.
    pub const QP_FAILURES: [u32; 5] =
        [LAST_WQE_REACHED, QP_FATAL, QP_REQUEST_ERROR, QP_ACCESS_ERROR, PATH_MIGRATION_ERROR];
}

/// The bit of [`ModifySrq::attr_mask`] that sets the limit.
pub const SRQ_LIMIT: u32 = 2;

layout! {
    /// Starts every `write`. Words are 4 bytes, or 8 in an extended command.
    struct CommandHeader: 8 {
        0 command: u32,
        4 in_words: u16,
        6 out_words: u16,
    }

    /// Follows the header of an extended command.
    struct ExtendedHeader: 16 {
        0 response: u64,
        8 provider_in_words: u16,
        10 provider_out_words: u16,
        12 reserved: u32,
    }

    /// GET_CONTEXT, QUERY_DEVICE, ALLOC_PD and CREATE_COMP_CHANNEL.
    struct Bare: 8 {
        0 response: u64,
    }

    /// DEALLOC_PD, DEREG_MR and DESTROY_AH, and the replies to ALLOC_PD and CREATE_AH.
    struct Handle: 4 {
        0 handle: u32,
    }

    /// DESTROY_CQ, DESTROY_QP, DESTROY_SRQ and QUERY_SRQ.
    struct HandleWithReply: 16 {
        0 response: u64,
        8 handle: u32,
        12 reserved: u32,
    }

    /// The reply to DESTROY_QP and DESTROY_SRQ.
    struct Destroyed: 4 {
        0 events_reported: u32,
    }

    /// What a read of the async event descriptor gives.
    struct AsyncEvent: 16 {
        0 element: u64,
        8 event_type: u32,
        12 reserved: u32,
    }

    /// What a read of a completion channel gives.
    struct CompletionEvent: 8 {
        0 user_handle: u64,
    }

    struct GetContextReply: 8 {
        0 async_fd: i32,
        4 num_comp_vectors: u32,
    }

    struct QueryDeviceReply: 176 {
        0 fw_ver: [u8; 8],
        8 node_guid: [u8; 8],
        16 sys_image_guid: [u8; 8],
        24 max_mr_size: u64,
        32 page_size_cap: u64,
        40 vendor_id: u32,
        44 vendor_part_id: u32,
        48 hw_ver: u32,
        52 max_qp: u32,
        56 max_qp_wr: u32,
        60 device_cap_flags: u32,
        64 max_sge: u32,
        68 max_sge_rd: u32,
        72 max_cq: u32,
        76 max_cqe: u32,
        80 max_mr: u32,
        84 max_pd: u32,
        88 max_qp_rd_atom: u32,
        92 max_ee_rd_atom: u32,
        96 max_res_rd_atom: u32,
        100 max_qp_init_rd_atom: u32,
        104 max_ee_init_rd_atom: u32,
        108 atomic_cap: u32,
        112 max_ee: u32,
        116 max_rdd: u32,
        120 max_mw: u32,
        124 max_raw_ipv6_qp: u32,
        128 max_raw_ethy_qp: u32,
        132 max_mcast_grp: u32,
        136 max_mcast_qp_attach: u32,
        140 max_total_mcast_qp_attach: u32,
        144 max_ah: u32,
        148 max_fmr: u32,
        152 max_map_per_fmr: u32,
        156 max_srq: u32,
        160 max_srq_wr: u32,
        164 max_srq_sge: u32,
        168 max_pkeys: u16,
        170 local_ca_ack_delay: u8,
        171 phys_port_cnt: u8,
        172 reserved: u32,
    }

    struct ExQueryDevice: 8 {
        0 comp_mask: u32,
        4 reserved: u32,
    }

    struct ExQueryDeviceReply: 304 {
        0 base: QueryDeviceReply,
        176 comp_mask: u32,
        180 response_length: u32,
        184 odp_caps: [u64; 3],
        208 timestamp_mask: u64,
        216 hca_core_clock: u64,
        224 device_cap_flags_ex: u64,
        232 rss_caps: [u32; 4],
        248 max_wq_type_rq: u32,
        252 raw_packet_caps: u32,
        256 tm_caps: [u32; 6],
        280 cq_moderation_caps: [u32; 2],
        288 max_dm_size: u64,
        296 xrc_odp_caps: u32,
        300 reserved: u32,
    }

    struct QueryPort: 16 {
        0 response: u64,
        8 port_num: u8,
        9 reserved: [u8; 7],
    }

    struct QueryPortReply: 40 {
        0 port_cap_flags: u32,
        4 max_msg_sz: u32,
        8 bad_pkey_cntr: u32,
        12 qkey_viol_cntr: u32,
        16 gid_tbl_len: u32,
        20 pkey_tbl_len: u16,
        22 lid: u16,
        24 sm_lid: u16,
        26 state: u8,
        27 max_mtu: u8,
        28 active_mtu: u8,
        29 lmc: u8,
        30 max_vl_num: u8,
        31 sm_sl: u8,
        32 subnet_timeout: u8,
        33 init_type_reply: u8,
        34 active_width: u8,
        35 active_speed: u8,
        36 phys_state: u8,
        37 link_layer: u8,
        38 flags: u8,
        39 reserved: u8,
    }

    struct RegMr: 40 {
        0 response: u64,
        8 start: u64,
        16 length: u64,
        24 hca_va: u64,
        32 pd_handle: u32,
        36 access_flags: u32,
    }

    struct RegMrReply: 12 {
        0 mr_handle: u32,
        4 lkey: u32,
        8 rkey: u32,
    }

    struct CreateCompChannelReply: 4 {
        0 fd: i32,
    }

    struct CreateCq: 32 {
        0 response: u64,
        8 user_handle: u64,
        16 cqe: u32,
        20 comp_vector: u32,
        24 comp_channel: i32,
        28 reserved: u32,
    }

    struct CreateCqReply: 8 {
        0 cq_handle: u32,
        4 cqe: u32,
    }

    struct ResizeCq: 16 {
        0 response: u64,
        8 cq_handle: u32,
        12 cqe: u32,
    }

    struct ResizeCqReply: 8 {
        0 cqe: u32,
        4 reserved: u32,
    }

    struct PollCq: 16 {
        0 response: u64,
        8 cq_handle: u32,
        12 ne: u32,
    }

    /// With room for one completion.
    struct PollCqReply: 56 {
        0 count: u32,
        4 reserved: u32,
        8 completion: [u64; 6],
    }

    struct DestroyCqReply: 8 {
        0 comp_events_reported: u32,
        4 async_events_reported: u32,
    }

    struct CreateQp: 56 {
        0 response: u64,
        8 user_handle: u64,
        16 pd_handle: u32,
        20 send_cq_handle: u32,
        24 recv_cq_handle: u32,
        28 srq_handle: u32,
        32 max_send_wr: u32,
        36 max_recv_wr: u32,
        40 max_send_sge: u32,
        44 max_recv_sge: u32,
        48 max_inline_data: u32,
        52 sq_sig_all: u8,
        53 qp_type: u8,
        54 is_srq: u8,
        55 reserved: u8,
    }

    struct CreateQpReply: 32 {
        0 qp_handle: u32,
        4 qpn: u32,
        8 max_send_wr: u32,
        12 max_recv_wr: u32,
        16 max_send_sge: u32,
        20 max_recv_sge: u32,
        24 max_inline_data: u32,
        28 reserved: u32,
    }

    struct QpDest: 32 {
        0 dgid: [u8; 16],
        16 flow_label: u32,
        20 dlid: u16,
        22 reserved: u16,
        24 sgid_index: u8,
        25 hop_limit: u8,
        26 traffic_class: u8,
        27 sl: u8,
        28 src_path_bits: u8,
        29 static_rate: u8,
        30 is_global: u8,
        31 port_num: u8,
    }

    struct QueryQp: 16 {
        0 response: u64,
        8 qp_handle: u32,
        12 attr_mask: u32,
    }

    struct QueryQpReply: 128 {
        0 dest: QpDest,
        32 alt_dest: QpDest,
        64 max_send_wr: u32,
        68 max_recv_wr: u32,
        72 max_send_sge: u32,
        76 max_recv_sge: u32,
        80 max_inline_data: u32,
        84 qkey: u32,
        88 rq_psn: u32,
        92 sq_psn: u32,
        96 dest_qp_num: u32,
        100 qp_access_flags: u32,
        104 pkey_index: u16,
        106 alt_pkey_index: u16,
        108 qp_state: u8,
        109 cur_qp_state: u8,
        110 path_mtu: u8,
        111 path_mig_state: u8,
        112 sq_draining: u8,
        113 max_rd_atomic: u8,
        114 max_dest_rd_atomic: u8,
        115 min_rnr_timer: u8,
        116 port_num: u8,
        117 timeout: u8,
        118 retry_cnt: u8,
        119 rnr_retry: u8,
        120 alt_port_num: u8,
        121 alt_timeout: u8,
        122 sq_sig_all: u8,
        123 reserved: [u8; 5],
    }

    struct ModifyQp: 112 {
        0 dest: QpDest,
        32 alt_dest: QpDest,
        64 qp_handle: u32,
        68 attr_mask: u32,
        72 qkey: u32,
        76 rq_psn: u32,
        80 sq_psn: u32,
        84 dest_qp_num: u32,
        88 qp_access_flags: u32,
        92 pkey_index: u16,
        94 alt_pkey_index: u16,
        96 qp_state: u8,
        97 cur_qp_state: u8,
        98 path_mtu: u8,
        99 path_mig_state: u8,
        100 en_sqd_async_notify: u8,
        101 max_rd_atomic: u8,
        102 max_dest_rd_atomic: u8,
        103 min_rnr_timer: u8,
        104 port_num: u8,
        105 timeout: u8,
        106 retry_cnt: u8,
        107 rnr_retry: u8,
        108 alt_port_num: u8,
        109 alt_timeout: u8,
        110 reserved: [u8; 2],
    }

    struct ExModifyQp: 120 {
        0 base: ModifyQp,
        112 rate_limit: u32,
        116 reserved: u32,
    }

    struct ExModifyQpReply: 8 {
        0 comp_mask: u32,
        4 response_length: u32,
    }

    struct AhAttr: 32 {
        0 dgid: [u8; 16],
        16 flow_label: u32,
        20 sgid_index: u8,
        21 hop_limit: u8,
        22 traffic_class: u8,
        23 grh_reserved: u8,
        24 dlid: u16,
        26 sl: u8,
        27 src_path_bits: u8,
        28 static_rate: u8,
        29 is_global: u8,
        30 port_num: u8,
        31 reserved: u8,
    }

    struct CreateAh: 56 {
        0 response: u64,
        8 user_handle: u64,
        16 pd_handle: u32,
        20 reserved: u32,
        24 attr: AhAttr,
    }

    struct CreateSrq: 32 {
        0 response: u64,
        8 user_handle: u64,
        16 pd_handle: u32,
        20 max_wr: u32,
        24 max_sge: u32,
        28 srq_limit: u32,
    }

    struct CreateSrqReply: 16 {
        0 srq_handle: u32,
        4 max_wr: u32,
        8 max_sge: u32,
        12 srqn: u32,
    }

    struct ModifySrq: 16 {
        0 srq_handle: u32,
        4 attr_mask: u32,
        8 max_wr: u32,
        12 srq_limit: u32,
    }

    struct QuerySrqReply: 16 {
        0 max_wr: u32,
        4 max_sge: u32,
        8 srq_limit: u32,
        12 reserved: u32,
    }

    /// `size` bytes of specifications follow.
    struct CreateFlow: 24 {
        0 comp_mask: u32,
        4 qp_handle: u32,
        8 flow_type: u32,
        12 size: u16,
        14 priority: u16,
        16 num_of_specs: u8,
        17 reserved: [u8; 2],
        19 port: u8,
        20 flags: u32,
    }

    /// DESTROY_FLOW, and the reply to CREATE_FLOW.
    struct Flow: 8 {
        0 comp_mask: u32,
        4 flow_handle: u32,
    }
}

impl From<QpDest> for AhAttr {
    fn from(dest: QpDest) -> Self {
        Self {
            dgid: dest.dgid,
            flow_label: dest.flow_label,
            sgid_index: dest.sgid_index,
            hop_limit: dest.hop_limit,
            traffic_class: dest.traffic_class,
            dlid: dest.dlid,
            sl: dest.sl,
            src_path_bits: dest.src_path_bits,
            static_rate: dest.static_rate,
            is_global: dest.is_global,
            port_num: dest.port_num,
            ..Self::default()
        }
    }
}
