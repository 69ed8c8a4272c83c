//! Device and port queries.

use std::mem::offset_of;

use bnxt_re::abi::hardware::MAX_MESSAGE;
use bnxt_re::abi::uverbs::QueryDeviceReply;
use bnxt_re::{Error, Limits, Result, resource};
use libc::c_int;

use crate::c::{ibv_context, ibv_device_attr, ibv_device_attr_ex, ibv_port_attr};
use crate::context::Context;
use crate::report::status;

/// The bits of `device_cap_flags` for memory windows, which the kernel driver advertises but gives
/// no way to make.
const MEMORY_WINDOW_FLAGS: u32 = 1 << 17 | 1 << 23 | 1 << 24;

/// Writes the first `size` bytes of `value`, and zeroes what is beyond it.
unsafe fn write_sized<T>(value: &T, to: *mut T, size: usize) {
    // SAFETY: the caller has `size` bytes.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

/// The kernel's answer, with the limits that can really be used.
fn device_attr(device: &QueryDeviceReply, limits: &Limits) -> ibv_device_attr {
    let mut attr = ibv_device_attr {
        node_guid: u64::from_ne_bytes(device.node_guid),
        sys_image_guid: u64::from_ne_bytes(device.sys_image_guid),
        device_cap_flags: device.device_cap_flags & !MEMORY_WINDOW_FLAGS,
        max_qp_wr: limits.queue_depth,
        max_sge: limits.sges,
        max_sge_rd: device.max_sge_rd.min(limits.sges),
        max_srq_wr: limits.srq_depth,
        max_srq_sge: limits.srq_sges,
        ..Default::default()
    };
    copy_fields!(device => attr;
        max_mr_size page_size_cap vendor_id vendor_part_id hw_ver max_qp max_cq max_cqe max_mr
        max_pd max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom
        atomic_cap max_ee max_rdd max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach
        max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq max_pkeys
        local_ca_ack_delay phys_port_cnt);
    let [a, b, c, d, ..] = device.fw_ver;
    for (to, byte) in attr.fw_ver.iter_mut().zip(format!("{a}.{b}.{c}.{d}").bytes()) {
        *to = byte as _;
    }
    attr
}

fn device_attr_ex(
    resources: &resource::context::Context,
    extended: bool,
) -> Result<ibv_device_attr_ex> {
    let orig_attr = device_attr(&resources.uverbs.query_device()?, &resources.sizer.limits);
    let mut attr = ibv_device_attr_ex {
        orig_attr,
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
        ..Default::default()
    };
    // Only kernels with rate limits have anything more to say of this adapter.
    if extended && resources.sizer.capabilities.rate_limit {
        let reply = resources.driver.query_extensions()?;
        attr.device_cap_flags_ex |= reply.device_cap_flags_ex & !u64::from(MEMORY_WINDOW_FLAGS);
        attr.raw_packet_caps = reply.raw_packet_caps;
        attr.packet_pacing_caps = reply.packet_pacing_caps;
    }
    Ok(attr)
}

/// `input` points at a `comp_mask`.
pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: Option<&u32>,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the context is open, and `attr` has `size` bytes.
    status(|| unsafe {
        if input.is_some_and(|mask| *mask != 0) || size < size_of::<ibv_device_attr>() {
            return Err(Error::invalid(
                "query_device",
                "comp_mask must be 0, and the struct whole",
            ));
        }
        let extended = size > size_of::<ibv_device_attr>();
        write_sized(&device_attr_ex(&Context::state(context).resources, extended)?, attr, size);
        Ok(())
    })
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    to: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the context is open, and `to` is as long as its libibverbs knows it.
    status(|| unsafe {
        let owner = Context::state(context);
        let reply = owner.resources.uverbs.query_port(port)?;
        let mut attr = ibv_port_attr::default();
        copy_fields!(reply => attr; port_cap_flags2 active_speed_ex);
        copy_fields!(reply.base => attr;
            state max_mtu active_mtu gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr
            qkey_viol_cntr pkey_tbl_len lid sm_lid lmc max_vl_num sm_sl subnet_timeout
            init_type_reply active_width active_speed phys_state link_layer flags);
        // Some kernels cut a larger number down to 32 bits, which leaves 0.
        if !(1..=MAX_MESSAGE).contains(&attr.max_msg_sz) {
            attr.max_msg_sz = MAX_MESSAGE;
        }
        let size = match owner.library.has_extended_speed {
            true => size_of::<ibv_port_attr>(),
            false => offset_of!(ibv_port_attr, active_speed_ex),
        };
        write_sized(&attr, to, size);
        Ok(())
    })
}
