//! Counters that several processes add to, and that outlive them.
#![expect(unsafe_code, reason = "maps shared memory")]

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};

use crate::os::allocate;

/// Stations add to different rows, so that they share no cache line.
const ROWS: usize = 64;
const COLUMNS: usize = 32;

type Rows = [[AtomicU64; COLUMNS]; ROWS];

/// Up to 31 counters. The last column holds their owner.
pub struct Totals(MmapRaw);

impl Totals {
    /// Counters of this process alone.
    pub fn private() -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(size_of::<Rows>()).map_anon()?.into()))
    }

    /// The counters in `file`, which may be empty.
    pub fn map(file: &File) -> io::Result<Self> {
        allocate(file, 0, size_of::<Rows>())?;
        Ok(Self(MmapOptions::new().len(size_of::<Rows>()).map_raw(file)?))
    }

    fn rows(&self) -> &Rows {
        // SAFETY: the mapping is aligned, large enough and lives as long as `self`, and any bytes
        // are valid for atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Adds to each counter its amount. Writers that run at once should have different numbers.
    pub fn add(&self, writer: usize, amounts: impl IntoIterator<Item = u64>) {
        for (counter, amount) in self.rows()[writer % ROWS].iter().zip(amounts) {
            if amount != 0 {
                counter.fetch_add(amount, Relaxed);
            }
        }
    }

    /// Starts from zero if the counts are another owner's. Callers must take turns.
    pub fn reset_unless_of(&self, owner: u64) {
        let recorded = &self.rows()[0][COLUMNS - 1];
        if recorded.load(Relaxed) != owner {
            self.rows().as_flattened().iter().for_each(|counter| counter.store(0, Relaxed));
            recorded.store(owner, Relaxed);
        }
    }

    /// The value of one counter.
    pub fn get(&self, counter: usize) -> u64 {
        self.rows().iter().fold(0, |sum, row| sum.wrapping_add(row[counter].load(Relaxed)))
    }
}
