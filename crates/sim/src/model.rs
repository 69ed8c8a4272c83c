//! The device's identity, which is the same for every profile.

pub const DEVICE_NAME: &str = "bnxt_re0";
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
