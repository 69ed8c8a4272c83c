//! What the driver says of the device, its port and its GIDs.

use std::ops::RangeInclusive;

use bnxt_re::abi::driver::DeviceReply;
use bnxt_re::abi::uverbs::{QueryDeviceReply, QueryPortReply};
use zerocopy::{Immutable, IntoBytes};

use super::qp::TYPE_RC;
use super::{EINVAL, ENODATA, Result, Session, require};
use crate::model::{self, ACK_DELAY, MAX_FETCHES, MAX_OBJECTS, MTU_4096, Model, PORT};

/// In kbit/s.
pub const RATE_LIMITS: RangeInclusive<u32> = 1..=100_000_000;

const PAGE_SIZES: u64 = 0x7fff_f000;
/// As the driver has them, memory windows included, though it cannot allocate one.
const DEVICE_CAPABILITIES: u32 = 0x0122_5d81;
const PORT_CAPABILITIES: u32 = 0x041d_0000;
const ATOMICS_GLOBAL: u32 = 2;
const VIRTUAL_LANES: u8 = 4;
const WIDTH_4X: u8 = 2;
const SPEED_25_GBIT: u8 = 32;
const LINK_ETHERNET: u8 = 2;
/// The logical and the physical state.
const PORT_UP: (u8, u8) = (4, 5);
const PORT_DOWN: (u8, u8) = (1, 3);
const GID_ROCE_V2: u32 = 2;

/// `struct ib_uverbs_gid_entry`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub struct GidEntry {
    gid: [u8; 16],
    index: u32,
    port: u32,
    gid_type: u32,
    interface_index: u32,
}

pub fn device(model: Model) -> QueryDeviceReply {
    let mut fw_ver = [0; 8];
    fw_ver[..model::FIRMWARE.len()].copy_from_slice(&model::FIRMWARE);
    QueryDeviceReply {
        fw_ver,
        node_guid: model::GUID,
        sys_image_guid: model::GUID,
        max_mr_size: model::MAX_REGION_BYTES,
        page_size_cap: PAGE_SIZES,
        vendor_id: model::VENDOR.into(),
        vendor_part_id: model.chip_number.into(),
        max_qp: MAX_OBJECTS,
        max_qp_wr: model.max_queue_requests(),
        device_cap_flags: DEVICE_CAPABILITIES,
        max_sge: model.max_sges(),
        max_sge_rd: model.max_sges(),
        max_cq: MAX_OBJECTS,
        max_cqe: model::MAX_CQES,
        max_mr: model::MAX_REGIONS,
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: MAX_FETCHES.into(),
        max_qp_init_rd_atom: MAX_FETCHES.into(),
        atomic_cap: if model.has_atomics() { ATOMICS_GLOBAL } else { 0 },
        max_mw: model::MAX_REGIONS,
        max_raw_ethy_qp: 1,
        max_ah: MAX_OBJECTS,
        max_srq: MAX_OBJECTS,
        max_srq_wr: model::MAX_SRQ_REQUESTS,
        max_srq_sge: model::STATIC_SGES,
        max_pkeys: 1,
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: 1,
        ..QueryDeviceReply::default()
    }
}

/// The driver's part of the reply, which only the newest has.
pub fn rate_limits() -> DeviceReply {
    let (rate_limit_min, rate_limit_max) = RATE_LIMITS.into_inner();
    DeviceReply { rate_limit_min, rate_limit_max, rate_limit_qp_types: 1 << TYPE_RC, reserved: 0 }
}

impl Session<'_> {
    pub(super) fn query_port(&self, port: u64) -> Result<QueryPortReply> {
        require(port == PORT.into(), EINVAL)?;
        let (state, phys_state) = if self.nic.port.is_up { PORT_UP } else { PORT_DOWN };
        Ok(QueryPortReply {
            port_cap_flags: PORT_CAPABILITIES,
            max_msg_sz: model::MAX_MESSAGE_BYTES,
            gid_tbl_len: model::GID_TABLE_LENGTH,
            pkey_tbl_len: 1,
            state,
            max_mtu: MTU_4096,
            active_mtu: self.nic.port.active_mtu,
            max_vl_num: VIRTUAL_LANES,
            active_width: WIDTH_4X,
            active_speed: SPEED_25_GBIT,
            phys_state,
            link_layer: LINK_ETHERNET,
            ..QueryPortReply::default()
        })
    }

    pub(super) fn query_gid(&self, port: u64, index: u64) -> Result<GidEntry> {
        require(port == PORT.into() && index < model::GID_TABLE_LENGTH.into(), EINVAL)?;
        let gid = self.driver.gids.get(index as usize).ok_or(ENODATA)?;
        Ok(GidEntry {
            gid: gid.address.octets(),
            index: index as u32,
            port: PORT.into(),
            gid_type: GID_ROCE_V2,
            interface_index: gid.interface_index,
        })
    }
}
