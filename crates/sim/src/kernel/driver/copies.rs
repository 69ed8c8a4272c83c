//! Doorbell copies: the words from which P7 recovers doorbells that its FIFO has dropped.
//!
//! Broadcom's driver gives each queue a block in a page that its context shares with the NIC. The
//! provider must store each doorbell there before it rings it. No doorbell is ever dropped here, so
//! the copies are checked and not replayed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ucontext::{ContextId, Element, MmapEntry, Ucontext};
use crate::kernel::errno::{ENOMEM, Result};
use crate::page::Page;

const WORD_BYTES: usize = size_of::<u64>();
const PAGE_WORDS: usize = 4096 / WORD_BYTES;
const CACHE_LINE_WORDS: usize = 64 / WORD_BYTES;
const MAX_BLOCK_WORDS: usize = 4;
const TYPE_SHIFT: u32 = 60;
const DEBUG_TRACE: u64 = 1 << 59;
const VALID: u64 = 1 << 58;
const XID_SHIFT: u32 = 32;
const XID_MASK: u64 = 0xf_ffff;
/// What the driver puts in the words of a new block. Those of a free block are 0.
const DBC_VALUE_INIT: u64 = 0xff_ffff;
/// Starts the block after the last that was ever used, and tells the NIC to stop reading.
const DBC_VALUE_LAST: u64 = 0xf << TYPE_SHIFT | VALID;

/// The kinds of queue. Each has pages of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Sq,
    Rq,
    Srq,
    Cq,
}

impl Group {
    fn element(self, id: u32) -> Element {
        match self {
            Self::Sq | Self::Rq => Element::Qp(id),
            Self::Srq => Element::Srq(id),
            Self::Cq => Element::Cq(id),
        }
    }

    fn words(self) -> usize {
        match self {
            Self::Sq | Self::Rq => 1,
            Self::Srq => 3,
            Self::Cq => MAX_BLOCK_WORDS,
        }
    }
}

/// One queue's words.
struct Block {
    /// The serial number of its page in the pool.
    serial: u64,
    page: Arc<Page>,
    index: usize,
    offset: usize,
    /// The last doorbell for each word, or 0.
    rung: [u64; MAX_BLOCK_WORDS],
}

