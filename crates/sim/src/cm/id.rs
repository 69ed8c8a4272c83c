//! One `rdma_cm_id`: its options, its addresses and its port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bnxt_re::abi::qp_state::QpType;

use super::channel::ChannelId;
use super::message::CommId;
use crate::gid;
use crate::link::{PortClaim, PortTicket, PortUse, Station};

/// A program may name any QP type for an ID, but only these can be connected.
pub const RC: u8 = QpType::Rc as u8;
pub const UD: u8 = QpType::Ud as u8;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const MAX_BACKLOG: u32 = 1024;
const FLOW_LABEL_MASK: u32 = (1 << 20) - 1;
const PSN_LIMIT: u32 = 1 << 24;

pub fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// Fails with `EINVAL` unless `condition` holds.
pub fn require(condition: bool) -> io::Result<()> {
    condition.then_some(()).ok_or_else(|| errno(libc::EINVAL))
}

/// What the connection manager knows of the adapter and of the process.
pub struct Platform {
    pub station: Arc<Station>,
    /// The GID table.
    pub addresses: Vec<IpAddr>,
    /// Ports below 1024 may be bound.
    pub privileged: bool,
}

impl Platform {
    pub(super) fn gid_index(&self, address: IpAddr) -> Option<u8> {
        let wanted = gid::serving(address).to_canonical();
        let index = self
            .addresses
            .iter()
            .position(|local| *local == wanted && local.is_ipv4() == address.is_ipv4())?;
        index.try_into().ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// From the request until the disconnection.
    Connecting,
    Disconnected,
}

pub struct CmId {
    pub channel: ChannelId,
    /// The program's name for this ID. Until it has given one, events are dropped.
    pub uid: u64,
    pub events_reported: u32,
    pub space: u16,
    pub qp_type: u8,
    pub stage: Stage,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    pub connection: Option<CommId>,
    /// How many more requests may wait for the program.
    pub backlog: u32,
    pub traffic_class: u8,
    pub ack_timeout: Option<u8>,
    pub receive_psn: u32,
    reusable: bool,
    one_family: Option<bool>,
    port: Option<(PortTicket, PortClaim)>,
}

impl CmId {
    pub fn new(channel: ChannelId, uid: u64, space: u16, qp_type: u8) -> Self {
        Self {
            channel,
            uid,
            events_reported: 0,
            space,
            qp_type,
            stage: Stage::Idle,
            local: None,
            remote: None,
            connection: None,
            backlog: 0,
            traffic_class: 0,
            ack_timeout: None,
            receive_psn: fastrand::u32(..PSN_LIMIT),
            reusable: false,
            one_family: None,
            port: None,
        }
    }

    /// Whether it is tied to the adapter, as any address but the wildcard ties it.
    pub fn has_device(&self) -> bool {
        self.local.is_some_and(|local| !local.ip().is_unspecified())
    }

    /// The local and the remote address, once there is a route between them.
    pub fn route(&self) -> Option<(SocketAddr, SocketAddr)> {
        use Stage::*;
        let routed = matches!(self.stage, RouteResolved | Connecting | Disconnected);
        self.local.zip(self.remote).filter(|_| routed)
    }

    /// Spreads connections over paths. Both ends work out the same value.
    pub fn flow_label(&self) -> u32 {
        let port = |address: Option<SocketAddr>| address.map_or(0, |a| u32::from(a.port()));
        (port(self.local) * port(self.remote)) & FLOW_LABEL_MASK
    }

    pub fn set_reusable(&mut self, platform: &Platform, reusable: bool) -> io::Result<()> {
        require(self.stage == Stage::Idle || reusable && self.stage != Stage::Listening)?;
        self.reusable = reusable;
        self.amend_claim(platform, |claim| claim.usage.set(PortUse::REUSABLE, reusable))
    }

    pub fn set_one_family(&mut self, platform: &Platform, one_family: bool) -> io::Result<()> {
        require(matches!(self.stage, Stage::Idle | Stage::Bound))?;
        self.one_family = Some(one_family);
        self.amend_claim(platform, |claim| claim.usage.set(PortUse::ONE_FAMILY, one_family))
    }

