//! Checks the copies of doorbells that Broadcom's own driver has a provider keep on P7.
//!
//! Hardware replays them after it has dropped a doorbell. This function drops none, so only a check
//! can show that a copy is wrong.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::doorbell::{self, Doorbell};
use crate::layout::{Layout, get, layouts};
use crate::memory::Memory;
use crate::pbl::PAGE_BYTES;

const ENTRY_BYTES: usize = 16;
const ENTRY_VALID: u8 = 0x1;
const ENTRY_LAST: u8 = 0x2;
const ENTRY_LINKED: u8 = 0x4;
const WORD_BYTES: usize = size_of::<u64>();
const DEBUG_TRACE: u64 = 1 << 59;
/// Bounds on the work and the memory that a guest can ask for.
const MAX_TABLE_PAGES: usize = 64;
const MAX_MISMATCHES: usize = 4096;

layouts! {
    /// `dbc_drk64`: a page of copies, or the table's next page.
    struct TableEntry {
        0 => flags: u8,
        /// In the low two bits: 0 if blocks are packed, else their size is 32 bytes shifted by it.
        1 => stride: u8,
        4 => dpi: u16,
        8 => page: u64,
    }
}

/// A kind of queue. Each has its own table, and a block of words for each queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Sq,
    Rq,
    Srq,
    Cq,
}

impl Group {
    fn words(self) -> usize {
        match self {
            Self::Sq | Self::Rq => 1,
            Self::Srq => 3,
            Self::Cq => 4,
        }
    }
}

/// The bus address of each [`Group`]'s table, from a driver that keeps copies.
pub type Tables = [Option<u64>; 4];

/// What a doorbell tells its queue. A later one with the same purpose takes the place of its copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Index,
    Arm,
}

/// The group and the purpose of a doorbell that user space may ring.
///
/// Its copy may be in any word of the queue's block, since the driver's releases order them differently.
fn classify(doorbell: Doorbell) -> Option<(Group, Purpose)> {
    Some(match doorbell.kind() {
        doorbell::SQ => (Group::Sq, Purpose::Index),
        doorbell::RQ => (Group::Rq, Purpose::Index),
        doorbell::SRQ => (Group::Srq, Purpose::Index),
        doorbell::SRQ_ARM => (Group::Srq, Purpose::Arm),
        doorbell::CQ | doorbell::CQ_CUTOFF_ACK => (Group::Cq, Purpose::Index),
        doorbell::CQ_ARMSE | doorbell::CQ_ARMALL => (Group::Cq, Purpose::Arm),
        _ => return None,
    })
}

/// The doorbells that differed from their copies, and that no later one has replaced.
///
/// Stores to a BAR are posted, so a copy may be ahead of the doorbell that has just come. A
/// mismatch is therefore a fault only if it is still there when its queue is destroyed.
#[derive(Default)]
pub struct Copies {
    /// The doorbell and the copy, by group, queue and purpose.
    mismatches: BTreeMap<(Group, u32, Purpose), (Doorbell, Option<Doorbell>)>,
}

impl Copies {
    /// Compares a doorbell on the page `dpi` with the copies that its context has.
    pub fn compare(
        &mut self,
        memory: &Memory,
        tables: &Tables,
        dpi: u32,
        doorbell: Doorbell,
    ) -> Result<()> {
        let Some((group, purpose)) = classify(doorbell) else { return Ok(()) };
        let Some(table) = tables[group as usize] else { return Ok(()) };
        let key = (group, doorbell.xid(), purpose);
        self.mismatches.remove(&key);
        let mut copy = None;
        let pages = pages(memory, table, dpi)?;
        for entry in &pages {
            let page = read_page(memory, entry.page)?;
            let block_bytes = match entry.stride & 3 {
                0 => group.words() * WORD_BYTES,
                stride => 32 << stride,
            };
            let words = page.chunks_exact(block_bytes).enumerate().flat_map(|(index, block)| {
                (0..group.words()).map(move |word| (index, get::<u64>(block, word * WORD_BYTES)))
            });
            for (index, word) in words {
                let found = Doorbell(word & !DEBUG_TRACE);
                if !found.is_valid() || classify(found) != Some((group, purpose)) {
                    continue;
                }
                if found.0 == doorbell.0 {
                    return Ok(());
                } else if found.xid() == doorbell.xid() {
                    copy = Some(found);
                } else if index == 0 && is_only_block_in_use(&page, block_bytes) {
                    return Ok(());
                }
            }
        }
        if !pages.is_empty() && self.mismatches.len() < MAX_MISMATCHES {
            self.mismatches.insert(key, (doorbell, copy));
        }
        Ok(())
    }

    /// Forgets a queue that is being destroyed, and fails if a copy of its doorbells was wrong.
    pub fn destroy(&mut self, group: Group, xid: u32) -> Result<()> {
        let own = (group, xid, Purpose::Index)..=(group, xid, Purpose::Arm);
        match self.mismatches.extract_if(own, |_, _| true).last() {
            None => Ok(()),
            Some((_, (Doorbell(rung), None))) => {
                bail!("{group:?} {xid:#x}: its doorbell {rung:#018x} had no copy")
            }
            Some((_, (Doorbell(rung), Some(Doorbell(copy))))) => {
                bail!("{group:?} {xid:#x}: its doorbell {rung:#018x} had the copy {copy:#018x}")
            }
        }
    }
}

/// Release 233 gives every queue of a page the first block, so they overwrite each other's copies.
fn is_only_block_in_use(page: &[u8], block_bytes: usize) -> bool {
    let mut others = page[block_bytes..].chunks_exact(WORD_BYTES).map(|it| Doorbell(get(it, 0)));
    !others.any(|word| word.is_valid() && classify(word).is_some())
}

fn read_page(memory: &Memory, address: u64) -> Result<[u8; PAGE_BYTES as usize]> {
    let mut page = [0; _];
    memory.read(address, &mut page).map(|()| page)
}

/// The entries of a table that belong to the context with the doorbell page `dpi`.
fn pages(memory: &Memory, table: u64, dpi: u32) -> Result<Vec<TableEntry>> {
    let (mut found, mut next, mut length) = (Vec::new(), Some(table), 0);
    while let Some(address) = next.take() {
        length += 1;
        ensure!(length <= MAX_TABLE_PAGES, "their table has more than {MAX_TABLE_PAGES} pages");
        let page = read_page(memory, address)?;
        let entries = page.chunks_exact(ENTRY_BYTES).map(TableEntry::parse);
        for entry in entries.filter(|entry| entry.flags & ENTRY_VALID != 0) {
            if entry.flags & ENTRY_LINKED != 0 {
                next = Some(entry.page);
                break;
            }
            if u32::from(entry.dpi) == dpi {
                found.push(entry);
            }
            if entry.flags & ENTRY_LAST != 0 {
                break;
            }
        }
    }
    Ok(found)
}
