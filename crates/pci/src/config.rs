//! PCI configuration space, and the sizes of the BARs.

pub const VENDOR: u16 = 0x14e4;
pub const CONFIG_BYTES: usize = 4096;
pub const MSIX_VECTORS: u16 = 32;

/// The mailboxes and the registers.
pub const REGISTER_BAR: u32 = 0;
pub const DOORBELL_BAR: u32 = 2;
/// The MSI-X table, which QEMU keeps.
pub const MSIX_BAR: u32 = 4;
pub const DOORBELL_BAR_BYTES: u32 = 8 << 20;
/// Each BAR has 64 bits, and so takes two numbers.
pub const BARS: [(u32, u32); 3] =
    [(REGISTER_BAR, 64 << 10), (DOORBELL_BAR, DOORBELL_BAR_BYTES), (MSIX_BAR, 64 << 10)];

const IDS: usize = 0x00;
const COMMAND_STATUS: usize = 0x04;
const CLASS_REVISION: usize = 0x08;
const FIRST_BAR: usize = 0x10;
const SUBSYSTEM_IDS: usize = 0x2c;
const CAPABILITY_LIST: usize = 0x34;
const MSIX: usize = 0x40;
const EXPRESS: usize = 0x60;
const SERIAL_NUMBER: usize = 0x100;

/// The bytes, and the bits of them that the guest may change.
pub struct ConfigSpace {
    bytes: [u8; CONFIG_BYTES],
    writable: [u8; CONFIG_BYTES],
}

impl ConfigSpace {
    pub fn new(device: u16, mac: [u8; 6]) -> Self {
        const HAS_CAPABILITIES: u32 = 0x10 << 16;
        /// Memory, bus master, parity, SERR and INTx disable.
        const COMMANDS: u32 = 0x0546;
        const ETHERNET: u32 = 0x02_0000 << 8;
        const PREFETCHABLE_64: u32 = 0xc;

        let mut space = Self { bytes: [0; CONFIG_BYTES], writable: [0; CONFIG_BYTES] };
        let ids = u32::from(device) << 16 | u32::from(VENDOR);
        space.set(IDS, ids, 0);
        space.set(COMMAND_STATUS, HAS_CAPABILITIES, COMMANDS);
        space.set(CLASS_REVISION, ETHERNET, 0);
        for (number, size) in BARS {
            let at = FIRST_BAR + 4 * number as usize;
            space.set(at, PREFETCHABLE_64, size.wrapping_neg());
            space.set(at + 4, 0, u32::MAX);
        }
        space.set(SUBSYSTEM_IDS, VENDOR.into(), 0);
        space.set(CAPABILITY_LIST, MSIX as u32, 0);
        space.add_capabilities(mac);
        space
    }

    fn add_capabilities(&mut self, [a, b, c, d, e, f]: [u8; 6]) {
        const MSIX_ID: u32 = 0x11;
        const MSIX_ENABLE_AND_MASK: u32 = 0xc000 << 16;
        const PENDING_BITS: u32 = 0x8000;
        const EXPRESS_V2_ENDPOINT: u32 = 2 << 16 | 0x10;
        const X16_AT_16_GT: u32 = 16 << 4 | 4;
        const ATOMIC_REQUESTER: u32 = 0x40;
        const SERIAL_NUMBER_V1: u32 = 1 << 16 | 3;

        let table_size = u32::from(MSIX_VECTORS - 1) << 16;
        self.set(MSIX, table_size | (EXPRESS as u32) << 8 | MSIX_ID, MSIX_ENABLE_AND_MASK);
        self.set(MSIX + 4, MSIX_BAR, 0);
        self.set(MSIX + 8, PENDING_BITS | MSIX_BAR, 0);

        self.set(EXPRESS, EXPRESS_V2_ENDPOINT, 0);
        self.set(EXPRESS + 0x08, 0, 0x7fff); // Device control.
        self.set(EXPRESS + 0x0c, X16_AT_16_GT, 0); // Link capabilities.
        self.set(EXPRESS + 0x10, X16_AT_16_GT << 16, 0); // Link status.
        // Device control 2. The driver offers atomics if it finds this bit set, and it could not
        // set it itself without a root port that has them.
        self.set(EXPRESS + 0x28, ATOMIC_REQUESTER, 0);

        self.set(SERIAL_NUMBER, SERIAL_NUMBER_V1, 0);
        self.set(SERIAL_NUMBER + 4, u32::from_be_bytes([0xfe, d, e, f]), 0);
        self.set(SERIAL_NUMBER + 8, u32::from_be_bytes([a, b, c, 0xff]), 0);
    }

    fn set(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..][..4].copy_from_slice(&writable.to_le_bytes());
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) {
        out.iter_mut().zip(self.bytes.iter().skip(offset)).for_each(|(out, byte)| *out = *byte);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let places = self.bytes.iter_mut().zip(&self.writable).skip(offset);
        for ((byte, writable), new) in places.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ones_size_a_bar_and_leave_the_ids_alone() {
        let mut space = ConfigSpace::new(0x1760, [2; 6]);
        space.write(0, &[0xff; CONFIG_BYTES + 1]);
        let word = |offset| {
            let mut bytes = [0; 4];
            space.read(offset, &mut bytes);
            u32::from_le_bytes(bytes)
        };
        assert_eq!((word(IDS), word(0x18), word(0x1c)), (0x1760_14e4, 0xff80_000c, u32::MAX));
    }
}