    pub fn bind(&mut self, platform: &Platform, mut address: SocketAddr) -> io::Result<()> {
        require(self.stage == Stage::Idle)?;
        if let SocketAddr::V6(v6) = address {
            require(!v6.ip().is_unicast_link_local() || v6.scope_id() != 0)?;
        }
        if !address.ip().is_unspecified() && platform.gid_index(address.ip()).is_none() {
            return Err(errno(libc::EADDRNOTAVAIL));
        }
        let mut claim = PortClaim {
            space: self.space,
            port: address.port(),
            address: address.ip(),
            usage: PortUse::empty(),
        };
        let one_family = self.one_family.unwrap_or(address.is_ipv4());
        claim.usage.set(PortUse::ONE_FAMILY, one_family);
        let ticket = match claim.port {
            0 => claim_any_port(&platform.station, &mut claim)?,
            ..FIRST_UNPRIVILEGED_PORT if !platform.privileged => return Err(errno(libc::EACCES)),
            _ => {
                claim.usage.set(PortUse::REUSABLE, self.reusable);
                platform.station.claim_port(&claim, None)?
            }
        };
        address.set_port(claim.port);
        (self.stage, self.local, self.port) = (Stage::Bound, Some(address), Some((ticket, claim)));
        Ok(())
    }

    /// Binds to InfiniBand's own wildcard, as librdmacm does to learn that the newer commands
    /// exist. No port is taken: nothing can be done with such an ID on Ethernet.
    pub fn bind_without_ip(&mut self) -> io::Result<()> {
        require(self.stage == Stage::Idle)?;
        self.stage = Stage::Bound;
        Ok(())
    }

    pub fn listen(&mut self, platform: &Platform, backlog: u32) -> io::Result<()> {
        if self.stage != Stage::Bound {
            self.bind(platform, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.port.ok_or_else(|| errno(libc::EAFNOSUPPORT))?;
        self.amend_claim(platform, |claim| {
            claim.usage.remove(PortUse::REUSABLE);
            claim.usage.insert(PortUse::LISTENING);
        })?;
        self.stage = Stage::Listening;
        self.backlog = match backlog {
            1..MAX_BACKLOG => backlog,
            _ => MAX_BACKLOG,
        };
        Ok(())
    }

    pub fn listens_on(&self, space: u16, address: SocketAddr) -> bool {
        self.port.is_some_and(|(_, claim)| {
            (claim.space, claim.port) == (space, address.port()) && claim.listens_on(address.ip())
        })
    }

    /// Picks the local address for `destination`, and says whether that is on this machine.
    pub fn resolve(
        &mut self,
        platform: &Platform,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> io::Result<bool> {
        let (wildcard, loopback): (IpAddr, IpAddr) = match destination {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        if self.stage != Stage::Bound {
            self.bind(platform, source.unwrap_or((wildcard, 0).into()))?;
        }
        let bound = self.local.filter(|local| local.is_ipv4() == destination.is_ipv4());
        let mut local = bound.ok_or_else(|| errno(libc::EINVAL))?;
        if destination.ip() == wildcard {
            destination.set_ip(if self.has_device() { local.ip() } else { loopback });
        }
        self.remote = Some(destination);
        if platform.gid_index(destination.ip()).is_none() {
            return Ok(false);
        }
        if !self.has_device() {
            let port = local.port();
            local = destination;
            local.set_port(port);
            self.amend_claim(platform, |claim| claim.address = local.ip())?;
        }
        (self.stage, self.local) = (Stage::AddressResolved, Some(local));
        Ok(true)
    }

    pub fn release_port(&mut self, platform: &Platform) {
        if let Some((ticket, _)) = self.port.take() {
            platform.station.release_port(ticket);
        }
    }

    fn amend_claim(
        &mut self,
        platform: &Platform,
        amend: impl FnOnce(&mut PortClaim),
    ) -> io::Result<()> {
        if let Some((ticket, mut claim)) = self.port {
            amend(&mut claim);
            self.port = Some((platform.station.claim_port(&claim, Some(ticket))?, claim));
        }
        Ok(())
    }
}

fn claim_any_port(station: &Station, claim: &mut PortClaim) -> io::Result<PortTicket> {
    let start = fastrand::usize(..EPHEMERAL_PORTS.len());
    for port in EPHEMERAL_PORTS.cycle().skip(start).take(EPHEMERAL_PORTS.len()) {
        claim.port = port;
        match station.claim_port(claim, None) {
            Err(error) if is_taken(&error) => {}
            outcome => return outcome,
        }
    }
    Err(errno(libc::EADDRNOTAVAIL))
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL))
}
