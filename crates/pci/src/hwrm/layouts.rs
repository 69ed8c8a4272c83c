//! HWRM's requests and responses, as in Linux's `bnxt_hsi.h`.

use crate::layout::layouts;

pub const VER_GET: u16 = 0x00;
pub const FUNC_RESET: u16 = 0x11;
pub const FUNC_QCAPS: u16 = 0x15;
pub const FUNC_QCFG: u16 = 0x16;
pub const FUNC_CFG: u16 = 0x17;
pub const FUNC_DRV_UNRGTR: u16 = 0x1a;
pub const FUNC_DRV_RGTR: u16 = 0x1d;
pub const PORT_PHY_CFG: u16 = 0x20;
pub const PORT_QSTATS: u16 = 0x23;
pub const PORT_PHY_QCFG: u16 = 0x27;
pub const PORT_PHY_QCAPS: u16 = 0x2a;
pub const PORT_LED_QCAPS: u16 = 0x2f;
pub const QUEUE_QPORTCFG: u16 = 0x30;
pub const QUEUE_PFCENABLE_QCFG: u16 = 0x35;
pub const QUEUE_PFCENABLE_CFG: u16 = 0x36;
pub const QUEUE_PRI2COS_QCFG: u16 = 0x37;
pub const QUEUE_PRI2COS_CFG: u16 = 0x38;
pub const QUEUE_COS2BW_QCFG: u16 = 0x39;
pub const QUEUE_COS2BW_CFG: u16 = 0x3a;
pub const QUEUE_DSCP2PRI_QCFG: u16 = 0x3c;
pub const QUEUE_DSCP2PRI_CFG: u16 = 0x3d;
pub const VNIC_ALLOC: u16 = 0x40;
pub const VNIC_FREE: u16 = 0x41;
pub const VNIC_CFG: u16 = 0x42;
pub const VNIC_TPA_CFG: u16 = 0x44;
pub const VNIC_RSS_CFG: u16 = 0x46;
pub const VNIC_PLCMODES_CFG: u16 = 0x48;
pub const VNIC_QCAPS: u16 = 0x4a;
pub const VNIC_UPDATE: u16 = 0x4b;
pub const RING_ALLOC: u16 = 0x50;
pub const RING_FREE: u16 = 0x51;
pub const RING_CMPL_RING_CFG_AGGINT_PARAMS: u16 = 0x53;
pub const VNIC_RSS_COS_LB_CTX_ALLOC: u16 = 0x70;
pub const VNIC_RSS_COS_LB_CTX_FREE: u16 = 0x71;
pub const CFA_L2_FILTER_ALLOC: u16 = 0x90;
pub const CFA_L2_FILTER_FREE: u16 = 0x91;
pub const CFA_L2_SET_RX_MASK: u16 = 0x93;
pub const STAT_CTX_ALLOC: u16 = 0xb0;
pub const STAT_CTX_FREE: u16 = 0xb1;
pub const STAT_CTX_CLR_STATS: u16 = 0xb3;
pub const PORT_QSTATS_EXT: u16 = 0xb4;
pub const FW_SET_TIME: u16 = 0xc8;
pub const CFA_FLOW_STATS: u16 = 0x106;
pub const FUNC_RESOURCE_QCAPS: u16 = 0x190;
pub const FUNC_BACKING_STORE_CFG_V2: u16 = 0x1a3;
pub const FUNC_DBR_PACING_QCFG: u16 = 0x1a6;
pub const FUNC_BACKING_STORE_QCAPS_V2: u16 = 0x1a8;
pub const NVM_GET_DEV_INFO: u16 = 0xfff6;

pub const ERR_INVALID_PARAMS: u16 = 0x2;
pub const ERR_CMD_NOT_SUPPORTED: u16 = 0xffff;
pub const NO_RING: u16 = 0xffff;

pub const QCAPS_ROCE_V1_AND_V2: u32 = 0x18;
pub const QCAPS_WCB_PUSH_MODE: u32 = 0x10_0000;
pub const QCAPS_EXT_BS_V2_SUPPORTED: u32 = 0x400_0000;
pub const QCAPS_EXT_HW_DBR_DROP_RECOV_SUPPORTED: u32 = 0x4000_0000;
pub const QCAPS_EXT2_DBR_PACING_EXT_SUPPORTED: u32 = 0x8;

/// Any of these flags asks only whether a reservation would succeed.
pub const CFG_ASSETS_TEST: u32 = 0x9f_e000;
pub const CFG_NUM_RSSCOS_CTXS: u32 = 0x4;
pub const CFG_NUM_CMPL_RINGS: u32 = 0x8;
pub const CFG_NUM_TX_RINGS: u32 = 0x10;
pub const CFG_NUM_RX_RINGS: u32 = 0x20;
pub const CFG_NUM_VNICS: u32 = 0x80;
pub const CFG_NUM_STAT_CTXS: u32 = 0x100;
pub const CFG_ASYNC_EVENT_CR: u32 = 0x4000;
pub const CFG_NUM_MSIX: u32 = 0x20_0000;

pub const QUEUE_USE_PROFILE_TYPE: u8 = 0x2;
pub const QUEUE_PROFILE_LOSSLESS: u8 = 1;
pub const QUEUE_PROFILE_TYPE_ROCE_AND_NIC: u8 = 0x3;

pub const PHY_FORCE_LINK_DWN: u32 = 0x4000;
pub const PHY_LINK: u8 = 2;
pub const PHY_SPEED_100GB: u16 = 1000;
pub const PHY_SUPPORTS_100GB: u16 = 0x800;

