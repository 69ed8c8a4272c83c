//! The commands of `<rdma/rdma_user_cm.h>`, written to `/dev/infiniband/rdma_cm`.
//!
//! A command that has a reply holds `response`, the address to store it at.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::big_endian::{U16, U32, U64};

use super::uverbs::AhAttr;

pub const ABI_VERSION: u32 = 4;
pub const NODE: &str = "rdma_cm";

/// Command numbers.
pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const QUERY: u32 = 19;
    pub const BIND: u32 = 20;
    pub const RESOLVE_ADDR: u32 = 21;
    pub const JOIN_MCAST: u32 = 22;
}

/// The kinds of [`Event`].
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const TIMEWAIT_EXIT: u32 = 15;
}

/// The status of a `REJECTED` event: the reason in the peer's REJ message.
pub mod reject_reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const STALE_CONNECTION: u16 = 10;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION_UNSUPPORTED: u16 = 35;

    pub(crate) fn meaning(reason: u16) -> &'static str {
        match reason {
            TIMEOUT => "the peer has given up",
            INVALID_SERVICE_ID => "nothing listens there",
            _ => "the peer has refused",
        }
    }
}

/// Each has ports of its own.
pub mod port_space {
    pub const IPOIB: u16 = 0x0002;
    pub const TCP: u16 = 0x0106;
    pub const UDP: u16 = 0x0111;
    pub const IB: u16 = 0x013f;
}

/// What [`Query`] asks for.
pub mod query {
    pub const ADDR: u32 = 0;
    pub const PATH: u32 = 1;
    pub const GID: u32 = 2;
}

/// The levels and names of [`SetOption`].
pub mod option {
    pub const TOS: (u32, u32) = (0, 0);
    pub const REUSEADDR: (u32, u32) = (0, 1);
    pub const AFONLY: (u32, u32) = (0, 2);
    pub const ACK_TIMEOUT: (u32, u32) = (0, 3);
    pub const IB_PATH: (u32, u32) = (1, 1);
}

pub const AF_IB: u16 = 27;
/// The Q_Key of every datagram service.
pub const UDP_QKEY: u32 = 0x0123_4567;
pub const MAX_PRIVATE_DATA: usize = 256;

