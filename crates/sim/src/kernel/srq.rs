//! Shared receive queues.

use bnxt_re::abi::driver::{HAS_TOGGLE_PAGE, SrqReply, SrqRequest};
use bnxt_re::abi::uverbs::{CreateSrq, CreateSrqReply, ModifySrq, QuerySrqReply, SRQ_LIMIT};
use zerocopy::IntoBytes;

use super::command::{DriverData, Extras};
use super::objects::{Kind, Object};
use super::{EINVAL, Result, Session, require};
use crate::model::{Linux, MAX_SRQ_REQUESTS, SLOT_BYTES, STATIC_SGES, STATIC_SLOTS};
use crate::nic::{ReceiveQueue, Srq};

impl Session<'_> {
    pub(super) fn create_srq(
        &mut self,
        request: &CreateSrq,
        extras: Extras,
        data: &DriverData,
    ) -> Result<CreateSrqReply> {
        let CreateSrq { max_wr, max_sge, pd_handle, .. } = *request;
        let pd = self.context.objects.id(pd_handle, Kind::Pd)?;
        let events = self.context.events(extras.event_file, request.user_handle)?;
        require(max_wr < MAX_SRQ_REQUESTS && max_sge <= STATIC_SGES, EINVAL)?;
        let bytes = self.context.depth(max_wr, 1, MAX_SRQ_REQUESTS) * STATIC_SLOTS * SLOT_BYTES;
        let ours: SrqRequest = data.request(self.driver.model, size_of::<SrqRequest>())?;
        let ring = self.pin_ring(ours.ring, bytes as usize)?;
        let srq_id = self.new_id(self.nic.resources.srqs.len())?;
        let toggle = self.new_toggle()?;
        let comp_mask = if toggle.page.is_some() { HAS_TOGGLE_PAGE } else { 0 };
        let length = if self.driver.model.is_modern() {
            size_of::<SrqReply>()
        } else {
            size_of_val(&srq_id)
        };
        data.reply(&SrqReply { srq_id, reserved: 0, comp_mask }.as_bytes()[..length]);
        let queue = ReceiveQueue::new(ring, STATIC_SLOTS, pd);
        let arm_enabled = request.srq_limit != 0 || self.driver.model.linux >= Linux::V6_12;
        let context = self.context.id;
        let srq = Srq { context, queue, max_sges: max_sge, toggle, events, limit: 0, arm_enabled };
        self.nic.resources.srqs.insert(srq_id, srq);
        let srq_handle = self.context.objects.insert(Object::new(Kind::Srq, srq_id, [pd_handle]));
        Ok(CreateSrqReply { srq_handle, max_wr, max_sge, srqn: 0 })
    }

    fn srq(&mut self, handle: u32) -> Result<&mut Srq> {
        let id = self.context.objects.id(handle, Kind::Srq)?;
        self.nic.resources.srqs.get_mut(&id).ok_or(EINVAL)
    }

    pub(super) fn modify_srq(&mut self, request: &ModifySrq) -> Result {
        let id = self.context.objects.id(request.srq_handle, Kind::Srq)?;
        let arms = self.driver.model.is_modern();
        let srq = self.srq(request.srq_handle)?;
        require(request.attr_mask == SRQ_LIMIT && request.srq_limit <= srq.queue.depth(), EINVAL)?;
        if arms {
            srq.limit = request.srq_limit;
        } else {
            let qp = id | request.srq_limit;
            self.nic.resources.log.malformed(format_args!(
                "SRQ {id:#x}: this kernel answers a limit by ringing the send doorbell of QP {qp:#x}"
            ));
        }
        Ok(())
    }

    pub(super) fn query_srq(&mut self, handle: u32) -> Result<QuerySrqReply> {
        let srq = self.srq(handle)?;
        Ok(QuerySrqReply {
            max_wr: srq.queue.depth(),
            max_sge: srq.max_sges,
            srq_limit: srq.limit,
            reserved: 0,
        })
    }
}
