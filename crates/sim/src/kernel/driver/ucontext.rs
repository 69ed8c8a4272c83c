//! The driver's state for one context: what it has negotiated, and the pages that it can map.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::kernel::errno::{EFAULT, EINVAL, Result, require};
use crate::memory::page_size;
use crate::page::{Page, Pages};

/// DPIs have twelve bits. Ours use the high ones too, which a push doorbell keeps apart.
const FIRST_DPI: u32 = 0x100;
const DPI_PAIRS: u32 = 0x700;

/// Tells the open device nodes of one adapter apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContextId(pub u32);

/// A queue that can have asynchronous events, by the NIC's ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Cq(u32),
    Qp(u32),
    Srq(u32),
}

/// What an `mmap` offset gives.
pub enum MmapEntry {
    Doorbell(Arc<Page>),
    Writable(Arc<Page>),
    ReadOnly(Arc<Page>),
    DoorbellCopies(Arc<Page>),
}

/// What the driver tells programs about the doorbell FIFO: `struct bnxt_qplib_db_pacing_data`.
pub struct Pacing {
    pub do_pacing: u32,
    pub pacing_th: u32,
    pub alarm_th: u32,
    pub fifo_max_depth: u32,
    pub fifo_room_mask: u32,
    pub fifo_room_shift: u32,
    pub grc_reg_offset: u32,
    pub dev_err_state: u32,
}

/// Puts the fields of the pacing page in one ABI's order.
pub type PacingLayout = fn(Pacing) -> [u32; 8];

#[derive(Clone)]
pub struct PacingPages {
    pub registers: Arc<Page>,
    pub data: Arc<Page>,
}

/// `struct bnxt_re_ucontext`.
pub struct Ucontext {
    pub id: ContextId,
    pub(super) pages: Arc<Pages>,
    pub(super) shared_page: Option<Arc<Page>>,
    pub(super) doorbell_page: Option<Arc<Page>>,
    /// With its `mmap` offset.
    pub(super) push_page: Option<(Arc<Page>, u64)>,
    pub(super) pacing_pages: Option<PacingPages>,
    pub(super) pacing_layout: Option<PacingLayout>,
    pub(super) variable_wqes: bool,
    pub(super) exact_depths: bool,
    /// Static and variable send rings go without the reserved WQEs.
    pub(super) no_reserved_wqes: bool,
    /// Every receive has room for just the SGEs that were asked for.
    pub(super) small_recv_wqes: bool,
    entries: BTreeMap<u64, MmapEntry>,
    /// The offsets that last as long as a queue.
    queue_offsets: BTreeMap<Element, Vec<u64>>,
    /// The unused offsets below `next_offset`.
    free_offsets: BTreeSet<u64>,
    next_offset: u64,
}

impl Ucontext {
    pub fn new(id: ContextId, pages: Arc<Pages>) -> Self {
        Self {
            id,
            pages,
            shared_page: None,
            doorbell_page: None,
            push_page: None,
            pacing_pages: None,
            pacing_layout: None,
            variable_wqes: false,
            exact_depths: false,
            no_reserved_wqes: false,
            small_recv_wqes: false,
            entries: BTreeMap::new(),
            queue_offsets: BTreeMap::new(),
            free_offsets: BTreeSet::new(),
            next_offset: 0,
        }
    }

    /// The index of the context's doorbell page.
    pub fn dpi(&self) -> u32 {
        FIRST_DPI + 2 * (self.id.0 % DPI_PAIRS)
    }

    /// The index of its page of push buffers.
    pub fn push_dpi(&self) -> u32 {
        self.dpi() + 1
    }

    pub fn push_page(&self) -> Option<&Page> {
        self.push_page.as_ref().map(|(page, _)| &**page)
    }

    /// The entries of a ring that is to hold `wanted`, with `spare` more, and `limit` at most.
    pub(super) fn depth(&self, wanted: u32, spare: u32, limit: u32) -> u32 {
        let entries = wanted.min(limit) + spare;
        let entries = if self.exact_depths { entries } else { entries.next_power_of_two() };
        entries.min(limit + spare)
    }

    /// The doorbell page, which is made on first use.
    pub(super) fn doorbell_entry(&mut self) -> Result<MmapEntry> {
        let page = self.doorbell_page.clone().map_or_else(|| self.pages.allocate(), Ok)?;
        Ok(MmapEntry::Doorbell(self.doorbell_page.insert(page).clone()))
    }

    /// Makes `offset` the first that [`insert_entry`](Self::insert_entry) gives.
    pub(super) fn start_offsets_at(&mut self, offset: u64) {
        self.next_offset = offset;
    }

    /// Returns the lowest free `mmap` offset, which now gives `entry`.
    pub(super) fn insert_entry(&mut self, entry: MmapEntry) -> u64 {
        let offset = self.free_offsets.pop_first().unwrap_or(self.next_offset);
        self.next_offset = self.next_offset.max(offset + page_size() as u64);
        self.insert_entry_at(offset, entry)
    }

    /// Returns an offset that gives `entry` until `queue` is destroyed.
    pub(super) fn insert_entry_for(&mut self, queue: Element, entry: MmapEntry) -> u64 {
        let offset = self.insert_entry(entry);
        self.queue_offsets.entry(queue).or_default().push(offset);
        offset
    }

    pub(super) fn remove_entries_of(&mut self, queue: Element) {
        for offset in self.queue_offsets.remove(&queue).unwrap_or_default() {
            self.remove_entry(offset);
        }
    }

    pub fn entry(&self, offset: u64) -> Option<&MmapEntry> {
        self.entries.get(&offset)
    }

    /// Makes a fixed `offset` give `entry`, and returns it.
    pub(super) fn insert_entry_at(&mut self, offset: u64, entry: MmapEntry) -> u64 {
        self.entries.insert(offset, entry);
        offset
    }

    /// Takes back an offset from [`insert_entry`](Self::insert_entry). Mappings of it stay.
    pub fn remove_entry(&mut self, offset: u64) {
        self.entries.remove(&offset);
        self.free_offsets.insert(offset);
        self.push_page.take_if(|(_, push_offset)| *push_offset == offset);
    }

    /// Maps a page, and says whether it is the doorbell's.
    pub fn mmap(&self, offset: u64, length: usize, writable: bool) -> Result<(MmapRaw, bool)> {
        use MmapEntry::*;
        require(length.div_ceil(page_size()) == 1, EINVAL)?;
        let entry = self.entry(offset).ok_or(EINVAL)?;
        let (Doorbell(page) | Writable(page) | ReadOnly(page) | DoorbellCopies(page)) = entry;
        require(!(writable && matches!(entry, ReadOnly(_))), EFAULT)?;
        Ok((page.map(writable)?, matches!(entry, Doorbell(_))))
    }
}