impl Block {
    fn read(&self, word: usize) -> u64 {
        let mut bytes = [0; WORD_BYTES];
        _ = self.page.read(self.offset + word * WORD_BYTES, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn write(&self, word: usize, value: u64) {
        _ = self.page.write(self.offset + word * WORD_BYTES, &value.to_le_bytes());
    }
}

struct PoolPage {
    page: Arc<Page>,
    /// The `mmap` offset, under the ABIs that have one for the page and not one for each queue.
    key: Option<u64>,
    /// How many blocks have ever been used, and those of them that are free again.
    used: usize,
    free: BTreeSet<usize>,
}

/// One context's pages for one group, by serial number. The newest that has room is used first.
#[derive(Default)]
struct Pool {
    pages: BTreeMap<u64, PoolPage>,
    with_room: BTreeSet<u64>,
}

/// The blocks of all queues.
pub struct DoorbellCopies {
    /// Copies of send doorbells are to have the debug trace bit. An administrator turns this on.
    pub debug_trace: bool,
    abi_version: u32,
    pools: BTreeMap<(ContextId, Group), Pool>,
    blocks: BTreeMap<(Group, u32), Block>,
    /// False while doorbells go to plain memory, where the driver cannot see them.
    sees_doorbells: bool,
}

/// A newly claimed block.
pub struct Claimed {
    /// What the reply tells of the block's place.
    pub key: u64,
    /// The block was not as the driver had left it.
    pub fault: Option<String>,
}

impl DoorbellCopies {
    pub fn new(abi_version: u32) -> Self {
        let (pools, blocks) = Default::default();
        Self { debug_trace: false, abi_version, pools, blocks, sees_doorbells: false }
    }

    /// Release 230 packs the blocks. Release 233 gives each a cache line.
    fn stride(&self, group: Group) -> usize {
        if self.abi_version == 6 { group.words() } else { CACHE_LINE_WORDS }
    }

    /// The queue of a doorbell, and the word of its block. The releases order a CQ's differently.
    fn place(&self, doorbell: u64) -> Option<((Group, u32), usize)> {
        let cq = |in_230, in_233| (Group::Cq, if self.abi_version == 6 { in_230 } else { in_233 });
        let (group, word) = match doorbell >> TYPE_SHIFT {
            0x0 => (Group::Sq, 0),
            0x1 => (Group::Rq, 0),
            0x2 => (Group::Srq, 0),
            0x8 => (Group::Srq, 1), // ARMENA
            0x3 => (Group::Srq, 2), // ARM
            0x4 => cq(0, 3),
            0x7 => cq(1, 0),       // ARMENA
            0x5 | 0x6 => cq(2, 1), // ARMSE, ARMALL
            0x9 => cq(3, 2),       // CUTOFF_ACK
            _ => return None,
        };
        Some(((group, (doorbell >> XID_SHIFT & XID_MASK) as u32), word))
    }

    /// Gives the queue `id` the lowest free block of a page. Only ABI 6 tells which block that is.
    pub fn claim(&mut self, context: &mut Ucontext, group: Group, id: u32) -> Result<Claimed> {
        let (stride, version) = (self.stride(group), self.abi_version);
        let pool = self.pools.entry((context.id, group)).or_default();
        if pool.with_room.is_empty() {
            let page = context.pages.allocate()?;
            let entry = MmapEntry::DoorbellCopies(page.clone());
            let key = (version < 8).then(|| context.insert_entry(entry));
            let serial = pool.pages.last_key_value().map_or(0, |(last, _)| last + 1);
            pool.pages.insert(serial, PoolPage { page, key, used: 0, free: BTreeSet::new() });
            pool.with_room.insert(serial);
        }
        let serial = *pool.with_room.last().ok_or(ENOMEM)?;
        let page = pool.pages.get_mut(&serial).ok_or(ENOMEM)?;
        let (index, capacity) = (page.free.pop_first().unwrap_or(page.used), PAGE_WORDS / stride);
        let offset = index * stride * WORD_BYTES;
        let block = Block { serial, page: page.page.clone(), index, offset, rung: <_>::default() };
        let mut words = (0..group.words()).map(|word| block.read(word));
        let fault = words
            .find(|word| ![0, DBC_VALUE_LAST].contains(word))
            .map(|word| format!("{word:#018x} was stored in a free block of doorbell copies"));
        (0..group.words()).for_each(|word| block.write(word, DBC_VALUE_INIT));
        if index == page.used {
            page.used += 1;
            if page.used < capacity {
                block.write(stride, DBC_VALUE_LAST);
            }
        }
        if page.used == capacity && page.free.is_empty() {
            pool.with_room.remove(&serial);
        }
        let key = match page.key {
            Some(key) if version == 6 => key + offset as u64,
            Some(key) => key,
            None => {
                let entry = MmapEntry::DoorbellCopies(block.page.clone());
                context.insert_entry_for(group.element(id), entry)
            }
        };
        self.blocks.insert((group, id), block);
        Ok(Claimed { key, fault })
    }

    /// Frees a queue's block, if it has one, and its page if that is now empty. Returns what was
    /// wrong with the block: the NIC would replay any valid word, and 0 marks a block as free.
    pub fn release(&mut self, context: &mut Ucontext, group: Group, id: u32) -> Option<String> {
        let block = self.blocks.remove(&(group, id))?;
        let is_wrong = |&(word, copy): &(usize, u64)| {
            copy == 0 || copy & VALID != 0 && copy != block.rung[word] && self.sees_doorbells
        };
        let wrong = (0..group.words()).map(|word| (word, block.read(word))).find(is_wrong);
        (0..group.words()).for_each(|word| block.write(word, 0));
        let pool = self.pools.get_mut(&(context.id, group))?;
        let page = pool.pages.get_mut(&block.serial)?;
        page.free.insert(block.index);
        pool.with_room.insert(block.serial);
        if page.free.len() == page.used {
            page.key.inspect(|&key| context.remove_entry(key));
            pool.pages.remove(&block.serial);
            pool.with_room.remove(&block.serial);
        }
        if pool.pages.is_empty() {
            self.pools.remove(&(context.id, group));
        }
        wrong.map(|(word, copy)| {
            format!("{group:?} {id:#x}: word {word} of its doorbell copies is {copy:#018x}, which is not its last doorbell")
        })
    }

    /// Stores the copy of a doorbell that the driver rings.
    pub fn store(&mut self, doorbell: u64) {
        if let Some((queue, word)) = self.place(doorbell)
            && let Some(block) = self.blocks.get_mut(&queue)
        {
            block.rung[word] = doorbell;
            block.write(word, doorbell);
        }
    }

    /// Takes a doorbell that the provider rings, and returns what is wrong with its copy.
    pub fn check(&mut self, doorbell: u64) -> Option<String> {
        self.sees_doorbells = true;
        let (queue, word) = self.place(doorbell)?;
        let block = self.blocks.get_mut(&queue)?;
        // Release 232 has ABI 6 too, and keeps a CQ's consumer index in the last word.
        let is_as_in_232 =
            self.abi_version == 6 && (queue.0, word) == (Group::Cq, 0) && block.read(3) == doorbell;
        let word = if is_as_in_232 { 3 } else { word };
        let trace = if self.debug_trace && queue.0 == Group::Sq { DEBUG_TRACE } else { 0 };
        block.rung[word] = doorbell | trace;
        let copy = block.read(word);
        (copy != doorbell | trace && copy != DBC_VALUE_INIT)
            .then(|| format!("doorbell {doorbell:#018x}: its copy is {copy:#018x}"))
    }
}
