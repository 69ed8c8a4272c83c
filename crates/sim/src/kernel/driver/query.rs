//! What the driver says of the device, its port and its GIDs.

use bnxt_re::abi::uverbs::{QueryDeviceReply, QueryPortReply};
use bnxt_re_nic::limits::{MAX_MESSAGE_BYTES, MAX_MRS, MAX_OBJECTS, STATIC_SGES};
use zerocopy::{Immutable, IntoBytes};

use super::device::Call;
use super::model::{MAX_CQES, MAX_MR_BYTES, MAX_RD_ATOMIC, MAX_SRQ_WR};
use crate::kernel::errno::{EINVAL, ENODATA, Result, require};
use crate::model::{self, ACK_DELAY, DEVICE_CAPABILITIES, MTU_4096, PORT, PORT_CAPABILITIES};

const PAGE_SIZES: u64 = 0x7fff_f000;
const ATOMICS_GLOBAL: u32 = 2;
const VIRTUAL_LANES: u8 = 4;
const WIDTH_4X: u8 = 2;
const SPEED_25_GBIT: u8 = 32;
const GRH_REQUIRED: u8 = 1;
const LINK_ETHERNET: u8 = 2;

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

impl Call<'_> {
    pub fn query_device(&self) -> QueryDeviceReply {
        let model = &self.driver.model;
        let mut fw_ver = [0; 8];
        fw_ver[..model::FIRMWARE.len()].copy_from_slice(&model::FIRMWARE);
        QueryDeviceReply {
            fw_ver,
            node_guid: self.driver.guid,
            sys_image_guid: self.driver.guid,
            max_mr_size: MAX_MR_BYTES,
            page_size_cap: PAGE_SIZES,
            vendor_id: model::VENDOR.into(),
            vendor_part_id: model.chip_number.into(),
            max_qp: MAX_OBJECTS,
            max_qp_wr: model.max_qp_wr,
            device_cap_flags: DEVICE_CAPABILITIES,
            max_sge: model.max_sge,
            max_sge_rd: model.max_sge,
            max_cq: MAX_OBJECTS,
            max_cqe: MAX_CQES,
            max_mr: MAX_MRS,
            max_pd: MAX_OBJECTS,
            max_qp_rd_atom: MAX_RD_ATOMIC.into(),
            max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
            atomic_cap: if model.chip.has_atomics() { ATOMICS_GLOBAL } else { 0 },
            max_mw: MAX_MRS,
            max_raw_ethy_qp: 1,
            max_ah: MAX_OBJECTS,
            max_srq: MAX_OBJECTS,
            max_srq_wr: MAX_SRQ_WR,
            max_srq_sge: STATIC_SGES,
            max_pkeys: 1,
            local_ca_ack_delay: ACK_DELAY,
            phys_port_cnt: 1,
            ..QueryDeviceReply::default()
        }
    }

    pub fn query_port(&self, port: u64) -> Result<QueryPortReply> {
        require(port == PORT.into(), EINVAL)?;
        let (state, phys_state) = model::port_state(self.nic.is_link_up());
        Ok(QueryPortReply {
            port_cap_flags: PORT_CAPABILITIES,
            max_msg_sz: MAX_MESSAGE_BYTES,
            gid_tbl_len: model::GID_TABLE_LENGTH,
            pkey_tbl_len: 1,
            state,
            max_mtu: MTU_4096,
            active_mtu: self.driver.active_mtu,
            max_vl_num: VIRTUAL_LANES,
            active_width: WIDTH_4X,
            active_speed: SPEED_25_GBIT,
            phys_state,
            link_layer: LINK_ETHERNET,
            flags: GRH_REQUIRED,
            ..QueryPortReply::default()
        })
    }

    pub fn query_gid(&self, port: u64, index: u64) -> Result<GidEntry> {
        require(port == PORT.into() && index < model::GID_TABLE_LENGTH.into(), EINVAL)?;
        let gid = self.driver.gids.get(index as usize).ok_or(ENODATA)?;
        Ok(GidEntry {
            gid: gid.address.octets(),
            index: index as u32,
            port: PORT.into(),
            gid_type: gid.gid_type as u32,
            interface_index: gid.interface_index,
        })
    }
}
