//! Protection domains and memory regions.

use std::fs::File;
use std::sync::Arc;

use bnxt_re::abi::uverbs::RegMr;
use bnxt_re_nic::limits::{IDS, MAX_OBJECTS};
use bnxt_re_nic::{Access, Dma, Mr};

use super::device::Call;
use super::model::MAX_MR_BYTES;
use crate::dmabuf;
use crate::kernel::errno::{EFAULT, EINVAL, EIO, ENOMEM, EOPNOTSUPP, Result, require};
use crate::memory::Span;

const MW_BIND: u32 = 1 << 4;

/// Checks a region's size, and says whether its memory must be writable.
fn check(request: &RegMr) -> Result<bool> {
    require(request.length > 0 && request.start.checked_add(request.length).is_some(), EINVAL)?;
    require(request.length <= MAX_MR_BYTES, ENOMEM)?;
    Ok(request.access_flags & (Access::LOCAL_WRITE.bits() | MW_BIND) != 0)
}

impl Call<'_> {
    /// Returns the ID of a PD that holds no `mmap` offset yet.
    pub(super) fn alloc_pd(&mut self) -> Result<u32> {
        let driver = &mut *self.driver;
        require(driver.pds.len() < MAX_OBJECTS as usize, ENOMEM)?;
        let mut ids = (driver.last_pd + 1..IDS).chain(1..IDS);
        driver.last_pd = ids.find(|id| !driver.pds.contains_key(id)).ok_or(ENOMEM)?;
        driver.pds.insert(driver.last_pd, None);
        Ok(driver.last_pd)
    }

    pub fn dealloc_pd(&mut self, pd: u32) {
        if let Some(offset) = self.driver.pds.remove(&pd).flatten() {
            self.context.remove_entry(offset);
        }
    }

    fn register(&mut self, pd: u32, request: &RegMr, memory: Arc<dyn Dma>) -> Result<u32> {
        let access = Access::from_bits_truncate(request.access_flags);
        let key = self.nic.allocate_key(pd).map_err(|_| EIO)?;
        self.nic.register_mr(key, Mr { memory, iova: request.hca_va, access })?;
        Ok(key)
    }

    /// Returns the key, the memory that is yet to be faulted in, and whether for writing.
    pub fn reg_mr(&mut self, pd: u32, request: &RegMr) -> Result<(u32, Span, bool)> {
        let writable = match check(request) {
            Err(_) if self.driver.model.release.hides_region_errno => {
                Err(if request.length > MAX_MR_BYTES { ENOMEM } else { EFAULT })
            }
            checked => checked,
        }?;
        let memory = self.caller.span(request.start, request.length as usize).ok_or(EFAULT)?;
        Ok((self.register(pd, request, Arc::new(memory))?, memory, writable))
    }

    /// Returns the key. The request's `start` is an offset in `file`.
    pub fn reg_dmabuf_mr(&mut self, pd: u32, request: &RegMr, file: File) -> Result<u32> {
        require(self.driver.model.release.dmabuf, EOPNOTSUPP)?;
        let memory = dmabuf::attach(file, request.start, request.length, check(request)?);
        self.register(pd, request, memory.map_err(|_| EINVAL)?)
    }
}
