//! One `rdma_cm_id`: its options, its addresses and its port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use bnxt_re::abi::qp_state::QpType;

use super::channel::ChannelId;
use super::message::CommId;
use super::platform::{LocalAddress, Platform};
use crate::link::{PortClaim, PortTicket, PortUse};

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
    /// The device, GID and path MTU, once any address but the wildcard ties the ID to one.
    pub device: Option<LocalAddress>,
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
            device: None,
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

    pub fn guid(&self) -> [u8; 8] {
        self.device.map_or([0; 8], |device| device.guid)
    }

    /// The path MTU, as the kernel encodes it.
    pub fn mtu(&self) -> u8 {
        self.device.map_or(0, |device| device.mtu)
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
        let device = platform.local(address.ip());
        if !address.ip().is_unspecified() && device.is_none() {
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
            0 => platform.station.claim_any_port(&mut claim, EPHEMERAL_PORTS)?,
            ..FIRST_UNPRIVILEGED_PORT if !platform.privileged => return Err(errno(libc::EACCES)),
            _ => {
                claim.usage.set(PortUse::REUSABLE, self.reusable);
                platform.station.claim_port(&claim, None)?
            }
        };
        address.set_port(claim.port);
        self.device = device;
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

    /// The port space and the port that it is bound to.
    pub fn service(&self) -> (u16, u16) {
        (self.space, self.local.map_or(0, |local| local.port()))
    }

    pub fn listens_on(&self, address: IpAddr) -> bool {
        self.port.is_some_and(|(_, claim)| claim.listens_on(address))
    }

    /// Picks the local address for `destination`, and says whether the destination can be reached.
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
            destination.set_ip(if self.device.is_some() { local.ip() } else { loopback });
        }
        self.remote = Some(destination);
        let Some(source) = platform.source_for(destination.ip())? else {
            return Ok(false);
        };
        if self.device.is_none() {
            let port = local.port();
            // An IPv6 address keeps the destination's scope.
            local = destination;
            local.set_ip(source);
            local.set_port(port);
            self.amend_claim(platform, |claim| claim.address = source)?;
        }
        self.device = platform.local(local.ip()).or(self.device);
        if !platform.local(local.ip()).is_some_and(|device| device.port_is_up) {
            return Ok(false);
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
