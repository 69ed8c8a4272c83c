//! The program's memory, as the kernel and the NIC reach it.
#![expect(unsafe_code, reason = "stands in for DMA and for copies to and from user space")]

use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::MmapRaw;
use zerocopy::{FromBytes, IntoBytes};

/// The size of a page.
pub fn page_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(bnxt_re::kernel::linux::page_size);
    *SIZE
}

/// Proof that the addresses in the command at hand may be used as the kernel would use them.
#[derive(Clone, Copy)]
pub struct Caller(());

impl Caller {
    /// # Safety
    /// Every address in the command must be valid for what the command does with it.
    pub unsafe fn vouch() -> Self {
        Self(())
    }

    /// Memory that the command names, if it is all there.
    pub fn buffer(self, address: u64, length: usize) -> Option<Span> {
        self.pin(address, length, false)
    }

    /// Memory that the device is to keep, if it is all there.
    pub fn pin(self, address: u64, length: usize, writable: bool) -> Option<Span> {
        let address = usize::try_from(address).ok()?;
        address.checked_add(length)?;
        Some(Span { address, length })
            .filter(|span| (address != 0 || length == 0) && span.is_mapped(writable))
    }

    /// A mapping that the caller keeps for as long as it uses the result.
    pub fn mapped(self, mapping: &MmapRaw) -> Span {
        Span { address: mapping.as_mut_ptr().expose_provenance(), length: mapping.len() }
    }
}

/// A stretch of the program's memory. Every access is checked against its bounds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    address: usize,
    length: usize,
}

impl Span {
    pub fn len(self) -> usize {
        self.length
    }

    /// The `length` bytes at `offset`, if they are all inside.
    pub fn part(self, offset: usize, length: usize) -> Option<Self> {
        let inside = offset.checked_add(length)? <= self.length;
        inside.then(|| Self { address: self.address + offset, length })
    }

    /// The first `length` bytes, or all if there are fewer, and the rest.
    pub fn split(self, length: usize) -> (Self, Self) {
        let length = length.min(self.length);
        let rest = Self { address: self.address + length, length: self.length - length };
        (Self { length, ..self }, rest)
    }

    fn pointer(self, offset: usize, length: usize) -> *mut u8 {
        let part = self.part(offset, length).expect("an access stays inside its span");
        ptr::with_exposed_provenance_mut(part.address)
    }

    pub fn read(self, offset: usize, out: &mut [u8]) {
        // SAFETY: the bytes are inside the span, for which a `Caller` has vouched.
        unsafe {
            ptr::copy_nonoverlapping(self.pointer(offset, out.len()), out.as_mut_ptr(), out.len())
        };
    }

    pub fn get<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    /// The last byte lands last, since programs watch it to see a message arrive.
    pub fn write(self, offset: usize, data: &[u8]) {
        if let Some((&last, rest)) = data.split_last() {
            // SAFETY: the bytes are inside the span, for which a `Caller` has vouched.
            unsafe {
                ptr::copy_nonoverlapping(
                    rest.as_ptr(),
                    self.pointer(offset, data.len()),
                    rest.len(),
                )
            };
            self.publish(offset + rest.len(), last);
        }
    }

    /// Stores a byte after all that was written before.
    pub fn publish(self, offset: usize, byte: u8) {
        // SAFETY: the byte is inside the span, for which a `Caller` has vouched.
        unsafe { AtomicU8::from_ptr(self.pointer(offset, 1)) }.store(byte, Release);
    }

    /// Changes the first eight bytes at one stroke, if they are aligned, and returns the original.
    pub fn update(self, change: impl Fn(u64) -> u64) -> Option<u64> {
        let pointer = self.pointer(0, size_of::<u64>()).cast::<u64>();
        // SAFETY: the bytes are aligned and inside the span, for which a `Caller` has vouched.
        let word = pointer.is_aligned().then(|| unsafe { AtomicU64::from_ptr(pointer) })?;
        word.fetch_update(SeqCst, SeqCst, |original| Some(change(original))).ok()
    }

    /// Whether an access would succeed now. It faults the pages in, as pinning does.
    pub fn is_mapped(self, writable: bool) -> bool {
        // Linux before 5.14 does not know the advice, and can only tell holes.
        static CAN_POPULATE: LazyLock<bool> =
            LazyLock::new(|| advise(0, 0, libc::MADV_POPULATE_READ));
        let advice = match (*CAN_POPULATE, writable) {
            (true, true) => libc::MADV_POPULATE_WRITE,
            (true, false) => libc::MADV_POPULATE_READ,
            (false, _) => libc::MADV_WILLNEED,
        };
        let slack = self.address % page_size();
        self.length == 0 || advise(self.address - slack, self.length + slack, advice)
    }
}

fn advise(address: usize, length: usize, advice: libc::c_int) -> bool {
    // SAFETY: the advice used here changes neither memory nor mappings.
    unsafe { libc::madvise(ptr::without_provenance_mut(address), length, advice) == 0 }
}
