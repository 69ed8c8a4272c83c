//! The commands that every RDMA driver shares. The driver's parts pass through untouched.
#![expect(unsafe_code, reason = "commands carry pointers")]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::call::Call;
use super::object::{Kind, Object};
use super::uverbs::{Reply, Request, Uverbs};
use crate::abi::ioctl::{QueryPortReplyEx, query_port, reg_dmabuf_mr};
use crate::abi::qp_state::QpMask;
use crate::abi::uverbs::{command::*, *};
use crate::error::Result;

/// A range of a dma-buf, and the address by which requests will name its start.
pub struct DmaBuf<'a> {
    pub fd: BorrowedFd<'a>,
    pub offset: u64,
    pub length: u64,
    pub iova: u64,
}

impl Uverbs {
    fn own(self: &Arc<Self>, kind: Kind, handle: u32) -> Object {
        Object::new(self.clone(), kind, handle)
    }

    fn own_queue(
        self: &Arc<Self>,
        kind: Kind,
        handle: u32,
        rings: &Arc<impl Send + Sync + 'static>,
    ) -> Object {
        let object = self.own(kind, handle);
        object.pin(rings);
        object
    }

    /// Returns the async event descriptor and the number of completion vectors too.
    pub fn get_context<D: Reply>(&self, driver: &impl Request) -> Result<(OwnedFd, u32, D)> {
        // SAFETY: no driver takes an address here.
        let (reply, driver): (GetContextReply, D) =
            unsafe { self.execute("open_device", GET_CONTEXT, &Bare::default(), driver) }?;
        // SAFETY: the kernel has just opened the descriptor for us.
        let async_events = unsafe { OwnedFd::from_raw_fd(reply.async_fd) };
        Ok((async_events, reply.num_comp_vectors, driver))
    }

    pub fn query_device(&self) -> Result<QueryDeviceReply> {
        self.plain("query_device", QUERY_DEVICE, &Bare::default())
    }

    pub fn query_device_ex<D: Reply>(&self) -> Result<(ExQueryDeviceReply, D)> {
        // SAFETY: the request holds no address.
        unsafe { self.execute("query_device", EX_QUERY_DEVICE, &ExQueryDevice::default(), &()) }
    }

    pub fn query_port(&self, port_num: u8) -> Result<QueryPortReplyEx> {
        let mut reply = QueryPortReplyEx::default();
        let call = Call::new(query_port::METHOD)
            .constant(query_port::PORT, port_num.into())
            .output(query_port::REPLY, reply.as_mut_bytes());
        // SAFETY: the input holds no address.
        if unsafe { self.call("query_port", call) }.is_err() {
            let request = QueryPort { port_num, ..Default::default() };
            reply.base = self.plain("query_port", QUERY_PORT, &request)?;
        }
        Ok(reply)
    }

    pub fn alloc_pd<D: Reply>(self: &Arc<Self>) -> Result<(Object, D)> {
        // SAFETY: the request holds no address.
        let (Handle { handle }, driver) =
            unsafe { self.execute("alloc_pd", ALLOC_PD, &Bare::default(), &()) }?;
        Ok((self.own(Kind::Pd, handle), driver))
    }

    /// # Safety
    /// Until the region is destroyed, the device may use the memory as the access flags allow.
    pub unsafe fn reg_mr(self: &Arc<Self>, request: &RegMr) -> Result<(Object, RegMrReply)> {
        // SAFETY: passed on to the caller.
        let (reply, ()): (RegMrReply, _) = unsafe { self.execute("reg_mr", REG_MR, request, &()) }?;
        Ok((self.own(Kind::Mr, reply.mr_handle), reply))
    }

    pub fn reg_dmabuf_mr(
        self: &Arc<Self>,
        pd_handle: u32,
        range: &DmaBuf<'_>,
        access: u32,
    ) -> Result<(Object, RegMrReply)> {
        use reg_dmabuf_mr::*;
        let (fd, mut lkey, mut rkey) = (range.fd.as_raw_fd(), 0u32, 0u32);
        let call = Call::new(METHOD)
            .creates(HANDLE)
            .object(PD, pd_handle)
            .constant(OFFSET, range.offset)
            .constant(LENGTH, range.length)
            .constant(IOVA, range.iova)
            .input(FD, fd.as_bytes())
            .input(ACCESS, access.as_bytes())
            .output(LKEY, lkey.as_mut_bytes())
            .output(RKEY, rkey.as_mut_bytes());
        // SAFETY: the inputs hold no address of this process.
        let mr_handle = unsafe { self.call("reg_dmabuf_mr", call) }?;
        Ok((self.own(Kind::Mr, mr_handle), RegMrReply { mr_handle, lkey, rkey }))
    }

