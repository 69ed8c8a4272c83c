//! The structs of libibverbs' provider interface that have kept their layout since rdma-core 35.
//! No installed header has them.

use libc::{c_char, c_void};

use super::{Function, ibv_device, ibv_mr};

pub const VERBS_MATCH_MODALIAS: u8 = 2;
pub const VERBS_MATCH_DRIVER_ID: u8 = 3;
/// The bit of `verbs_qp.comp_mask` that makes `ibv_qp_to_qp_ex` succeed.
pub const VERBS_QP_EX: u64 = 2;
/// The bit of [`verbs_device::core_support`] that lets optional access flags through.
pub const CORE_SUPPORT_OPTIONAL_MR_ACCESS: u64 = 1;
pub const IBV_MR_TYPE_MR: u32 = 0;
pub const IBV_MR_TYPE_DMABUF_MR: u32 = 3;

#[repr(C)]
#[derive(Default)]
pub struct verbs_match_ent {
    pub driver_data: usize,
    /// A pattern's address, or a driver's id.
    pub key: u64,
    pub vendor: u16,
    pub device: u16,
    pub kind: u8,
}

/// The start of it.
#[repr(C)]
pub struct verbs_sysfs_dev {
    pub entry: [usize; 2],
    pub provider_data: *mut c_void,
    pub matched: *const verbs_match_ent,
    pub flags: u32,
    pub sysfs_name: [c_char; 64],
    pub sysfs_cdev: u64,
    pub ibdev_name: [c_char; 64],
    pub ibdev_path: [c_char; 256],
    pub modalias: [c_char; 512],
    pub node_guid: u64,
    pub driver_id: u32,
    pub node_type: u32,
    pub ibdev_idx: i32,
    pub num_ports: u32,
    pub abi_ver: u32,
}

#[repr(C)]
pub struct verbs_device_ops {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: *const verbs_match_ent,
    pub static_providers: usize,
    pub match_device: Function,
    pub alloc_context: Function,
    pub import_context: Function,
    pub alloc_device: Function,
    pub uninit_device: Function,
}

#[repr(C)]
#[derive(Default)]
pub struct verbs_device {
    pub device: ibv_device,
    pub ops: usize,
    pub refcount: i32,
    pub entry: [usize; 2],
    pub sysfs: usize,
    pub core_support: u64,
}

#[repr(C)]
pub struct verbs_mr {
    pub ibv_mr: ibv_mr,
    pub mr_type: u32,
    pub access: u32,
}
