//! What a program is told about an ID: its addresses, its path and its QP's attributes.

use std::io;
use std::net::SocketAddr;

use bnxt_re::abi::qp_state::QpMask;
use bnxt_re::abi::rdma_cm::{
    AF_IB, AnyAddress, IbAddress, InetAddress, PackedPath, QpAttr, QueryAddrReply, QueryRouteReply,
    UDP_QKEY, UserPath, padded,
};
use bnxt_re::abi::uverbs::AhAttr;
use bnxt_re::{Access, QpState};
use bnxt_re_nic::wire::DEFAULT_PKEY;
use zerocopy::IntoBytes;

use super::addressing::service_id;
use super::connection::{Connection, State};
use super::id::{CmId, UD, errno};
use crate::gid;
use crate::model::PORT;

pub const HOP_LIMIT: u8 = 64;
/// As Linux reckons on RoCE, with the adapter's delay: about a second.
pub const ACK_TIMEOUT: u8 = 18;
const PACKET_LIFE_TIME: u8 = 16;
/// The selector that says that a path's value is exact.
const EXACTLY: u8 = 2;
const SELECTOR_SHIFT: u32 = 6;
/// A primary path, good in both directions and for management datagrams.
const PATH_FLAGS: u32 = 0x2b;
const REVERSIBLE: u8 = 1 << 7;

fn gid_bytes(address: Option<SocketAddr>) -> [u8; 16] {
    address.map_or([0; 16], |address| gid::serving(address.ip()).octets())
}

/// The local and the remote address. Until there is a peer, the latter has only a family.
fn addresses(cm_id: &CmId) -> [InetAddress; 2] {
    let local = cm_id.local.map(InetAddress::from).unwrap_or_default();
    let nobody = InetAddress { family: local.family, ..InetAddress::default() };
    [local, cm_id.remote.map_or(nobody, InetAddress::from)]
}

pub fn route(cm_id: &CmId) -> QueryRouteReply {
    let [source, destination] = addresses(cm_id);
    let mut reply = QueryRouteReply {
        source,
        destination,
        path_count: cm_id.route().is_some().into(),
        ..QueryRouteReply::default()
    };
    if cm_id.device.is_some() {
        (reply.node_guid, reply.port_num) = (cm_id.guid().into(), PORT);
        reply.paths[0] = path(cm_id);
    }
    reply
}

fn path(cm_id: &CmId) -> UserPath {
    UserPath {
        dgid: gid_bytes(cm_id.remote),
        sgid: gid_bytes(cm_id.local),
        flow_label: cm_id.flow_label().into(),
        reversible: 1,
        mtu: cm_id.mtu().into(),
        pkey: DEFAULT_PKEY.into(),
        hop_limit: HOP_LIMIT,
        traffic_class: cm_id.traffic_class,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: PACKET_LIFE_TIME,
        ..UserPath::default()
    }
}

pub fn packed_path(cm_id: &CmId) -> Option<PackedPath> {
    let (path, (_, remote)) = (path(cm_id), cm_id.route()?);
    let exactly = |value| EXACTLY << SELECTOR_SHIFT | value;
    Some(PackedPath {
        flags: PATH_FLAGS,
        service_id: service_id(cm_id.space, remote.port()).into(),
        dgid: path.dgid,
        sgid: path.sgid,
        flow_label_and_hop_limit: (path.flow_label.get() << u8::BITS | u32::from(HOP_LIMIT)).into(),
        traffic_class: path.traffic_class,
        reversible_and_count: REVERSIBLE,
        pkey: path.pkey,
        mtu: exactly(cm_id.mtu()),
        rate: exactly(path.rate),
        packet_life_time: exactly(PACKET_LIFE_TIME),
        ..PackedPath::default()
    })
}

pub fn ip_addresses(cm_id: &CmId) -> QueryAddrReply {
    let [local, remote] = addresses(cm_id);
    let size = local.family_size();
    let ends = [&local, &remote].map(|address| &address.as_bytes()[..size]);
    address_reply(cm_id, ends)
}

