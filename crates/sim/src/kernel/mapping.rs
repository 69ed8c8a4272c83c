//! What a context can map and what the driver pins: doorbells, pacing, toggles and rings.

use std::sync::Arc;

use bnxt_re::abi::driver::{PdReply, alloc_page, toggle_page};
use memmap2::MmapRaw;
use zerocopy::IntoBytes;

use super::command::DriverData;
use super::context::Context;
use super::objects::{Kind, Object};
use super::{Driver, EEXIST, EFAULT, EINVAL, EOPNOTSUPP, Result, Session, require};
use crate::memory::{Span, page_size};
use crate::nic::Toggle;
use crate::page::Page;

/// Old kernels give the doorbell's bus address as its offset.
const DOORBELL_BAR: u64 = 0xe000_0000;
/// DPIs have twelve bits. Ours use the high ones too, which a push doorbell keeps apart.
const FIRST_DPI: u32 = 0x100;
const DPI_PAIRS: u64 = 0x700;

const FIFO_REGISTER: u32 = 0x21a8;
const FIFO_ROOM_SHIFT: u32 = 15;
const FIFO_ROOM_MASK: u32 = 0xffff << FIFO_ROOM_SHIFT;
const PACING_THRESHOLD: u32 = 250;
const ALARM_THRESHOLD: u32 = 500;
/// Out of 65536 doorbells, how many look at the FIFO first.
const PACE_SELDOM: u32 = 0x7f;
const PACE_ALWAYS: u32 = 0x1_0000;

/// A page that can be mapped.
pub enum Offer {
    Doorbell(Arc<Page>),
    Writable(Arc<Page>),
    ReadOnly(Arc<Page>),
}

pub struct PacingPages {
    registers: Arc<Page>,
    data: Arc<Page>,
}

/// A page with a handle of its own.
pub struct Granted {
    pub handle: u32,
    pub offset: u64,
    pub dpi: u32,
}

impl Context {
    /// Returns the lowest free `mmap` offset, which now gives `offer`.
    fn offer(&mut self, offer: Offer) -> u64 {
        let mut offset = 0;
        for _ in self
            .offers
            .keys()
            .zip((0..).step_by(page_size()))
            .take_while(|(used, next)| *used == next)
        {
            offset += page_size() as u64;
        }
        self.offers.insert(offset, offer);
        offset
    }

    pub fn withdraw(&mut self, offset: u64) {
        self.offers.remove(&offset);
    }

    /// Also says whether the page is the doorbell's.
    pub fn map(&self, offset: u64, length: usize, writable: bool) -> Result<(MmapRaw, bool)> {
        require(length.div_ceil(page_size()) == 1, EINVAL)?;
        let offer = self.offers.get(&offset).ok_or(EINVAL)?;
        let (Offer::Doorbell(page) | Offer::Writable(page) | Offer::ReadOnly(page)) = offer;
        require(!(writable && matches!(offer, Offer::ReadOnly(_))), EFAULT)?;
        Ok((page.map(writable)?, matches!(offer, Offer::Doorbell(_))))
    }

    fn doorbell_dpi(&self) -> u32 {
        FIRST_DPI + 2 * (self.id.0 % DPI_PAIRS) as u32
    }

    pub fn publish_pacing(&self, driver: &Driver) -> Result {
        let Some((pages, depth)) = self.pacing.as_ref().zip(driver.model.pacing_fifo_depth())
        else {
            return Ok(());
        };
        let room = depth.saturating_sub(driver.fifo_occupancy) << FIFO_ROOM_SHIFT;
        pages.registers.write(FIFO_REGISTER as usize % page_size(), &room.to_le_bytes())?;
        let is_full = driver.fifo_occupancy > PACING_THRESHOLD;
        // `struct bnxt_qplib_db_pacing_data`, which ends with `dev_err_state`.
        let data = [
            if is_full { PACE_ALWAYS } else { PACE_SELDOM },
            PACING_THRESHOLD,
            ALARM_THRESHOLD,
            depth,
            FIFO_ROOM_MASK,
            FIFO_ROOM_SHIFT,
            FIFO_REGISTER,
            driver.is_removed.into(),
        ];
        Ok(pages.data.write(0, data.as_bytes())?)
    }
}