layout! {
    /// Starts every `write`. The sizes are in bytes.
    struct CommandHeader: 8 {
        0 command: u32,
        4 in_size: u16,
        6 out_size: u16,
    }

    /// A `sockaddr_in6`, or a `sockaddr_in`, whose address lies where the flow information does.
    struct InetAddress: 28 {
        0 family: u16,
        2 port: U16,
        4 ipv4_or_flow: [u8; 4],
        8 ipv6: [u8; 16],
        24 scope_id: u32,
    }

    /// A `sockaddr_ib`.
    struct IbAddress: 48 {
        0 family: u16,
        2 pkey: U16,
        4 flow: U32,
        8 gid: [u8; 16],
        24 service_id: U64,
        32 service_id_mask: U64,
        40 scope_id: u64,
    }

    /// A `sockaddr_storage`.
    struct AnyAddress: 128 {
        0 bytes: [u8; 128],
    }

    struct CreateId: 24 {
        0 uid: u64,
        8 response: u64,
        16 port_space: u16,
        18 qp_type: u8,
        19 reserved: [u8; 5],
    }

    /// DISCONNECT, and the reply to CREATE_ID.
    struct Id: 4 {
        0 id: u32,
    }

    /// DESTROY_ID, QUERY_ROUTE, QUERY, INIT_QP_ATTR and MIGRATE_ID. The argument of the last
    /// three is what to query, the QP's next state, and the ID's present file.
    struct Query: 16 {
        0 response: u64,
        8 id: u32,
        12 argument: u32,
    }

    /// The reply to DESTROY_ID and MIGRATE_ID.
    struct EventCount: 4 {
        0 events_reported: u32,
    }

    /// RESOLVE_ROUTE, LISTEN and NOTIFY, with the time-out, the backlog and the QP's event.
    struct IdAndValue: 8 {
        0 id: u32,
        4 value: u32,
    }

    struct BindIp: 40 {
        0 response: u64,
        8 address: InetAddress,
        36 id: u32,
    }

    struct Bind: 136 {
        0 id: u32,
        4 address_size: u16,
        6 reserved: u16,
        8 address: AnyAddress,
    }

    struct ResolveIp: 64 {
        0 source: InetAddress,
        28 destination: InetAddress,
        56 id: u32,
        60 timeout_ms: u32,
    }

    struct ResolveAddr: 272 {
        0 id: u32,
        4 timeout_ms: u32,
        8 source_size: u16,
        10 destination_size: u16,
        12 reserved: u32,
        16 source: AnyAddress,
        144 destination: AnyAddress,
    }

    struct UserPath: 64 {
        0 dgid: [u8; 16],
        16 sgid: [u8; 16],
        32 lids: [U16; 2],
        36 raw_traffic: u32,
        40 flow_label: U32,
        44 reversible: u32,
        48 mtu: u32,
        52 pkey: U16,
        54 hop_limit: u8,
        55 traffic_class: u8,
        56 path_count: u8,
        57 sl: u8,
        58 mtu_selector: u8,
        59 rate_selector: u8,
        60 rate: u8,
        61 packet_life_time_selector: u8,
        62 packet_life_time: u8,
        63 preference: u8,
    }

    /// Newer kernels add the device's index, if there is room.
    struct QueryRouteReply: 200 {
        0 node_guid: U64,
        8 paths: [UserPath; 2],
        136 source: InetAddress,
        164 destination: InetAddress,
        192 path_count: u32,
        196 port_num: u8,
        197 reserved: [u8; 3],
    }

    /// The reply to `query::ADDR` and `query::GID`, also without the device's index.
    struct QueryAddrReply: 272 {
        0 node_guid: U64,
        8 port_num: u8,
        9 reserved: u8,
        10 pkey: U16,
        12 source_size: u16,
        14 destination_size: u16,
        16 source: AnyAddress,
        144 destination: AnyAddress,
    }

    /// Followed by as many [`PackedPath`]s as there is room for.
    struct QueryPathReply: 8 {
        0 path_count: u32,
        4 reserved: u32,
    }

    /// Flags, and a path record as it is on the wire. A selector is a value's top two bits.
    struct PackedPath: 72 {
        0 flags: u32,
        4 reserved: u32,
        8 service_id: U64,
        16 dgid: [u8; 16],
        32 sgid: [u8; 16],
        48 lids: [U16; 2],
        52 flow_label_and_hop_limit: U32,
        56 traffic_class: u8,
        57 reversible_and_count: u8,
        58 pkey: U16,
        60 qos_and_sl: U16,
        62 mtu: u8,
        63 rate: u8,
        64 packet_life_time: u8,
        65 rest: [u8; 7],
    }

    struct ConnParam: 272 {
        0 qp_num: u32,
        4 qkey: u32,
        8 private_data: [u8; MAX_PRIVATE_DATA],
        264 private_data_len: u8,
        265 srq: u8,
        266 responder_resources: u8,
        267 initiator_depth: u8,
        268 flow_control: u8,
        269 retry_count: u8,
        270 rnr_retry_count: u8,
        271 valid: u8,
    }

    struct UdParam: 304 {
        0 qp_num: u32,
        4 qkey: u32,
        8 ah_attr: AhAttr,
        40 private_data: [u8; MAX_PRIVATE_DATA],
        296 private_data_len: u8,
        297 reserved: [u8; 7],
    }

    /// The vendor options that may follow this, [`Accept`] and [`Event`] mean nothing to bnxt_re.
    struct Connect: 280 {
        0 param: ConnParam,
        272 id: u32,
        276 reserved: u32,
    }

    /// Without a valid `param`, it is the active end's acceptance of the reply.
    struct Accept: 288 {
        0 uid: u64,
        8 param: ConnParam,
        280 id: u32,
        284 reserved: u32,
    }

    struct Reject: 264 {
        0 id: u32,
        4 private_data_len: u8,
        5 reason: u8,
        6 reserved: [u8; 2],
        8 private_data: [u8; MAX_PRIVATE_DATA],
    }

    /// The reply to INIT_QP_ATTR.
    struct QpAttr: 144 {
        0 mask: u32,
        4 qp_state: u32,
        8 cur_qp_state: u32,
        12 path_mtu: u32,
        16 path_mig_state: u32,
        20 qkey: u32,
        24 rq_psn: u32,
        28 sq_psn: u32,
        32 dest_qp_num: u32,
        36 qp_access_flags: u32,
        40 ah_attr: AhAttr,
        72 alt_ah_attr: AhAttr,
        104 capabilities: [u32; 5],
        124 pkey_index: u16,
        126 alt_pkey_index: u16,
        128 en_sqd_async_notify: u8,
        129 sq_draining: u8,
        130 max_rd_atomic: u8,
        131 max_dest_rd_atomic: u8,
        132 min_rnr_timer: u8,
        133 port_num: u8,
        134 timeout: u8,
        135 retry_cnt: u8,
        136 rnr_retry: u8,
        137 alt_port_num: u8,
        138 alt_timeout: u8,
        139 reserved: [u8; 5],
    }

    struct GetEvent: 8 {
        0 response: u64,
    }

    /// `param` starts with a [`ConnParam`] or, for a datagram service, is a [`UdParam`].
    struct Event: 328 {
        0 uid: u64,
        8 id: u32,
        12 kind: u32,
        16 status: i32,
        20 param: [u8; 304],
        324 reserved: u32,
    }

    struct SetOption: 24 {
        0 value: u64,
        8 id: u32,
        12 level: u32,
        16 name: u32,
        20 length: u32,
    }
}

const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;

impl From<SocketAddr> for InetAddress {
    fn from(address: SocketAddr) -> Self {
        let port = address.port().into();
        match address {
            SocketAddr::V4(v4) => {
                Self { family: AF_INET, port, ipv4_or_flow: v4.ip().octets(), ..Self::default() }
            }
            SocketAddr::V6(v6) => Self {
                family: AF_INET6,
                port,
                ipv4_or_flow: v6.flowinfo().to_ne_bytes(),
                ipv6: v6.ip().octets(),
                scope_id: v6.scope_id(),
            },
        }
    }
}

impl InetAddress {
    /// `None` for a family other than IPv4 and IPv6.
    pub fn get(&self) -> Option<SocketAddr> {
        let (port, flow) = (self.port.get(), u32::from_ne_bytes(self.ipv4_or_flow));
        let v6 = SocketAddrV6::new(Ipv6Addr::from(self.ipv6), port, flow, self.scope_id);
        match self.family {
            AF_INET => Some((Ipv4Addr::from(self.ipv4_or_flow), port).into()),
            AF_INET6 => Some(v6.into()),
            _ => None,
        }
    }

    /// The size of this family's own socket address, or 0 if the kernel knows none.
    pub fn family_size(&self) -> usize {
        match self.family {
            AF_INET => size_of::<libc::sockaddr_in>(),
            AF_INET6 => size_of::<Self>(),
            AF_IB => size_of::<IbAddress>(),
            _ => 0,
        }
    }
}

impl ConnParam {
    pub fn private_data(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

/// `bytes` followed by zeroes, as a union's member or private data is. `None` if they do not fit.
pub fn padded<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut array = [0; N];
    array.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(array)
}