pub const RING_L2_CMPL: u8 = 0;
pub const RING_TX: u8 = 1;
pub const RING_RX: u8 = 2;
pub const RING_RX_AGG: u8 = 4;
pub const RING_NQ: u8 = 5;

pub const VNIC_DEFAULT_RX_RING_ID: u32 = 0x20;
pub const ADDR_SPACE_GRC: u32 = 1;

pub const BACKING_STORE_TYPE_VALID: u32 = 0x2;
pub const BACKING_STORE_DRIVER_MANAGED: u32 = 0x4;

pub const HWRM_DONE: u16 = 0x20;
pub const HWRM_ASYNC_EVENT: u16 = 0x2e;
pub const EVENT_LINK_STATUS_CHANGE: u16 = 0;

layouts! {
    struct Input {
        0 => req_type: u16,
        2 => cmpl_ring: u16,
        4 => seq_id: u16,
        8 => resp_addr: u64,
    }

    struct Output {
        0 => error_code: u16,
        2 => req_type: u16,
        4 => seq_id: u16,
        6 => resp_len: u16,
    }

    /// `hwrm_cmpl` and `hwrm_async_event_cmpl`.
    struct Completion {
        0 => kind: u16,
        /// The request's sequence number, or the event's ID.
        2 => id: u16,
        12 => event_data1: u32,
    }

    struct VerGetOutput {
        8 => hwrm_intf_8b: [u8; 4],
        12 => hwrm_fw_8b: [u8; 4],
        112 => chip_num: u16,
        118 => max_req_win_len: u16,
        120 => max_resp_len: u16,
        122 => def_req_timeout: u16,
        128 => hwrm_intf: [u16; 4],
        136 => hwrm_fw: [u16; 4],
        170 => max_req_timeout: u16,
    }

    struct FuncQcapsOutput {
        8 => fid: u16,
        12 => flags: u32,
        16 => mac_address: [u8; 6],
        22 => max_rsscos_ctx: u16,
        24 => max_cmpl_rings: u16,
        26 => max_tx_rings: u16,
        28 => max_rx_rings: u16,
        30 => max_l2_ctxs: u16,
        32 => max_vnics: u16,
        38 => max_stat_ctx: u16,
        80 => flags_ext: u32,
        88 => flags_ext2: u32,
    }

    struct FuncResourceQcapsOutput {
        10 => max_msix: u16,
        16 => max_rsscos_ctx: u16,
        20 => max_cmpl_rings: u16,
        24 => max_tx_rings: u16,
        28 => max_rx_rings: u16,
        32 => max_l2_ctxs: u16,
        36 => max_vnics: u16,
        40 => max_stat_ctx: u16,
    }

    struct FuncCfgInput {
        18 => num_msix: u16,
        20 => flags: u32,
        24 => enables: u32,
        32 => num_rsscos_ctxs: u16,
        34 => num_cmpl_rings: u16,
        36 => num_tx_rings: u16,
        38 => num_rx_rings: u16,
        42 => num_vnics: u16,
        44 => num_stat_ctxs: u16,
        80 => async_event_cr: u16,
    }

    struct FuncQcfgOutput {
        24 => alloc_rsscos_ctx: u16,
        26 => alloc_cmpl_rings: u16,
        28 => alloc_tx_rings: u16,
        30 => alloc_rx_rings: u16,
        34 => alloc_vnics: u16,
        70 => alloc_stat_ctx: u16,
        72 => alloc_msix: u16,
        76 => l2_doorbell_bar_size_kb: u16,
        84 => legacy_l2_db_size_kb: u16,
    }

    struct FuncDbrPacingQcfgOutput {
        16 => dbr_stat_db_fifo_reg: u32,
        28 => fifo_room_mask: u32,
        32 => fifo_room_shift: u8,
        44 => max_fifo_depth: u32,
    }

    /// The start of the inputs of both `QCAPS_V2` and `CFG_V2`.
    struct BackingStoreInput {
        16 => kind: u16,
        24 => page_dir: u64,
    }

    struct BackingStoreQcapsOutput {
        8 => kind: u16,
        10 => entry_size: u16,
        12 => flags: u32,
        24 => max_num_entries: u32,
        28 => min_num_entries: u32,
        32 => next_valid_type: u16,
    }

    struct QueueQportcfgOutput {
        8 => max_configurable_queues: u8,
        9 => max_configurable_lossless_queues: u8,
        11 => queue_cfg_info: u8,
        16 => queue_id0_service_profile: u8,
        31 => queue_id0_service_profile_type: u8,
    }

    struct PortPhyQcapsOutput {
        9 => port_cnt: u8,
        10 => supported_speeds_force_mode: u16,
    }

    struct PortPhyCfgInput {
        16 => flags: u32,
    }

    struct PortPhyQcfgOutput {
        8 => link: u8,
        10 => link_speed: u16,
        12 => duplex_cfg: u8,
        14 => support_speeds: u16,
        16 => force_link_speed: u16,
        54 => duplex_state: u8,
    }

    struct RingAllocInput {
        20 => ring_type: u8,
        24 => page_tbl_addr: u64,
        37 => page_tbl_depth: u8,
        40 => length: u32,
        44 => logical_id: u16,
        46 => cmpl_ring_id: u16,
        52 => rx_ring_id: u16,
        54 => nq_ring_id: u16,
        80 => cq_handle: u64,
    }

    struct RingFreeInput {
        18 => ring_id: u16,
    }

    /// The output of each request that allocates something.
    struct AllocOutput {
        8 => id: u16,
    }

    struct VnicCfgInput {
        20 => enables: u32,
        36 => default_rx_ring_id: u16,
        38 => default_cmpl_ring_id: u16,
    }
}
