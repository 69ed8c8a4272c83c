//! Creating and resizing CQs.

use std::mem::offset_of;
use std::os::fd::RawFd;

use bnxt_re::abi::driver::{CqReply, CqRequest, HAS_TOGGLE_PAGE, ResizeCqRequest};
use bnxt_re::abi::uverbs::{CreateCq, CreateCqReply, ResizeCq};
use zerocopy::IntoBytes;

use super::command::{DriverData, Extras};
use super::objects::{Kind, Object};
use super::{EBUSY, EINVAL, EOPNOTSUPP, Result, Session, require};
use crate::memory::Span;
use crate::model::{COMPLETION_VECTORS, CQE_BYTES, MAX_CQES};
use crate::nic::Cq;

impl Session<'_> {
    fn pin_cq(&mut self, address: u64, cqes: u32) -> Result<Span> {
        require((1..=MAX_CQES).contains(&cqes), EINVAL)?;
        self.pin_ring(address, (self.context.depth(cqes, 1, MAX_CQES) * CQE_BYTES) as usize)
    }

    pub(super) fn create_cq(
        &mut self,
        request: &CreateCq,
        extras: Extras,
        data: &DriverData,
    ) -> Result<CreateCqReply> {
        let model = self.driver.model;
        require(request.comp_vector < COMPLETION_VECTORS, EINVAL)?;
        let channel: Option<RawFd> =
            Some(request.comp_channel).filter(|&descriptor| descriptor >= 0);
        let completions = self.context.completions(channel, request.user_handle)?;
        let events = self.context.events(extras.event_file, request.user_handle)?;
        let ours: CqRequest = data.request(model, offset_of!(CqRequest, comp_mask))?;
        require(extras.flags == 0 && (!model.is_newest() || ours.comp_mask == 0), EOPNOTSUPP)?;
        let ring = self.pin_cq(ours.ring, request.cqe)?;
        let cq_id = self.new_id(self.nic.resources.cqs.len())?;
        let cq = Cq::new(self.context.id, ring, self.new_toggle()?, completions, events);
        let comp_mask = if cq.toggle.page.is_some() { HAS_TOGGLE_PAGE } else { 0 };
        let reply = CqReply { cq_id, phase: 1, comp_mask, ..CqReply::default() };
        let length =
            if model.is_modern() { size_of::<CqReply>() } else { offset_of!(CqReply, comp_mask) };
        data.reply(&reply.as_bytes()[..length]);
        let cqe = cq.depth();
        self.nic.resources.cqs.insert(cq_id, cq);
        Ok(CreateCqReply {
            cq_handle: self.context.objects.insert(Object::new(Kind::Cq, cq_id, [])),
            cqe,
        })
    }

    /// Returns the new depth.
    pub(super) fn resize_cq(&mut self, request: &ResizeCq, data: &DriverData) -> Result<u32> {
        require(!self.context.objects.get(request.cq_handle, Kind::Cq)?.is_resizing, EBUSY)?;
        let ours: ResizeCqRequest =
            data.request(self.driver.model, size_of::<ResizeCqRequest>())?;
        let ring = self.pin_cq(ours.ring, request.cqe)?;
        let (object, resources) =
            (self.context.objects.get(request.cq_handle, Kind::Cq)?, &mut self.nic.resources);
        let cq = resources.cqs.get_mut(&object.id).ok_or(EINVAL)?;
        cq.resize(ring, &resources.switches);
        object.is_resizing = true;
        Ok(cq.depth())
    }

    /// Polling a user's CQ in the kernel finds nothing, and lets go of the ring before a resize.
    pub(super) fn finish_resize(&mut self, handle: u32) -> Result {
        self.context.objects.get(handle, Kind::Cq).map(|object| object.is_resizing = false)
    }
}