    pub fn create_comp_channel(&self) -> Result<OwnedFd> {
        let CreateCompChannelReply { fd } =
            self.plain("create_comp_channel", CREATE_COMP_CHANNEL, &Bare::default())?;
        // SAFETY: the kernel has just opened the descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// # Safety
    /// A ring named in `driver` must stay mapped as long as `rings` lives, which the object keeps.
    pub unsafe fn create_cq<D: Reply>(
        self: &Arc<Self>,
        request: &CreateCq,
        driver: &impl Request,
        rings: &Arc<impl Send + Sync + 'static>,
    ) -> Result<(Object, D)> {
        // SAFETY: passed on to the caller.
        let (reply, driver): (CreateCqReply, D) =
            unsafe { self.execute("create_cq", CREATE_CQ, request, driver) }?;
        Ok((self.own_queue(Kind::Cq, reply.cq_handle, rings), driver))
    }

    /// # Safety
    /// A ring named in `driver` must stay mapped until the CQ is destroyed.
    pub unsafe fn resize_cq<D: Reply>(
        &self,
        cq_handle: u32,
        cqe: u32,
        driver: &impl Request,
    ) -> Result<D> {
        let request = ResizeCq { response: 0, cq_handle, cqe };
        // SAFETY: passed on to the caller.
        let replies = unsafe { self.execute("resize_cq", RESIZE_CQ, &request, driver) };
        replies.map(|(_, driver): (ResizeCqReply, D)| driver)
    }

    /// Polls in the kernel.
    pub fn poll_cq(&self, cq_handle: u32) -> Result<PollCqReply> {
        self.plain("poll_cq", POLL_CQ, &PollCq { response: 0, cq_handle, ne: 1 })
    }

    /// # Safety
    /// As for [`create_cq`](Self::create_cq).
    pub unsafe fn create_qp<D: Reply>(
        self: &Arc<Self>,
        request: &CreateQp,
        driver: &impl Request,
        rings: &Arc<impl Send + Sync + 'static>,
    ) -> Result<(Object, CreateQpReply, D)> {
        // SAFETY: passed on to the caller.
        let (reply, driver): (CreateQpReply, D) =
            unsafe { self.execute("create_qp", CREATE_QP, request, driver) }?;
        Ok((self.own_queue(Kind::Qp, reply.qp_handle, rings), reply, driver))
    }

    pub fn modify_qp(&self, request: &ExModifyQp) -> Result<()> {
        // Kernels before 5.11 do not give bnxt_re the extended command.
        if request.base.attr_mask & QpMask::RATE_LIMIT.bits() == 0 {
            return self.plain("modify_qp", MODIFY_QP, &request.base);
        }
        self.plain("modify_qp", EX_MODIFY_QP, request).map(|_: ExModifyQpReply| ())
    }

    pub fn query_qp(&self, qp_handle: u32, attr_mask: u32) -> Result<QueryQpReply> {
        self.plain("query_qp", QUERY_QP, &QueryQp { response: 0, qp_handle, attr_mask })
    }

    /// # Safety
    /// As for [`create_cq`](Self::create_cq).
    pub unsafe fn create_srq<D: Reply>(
        self: &Arc<Self>,
        request: &CreateSrq,
        driver: &impl Request,
        rings: &Arc<impl Send + Sync + 'static>,
    ) -> Result<(Object, D)> {
        // SAFETY: passed on to the caller.
        let (reply, driver): (CreateSrqReply, D) =
            unsafe { self.execute("create_srq", CREATE_SRQ, request, driver) }?;
        Ok((self.own_queue(Kind::Srq, reply.srq_handle, rings), driver))
    }

    pub fn query_srq(&self, handle: u32) -> Result<QuerySrqReply> {
        self.plain("query_srq", QUERY_SRQ, &HandleWithReply { handle, ..Default::default() })
    }

    pub fn create_ah<D: Reply>(
        self: &Arc<Self>,
        pd_handle: u32,
        attr: AhAttr,
    ) -> Result<(Object, D)> {
        let request = CreateAh { pd_handle, attr, ..Default::default() };
        // SAFETY: the request holds no address.
        let (Handle { handle }, driver) =
            unsafe { self.execute("create_ah", CREATE_AH, &request, &()) }?;
        Ok((self.own(Kind::Ah, handle), driver))
    }

    pub fn create_flow(self: &Arc<Self>, flow: &CreateFlow, specs: &[u8]) -> Result<Object> {
        let mut request = [flow.as_bytes(), specs].concat();
        request.resize(request.len().next_multiple_of(8), 0);
        let reply: Flow = self.plain("create_flow", EX_CREATE_FLOW, request.as_slice())?;
        Ok(self.own(Kind::Flow, reply.flow_handle))
    }
}
