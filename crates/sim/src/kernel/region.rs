//! Registering memory.

use std::io::{Seek, SeekFrom};
use std::os::fd::RawFd;

use bnxt_re::abi::uverbs::{RegMr, RegMrReply};
use memmap2::{MmapOptions, MmapRaw};

use super::objects::{Kind, Object};
use super::{EFAULT, EINVAL, EIO, ENOMEM, EOPNOTSUPP, Result, Session, require};
use crate::events::duplicate;
use crate::memory::{Span, page_size};
use crate::model::MAX_REGION_BYTES;
use crate::nic::{Access, Region};

const WINDOW_BIND: u32 = 1 << 4;
const ON_DEMAND: u32 = 1 << 6;
const FLUSH: u32 = 3 << 8;
/// Ten flags that must be honoured, and ten, such as relaxed ordering, that may be ignored.
const KNOWN_ACCESS: u32 = 0x3ff | 0x3ff << 20;

impl Session<'_> {
    /// Makes the checks that both kinds of region share, and says whether it must be writable.
    fn check_region(&mut self, request: &RegMr) -> Result<bool> {
        let flags = request.access_flags;
        let access = Access::from_bits_truncate(flags);
        let written_by_peers = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require((request.start ^ request.hca_va).is_multiple_of(page_size() as u64), EINVAL)?;
        require(!written_by_peers || access.contains(Access::LOCAL_WRITE), EINVAL)?;
        require(flags & !KNOWN_ACCESS == 0, EINVAL)?;
        let refusal = if self.driver.model.is_modern() { EOPNOTSUPP } else { EINVAL };
        require(flags & (ON_DEMAND | FLUSH) == 0, refusal)?;
        self.context.objects.id(request.pd_handle, Kind::Pd)?;
        require(request.length > 0 && request.start.checked_add(request.length).is_some(), EINVAL)?;
        require(request.length <= MAX_REGION_BYTES, ENOMEM)?;
        Ok(access.contains(Access::LOCAL_WRITE) || flags & WINDOW_BIND != 0)
    }

    fn add_region(
        &mut self,
        request: &RegMr,
        memory: Span,
        mapping: Option<MmapRaw>,
    ) -> Result<RegMrReply> {
        let pd = self.context.objects.id(request.pd_handle, Kind::Pd)?;
        let access = Access::from_bits_truncate(request.access_flags);
        let region = Region { pd, iova: request.hca_va, memory, access, mapping };
        let key = self.nic.resources.keys.insert(region).ok_or(EIO)?;
        let mr_handle =
            self.context.objects.insert(Object::new(Kind::Region, key, [request.pd_handle]));
        Ok(RegMrReply { mr_handle, lkey: key, rkey: key })
    }

    pub(super) fn register(&mut self, request: &RegMr) -> Result<RegMrReply> {
        let writable = self.check_region(request)?;
        let memory =
            self.caller.pin(request.start, request.length as usize, writable).ok_or(EFAULT)?;
        self.add_region(request, memory, None)
    }

    /// Here `start` is an offset in the file. Any file that can be mapped passes for a dma-buf.
    pub(super) fn register_dma_buf(
        &mut self,
        request: &RegMr,
        descriptor: RawFd,
    ) -> Result<RegMrReply> {
        require(self.driver.model.is_modern(), EOPNOTSUPP)?;
        let writable = self.check_region(request)?;
        let mut file = duplicate(descriptor)?;
        let size = match file.metadata()?.len() {
            0 => file.seek(SeekFrom::End(0)).map_err(|_| EINVAL)?,
            size => size,
        };
        require(request.start + request.length <= size, EINVAL)?;
        let mut options = MmapOptions::new();
        options.offset(request.start).len(request.length as usize);
        let mapping =
            if writable { options.map_raw(&file) } else { options.map_raw_read_only(&file) };
        let mapping = mapping.map_err(|_| EINVAL)?;
        self.add_region(request, self.caller.mapped(&mapping), Some(mapping))
    }
}
