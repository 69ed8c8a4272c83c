//! Creating QPs, by the driver's own arithmetic, and the flows that raw ones take.

use std::mem::offset_of;

use bnxt_re::abi::driver::{QpReply, QpRequest};
use bnxt_re::abi::uverbs::{CreateFlow, CreateQp, CreateQpReply, QueryQpReply};
use zerocopy::IntoBytes;

use super::command::{DriverData, Extras};
use super::objects::{Kind, Object, QpRecord};
use super::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP, Result, Session, require};
use crate::model::{
    Chip, HEADER_SLOTS, MAX_OBJECTS, PORT, RESERVED_WQES, SLOT_BYTES, STATIC_SGES, STATIC_SLOTS,
};
use crate::nic::{Format, Identity, Qp, ReceiveQueue, SendQueue, Service, Source, Table};

pub const TYPE_RC: u8 = 2;
const TYPE_UC: u8 = 3;
const TYPE_UD: u8 = 4;
const TYPE_RAW_PACKET: u8 = 8;
const TYPE_XRC_SEND: u8 = 9;
const TYPE_XRC_RECEIVE: u8 = 10;
const TYPE_DRIVER: u8 = 0xff;
/// The types that the core passes on to a driver.
const CORE_TYPES: [u8; 7] =
    [TYPE_RC, TYPE_UC, TYPE_UD, TYPE_RAW_PACKET, TYPE_XRC_SEND, TYPE_XRC_RECEIVE, TYPE_DRIVER];

const MAX_SEND_SLOTS: u32 = 1 << 16;
const SEND_SLOT_ALIGNMENT: u32 = 256;
const FLOW_SNIFFER: u32 = 3;

