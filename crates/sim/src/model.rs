//! The device's identity, which is the same for every profile.

/// The domain and the bus. A domain of its own keeps the adapter apart from real devices.
pub const PCI_BUS: &str = "14e4:00";
/// As many as a PCI bus has room for.
pub const MAX_DEVICES: usize = 32;
/// The major and the minor number of `/dev/infiniband/rdma_cm`.
pub const RDMA_CM_NUMBER: (u32, u32) = (10, 58);
/// Its `hca_type` in sysfs, which tells it from hardware.
pub const DESCRIPTION: &str = "Broadcom NetXtreme-C/E RoCE Driver HCA (software adapter)";
pub const PORT: u8 = 1;
/// The code of the port's MTU.
pub const MTU_4096: u8 = 5;
/// The longest that an acknowledgement is held back, as an exponent.
pub const ACK_DELAY: u8 = 16;
/// A locally administered address.
pub const MAC: [u8; 6] = [0x02, 0x14, 0xe4, 0x00, 0x00, 0x01];
/// The EUI-64 of [`MAC`].
pub const GUID: [u8; 8] = [0x00, 0x14, 0xe4, 0xff, 0xfe, 0x00, 0x00, 0x01];
pub const VENDOR: u16 = 0x14e4;
pub const FIRMWARE: [u8; 4] = [230, 0, 0, 0];
pub const COMPLETION_VECTORS: u32 = 8;
pub const GID_TABLE_LENGTH: u32 = 256;
/// As the driver has them, memory windows included, though it cannot allocate one.
pub const DEVICE_CAPABILITIES: u32 = 0x0122_5d81;
pub const PORT_CAPABILITIES: u32 = 0x041d_0000;

pub fn firmware_version() -> String {
    FIRMWARE.map(|part| part.to_string()).join(".")
}

/// The major and the minor number of a device's node.
pub fn uverbs_number(index: u8) -> (u32, u32) {
    (231, 192 + u32::from(index))
}

/// The codes of the port's logical and physical state.
pub fn port_state(is_up: bool) -> (u8, u8) {
    if is_up { (4, 5) } else { (1, 3) }
}