impl Session<'_> {
    /// The first PD brings the context its doorbell page.
    pub(super) fn allocate_pd(&mut self, data: &DriverData) -> Result<u32> {
        let pd_id = self.new_id(self.driver.pds.len())?;
        let context = &mut *self.context;
        let (page, dpi) = match context.doorbell_page.clone() {
            Some(doorbell) => doorbell,
            None => context
                .doorbell_page
                .insert((context.pages.allocate()?, context.doorbell_dpi()))
                .clone(),
        };
        let mut object = Object::new(Kind::Pd, pd_id, []);
        let offset = if self.driver.model.is_modern() {
            *object.offset.insert(context.offer(Offer::Doorbell(page)))
        } else {
            let address = DOORBELL_BAR + u64::from(dpi) * page_size() as u64;
            context.offers.insert(address, Offer::Doorbell(page));
            address
        };
        self.driver.pds.insert(pd_id);
        data.reply(PdReply { pd_id, dpi, doorbell_offset: offset.to_ne_bytes() }.as_bytes());
        Ok(context.objects.insert(object))
    }

    fn grant(&mut self, kind: Kind, offer: Offer, dpi: u32) -> Granted {
        let mut object = Object::new(kind, 0, []);
        let offset = *object.offset.insert(self.context.offer(offer));
        Granted { handle: self.context.objects.insert(object), offset, dpi }
    }

    pub(super) fn allocate_page(&mut self, page_type: u64) -> Result<Granted> {
        match page_type {
            alloc_page::TYPE_PUSH => {
                require(self.driver.model.has_push(), EINVAL)?;
                require(self.context.push_page.is_none(), EEXIST)?;
                let (page, dpi) = (self.context.pages.allocate()?, self.context.doorbell_dpi() + 1);
                self.context.push_page = Some((page.clone(), dpi));
                Ok(self.grant(Kind::PushPage, Offer::Writable(page), dpi))
            }
            alloc_page::TYPE_PACING_REGISTERS => {
                let page = self.pacing_pages()?.registers.clone();
                Ok(self.grant(Kind::Page, Offer::Writable(page), 0))
            }
            alloc_page::TYPE_PACING_DATA => {
                let page = self.pacing_pages()?.data.clone();
                Ok(self.grant(Kind::Page, Offer::ReadOnly(page), 0))
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    fn pacing_pages(&mut self) -> Result<&PacingPages> {
        if self.context.pacing.is_none() {
            let pages = &self.context.pages;
            self.context.pacing =
                Some(PacingPages { registers: pages.allocate()?, data: pages.allocate()? });
            self.context.publish_pacing(self.driver)?;
        }
        self.context.pacing.as_ref().ok_or(EINVAL)
    }

    pub(super) fn new_toggle(&self) -> Result<Toggle> {
        let page = self.driver.model.is_p7().then(|| self.context.pages.allocate());
        Ok(Toggle::new(page.transpose()?))
    }

    pub(super) fn grant_toggle_page(&mut self, queue_type: u64, id: u32) -> Result<Granted> {
        let resources = &self.nic.resources;
        let toggle = match queue_type {
            toggle_page::TYPE_CQ => resources.cqs.get(&id).map(|cq| (cq.context, &cq.toggle)),
            toggle_page::TYPE_SRQ => resources.srqs.get(&id).map(|srq| (srq.context, &srq.toggle)),
            _ => return Err(EOPNOTSUPP),
        };
        // Only the newest driver keeps a context from the pages of others.
        let newest = self.driver.model.is_newest();
        let page = toggle
            .filter(|(owner, _)| !newest || *owner == self.context.id)
            .and_then(|(_, toggle)| toggle.page.clone())
            .ok_or(if newest { EOPNOTSUPP } else { EINVAL })?;
        Ok(self.grant(Kind::TogglePage, Offer::ReadOnly(page), 0))
    }

    /// Pins the pages that hold `bytes` at `address`.
    pub(super) fn pin_ring(&mut self, address: u64, bytes: usize) -> Result<Span> {
        let pages =
            self.caller.pin(address, bytes.next_multiple_of(page_size()), true).ok_or(EFAULT)?;
        if !address.is_multiple_of(page_size() as u64) {
            self.nic
                .resources
                .log
                .malformed(format_args!("the ring at {address:#x} does not start on a page"));
        }
        Ok(pages.split(bytes).0)
    }
}
