//! The table behind an RC send ring, in which the NIC finds the WQE to resend for a PSN.
#![expect(unsafe_code, reason = "writes into rings")]

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFormat {
    /// Datagrams are not resent.
    None,
    /// 8-byte entries, indexed like the doorbell.
    ShortPsn,
    /// 16-byte entries that have the WQE's doorbell index too.
    LongPsn,
    /// 8-byte entries, indexed by a count of WQEs.
    Msn { mask: u32 },
}

/// A PSN or MSN table.
pub struct Table {
    start: *mut u8,
    /// 0 unless it is an MSN table.
    msn_mask: u32,
    /// 0 unless it is a PSN table.
    psn_entry_bytes: u32,
}

/// What the table says of one WQE. Only the low 24 bits of a PSN count.
pub struct Entry {
    /// How many WQEs the queue had before it.
    pub msn: u32,
    /// Where it starts, as the doorbell counts.
    pub index: u32,
    pub wqe_type: u8,
    pub start_psn: u32,
    pub next_psn: u32,
}

impl Table {
    pub fn new(start: *mut u8, format: TableFormat) -> Self {
        let (msn_mask, psn_entry_bytes) = match format {
            TableFormat::None => (0, 0),
            TableFormat::ShortPsn => (0, 8),
            TableFormat::LongPsn => (0, 16),
            TableFormat::Msn { mask } => (mask, 0),
        };
        Self { start, msn_mask, psn_entry_bytes }
    }

    /// Each store overwrites the spare top byte of the PSN before it, which saves masks and shifts.
    ///
    /// # Safety
    /// The table must be mapped, and the index be one of its ring.
    #[inline(always)]
    pub unsafe fn write(&self, Entry { msn, index, wqe_type, start_psn, next_psn }: Entry) {
        // SAFETY: the mask or the index keeps the entry inside the table.
        unsafe {
            if self.msn_mask != 0 {
                let entry = self.start.add((msn & self.msn_mask) as usize * size_of::<u64>());
                entry.cast::<u32>().write(start_psn);
                entry.add(3).cast::<u32>().write_unaligned(next_psn);
                entry.add(6).cast::<u16>().write(index as u16);
            } else if self.psn_entry_bytes != 0 {
                let entry = self.start.add((index * self.psn_entry_bytes) as usize);
                // A short entry has no place for the index, so there the PSN overwrites it.
                entry.add(self.psn_entry_bytes as usize - 8).cast::<u32>().write(index);
                entry.cast::<u32>().write(start_psn);
                entry.add(3).write(wqe_type);
                entry.add(4).cast::<u32>().write(next_psn);
                entry.add(7).write(0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table after one entry, whose PSNs have run past 24 bits.
    fn written(format: TableFormat) -> [u64; 6] {
        let mut words = [0; 6];
        let (start_psn, next_psn) = (0x77ff_fffe, 0x7800_0002);
        let entry = Entry { msn: 5, index: 2, wqe_type: 4, start_psn, next_psn };
        // SAFETY: the words hold three entries of any format, and four of an MSN table.
        unsafe { Table::new(words.as_mut_ptr().cast(), format).write(entry) };
        words
    }

    #[test]
    fn each_format_has_its_layout_and_its_index() {
        assert_eq!(written(TableFormat::None), [0; 6]);
        assert_eq!(written(TableFormat::ShortPsn), [0, 0, 0x2_04ff_fffe, 0, 0, 0]);
        assert_eq!(written(TableFormat::LongPsn), [0, 0, 0, 0, 0x2_04ff_fffe, 2]);
        assert_eq!(written(TableFormat::Msn { mask: 3 }), [0, 0x2_0000_02ff_fffe, 0, 0, 0, 0]);
    }
}