pub fn gids(cm_id: &CmId) -> QueryAddrReply {
    let ends = [cm_id.local, cm_id.remote].map(|address| IbAddress {
        family: AF_IB,
        pkey: DEFAULT_PKEY.into(),
        gid: gid_bytes(address.filter(|_| cm_id.device.is_some())),
        service_id: service_id(cm_id.space, address.map_or(0, |a| a.port())).into(),
        ..IbAddress::default()
    });
    address_reply(cm_id, ends.each_ref().map(IntoBytes::as_bytes))
}

fn address_reply(cm_id: &CmId, ends: [&[u8]; 2]) -> QueryAddrReply {
    let [source, destination] = ends.map(|address| AnyAddress {
        bytes: padded(address).expect("the storage holds any socket address"),
    });
    let mut reply = QueryAddrReply {
        source_size: ends[0].len() as u16,
        destination_size: ends[1].len() as u16,
        source,
        destination,
        ..QueryAddrReply::default()
    };
    if cm_id.device.is_some() {
        (reply.node_guid, reply.port_num) = (cm_id.guid().into(), PORT);
        reply.pkey = DEFAULT_PKEY.into();
    }
    reply
}

/// The way to the peer.
pub fn address_vector(cm_id: &CmId) -> AhAttr {
    AhAttr {
        dgid: gid_bytes(cm_id.remote),
        flow_label: cm_id.flow_label(),
        sgid_index: cm_id.device.map_or(0, |device| device.gid_index),
        hop_limit: HOP_LIMIT,
        traffic_class: cm_id.traffic_class,
        is_global: 1,
        port_num: PORT,
        ..AhAttr::default()
    }
}

const INIT: u32 = QpState::Init as u32;
const RTR: u32 = QpState::ReadyToReceive as u32;
const RTS: u32 = QpState::ReadyToSend as u32;

/// The attributes that take the ID's QP to `state`.
pub fn qp_attributes(
    cm_id: &CmId,
    connection: Option<&Connection>,
    state: u32,
) -> io::Result<QpAttr> {
    use State::*;
    let with = |mask: QpMask| QpAttr {
        mask: (mask | QpMask::STATE).bits(),
        qp_state: state,
        port_num: PORT,
        rq_psn: cm_id.receive_psn,
        ..QpAttr::default()
    };
    let initial = |mask| with(mask | QpMask::PKEY_INDEX | QpMask::PORT);
    if cm_id.qp_type == UD {
        return Ok(QpAttr { qkey: UDP_QKEY, ..initial(QpMask::QKEY) });
    }
    let Some(connection) = connection else {
        return Ok(initial(QpMask::ACCESS_FLAGS));
    };
    let terms = connection.terms;
    let knows_peer =
        matches!(connection.state, RequestReceived | ReplySent | ReplyReceived | Established);
    match state {
        INIT if knows_peer || connection.state == RequestSent => {
            let mut access = Access::REMOTE_WRITE;
            access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, terms.responder_resources > 0);
            Ok(QpAttr { qp_access_flags: access.bits(), ..initial(QpMask::ACCESS_FLAGS) })
        }
        RTR if knows_peer => {
            let path = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
            Ok(QpAttr {
                ah_attr: address_vector(cm_id),
                path_mtu: cm_id.mtu().into(),
                dest_qp_num: terms.remote_qp_number,
                max_dest_rd_atomic: terms.responder_resources,
                ..with(path | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER)
            })
        }
        RTS if knows_peer => {
            let retries = QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::TIMEOUT;
            Ok(QpAttr {
                sq_psn: terms.send_psn,
                retry_cnt: terms.retry_count,
                rnr_retry: terms.rnr_retry_count,
                max_rd_atomic: terms.initiator_depth,
                timeout: cm_id.ack_timeout.unwrap_or(terms.ack_timeout),
                ..with(retries | QpMask::SQ_PSN | QpMask::MAX_QP_RD_ATOMIC)
            })
        }
        _ => Err(errno(libc::EINVAL)),
    }
}
