//! The program's memory, as the kernel and the NIC reach it.
#![expect(unsafe_code, reason = "stands in for DMA and for copies to and from user space")]

use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use bnxt_re_nic::Dma;
use memmap2::MmapRaw;
use rustix::mm::Advice;

/// Faulting memory in holds up every `mmap` of the process, so it is done this much at a time.
const FAULT_IN_BYTES: usize = 4 << 20;
/// A longer message is checked only this far apart. Walking all pages of 1 GiB takes so long that
/// the peers would run out of retries.
const CHECKED_BYTES: usize = 4 << 20;

/// The size of a page.
pub fn page_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(bnxt_re::kernel::linux::page_size);
    *SIZE
}

/// Proof that the addresses in the command at hand may be used as the kernel would use them.
#[derive(Clone, Copy)]
pub struct Caller {
    has_addresses: bool,
}

impl Caller {
    /// For work that no command brings. It reaches no memory.
    pub const NONE: Self = Self { has_addresses: false };

    /// # Safety
    /// Every address in the command must be valid for what the command does with it.
    pub unsafe fn vouch() -> Self {
        Self { has_addresses: true }
    }

    /// Memory that the command names, which may yet turn out not to be mapped.
    pub fn span(self, address: u64, length: usize) -> Option<Span> {
        let address = usize::try_from(address).ok()?;
        address.checked_add(length)?;
        (self.has_addresses && (address != 0 || length == 0)).then_some(Span { address, length })
    }

    /// Memory that the command names, if it is all there.
    pub fn buffer(self, address: u64, length: usize) -> Option<Span> {
        self.span(address, length).filter(|span| span.fault_in(false))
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
    fn part(self, offset: usize, length: usize) -> Option<Self> {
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
            // SAFETY: the byte is inside the span, for which a `Caller` has vouched.
            unsafe { AtomicU8::from_ptr(self.pointer(offset + rest.len(), 1)) }
                .store(last, Release);
        }
    }

    /// Faults the pages in, as pinning does. False if an access would fail.
    pub fn fault_in(self, writable: bool) -> bool {
        // Linux before 5.14 does not know the advice, and can only tell holes.
        static CAN_POPULATE: LazyLock<bool> =
            LazyLock::new(|| advise(0, 0, Advice::LinuxPopulateRead));
        let advice = match (*CAN_POPULATE, writable) {
            (true, true) => Advice::LinuxPopulateWrite,
            (true, false) => Advice::LinuxPopulateRead,
            (false, _) => Advice::WillNeed,
        };
        let (start, end) = (self.address - self.address % page_size(), self.address + self.length);
        let mut pieces = (start..end).step_by(FAULT_IN_BYTES);
        self.length == 0 || pieces.all(|at| advise(at, FAULT_IN_BYTES.min(end - at), advice))
    }
}

fn advise(address: usize, length: usize, advice: Advice) -> bool {
    // SAFETY: the advice used here changes neither memory nor mappings.
    unsafe { rustix::mm::madvise(ptr::without_provenance_mut(address), length, advice) }.is_ok()
}

impl Dma for Span {
    fn size(&self) -> u64 {
        self.length as u64
    }

    fn read(&self, offset: u64, out: &mut [u8]) {
        Span::read(*self, offset as usize, out);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        Span::write(*self, offset as usize, data);
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        let pointer = self.pointer(offset as usize, size_of::<u64>()).cast::<u64>();
        // SAFETY: the bytes are aligned and inside the span, for which a `Caller` has vouched.
        let word = pointer.is_aligned().then(|| unsafe { AtomicU64::from_ptr(pointer) })?;
        word.fetch_update(SeqCst, SeqCst, |original| Some(change(original))).ok()
    }

    fn is_mapped(&self, offset: u64, length: u64, writable: bool) -> bool {
        let Some(part) = self.part(offset as usize, length as usize) else { return false };
        if part.length <= CHECKED_BYTES {
            return part.fault_in(writable);
        }
        let mut samples = (0..part.length).step_by(CHECKED_BYTES).chain([part.length - 1]);
        samples.all(|offset| part.part(offset, 1).is_some_and(|byte| byte.fault_in(writable)))
    }
}

/// A mapping of the adapter's own.
pub struct Mapping(pub MmapRaw);

impl Mapping {
    fn span(&self) -> Span {
        Span { address: self.0.as_mut_ptr().expose_provenance(), length: self.0.len() }
    }
}

impl Dma for Mapping {
    fn size(&self) -> u64 {
        self.span().size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) {
        Dma::read(&self.span(), offset, out);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        Dma::write(&self.span(), offset, data);
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        self.span().update(offset, change)
    }

    fn is_mapped(&self, offset: u64, length: u64, writable: bool) -> bool {
        self.span().is_mapped(offset, length, writable)
    }
}

#[cfg(test)]
mod tests {
    use memmap2::MmapOptions;

    use super::*;

    #[test]
    fn the_check_of_a_long_message_touches_few_pages_and_finds_a_missing_end() {
        const BYTES: u64 = 64 * CHECKED_BYTES as u64;
        let file = crate::os::memory_file("message").unwrap();
        file.set_len(BYTES).unwrap();
        let mapping = Mapping(MmapOptions::new().map_raw(&file).unwrap());
        mapping.0.advise(memmap2::Advice::NoHugePage).ok();
        assert!(mapping.is_mapped(0, BYTES, true));
        let touched = rustix::fs::fstat(&file).unwrap().st_blocks as usize * 512;
        assert!(touched <= 65 * page_size(), "{touched} bytes");

        file.set_len(BYTES - page_size() as u64).unwrap();
        assert!(!mapping.is_mapped(0, BYTES, true));
    }
}
