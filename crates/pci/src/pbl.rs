//! Page buffer lists: the tables through which a ring or a region lies in the guest's memory.
//!
//! They are walked at each access, as hardware walks them, so a huge one costs no memory here.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bnxt_re_nic::Dma;

use crate::memory::Memory;

pub const PAGE_SHIFT: u8 = 12;
pub const PAGE_BYTES: u64 = 1 << PAGE_SHIFT;
const ENTRY_BYTES: u64 = 8;
/// A table is one small page of entries.
const TABLE_BITS: u8 = 9;
const MAX_LEVEL: u8 = 2;

/// Bytes that lie in the pages of one list.
#[derive(Clone)]
pub struct Pbl {
    memory: Memory,
    root: u64,
    /// How many tables lead to a page. With none, the root is the only page.
    level: u8,
    page_shift: u8,
    /// Where the bytes start in the first page.
    start: u64,
    length: u64,
}

impl Pbl {
    /// All the bytes that a list of this shape can reach, whether it has pages for them or not.
    pub fn new(memory: &Memory, root: u64, level: u8, page_shift: u8) -> Result<Self> {
        ensure!(level <= MAX_LEVEL, "a page list has level {level}, and {MAX_LEVEL} is the most");
        ensure!((PAGE_SHIFT..32).contains(&page_shift), "a page cannot have 2^{page_shift} bytes");
        let length = 1 << (page_shift + level * TABLE_BITS);
        Ok(Self { memory: memory.clone(), root, level, page_shift, start: 0, length })
    }

    /// The `length` bytes that start where `address` would in the first page.
    pub fn part(self, address: u64, length: u64) -> Result<Self> {
        let (start, reach) = (address % (1 << self.page_shift), self.length);
        ensure!(
            length <= reach - start,
            "its page list holds {reach} bytes, and not {length} from byte {start}"
        );
        Ok(Self { start, length, ..self })
    }

    /// All of the guest's memory, with bus addresses for offsets.
    pub fn physical(memory: &Memory) -> Self {
        let (memory, page_shift) = (memory.clone(), PAGE_SHIFT);
        Self { memory, root: 0, level: 0, page_shift, start: 0, length: u64::MAX }
    }

    /// The bus address of the byte at `offset`.
    fn translate(&self, offset: u64) -> Result<u64> {
        let (mut offset, mut address) = (self.start + offset, self.root);
        for level in (0..self.level).rev() {
            let shift = self.page_shift + level * TABLE_BITS;
            let mut entry = [0; ENTRY_BYTES as usize];
            self.memory.read(address.wrapping_add((offset >> shift) * ENTRY_BYTES), &mut entry)?;
            // The low bits are flags, which not every table has.
            address = u64::from_le_bytes(entry) & !(PAGE_BYTES - 1);
            ensure!(address != 0, "the page list at {:#x} ends too soon", self.root);
            offset %= 1 << shift;
        }
        Ok(address.wrapping_add(offset))
    }

    /// Calls `visit` with the bus address and the place of each contiguous piece, in order.
    fn walk(
        &self,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let end = offset.checked_add(length as u64).filter(|&end| end <= self.length);
        end.with_context(|| format!("byte {offset} is beyond a page list of {}", self.length))?;
        let (page_bytes, mut done) = (1 << self.page_shift, 0);
        while done < length {
            let at = offset + done as u64;
            let piece = (length - done).min((page_bytes - (self.start + at) % page_bytes) as usize);
            visit(self.translate(at)?, done..done + piece)?;
            done += piece;
        }
        Ok(())
    }

    /// Fails unless each of the `length` bytes at `offset` has a page in the guest's memory.
    pub fn check(&self, offset: u64, length: usize) -> Result<()> {
        self.walk(offset, length, |address, piece| {
            let present = self.memory.contains(address, piece.len());
            ensure!(present, "the page at {address:#x} is not in the guest's shared memory");
            Ok(())
        })
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.walk(offset, out.len(), |address, piece| self.memory.read(address, &mut out[piece]))
    }

    /// The last byte lands last.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.walk(offset, data.len(), |address, piece| self.memory.write(address, &data[piece]))
    }
}

impl Dma for Pbl {
    fn size(&self) -> u64 {
        self.length
    }

    fn read(&self, offset: u64, out: &mut [u8]) {
        if Pbl::read(self, offset, out).is_err() {
            out.fill(0);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        _ = Pbl::write(self, offset, data);
    }

    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        self.check(offset, size_of::<u64>()).ok()?;
        self.memory.update(self.translate(offset).ok()?, change)
    }

    fn is_mapped(&self, offset: u64, length: u64, _writable: bool) -> bool {
        self.check(offset, length as usize).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIRECTORY: u64 = 0x1000;
    const TABLES: [u64; 2] = [0x3000, 0x2000];
    const VALID: u64 = 1;

    fn guest(entries: &[(u64, u64)]) -> Memory {
        let memory = Memory::default();
        memory.map(0, 8 << 20, None).unwrap();
        for (at, entry) in entries {
            memory.write(*at, &entry.to_le_bytes()).unwrap();
        }
        memory
    }

    fn bytes_at<const N: usize>(memory: &Memory, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        memory.read(address, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_write_crosses_from_one_table_of_a_directory_to_the_next() {
        let memory = guest(&[
            (DIRECTORY, TABLES[0] | VALID),
            (DIRECTORY + 8, TABLES[1] | VALID),
            (TABLES[0] + 511 * 8, 0x9000 | VALID),
            (TABLES[1], 0x5000 | VALID),
        ]);
        let list = Pbl::new(&memory, DIRECTORY, 2, PAGE_SHIFT).unwrap();
        list.write(512 * PAGE_BYTES - 2, b"abcd").unwrap();
        assert_eq!((&bytes_at(&memory, 0x9ffe), &bytes_at(&memory, 0x5000)), (b"ab", b"cd"));
    }

    #[test]
    fn a_region_of_huge_pages_starts_at_its_address_in_the_first() {
        let memory = guest(&[(TABLES[0], 6 << 20), (TABLES[0] + 8, 2 << 20)]);
        let list = Pbl::new(&memory, TABLES[0], 1, 21).unwrap().part(0x7f00_001f_ffff, 3).unwrap();
        list.write(0, b"abc").unwrap();
        let found = (bytes_at(&memory, (8 << 20) - 1), bytes_at(&memory, 2 << 20));
        assert_eq!(found, (*b"a", *b"bc"));
    }

    #[test]
    fn a_list_that_is_short_or_leaves_the_guests_memory_gives_errors() {
        let memory = guest(&[(TABLES[0], 0x5000), (TABLES[0] + 16, 1 << 40)]);
        assert!(Pbl::new(&memory, 0x5000, 0, PAGE_SHIFT).unwrap().part(1, PAGE_BYTES).is_err());
        let list =
            Pbl::new(&memory, TABLES[0], 1, PAGE_SHIFT).unwrap().part(0, 3 * PAGE_BYTES).unwrap();
        let works = |page| list.write(page * PAGE_BYTES, b"a").is_ok();
        assert_eq!([0, 1, 2, 3].map(works), [true, false, false, false]);
    }
}
