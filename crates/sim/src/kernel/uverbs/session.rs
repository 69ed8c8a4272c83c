//! The core's part of each verb: it looks up handles, makes its own checks, and calls the driver.

use std::os::fd::RawFd;
use std::time::Duration;

use bnxt_re::abi::uverbs::*;
use bnxt_re_nic::{Access, QpState, QpType};

use super::events::{EventFiles, FileId, FileKind, SourceId};
use super::objects::{Kind, Object, Objects};
use crate::kernel::driver::{Abi, Call, Element, Mask, QpParents};
use crate::kernel::errno::{EINVAL, EOPNOTSUPP, EPERM, Result, require};
use crate::kernel::release::Release;
use crate::kernel::udata::Udata;
use crate::memory::{Span, page_size};
use crate::model::{COMPLETION_VECTORS, PORT};
use crate::os::{duplicate, is_privileged};

/// The QP types that the core passes on to a driver: RC, UC, UD, raw, two of XRC, and its own.
const QP_TYPES: [u8; 7] = [2, 3, 4, 8, 9, 10, 0xff];
const CONTROLLED_QKEY: u32 = 1 << 31;
const ACCESS_ON_DEMAND: u32 = 1 << 6;
const ACCESS_FLUSH: u32 = 3 << 8;
/// Ten flags that must be honoured, and ten, such as relaxed ordering, that may be ignored.
const KNOWN_ACCESS: u32 = 0x3ff | 0x3ff << 20;

/// The core's state behind one open device node: `struct ib_uverbs_file`.
#[derive(Default)]
pub struct UverbsFile {
    pub objects: Objects,
    has_context: bool,
    default_async_file: Option<FileId>,
}

/// What only the extended commands and the methods can say of a new queue.
#[derive(Clone, Copy, Default)]
pub struct CreateOptions {
    pub flags: u64,
    pub event_file: Option<RawFd>,
}

/// The slow part of a command, which is done while the adapter goes on with its work.
#[derive(Default)]
pub struct InFlight {
    /// The objects that cannot be destroyed meanwhile.
    pub(super) held: Vec<u32>,
    pub(super) delay: Option<Duration>,
    /// The handle of a new region, its memory, and whether that must be writable.
    pub(super) mr: Option<(u32, Span, bool)>,
}

impl InFlight {
    /// False if a new region's memory cannot be pinned.
    pub fn run(&self) -> bool {
        self.delay.inspect(|&delay| std::thread::sleep(delay));
        self.mr.is_none_or(|(_, memory, writable)| memory.fault_in(writable))
    }
}

/// One command's view of the kernel.
pub struct Session<'a> {
    pub file: &'a mut UverbsFile,
    pub events: &'a EventFiles,
    pub abi: &'static dyn Abi,
    /// Sysfs gives another ABI version than the driver has.
    pub refuses_contexts: bool,
    pub call: Call<'a>,
    pub in_flight: InFlight,
}

