//! Between the parameters and events of the kernel interface, and CM messages.

use std::io;

use bnxt_re::abi::rdma_cm::{ConnParam, Event, UDP_QKEY, UdParam, event, padded};
use bnxt_re::abi::uverbs::AhAttr;
use bnxt_re_nic::wire::DEFAULT_PKEY;
use zerocopy::{Immutable, IntoBytes};

use super::addressing::{IpRequest, service_id};
use super::connection::{MAX_RETRIES, Notice, RESPONSE_TIMEOUT};
use super::describe::{self, ACK_TIMEOUT, HOP_LIMIT};
use super::id::{CmId, RC, UD, errno, require};
use super::message::{
    Message, PERMISSIVE_LID, RELIABLE_CONNECTION, Reply, Request, SidrReply, SidrRequest,
    sidr_status,
};
use crate::gid;
use crate::model::ACK_DELAY;

/// Retry counts have three bits.
const MAX_RETRY_COUNT: u8 = 7;

/// Private data as a message's field. `EINVAL` if it is too long.
pub fn private_data<const N: usize>(bytes: &[u8]) -> io::Result<[u8; N]> {
    padded(bytes).ok_or_else(|| errno(libc::EINVAL))
}

/// The request or SIDR_REQ for `ip`, but for the sender's ID.
pub fn opening(cm_id: &CmId, ip: &IpRequest, param: &ConnParam) -> io::Result<Message> {
    let too_long = || errno(libc::EINVAL);
    if cm_id.qp_type == UD {
        return Ok(Message::SidrRequest(SidrRequest {
            local_id: 0,
            partition_key: DEFAULT_PKEY,
            service_id: ip.service_id(),
            private_data: ip.to_private_data().ok_or_else(too_long)?,
        }));
    }
    require(cm_id.qp_type == RC)?;
    Ok(Message::Request(Request {
        local_id: 0,
        service_id: ip.service_id(),
        guid: u64::from_be_bytes(cm_id.guid()),
        qp_number: param.qp_num,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        remote_response_timeout: RESPONSE_TIMEOUT,
        transport: RELIABLE_CONNECTION,
        flow_control: (param.flow_control != 0).into(),
        starting_psn: cm_id.receive_psn,
        local_response_timeout: RESPONSE_TIMEOUT,
        retry_count: param.retry_count.min(MAX_RETRY_COUNT),
        partition_key: DEFAULT_PKEY,
        mtu: cm_id.mtu(),
        rnr_retry_count: param.rnr_retry_count.min(MAX_RETRY_COUNT),
        max_retries: MAX_RETRIES,
        srq: (param.srq != 0).into(),
        local_lid: PERMISSIVE_LID,
        remote_lid: PERMISSIVE_LID,
        local_gid: gid::serving(ip.source.ip()).to_bits(),
        remote_gid: gid::serving(ip.destination.ip()).to_bits(),
        flow_label: cm_id.flow_label(),
        traffic_class: cm_id.traffic_class,
        hop_limit: HOP_LIMIT,
        ack_timeout: cm_id.ack_timeout.unwrap_or(ACK_TIMEOUT),
        private_data: ip.to_private_data().ok_or_else(too_long)?,
    }))
}

pub fn reply(cm_id: &CmId, param: &ConnParam) -> io::Result<Reply> {
    Ok(Reply {
        qp_number: param.qp_num,
        starting_psn: cm_id.receive_psn,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        ack_delay: ACK_DELAY,
        flow_control: (param.flow_control != 0).into(),
        rnr_retry_count: param.rnr_retry_count.min(MAX_RETRY_COUNT),
        srq: (param.srq != 0).into(),
        guid: u64::from_be_bytes(cm_id.guid()),
        private_data: private_data(param.private_data())?,
        ..Reply::default()
    })
}

pub fn sidr_reply(cm_id: &CmId, param: &ConnParam) -> io::Result<SidrReply> {
    Ok(SidrReply {
        status: sidr_status::SUCCESS,
        qp_number: param.qp_num,
        service_id: service_id(cm_id.space, cm_id.local.map_or(0, |a| a.port())),
        qkey: UDP_QKEY,
        private_data: private_data(param.private_data())?,
        ..SidrReply::default()
    })
}

/// An event with no parameters, and as yet no ID.
pub fn bare_event(kind: u32, status: i32) -> Event {
    Event { kind, status, ..Event::default() }
}

fn event_with(kind: u32, status: i32, param: impl IntoBytes + Immutable) -> Event {
    Event {
        param: padded(param.as_bytes()).expect("the union holds each of its members"),
        ..bare_event(kind, status)
    }
}

fn conn_param(private_data: &[u8]) -> ConnParam {
    ConnParam {
        private_data: padded(private_data).expect("a MAD holds less than an event"),
        private_data_len: private_data.len() as u8,
        ..ConnParam::default()
    }
}

fn ud_param(private_data: &[u8], qp_num: u32, qkey: u32, ah_attr: AhAttr) -> UdParam {
    let data = conn_param(private_data);
    UdParam {
        qp_num,
        qkey,
        ah_attr,
        private_data: data.private_data,
        private_data_len: data.private_data_len,
        ..UdParam::default()
    }
}

/// Announces `ip`, which came in `request` or else in a SIDR_REQ.
pub fn request_event(ip: &IpRequest, request: Option<&Request>) -> Event {
    let Some(request) = request else {
        let param = ud_param(ip.private_data, 0, 0, AhAttr::default());
        return event_with(event::CONNECT_REQUEST, 0, param);
    };
    let param = ConnParam {
        qp_num: request.qp_number,
        srq: request.srq,
        responder_resources: request.initiator_depth,
        initiator_depth: request.responder_resources,
        flow_control: request.flow_control,
        retry_count: request.retry_count,
        rnr_retry_count: request.rnr_retry_count,
        ..conn_param(ip.private_data)
    };
    event_with(event::CONNECT_REQUEST, 0, param)
}

/// The event for a notice about a connection that already has an ID.
pub fn notice_event(cm_id: &CmId, notice: Notice) -> Event {
    match notice {
        Notice::Replied(reply) => {
            let param = ConnParam {
                qp_num: reply.qp_number,
                srq: reply.srq,
                responder_resources: reply.initiator_depth,
                initiator_depth: reply.responder_resources,
                flow_control: reply.flow_control,
                rnr_retry_count: reply.rnr_retry_count,
                ..conn_param(&reply.private_data)
            };
            event_with(event::CONNECT_RESPONSE, 0, param)
        }
        Notice::SidrReplied(reply) => {
            let (kind, way) = match reply.status {
                sidr_status::SUCCESS => (event::ESTABLISHED, describe::address_vector(cm_id)),
                _ => (event::UNREACHABLE, AhAttr::default()),
            };
            let param = ud_param(&reply.private_data, reply.qp_number, reply.qkey, way);
            event_with(kind, reply.status.into(), param)
        }
        Notice::Rejected(reject) => {
            event_with(event::REJECTED, reject.reason.into(), conn_param(&reject.private_data))
        }
        Notice::Established => bare_event(event::ESTABLISHED, 0),
        Notice::Unreachable => bare_event(event::UNREACHABLE, -libc::ETIMEDOUT),
        Notice::Disconnected => bare_event(event::DISCONNECTED, 0),
        Notice::DisconnectTimedOut => bare_event(event::DISCONNECTED, -libc::ETIMEDOUT),
        Notice::TimeWaitOver => bare_event(event::TIMEWAIT_EXIT, 0),
    }
}
