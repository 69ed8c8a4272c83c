//! Files that stand in for dma-bufs.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bnxt_re_nic::Dma;
use memmap2::MmapOptions;

use crate::memory::Mapping;
use crate::reserved::Reserved;

/// The `length` bytes of `file` from `start`. Any file that can be mapped passes for a dma-buf.
pub fn attach(mut file: File, start: u64, length: u64, writable: bool) -> io::Result<Arc<dyn Dma>> {
    let size = match file.metadata()?.len() {
        0 => file.seek(SeekFrom::End(0))?,
        size => size,
    };
    if start + length > size {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut options = MmapOptions::new();
    options.offset(start).len(length as usize);
    let mapping = if writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) }?;
    // A real dma-buf has no `read` or `write`, and cannot shrink. An ordinary file can, and a
    // mapping of it would then raise SIGBUS.
    let probe = if writable { file.write_at(&[], start) } else { file.read_at(&mut [], start) };
    Ok(match probe {
        Ok(_) => Arc::new(FileRange { file: Reserved::new(file), start, length }),
        Err(_) => Arc::new(Mapping(mapping)),
    })
}

struct FileRange {
    file: Reserved<File>,
    start: u64,
    length: u64,
}

impl Dma for FileRange {
    fn size(&self) -> u64 {
        self.length
    }

    fn read(&self, offset: u64, out: &mut [u8]) {
        if self.file.read_exact_at(out, self.start + offset).is_err() {
            out.fill(0);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if self.is_mapped(offset, data.len() as u64, true) {
            let (rest, last) = data.split_at(data.len().saturating_sub(1));
            _ = self.file.write_all_at(rest, self.start + offset);
            _ = self.file.write_all_at(last, self.start + offset + rest.len() as u64);
        }
    }

    /// It is atomic only against the adapter's other accesses.
    fn update(&self, offset: u64, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        let mut original = [0; size_of::<u64>()];
        self.read(offset, &mut original);
        let original = u64::from_ne_bytes(original);
        self.write(offset, &change(original).to_ne_bytes());
        Some(original)
    }

    fn is_mapped(&self, offset: u64, length: u64, _: bool) -> bool {
        self.file.metadata().is_ok_and(|file| self.start + offset + length <= file.len())
    }
}
