//! HWRM, the firmware's mailbox for the function, its port and its rings.

mod layouts;

use anyhow::{Context, Result, bail};
use layouts::*;

use crate::chip::{Chip, FIFO_ROOM_MASK, FIFO_ROOM_REGISTER, FIFO_ROOM_SHIFT, FIRMWARE};
use crate::config::MSIX_VECTORS;
use crate::copies::Tables;
use crate::doorbell::FIRST_PAGE;
use crate::ethernet::Vnic;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::pbl::{PAGE_SHIFT, Pbl};
use crate::port::Port;
use crate::rings::{Ring, Rings, Role};

pub const REQUEST_BYTES: usize = 256;
/// Longer than any response that a driver knows. Its last byte says that it is whole.
const RESPONSE_BYTES: usize = 512;
const INTERFACE: [u8; 4] = [1, 10, 3, 0];
/// Of each kind of ring and context.
const MAX_RESOURCES: u16 = 64;

/// The kinds of context memory that the drivers insist on giving, once any is asked for: for QPs,
/// SRQs, CQs, VNICs, statistics, two schedulers, regions and timers. None of it is used.
const UNUSED_BACKING_STORES: [u16; 9] = [0, 1, 2, 3, 4, 5, 6, 0xe, 0xf];
/// Those that list the pages of doorbell copies: of SQs, RQs, SRQs and CQs.
const DOORBELL_COPY_STORES: [u16; 4] = [0x16, 0x17, 0x18, 0x19];

/// What HWRM acts on.
pub struct Hardware<'a> {
    pub chip: Chip,
    pub memory: &'a Memory,
    pub rings: &'a mut Rings,
    pub port: &'a mut Port,
}

/// What the driver has configured.
#[derive(Default)]
pub struct Hwrm {
    pub vnic: Option<Vnic>,
    pub doorbell_copies: Tables,
    reserved: FuncQcfgOutput,
    async_event_ring: Option<u16>,
    last_id: u16,
}

impl Hwrm {
    /// Whether `request` is to reset the function, before it is answered.
    pub fn is_reset(request: &[u8]) -> bool {
        Input::parse(request).req_type == FUNC_RESET
    }

    /// Carries out `request` and answers it. An error has been answered too, if it could be.
    pub fn serve(&mut self, request: &[u8], hardware: &mut Hardware) -> Result<()> {
        let Input { req_type, cmpl_ring, seq_id, resp_addr } = Input::parse(request);
        let mut response = [0; RESPONSE_BYTES];
        let outcome = self.execute(req_type, request, &mut response, hardware);
        let error_code = *outcome.as_ref().unwrap_or(&ERR_INVALID_PARAMS);
        let header = Output { error_code, req_type, seq_id, resp_len: RESPONSE_BYTES as u16 };
        response[RESPONSE_BYTES - 1] = 1;
        let mut answer = || {
            // The driver watches for the length, so that goes last.
            hardware.memory.write(resp_addr, &response)?;
            hardware.memory.write(resp_addr, &header.to_bytes::<8>())?;
            if cmpl_ring != NO_RING {
                let done = Completion { kind: HWRM_DONE, id: seq_id, event_data1: 0 };
                hardware.rings.post(cmpl_ring, &[done.to_bytes()])?;
            }
            Ok(())
        };
        answer().and(outcome.map(drop)).with_context(|| format!("HWRM request {req_type:#x}"))
    }

    /// Tells the driver that the link has gone up or down, if it is listening.
    pub fn announce_link(&self, is_up: bool, rings: &mut Rings) -> Result<()> {
        let (kind, id) = (HWRM_ASYNC_EVENT, EVENT_LINK_STATUS_CHANGE);
        let event = Completion { kind, id, event_data1: is_up.into() };
        self.async_event_ring.map_or(Ok(()), |ring| rings.post(ring, &[event.to_bytes()]))
    }

