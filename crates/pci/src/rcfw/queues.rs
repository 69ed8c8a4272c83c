//! CQs and SRQs, and the NQs that their events go to.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bnxt_re_nic::limits::{CQE_BYTES, MAX_CQ_DEPTH, SLOT_BYTES, STATIC_SLOTS};
use bnxt_re_nic::{CqConfig, Nic, SrqConfig};

use super::layouts::{CreateCq, CreateSrq, NQ_ID_MASK, ResizeCq};
use crate::memory::Memory;
use crate::pbl::Pbl;
use crate::rings::Rings;

/// Where the events of a CQ or an SRQ go.
pub struct Notifier {
    pub nq: u16,
    /// How the driver knows the queue.
    pub handle: u64,
    pub events: u16,
}

impl Notifier {
    fn new(rings: &mut Rings, nq: u16, handle: u64) -> Result<Self> {
        let nq = nq & NQ_ID_MASK;
        rings.check_nq(nq).map(|()| Self { nq, handle, events: 0 })
    }
}

/// The notifiers, by the NIC's IDs.
#[derive(Default)]
pub struct Queues {
    pub cqs: BTreeMap<u32, Notifier>,
    pub srqs: BTreeMap<u32, Notifier>,
}

/// The pages of a ring, which must hold `depth` entries of `entry_bytes`.
pub fn ring_pages(
    memory: &Memory,
    root: u64,
    (level, page_size): (u8, u8),
    (depth, entry_bytes): (u32, u32),
) -> Result<Arc<Pbl>> {
    const PAGE_SHIFTS: [u8; 6] = [12, 13, 16, 21, 23, 30];
    ensure!(depth <= MAX_CQ_DEPTH, "a ring cannot have {depth} entries");
    let shift = PAGE_SHIFTS.get(usize::from(page_size)).context("its page size is unknown")?;
    let pages = Pbl::new(memory, root, level, *shift)?;
    pages.check(0, (depth * entry_bytes) as usize)?;
    Ok(Arc::new(pages))
}

fn level_and_page_size(pg_size_lvl: u8) -> (u8, u8) {
    (pg_size_lvl & 3, pg_size_lvl >> 2 & 7)
}

impl Queues {
    pub fn create_cq(
        &mut self,
        nic: &mut Nic,
        memory: &Memory,
        rings: &mut Rings,
        CreateCq { cq_handle, pg_size_lvl, cnq_id, dpi, cq_size: depth, pbl }: CreateCq,
    ) -> Result<u32> {
        let notifier = Notifier::new(rings, cnq_id, cq_handle)?;
        let ring = ring_pages(memory, pbl, level_and_page_size(pg_size_lvl), (depth, CQE_BYTES))?;
        let id = nic.create_cq(CqConfig { ring, depth, dpi })?;
        self.cqs.insert(id, notifier);
        Ok(id)
    }

    /// Returns how many events the CQ has raised.
    pub fn destroy_cq(&mut self, nic: &mut Nic, id: u32) -> Result<u16> {
        nic.destroy_cq(id)?;
        Ok(self.cqs.remove(&id).map_or(0, |cq| cq.events))
    }

    pub fn create_srq(
        &mut self,
        nic: &mut Nic,
        memory: &Memory,
        rings: &mut Rings,
        CreateSrq { srq_handle, pg_size_lvl, eventq_id, srq_size, dpi, pd_id: pd, pbl }: CreateSrq,
    ) -> Result<u32> {
        let notifier = Notifier::new(rings, eventq_id, srq_handle)?;
        let (depth, pages) = (srq_size.into(), level_and_page_size(pg_size_lvl));
        let ring = ring_pages(memory, pbl, pages, (depth, STATIC_SLOTS * SLOT_BYTES))?;
        let id = nic.create_srq(SrqConfig { ring, depth, wqe_slots: STATIC_SLOTS, pd, dpi })?;
        self.srqs.insert(id, notifier);
        Ok(id)
    }

    pub fn destroy_srq(&mut self, nic: &mut Nic, id: u32) -> Result<()> {
        nic.destroy_srq(id)?;
        self.srqs.remove(&id);
        Ok(())
    }
}

pub fn resize_cq(nic: &mut Nic, memory: &Memory, command: ResizeCq) -> Result<()> {
    let ResizeCq { cq_cid, new_cq_size_pg_size_lvl: shape, new_pbl } = command;
    let depth = shape >> 5 & 0xff_ffff;
    let ring = ring_pages(memory, new_pbl, level_and_page_size(shape as u8), (depth, CQE_BYTES))?;
    Ok(nic.resize_cq(cq_cid, ring, depth)?)
}
