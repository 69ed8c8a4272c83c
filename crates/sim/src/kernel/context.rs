//! A user context: what it has negotiated, and its event files.

use std::collections::BTreeMap;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;

use bnxt_re::abi::driver::{self, ContextReply, ContextRequest, offers, wants};
use zerocopy::IntoBytes;

use super::command::DriverData;
use super::mapping::{Offer, PacingPages};
use super::objects::Objects;
use super::{EBADF, EINVAL, EOPNOTSUPP, EPERM, Result, Session, require};
use crate::events::{Event, EventFile, EventQueue, EventSource, duplicate};
use crate::memory::page_size;
use crate::model::{CQE_BYTES, Linux, MAX_CQES, MAX_OBJECTS, Model};
use crate::nic::ContextId;
use crate::page::{Page, Pages};

/// The state behind one open device node.
pub struct Context {
    pub id: ContextId,
    pub objects: Objects,
    pub pages: Arc<Pages>,
    /// Absent until the context has been asked for.
    pub shared_page: Option<Arc<Page>>,
    /// With its DPI.
    pub doorbell_page: Option<(Arc<Page>, u32)>,
    pub push_page: Option<(Arc<Page>, u32)>,
    pub pacing: Option<PacingPages>,
    /// What each `mmap` offset gives.
    pub offers: BTreeMap<u64, Offer>,
    pub variable_wqes: bool,
    exact_depths: bool,
    channels: Vec<EventFile>,
    /// The first is the default.
    async_files: Vec<(EventFile, Arc<EventQueue>)>,
}

impl Context {
    pub fn new(id: ContextId, pages: Arc<Pages>) -> Self {
        Self {
            id,
            objects: Objects::default(),
            pages,
            shared_page: None,
            doorbell_page: None,
            push_page: None,
            pacing: None,
            offers: BTreeMap::new(),
            variable_wqes: false,
            exact_depths: false,
            channels: Vec::new(),
            async_files: Vec::new(),
        }
    }

    /// The entries of a ring that is to hold `wanted`, with `spare` more, and `limit` at most.
    pub fn depth(&self, wanted: u32, spare: u32, limit: u32) -> u32 {
        let entries = wanted + spare;
        let entries = if self.exact_depths { entries } else { entries.next_power_of_two() };
        entries.min(limit + spare)
    }

    pub fn open_channels(&mut self) -> usize {
        self.channels.retain(EventFile::is_open);
        self.channels.len()
    }

    pub fn create_channel(&mut self) -> Result<RawFd> {
        self.open_channels();
        let (file, reader) = EventFile::new()?;
        self.channels.push(file);
        Ok(reader.into_raw_fd())
    }

    pub fn create_async_file(&mut self) -> Result<RawFd> {
        let (mut file, reader) = EventFile::new()?;
        let queue = file.attach(reader.try_clone()?.into())?;
        self.async_files.push((file, queue));
        Ok(reader.into_raw_fd())
    }

    /// The way to the completion channel `descriptor`, if a CQ names one.
    pub fn completions(
        &mut self,
        descriptor: Option<RawFd>,
        user_handle: u64,
    ) -> Result<EventSource> {
        let Some(descriptor) = descriptor else {
            return Ok(EventSource::default());
        };
        let reader = duplicate(descriptor)?;
        let channel =
            self.channels.iter_mut().find(|channel| channel.is_read_by(&reader)).ok_or(EBADF)?;
        Ok(EventSource::new(Some(channel.attach(reader)?), user_handle))
    }

    /// The way to the async event file `descriptor`, or else to the default one.
    pub fn events(&self, descriptor: Option<RawFd>, user_handle: u64) -> Result<EventSource> {
        let file = match descriptor.map(duplicate).transpose()? {
            Some(reader) => Some(
                self.async_files.iter().find(|(file, _)| file.is_read_by(&reader)).ok_or(EBADF)?,
            ),
            None => self.async_files.first(),
        };
        Ok(EventSource::new(file.map(|(_, queue)| queue.clone()), user_handle))
    }

    pub fn broadcast(&self, event: Event, element: u64) {
        for (_, queue) in &self.async_files {
            EventSource::new(Some(queue.clone()), element).raise(event);
        }
    }
}

impl Session<'_> {
    pub(super) fn require_context(&self) -> Result {
        require(self.context.shared_page.is_some(), EINVAL)
    }

    pub(super) fn get_context(&mut self, data: &DriverData) -> Result {
        let model = self.driver.model;
        require(self.context.shared_page.is_none(), EINVAL)?;
        require(self.driver.abi_version == driver::ABI_VERSION, EPERM)?;
        let wanted = if model.is_modern() {
            let least = size_of::<ContextRequest>() * usize::from(!data.input.is_empty());
            data.request::<ContextRequest>(model, least)?.comp_mask
        } else {
            0
        };
        let known = wants::EXACT_DEPTHS | wants::VARIABLE_WQES;
        require(!model.is_newest() || wanted & !known == 0, EOPNOTSUPP)?;
        let page = self.context.pages.allocate()?;
        self.context.offers.insert(driver::SHARED_PAGE, Offer::Writable(page.clone()));
        self.context.shared_page = Some(page);
        self.context.exact_depths = wanted & wants::EXACT_DEPTHS != 0;
        self.context.variable_wqes =
            wanted & wants::VARIABLE_WQES != 0 && model.has_variable_wqes();
        let reply = ContextReply {
            max_qp: MAX_OBJECTS,
            page_size: page_size() as u32,
            cqe_size: CQE_BYTES,
            max_cq_depth: MAX_CQES,
            comp_mask: offered(model, wanted),
            chip_id0: model.chip_number.into(),
            mode: if self.context.variable_wqes {
                driver::MODE_VARIABLE
            } else {
                driver::MODE_STATIC
            },
            ..ContextReply::default()
        };
        let length = match model.linux {
            Linux::V5_10 => std::mem::offset_of!(ContextReply, mode),
            _ => size_of_val(&reply),
        };
        data.reply(&reply.as_bytes()[..length]);
        Ok(())
    }
}

fn offered(model: Model, wanted: u64) -> u64 {
    let asked_for_mode = model.linux >= Linux::V6_12 && wanted & wants::VARIABLE_WQES != 0;
    let flags = [
        (offers::CHIP_ID, true),
        (offers::WQE_MODE, model.linux == Linux::V6_1 || asked_for_mode),
        (offers::PUSH, model.has_push()),
        (offers::PACING, model.pacing_fifo_depth().is_some()),
        (offers::EXACT_DEPTHS, wanted & wants::EXACT_DEPTHS != 0),
        (offers::MSN_TABLE, model.announces_msn_table),
        (offers::RATE_LIMIT, model.is_newest()),
    ];
    flags.into_iter().filter_map(|(flag, set)| set.then_some(flag)).sum()
}
