//! The pages that the driver hands out on request: push buffers, pacing and toggles.

use bnxt_re::abi::driver::{alloc_page, toggle_page};
use zerocopy::IntoBytes;

use super::device::{Call, Driver};
use super::ucontext::{MmapEntry, Pacing, PacingPages, Ucontext};
use crate::kernel::errno::{EEXIST, EINVAL, EOPNOTSUPP, Result, require};
use crate::memory::page_size;

pub const FIFO_REGISTER: u32 = 0x21a8;
const FIFO_ROOM_SHIFT: u32 = 15;
const FIFO_ROOM_MASK: u32 = 0xffff << FIFO_ROOM_SHIFT;
const PACING_THRESHOLD: u32 = 250;
const ALARM_THRESHOLD: u32 = 500;
/// Out of 65536 doorbells, how many look at the FIFO first.
const PACE_SELDOM: u32 = 0x7f;
const PACE_ALWAYS: u32 = 0x1_0000;

/// A page that can now be mapped.
pub struct Granted {
    pub offset: u64,
    pub dpi: u32,
}

impl Driver {
    /// Shows a context how full the doorbell FIFO is, and whether the device is gone.
    pub fn publish_pacing(&self, context: &Ucontext) -> Result {
        let (Some(pages), Some(layout), Some(depth)) =
            (&context.pacing_pages, context.pacing_layout, self.model.fifo_depth)
        else {
            return Ok(());
        };
        let room = depth.saturating_sub(self.fifo_occupancy) << FIFO_ROOM_SHIFT;
        pages.registers.write(FIFO_REGISTER as usize % page_size(), &room.to_le_bytes())?;
        let is_full = self.fifo_occupancy > PACING_THRESHOLD;
        let data = layout(Pacing {
            do_pacing: if is_full { PACE_ALWAYS } else { PACE_SELDOM },
            pacing_th: PACING_THRESHOLD,
            alarm_th: ALARM_THRESHOLD,
            fifo_max_depth: depth,
            fifo_room_mask: FIFO_ROOM_MASK,
            fifo_room_shift: FIFO_ROOM_SHIFT,
            grc_reg_offset: FIFO_REGISTER,
            dev_err_state: self.is_removed.into(),
        });
        Ok(pages.data.write(0, data.as_bytes())?)
    }
}

impl Call<'_> {
    pub fn alloc_page(&mut self, page_type: u64) -> Result<Granted> {
        let entry = match page_type {
            alloc_page::TYPE_PUSH => return self.alloc_push_page(),
            alloc_page::TYPE_PACING_REGISTERS => {
                MmapEntry::Writable(self.pacing_pages()?.registers)
            }
            alloc_page::TYPE_PACING_DATA => MmapEntry::ReadOnly(self.pacing_pages()?.data),
            _ => return Err(EOPNOTSUPP),
        };
        Ok(Granted { offset: self.context.insert_entry(entry), dpi: 0 })
    }

    fn alloc_push_page(&mut self) -> Result<Granted> {
        require(self.driver.model.push, EINVAL)?;
        require(self.context.push_page.is_none(), EEXIST)?;
        let page = self.context.pages.allocate()?;
        let offset = self.context.insert_entry(MmapEntry::Writable(page.clone()));
        self.context.push_page = Some((page, offset));
        Ok(Granted { offset, dpi: self.context.push_dpi() })
    }

    pub(super) fn pacing_pages(&mut self) -> Result<PacingPages> {
        if self.context.pacing_pages.is_none() {
            let pages = &self.context.pages;
            self.context.pacing_pages =
                Some(PacingPages { registers: pages.allocate()?, data: pages.allocate()? });
            self.driver.publish_pacing(self.context)?;
        }
        self.context.pacing_pages.clone().ok_or(EINVAL)
    }

    pub fn get_toggle_page(&mut self, queue_type: u64, id: u32) -> Result<Granted> {
        let toggle = match queue_type {
            toggle_page::TYPE_CQ => self.driver.cqs.get(&id).map(|cq| &cq.toggle),
            toggle_page::TYPE_SRQ => self.driver.srqs.get(&id).map(|srq| &srq.toggle),
            _ => return Err(EOPNOTSUPP),
        };
        let private = self.driver.model.release.private_toggle_pages;
        let page = toggle
            .filter(|toggle| !private || toggle.context == self.context.id)
            .and_then(|toggle| toggle.page.clone())
            .ok_or(if private { EOPNOTSUPP } else { EINVAL })?;
        Ok(Granted { offset: self.context.insert_entry(MmapEntry::ReadOnly(page)), dpi: 0 })
    }
}
