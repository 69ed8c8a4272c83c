//! The guest's memory, by bus address. No access can leave it.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use anyhow::{Result, anyhow};
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryBackend,
    GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, VolatileMemory,
};

/// The RAM that QEMU has shared. Clones see each other's mappings.
#[derive(Clone)]
pub struct Memory(GuestMemoryAtomic<GuestMemoryMmap>);

impl Default for Memory {
    fn default() -> Self {
        Self(GuestMemoryAtomic::new(GuestMemoryMmap::new()))
    }
}

fn outside(address: u64, length: usize) -> anyhow::Error {
    anyhow!("the {length} bytes at bus address {address:#x} are not in the guest's shared memory")
}

impl Memory {
    /// Makes `length` bytes appear at `address`: those of a file from an offset, or else zeros.
    pub fn map(&self, address: u64, length: usize, file: Option<(File, u64)>) -> Result<()> {
        let file = file.map(|(file, offset)| FileOffset::new(file, offset));
        let region = GuestRegionMmap::from_range(GuestAddress(address), length, file)?;
        self.replace(self.0.memory().insert_region(Arc::new(region))?);
        Ok(())
    }

    /// Removes the mappings that start in the `length` bytes at `address`.
    pub fn unmap(&self, address: u64, length: u64) -> Result<()> {
        for region in self.0.memory().iter() {
            let start = region.start_addr();
            if start.0.wrapping_sub(address) < length {
                self.replace(self.0.memory().remove_region(start, region.len())?.0);
            }
        }
        Ok(())
    }

    fn replace(&self, regions: GuestMemoryMmap) {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).replace(regions);
    }

    /// Whether all of the `length` bytes at `address` are there.
    pub fn contains(&self, address: u64, length: usize) -> bool {
        self.0.memory().check_range(GuestAddress(address), length)
    }

    /// Fills `out` from `address`.
    pub fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let read = self.0.memory().read_slice(out, GuestAddress(address));
        read.map_err(|_| outside(address, out.len()))
    }

    /// Writes `data` at `address`. The last byte lands last, since the guest may be watching it.
    pub fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        let Some((&last, rest)) = data.split_last() else {
            return Ok(());
        };
        let memory = self.0.memory();
        let write = || {
            let end = address.checked_add(rest.len() as u64)?;
            if !rest.is_empty() {
                memory.write_slice(rest, GuestAddress(address)).ok()?;
            }
            memory.store(last, GuestAddress(end), Release).ok()
        };
        write().ok_or_else(|| outside(address, data.len()))
    }

    /// Changes an aligned word at one stroke, and returns the original.
    pub fn update(&self, address: u64, change: impl Fn(u64) -> u64) -> Option<u64> {
        let memory = self.0.memory();
        let slice = memory.get_slice(GuestAddress(address), size_of::<u64>()).ok()?;
        let word = slice.get_atomic_ref::<AtomicU64>(0).ok()?;
        word.fetch_update(SeqCst, SeqCst, |original| Some(change(original))).ok()
    }
}