    /// Returns the error code for a request that is well formed.
    fn execute(
        &mut self,
        req_type: u16,
        request: &[u8],
        out: &mut [u8],
        Hardware { chip, memory, rings, port }: &mut Hardware,
    ) -> Result<u16> {
        match req_type {
            VER_GET => version(*chip).emit(out),
            FUNC_QCAPS => capabilities(*chip, port.mac).emit(out),
            FUNC_RESOURCE_QCAPS => RESOURCES.emit(out),
            FUNC_CFG => self.configure(FuncCfgInput::parse(request)),
            FUNC_QCFG => FuncQcfgOutput {
                legacy_l2_db_size_kb: (FIRST_PAGE >> 10) as u16,
                l2_doorbell_bar_size_kb: 2 * (FIRST_PAGE >> 10) as u16,
                ..self.reserved
            }
            .emit(out),
            FUNC_DBR_PACING_QCFG => FuncDbrPacingQcfgOutput {
                dbr_stat_db_fifo_reg: FIFO_ROOM_REGISTER | ADDR_SPACE_GRC,
                fifo_room_mask: FIFO_ROOM_MASK,
                fifo_room_shift: FIFO_ROOM_SHIFT,
                max_fifo_depth: chip.doorbell_fifo_depth(),
            }
            .emit(out),
            FUNC_BACKING_STORE_QCAPS_V2 => {
                backing_store(BackingStoreInput::parse(request).kind).emit(out);
            }
            FUNC_BACKING_STORE_CFG_V2 => {
                let BackingStoreInput { kind, page_dir } = Layout::parse(request);
                if let Some(group) = DOORBELL_COPY_STORES.iter().position(|&it| it == kind) {
                    self.doorbell_copies[group] = Some(page_dir);
                }
            }
            QUEUE_QPORTCFG => QUEUES.emit(out),
            PORT_PHY_QCAPS => {
                PortPhyQcapsOutput { port_cnt: 1, supported_speeds_force_mode: PHY_SUPPORTS_100GB }
                    .emit(out);
            }
            PORT_PHY_QCFG => link(port.is_up()).emit(out),
            PORT_PHY_CFG => {
                port.is_forced_down =
                    PortPhyCfgInput::parse(request).flags & PHY_FORCE_LINK_DWN != 0;
            }
            RING_ALLOC => {
                AllocOutput { id: rings.insert(ring(Layout::parse(request), memory)?)? }.emit(out);
            }
            RING_FREE => {
                let id = RingFreeInput::parse(request).ring_id;
                self.async_event_ring.take_if(|ring| *ring == id);
                self.vnic.take_if(|vnic| [vnic.receive, vnic.completions].contains(&id));
                rings.remove(id)?;
            }
            VNIC_CFG => {
                let input = VnicCfgInput::parse(request);
                if input.enables & VNIC_DEFAULT_RX_RING_ID != 0 {
                    let (receive, completions) =
                        (input.default_rx_ring_id, input.default_cmpl_ring_id);
                    self.vnic = Some(Vnic { receive, completions });
                }
            }
            VNIC_FREE => self.vnic = None,
            // Nothing is filtered, spread or counted, so these IDs need only differ.
            VNIC_ALLOC | VNIC_RSS_COS_LB_CTX_ALLOC | CFA_L2_FILTER_ALLOC | STAT_CTX_ALLOC => {
                self.last_id = self.last_id % 0x7fff + 1;
                AllocOutput { id: self.last_id }.emit(out);
            }
            FUNC_RESET | FUNC_DRV_RGTR | FUNC_DRV_UNRGTR | FW_SET_TIME | NVM_GET_DEV_INFO => {}
            PORT_LED_QCAPS | PORT_QSTATS | PORT_QSTATS_EXT | CFA_FLOW_STATS => {}
            STAT_CTX_FREE | STAT_CTX_CLR_STATS => {}
            // There is one queue, and the link needs no flow control.
            QUEUE_PRI2COS_QCFG | QUEUE_PRI2COS_CFG | QUEUE_DSCP2PRI_QCFG | QUEUE_DSCP2PRI_CFG => {}
            QUEUE_COS2BW_QCFG | QUEUE_COS2BW_CFG | QUEUE_PFCENABLE_QCFG | QUEUE_PFCENABLE_CFG => {}
            VNIC_QCAPS | VNIC_UPDATE | VNIC_TPA_CFG | VNIC_RSS_CFG | VNIC_PLCMODES_CFG => {}
            VNIC_RSS_COS_LB_CTX_FREE | CFA_L2_FILTER_FREE | CFA_L2_SET_RX_MASK => {}
            RING_CMPL_RING_CFG_AGGINT_PARAMS => {}
            // Drivers find out in this way what firmware can do.
            _ => return Ok(ERR_CMD_NOT_SUPPORTED),
        }
        Ok(0)
    }

    fn configure(&mut self, input: FuncCfgInput) {
        if input.flags & CFG_ASSETS_TEST != 0 {
            return;
        }
        let reserved = &mut self.reserved;
        for (bit, wanted, granted) in [
            (CFG_NUM_RSSCOS_CTXS, input.num_rsscos_ctxs, &mut reserved.alloc_rsscos_ctx),
            (CFG_NUM_CMPL_RINGS, input.num_cmpl_rings, &mut reserved.alloc_cmpl_rings),
            (CFG_NUM_TX_RINGS, input.num_tx_rings, &mut reserved.alloc_tx_rings),
            (CFG_NUM_RX_RINGS, input.num_rx_rings, &mut reserved.alloc_rx_rings),
            (CFG_NUM_VNICS, input.num_vnics, &mut reserved.alloc_vnics),
            (CFG_NUM_STAT_CTXS, input.num_stat_ctxs, &mut reserved.alloc_stat_ctx),
            (CFG_NUM_MSIX, input.num_msix, &mut reserved.alloc_msix),
        ] {
            if input.enables & bit != 0 {
                *granted = wanted;
            }
        }
        if input.enables & CFG_ASYNC_EVENT_CR != 0 {
            self.async_event_ring = Some(input.async_event_cr);
        }
    }
}