impl Session<'_> {
    pub fn release(&self) -> &Release {
        &self.call.driver.model.release
    }

    pub fn id(&mut self, handle: u32, kind: Kind) -> Result<u32> {
        self.file.objects.id(handle, kind)
    }

    pub fn require_context(&self) -> Result {
        require(self.file.has_context, EINVAL)
    }

    pub fn get_context(&mut self, udata: &Udata) -> Result {
        require(!self.file.has_context, EINVAL)?;
        require(!self.refuses_contexts, EPERM)?;
        self.abi.alloc_ucontext(&mut self.call, udata)?;
        self.file.has_context = true;
        Ok(())
    }

    pub fn create_event_file(&mut self, kind: FileKind) -> Result<RawFd> {
        let (id, descriptor) = self.events.create(self.call.context.id, kind)?;
        if kind == FileKind::Async {
            self.file.default_async_file.get_or_insert(id);
        }
        Ok(descriptor)
    }

    fn event_file(&self, kind: FileKind, descriptor: Option<RawFd>) -> Result<Option<FileId>> {
        descriptor.map(|it| self.events.find(self.call.context.id, kind, it)).transpose()
    }

    /// The file for a new queue's asynchronous events. No driver here takes creation flags.
    fn async_file(&self, options: CreateOptions) -> Result<Option<FileId>> {
        let named = self.event_file(FileKind::Async, options.event_file)?;
        require(options.flags == 0, EOPNOTSUPP)?;
        Ok(named.or(self.file.default_async_file))
    }

    pub fn alloc_pd(&mut self, udata: &Udata) -> Result<u32> {
        let id = self.abi.alloc_pd(&mut self.call, udata)?;
        Ok(self.file.objects.insert(Kind::Pd, id, &[]))
    }

    pub fn create_ah(&mut self, request: &CreateAh, udata: &Udata) -> Result<u32> {
        let AhAttr {
            dgid,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            is_global,
            port_num,
            ..
        } = request.attr;
        require(port_num == PORT, EINVAL)?;
        let pd = self.id(request.pd_handle, Kind::Pd)?;
        let dest = QpDest {
            dgid,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            is_global,
            port_num,
            ..QpDest::default()
        };
        let id = self.abi.create_ah(&mut self.call, pd, &dest, udata)?;
        Ok(self.file.objects.insert(Kind::Ah, id, &[request.pd_handle]))
    }

    /// Registers the program's memory, or else part of the dma-buf `descriptor`.
    pub fn reg_mr(&mut self, request: &RegMr, descriptor: Option<RawFd>) -> Result<RegMrReply> {
        let (flags, access) =
            (request.access_flags, Access::from_bits_truncate(request.access_flags));
        require((request.start ^ request.hca_va).is_multiple_of(page_size() as u64), EINVAL)?;
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !access.contains(Access::LOCAL_WRITE)
        {
            self.call
                .driver
                .log
                .explain("a region that peers may write needs LOCAL_WRITE access too");
            return Err(EINVAL);
        }
        require(flags & !KNOWN_ACCESS == 0, EINVAL)?;
        require(flags & (ACCESS_ON_DEMAND | ACCESS_FLUSH) == 0, self.release().unsupported_access)?;
        let pd = self.id(request.pd_handle, Kind::Pd)?;
        let (key, unpinned) = match descriptor {
            Some(descriptor) => {
                (self.call.reg_dmabuf_mr(pd, request, duplicate(descriptor)?)?, None)
            }
            None => self
                .call
                .reg_mr(pd, request)
                .map(|(key, memory, writable)| (key, Some((memory, writable))))?,
        };
        let mr_handle = self.file.objects.insert(Kind::Mr, key, &[request.pd_handle]);
        self.in_flight.mr = unpinned.map(|(memory, writable)| (mr_handle, memory, writable));
        Ok(RegMrReply { mr_handle, lkey: key, rkey: key })
    }

    pub fn create_cq(
        &mut self,
        request: &CreateCq,
        options: CreateOptions,
        udata: &Udata,
    ) -> Result<CreateCqReply> {
        require(request.comp_vector < COMPLETION_VECTORS, EINVAL)?;
        let descriptor = Some(request.comp_channel).filter(|&descriptor| descriptor >= 0);
        let channel = self.event_file(FileKind::Channel, descriptor)?;
        let async_file = self.async_file(options)?;
        let (id, cqe) = self.abi.create_cq(&mut self.call, request.cqe, udata)?;
        self.events.attach(SourceId::Completions(id), channel, request.user_handle);
        self.events.attach(SourceId::Async(Element::Cq(id)), async_file, request.user_handle);
        Ok(CreateCqReply { cq_handle: self.file.objects.insert(Kind::Cq, id, &[]), cqe })
    }

    pub fn create_srq(
        &mut self,
        request: &CreateSrq,
        options: CreateOptions,
        udata: &Udata,
    ) -> Result<CreateSrqReply> {
        let CreateSrq { max_wr, max_sge, pd_handle, .. } = *request;
        let (pd, async_file) = (self.id(pd_handle, Kind::Pd)?, self.async_file(options)?);
        let id = self.abi.create_srq(&mut self.call, pd, request, udata)?;
        self.events.attach(SourceId::Async(Element::Srq(id)), async_file, request.user_handle);
        let srq_handle = self.file.objects.insert(Kind::Srq, id, &[pd_handle]);
        Ok(CreateSrqReply { srq_handle, max_wr, max_sge, srqn: 0 })
    }

    pub fn create_qp(
        &mut self,
        request: &CreateQp,
        options: CreateOptions,
        udata: &Udata,
    ) -> Result<CreateQpReply> {
        require(QP_TYPES.contains(&request.qp_type), EINVAL)?;
        let srq_handle = (request.is_srq != 0).then_some(request.srq_handle);
        let parents = QpParents {
            srq: srq_handle.map(|handle| self.id(handle, Kind::Srq)).transpose()?,
            send_cq: self.id(request.send_cq_handle, Kind::Cq)?,
            recv_cq: self.id(request.recv_cq_handle, Kind::Cq)?,
            pd: self.id(request.pd_handle, Kind::Pd)?,
        };
        let async_file = self.async_file(options)?;
        let qpn = self.abi.create_qp(&mut self.call, parents, request, udata)?;
        self.events.attach(SourceId::Async(Element::Qp(qpn)), async_file, request.user_handle);
        let mut handles = vec![request.pd_handle, request.send_cq_handle, request.recv_cq_handle];
        handles.extend(srq_handle);
        Ok(CreateQpReply {
            qp_handle: self.file.objects.insert(Kind::Qp, qpn, &handles),
            qpn,
            max_send_wr: request.max_send_wr,
            max_recv_wr: request.max_recv_wr,
            max_send_sge: request.max_send_sge,
            max_recv_sge: request.max_recv_sge,
            max_inline_data: self.call.driver.qps[&qpn].attributes.max_inline_data,
            reserved: 0,
        })
    }

    pub fn modify_qp(&mut self, request: &ExModifyQp, udata: &Udata) -> Result {
        let base = &request.base;
        let mask = Mask::from_bits(base.attr_mask).ok_or(EOPNOTSUPP)?;
        let number = self.id(base.qp_handle, Kind::Qp)?;
        let is_state = |flag, code| !mask.contains(flag) || QpState::from_code(code).is_some();
        require(!mask.contains(Mask::PORT) || base.port_num == PORT, EINVAL)?;
        require(
            is_state(Mask::CUR_STATE, base.cur_qp_state) && is_state(Mask::STATE, base.qp_state),
            EINVAL,
        )?;
        let controlled = mask.contains(Mask::QKEY) && base.qkey & CONTROLLED_QKEY != 0;
        require(!controlled || is_privileged(), EPERM)?;
        self.abi.modify_qp(&mut self.call, number, request, udata)
    }

    /// The core allows flows on UD and raw packet QPs.
    pub fn create_flow(&mut self, request: &CreateFlow) -> Result<u32> {
        require(request.comp_mask == 0 && request.port == PORT, EINVAL)?;
        let number = self.id(request.qp_handle, Kind::Qp)?;
        require(self.call.driver.qps[&number].qp_type != QpType::Rc, EINVAL)?;
        self.call.create_flow(request.flow_type)?;
        Ok(self.file.objects.insert(Kind::Flow, 0, &[request.qp_handle]))
    }

    /// Returns how many of the object's events the program has read.
    pub fn destroy(&mut self, handle: u32, kind: Kind) -> Result<DestroyCqReply> {
        let object = self.file.objects.remove(handle, kind)?;
        Ok(self.free(object))
    }

    /// Ends an object that has left the table, and withdraws its unread events.
    pub fn free(&mut self, Object { kind, id, .. }: Object) -> DestroyCqReply {
        let (call, mut read) = (&mut self.call, DestroyCqReply::default());
        let detach = |element| self.events.detach(SourceId::Async(element));
        match kind {
            Kind::Pd => call.dealloc_pd(id),
            Kind::Mr => _ = call.nic.deallocate_key(id),
            Kind::Ah => _ = call.nic.destroy_ah(id),
            Kind::Cq => {
                call.destroy_cq(id);
                read.comp_events_reported = self.events.detach(SourceId::Completions(id));
                read.async_events_reported = detach(Element::Cq(id));
            }
            Kind::Srq => {
                call.destroy_srq(id);
                read.async_events_reported = detach(Element::Srq(id));
            }
            Kind::Qp => {
                call.destroy_qp(id);
                read.async_events_reported = detach(Element::Qp(id));
            }
            Kind::Flow => call.destroy_flow(),
            Kind::Page | Kind::TogglePage => {
                call.context.remove_entry(u64::from(id) * page_size() as u64)
            }
        }
        read
    }
}
