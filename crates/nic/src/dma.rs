//! The host's memory, as the NIC reaches it.

use zerocopy::{FromBytes, IntoBytes};

/// A ring or a memory region, as one run of bytes. It may be a page list underneath.
///
/// The NIC stays within [`size`](Self::size). No access may panic.
pub trait Dma: Send + Sync {
    /// How many bytes there are.
    fn size(&self) -> u64;

    /// Fills `out` from `offset`, and with zeros where memory is missing.
    fn read(&self, offset: u64, out: &mut [u8]);

    /// Stores `data` at `offset`. The last byte must land after all that was written before,
    /// since software watches it to see a CQE or a message arrive.
    fn write(&self, offset: u64, data: &[u8]);

    /// Changes eight bytes at one stroke and returns the original, unless they are unaligned.
    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Option<u64>;

    /// Whether an access would succeed now. The NIC asks once for each message.
    fn is_mapped(&self, offset: u64, length: u64, writable: bool) -> bool;
}

impl dyn Dma {
    pub(crate) fn load<T: FromBytes + IntoBytes>(&self, offset: u32) -> T {
        let mut value = T::new_zeroed();
        self.read(offset.into(), value.as_mut_bytes());
        value
    }
}