impl Session<'_> {
    fn service(&self, request: &CreateQp) -> Result<Service> {
        let model = self.driver.model;
        let within_limits = request.max_send_wr.max(request.max_recv_wr)
            <= model.max_queue_requests()
            && request.max_send_sge.max(request.max_recv_sge) <= model.max_sges()
            && request.max_inline_data <= model.max_inline_data;
        require(within_limits, EINVAL)?;
        match request.qp_type {
            TYPE_RC => Ok(Service::Reliable),
            TYPE_UD => Ok(Service::Datagram),
            TYPE_RAW_PACKET if model.is_newest() => Ok(Service::Raw),
            _ => Err(EOPNOTSUPP),
        }
    }

    fn send_queue(
        &mut self,
        request: &CreateQp,
        ours: &QpRequest,
        service: Service,
    ) -> Result<SendQueue> {
        let (model, variable) = (self.driver.model, self.context.variable_wqes);
        let (depth, entry_slots) = match variable {
            true => (ours.sq_slots, 1),
            false => (
                self.context.depth(
                    request.max_send_wr,
                    RESERVED_WQES + 1,
                    model.max_queue_requests(),
                ),
                STATIC_SLOTS,
            ),
        };
        require((1..=MAX_SEND_SLOTS).contains(&depth), EINVAL)?;
        if variable && !depth.is_multiple_of(SEND_SLOT_ALIGNMENT) {
            let message = format_args!(
                "a send ring has {depth} slots, which is no multiple of {SEND_SLOT_ALIGNMENT}"
            );
            self.nic.resources.log.malformed(message);
            return Err(EINVAL);
        }
        if variable && depth == MAX_SEND_SLOTS {
            let message =
                format_args!("a send ring has {depth} slots, so 0xffff is an index in it");
            self.nic.resources.log.malformed(message);
        }
        let ring_bytes = (depth * entry_slots * SLOT_BYTES) as usize;
        if service != Service::Reliable {
            return Ok(SendQueue::new(self.pin_ring(ours.send_ring, ring_bytes)?, variable, None));
        }
        let (format, used, pinned) = self.table_size(depth as usize);
        let (ring, table) = self.pin_ring(ours.send_ring, ring_bytes + pinned)?.split(ring_bytes);
        Ok(SendQueue::new(ring, variable, Some(Table::new(table.split(used).0, format))))
    }

    /// The retransmit table's format, the bytes that the NIC uses, and those that the driver pins.
    fn table_size(&self, depth: usize) -> (Format, usize, usize) {
        let model = self.driver.model;
        let format = match model.chip {
            Chip::P4 => Format::Psn,
            Chip::P5 => Format::WidePsn,
            Chip::P7 => Format::Msn,
        };
        if format != Format::Msn {
            return (format, depth * format.entry_bytes(), depth * format.entry_bytes());
        }
        let entries = depth.next_power_of_two();
        let used = if self.context.variable_wqes { entries / 2 } else { entries };
        let pinned_as = if model.is_newest() { format } else { Format::WidePsn };
        (format, used * format.entry_bytes(), entries * pinned_as.entry_bytes())
    }

    fn receive_queue(
        &mut self,
        request: &CreateQp,
        ours: &QpRequest,
        pd: u32,
    ) -> Result<ReceiveQueue> {
        let model = self.driver.model;
        let depth = self.context.depth(request.max_recv_wr, 1, model.max_queue_requests());
        let (sges, pinned_sges) = match self.context.variable_wqes {
            true => (request.max_recv_sge, request.max_recv_sge),
            false => (STATIC_SGES, model.max_sges()),
        };
        let bytes = |sges| (depth * (HEADER_SLOTS + sges) * SLOT_BYTES) as usize;
        let ring = self.pin_ring(ours.recv_ring, bytes(pinned_sges))?.split(bytes(sges)).0;
        Ok(ReceiveQueue::new(ring, HEADER_SLOTS + sges, pd))
    }

    pub(super) fn create_qp(
        &mut self,
        request: &CreateQp,
        extras: Extras,
        data: &DriverData,
    ) -> Result<CreateQpReply> {
        require(CORE_TYPES.contains(&request.qp_type), EINVAL)?;
        let objects = &mut self.context.objects;
        let srq_handle = (request.is_srq != 0).then_some(request.srq_handle);
        let srq = srq_handle.map(|handle| objects.id(handle, Kind::Srq)).transpose()?;
        let send_cq = objects.id(request.send_cq_handle, Kind::Cq)?;
        let receive_cq = objects.id(request.recv_cq_handle, Kind::Cq)?;
        let pd = objects.id(request.pd_handle, Kind::Pd)?;
        let events = self.context.events(extras.event_file, request.user_handle)?;
        let ours: QpRequest = data.request(self.driver.model, offset_of!(QpRequest, comp_mask))?;
        let service = self.service(request)?;
        require(
            extras.flags == 0 && (!self.driver.model.is_newest() || ours.comp_mask == 0),
            EOPNOTSUPP,
        )?;
        let send_queue = self.send_queue(request, &ours, service)?;
        let source = match srq {
            Some(id) => Source::Shared(id),
            None => Source::Own(self.receive_queue(request, &ours, pd)?),
        };
        require(self.nic.qps.len() < MAX_OBJECTS as usize, ENOMEM)?;
        let number = self.nic.station.allocate_qp_number().ok_or(ENOMEM)?;
        let (context, handle, signal_all) =
            (self.context.id, ours.qp_handle, request.sq_sig_all != 0);
        let identity =
            Identity { number, service, context, pd, handle, send_cq, receive_cq, signal_all };
        let qp = Qp::new(identity, send_queue, source, events);
        let attributes = first_attributes(request, &qp);
        self.nic.qps.insert(number, Box::new(qp));
        let parents = [request.pd_handle, request.send_cq_handle, request.recv_cq_handle];
        let mut object = Object::new(Kind::Qp, number, parents.into_iter().chain(srq_handle));
        object.qp = Some(Box::new(QpRecord { attributes, ..QpRecord::default() }));
        data.reply(QpReply { qp_id: number, reserved: 0 }.as_bytes());
        Ok(CreateQpReply {
            qp_handle: self.context.objects.insert(object),
            qpn: number,
            max_send_wr: request.max_send_wr,
            max_recv_wr: request.max_recv_wr,
            max_send_sge: request.max_send_sge,
            max_recv_sge: request.max_recv_sge,
            max_inline_data: attributes.max_inline_data,
            reserved: 0,
        })
    }

    /// The driver takes one flow: a sniffer. The core allows flows on UD and raw QPs.
    pub(super) fn create_flow(&mut self, request: &CreateFlow) -> Result<u32> {
        require(request.comp_mask == 0 && request.port == PORT, EINVAL)?;
        let number = self.context.objects.id(request.qp_handle, Kind::Qp)?;
        let service = self.nic.qps.get(&number).ok_or(EINVAL)?.identity.service;
        require(service != Service::Reliable, EINVAL)?;
        require(request.flow_type == FLOW_SNIFFER, EOPNOTSUPP)?;
        require(!std::mem::replace(&mut self.driver.has_flow, true), EBUSY)?;
        Ok(self.context.objects.insert(Object::new(Kind::Flow, 0, [request.qp_handle])))
    }
}

/// What a query gives for a new QP: the depths of its rings, and not what they can hold.
fn first_attributes(request: &CreateQp, qp: &Qp) -> QueryQpReply {
    let (max_send_sge, max_inline_data) = match (qp.send_queue.variable, request.max_inline_data) {
        (true, inline) => (request.max_send_sge, inline),
        (false, 0) => (STATIC_SGES, 0),
        (false, _) => (STATIC_SGES, STATIC_SGES * SLOT_BYTES),
    };
    let (max_recv_wr, max_recv_sge) = match &qp.inbox.source {
        Source::Own(queue) => (queue.depth(), request.max_recv_sge),
        Source::Shared(_) => (0, 0),
    };
    QueryQpReply {
        max_send_wr: qp.send_queue.depth(),
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        sq_sig_all: qp.identity.signal_all.into(),
        port_num: PORT,
        ..QueryQpReply::default()
    }
}