fn version(chip: Chip) -> VerGetOutput {
    VerGetOutput {
        hwrm_intf_8b: INTERFACE,
        hwrm_intf: INTERFACE.map(u16::from),
        hwrm_fw_8b: FIRMWARE,
        hwrm_fw: FIRMWARE.map(u16::from),
        chip_num: chip.number(),
        max_req_win_len: REQUEST_BYTES as u16,
        max_resp_len: RESPONSE_BYTES as u16,
        // In milliseconds and in seconds. A busy host may keep this process waiting.
        def_req_timeout: 30_000,
        max_req_timeout: 40,
    }
}

const RESOURCES: FuncResourceQcapsOutput = FuncResourceQcapsOutput {
    max_msix: MSIX_VECTORS,
    max_rsscos_ctx: MAX_RESOURCES,
    max_cmpl_rings: MAX_RESOURCES,
    max_tx_rings: MAX_RESOURCES,
    max_rx_rings: MAX_RESOURCES,
    max_l2_ctxs: MAX_RESOURCES,
    max_vnics: MAX_RESOURCES,
    max_stat_ctx: MAX_RESOURCES,
};

/// Broadcom's own driver turns on flow control, and so needs a lossless queue.
const QUEUES: QueueQportcfgOutput = QueueQportcfgOutput {
    max_configurable_queues: 1,
    max_configurable_lossless_queues: 1,
    queue_cfg_info: QUEUE_USE_PROFILE_TYPE,
    queue_id0_service_profile: QUEUE_PROFILE_LOSSLESS,
    queue_id0_service_profile_type: QUEUE_PROFILE_TYPE_ROCE_AND_NIC,
};

fn capabilities(chip: Chip, mac_address: [u8; 6]) -> FuncQcapsOutput {
    let (flags, flags_ext) = match chip {
        Chip::P5 => (QCAPS_WCB_PUSH_MODE, 0),
        Chip::P7 => (0, QCAPS_EXT_BS_V2_SUPPORTED | QCAPS_EXT_HW_DBR_DROP_RECOV_SUPPORTED),
    };
    FuncQcapsOutput {
        fid: 1,
        flags: flags | QCAPS_ROCE_V1_AND_V2,
        flags_ext,
        flags_ext2: QCAPS_EXT2_DBR_PACING_EXT_SUPPORTED,
        mac_address,
        max_rsscos_ctx: MAX_RESOURCES,
        max_cmpl_rings: MAX_RESOURCES,
        max_tx_rings: MAX_RESOURCES,
        max_rx_rings: MAX_RESOURCES,
        max_l2_ctxs: MAX_RESOURCES,
        max_vnics: MAX_RESOURCES,
        max_stat_ctx: MAX_RESOURCES,
    }
}

fn backing_store(kind: u16) -> BackingStoreQcapsOutput {
    let mut kinds = UNUSED_BACKING_STORES.into_iter().chain(DOORBELL_COPY_STORES);
    let next_valid_type = kinds.find(|&next| next > kind).unwrap_or(u16::MAX);
    let absent = BackingStoreQcapsOutput { kind, next_valid_type, ..<_>::default() };
    if UNUSED_BACKING_STORES.contains(&kind) {
        let flags = BACKING_STORE_TYPE_VALID;
        BackingStoreQcapsOutput {
            flags,
            entry_size: 16,
            min_num_entries: 2,
            max_num_entries: 2,
            ..absent
        }
    } else if DOORBELL_COPY_STORES.contains(&kind) {
        let flags = BACKING_STORE_TYPE_VALID | BACKING_STORE_DRIVER_MANAGED;
        BackingStoreQcapsOutput { flags, ..absent }
    } else {
        absent
    }
}

fn link(is_up: bool) -> PortPhyQcfgOutput {
    PortPhyQcfgOutput {
        link: if is_up { PHY_LINK } else { 0 },
        link_speed: if is_up { PHY_SPEED_100GB } else { 0 },
        force_link_speed: PHY_SPEED_100GB,
        support_speeds: PHY_SUPPORTS_100GB,
        duplex_cfg: 1,
        duplex_state: 1,
    }
}

fn ring(input: RingAllocInput, memory: &Memory) -> Result<Ring> {
    let role = match input.ring_type {
        RING_NQ => Role::Nq { vector: input.logical_id },
        RING_L2_CMPL => Role::Completion { nq: input.nq_ring_id, handle: input.cq_handle },
        RING_TX => Role::Transmit { completions: input.cmpl_ring_id },
        RING_RX => Role::Receive,
        RING_RX_AGG => Role::Aggregation { receive: input.rx_ring_id },
        other => bail!("no ring has type {other}"),
    };
    let entries = Pbl::new(memory, input.page_tbl_addr, input.page_tbl_depth, PAGE_SHIFT)?;
    Ring::new(role, entries, input.length)
}
