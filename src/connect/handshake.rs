//! The steps from a request to a connection, for the blocking and the asynchronous calls alike.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use zerocopy::FromBytes;

use super::connection::{Connection, Ends, answer_disconnection, carrying};
use crate::abi::qp_state::{Mtu, QpState};
use crate::abi::rdma_cm::{ConnParam, Event, event, option};
use crate::error::{Error, Result};
use crate::kernel::events::Deadline;
use crate::kernel::rdma_cm::CmId;
use crate::verbs::{QpAttributes, QueuePair, Rc, Resends, Route};

const CONNECT: &str = "connect";
/// The room for private data in a request, after the addresses, and in a reply.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;

impl QueuePair<Rc> {
    /// Connects to whatever listens at `address`, which moves the QP from INIT to RTS.
    ///
    /// Post the receives for the peer's first messages before. The peer gets `private_data`, of up
    /// to 56 bytes, with the request. After a refusal or a time-out the QP can try again.
    /// [`ConnectOptions`](crate::ConnectOptions) set the traffic class, the source address and more.
    #[doc(alias("rdma_connect", "rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn connect_to(
        &mut self,
        address: SocketAddr,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        Handshake::connect(self, address, private_data)?.finish(self, timeout)
    }
}

/// A connection in the making. Dropping it tells the peer that there will be none.
///
/// Each step takes the QP, which must be the same one throughout.
pub struct Handshake {
    pub verb: &'static str,
    pub id: CmId,
    ours: ConnParam,
    theirs: ConnParam,
    /// The peer has disconnected already.
    ended: bool,
    /// Where the active end is going, while the choice of its source address is the kernel's.
    unbound_to: Option<SocketAddr>,
}

pub fn param_of(event: &Event) -> ConnParam {
    ConnParam::read_from_prefix(&event.param).map(|(param, _)| param).unwrap_or_default()
}

impl Handshake {
    /// Starts the active end.
    pub fn connect(qp: &QueuePair<Rc>, address: SocketAddr, private_data: &[u8]) -> Result<Self> {
        let ours = offer(CONNECT, qp, private_data, REQUEST_DATA)?;
        let source = qp.options().source;
        Ok(Self {
            verb: CONNECT,
            id: resolve(qp, source, address)?,
            ours,
            theirs: ConnParam::default(),
            ended: false,
            unbound_to: source.is_none().then_some(address),
        })
    }

    /// Starts the passive end, for a request that came with `theirs`.
    pub(super) fn accept(
        qp: &QueuePair<Rc>,
        id: CmId,
        theirs: ConnParam,
        private_data: &[u8],
    ) -> Result<Self> {
        const VERB: &str = "accept";
        let mut ours = offer(VERB, qp, private_data, REPLY_DATA)?;
        ours.responder_resources = ours.responder_resources.min(theirs.responder_resources);
        ours.initiator_depth = ours.initiator_depth.min(theirs.initiator_depth);
        let handshake = Self { verb: VERB, id, ours, theirs, ended: false, unbound_to: None };
        handshake.ends(qp)?;
        handshake.bring_up(qp)?;
        handshake.id.accept(ours).map_err(handshake.aborted())?;
        Ok(handshake)
    }

    /// Takes events until the deadline. True once the connection stands.
    pub fn advance(&mut self, qp: &QueuePair<Rc>, deadline: Deadline) -> Result<bool> {
        let kernel = Error::kernel(self.verb);
        while let Some(event) = self.id.next_event(deadline).map_err(&kernel)? {
            match event.kind {
                event::ADDR_RESOLVED => match self.ends(qp) {
                    Ok(_) => self.id.resolve_route().map_err(&kernel)?,
                    Err(elsewhere) => self.start_from_own_address(qp, elsewhere)?,
                },
                event::ROUTE_RESOLVED => self.id.connect(self.ours).map_err(&kernel)?,
                event::CONNECT_RESPONSE => {
                    self.theirs = param_of(&event);
                    self.bring_up(qp)?;
                    self.id.confirm().map_err(self.aborted())?;
                    return Ok(true);
                }
                // A peer whose confirmation was lost may have sent its messages and left.
                event::ESTABLISHED | event::DISCONNECTED => {
                    answer_disconnection(&self.id, &event);
                    self.ended = event.kind == event::DISCONNECTED;
                    return Ok(true);
                }
                _ => self.check(&event)?,
            }
        }
        Ok(false)
    }

    /// The kernel's route leaves by another adapter, as when two are on one subnet. This tries once
    /// more from an address of the QP's own, and gives `elsewhere` back if there is none.
    fn start_from_own_address(&mut self, qp: &QueuePair<Rc>, elsewhere: Error) -> Result<()> {
        let Some(peer) = self.unbound_to.take() else {
            return Err(elsewhere);
        };
        let gids = qp.pd().context().gids()?;
        let own = gids.iter().filter(|entry| entry.roce_v2).map(|entry| entry.gid.to_canonical());
        let source = nearest(own, peer.ip()).ok_or(elsewhere)?;
        self.id = resolve(qp, Some(source), peer)?;
        Ok(())
    }

    fn check(&self, event: &Event) -> Result<()> {
        let errno = match event.kind {
            event::REJECTED => {
                return Err(Error::Rejected {
                    verb: self.verb,
                    reason: event.status as u16,
                    meaning: crate::abi::rdma_cm::reject_reason::meaning(event.status as u16),
                    private_data: param_of(event).private_data().into(),
                });
            }
            event::DEVICE_REMOVAL => libc::ENODEV,
            event::ADDR_ERROR | event::ROUTE_ERROR | event::CONNECT_ERROR | event::UNREACHABLE => {
                event.status.saturating_abs()
            }
            _ => return Ok(()),
        };
        Err(Error::from_errno(self.verb, errno))
    }

    pub(super) fn finish(mut self, qp: &QueuePair<Rc>, timeout: Duration) -> Result<Connection> {
        if !self.advance(qp, Deadline::after(timeout))? {
            return Err(Error::from_errno(self.verb, libc::ETIMEDOUT));
        }
        self.into_connection(qp)
    }

    pub fn into_connection(self, qp: &QueuePair<Rc>) -> Result<Connection> {
        Ok(Connection {
            ends: self.ends(qp)?,
            id: self.id,
            private_data: self.theirs.private_data().into(),
            qp_number: qp.number(),
            ended: self.ended,
        })
    }

    fn ends(&self, qp: &QueuePair<Rc>) -> Result<Ends> {
        Ends::of(&self.id, qp.pd().context(), self.verb)
    }

    /// For `map_err`. A peer that has given up makes the next step fail with a bare `EINVAL`.
    fn aborted(&self) -> impl Fn(io::Error) -> Error {
        |error| match error.raw_os_error() {
            Some(libc::EINVAL) => Error::from_errno(self.verb, libc::ECONNABORTED),
            _ => Error::kernel(self.verb)(error),
        }
    }

    /// Moves the QP to RTS, on the terms that the handshake has settled.
    fn bring_up(&self, qp: &QueuePair<Rc>) -> Result<()> {
        let terms = |state| self.id.qp_attributes(state).map_err(self.aborted());
        let (receiving, sending) = (terms(QpState::ReadyToReceive)?, terms(QpState::ReadyToSend)?);
        let unknown =
            || Error::device(self.verb, format!("MTU code {} is unknown", receiving.path_mtu));
        let (way, options) = (receiving.ah_attr, qp.options());
        let route = Route {
            traffic_class: way.traffic_class,
            service_level: way.sl,
            hop_limit: way.hop_limit,
            flow_label: way.flow_label,
            ..Route::new(way.dgid.into(), way.sgid_index)
        };
        let to_receive = QpAttributes::new()
            .state(QpState::ReadyToReceive)
            .route(&options.route_or(route))
            .mtu(Mtu::from_kernel(receiving.path_mtu as u8).ok_or_else(unknown)?)
            .peer_qp(receiving.dest_qp_num)
            .recv_psn(receiving.rq_psn)
            .incoming_reads(receiving.max_dest_rd_atomic.min(self.ours.responder_resources))
            .rnr_timer(options.rnr_timer_or_default());
        let agreed = Resends {
            timeout: sending.timeout,
            retries: sending.retry_cnt,
            rnr_retries: sending.rnr_retry,
        };
        let to_send = options
            .resends_or(agreed)
            .attributes()
            .state(QpState::ReadyToSend)
            .send_psn(sending.sq_psn)
            .outgoing_reads(sending.max_rd_atomic.min(self.ours.initiator_depth));
        qp.modify(&to_receive)?;
        qp.modify(&to_send)
    }
}

/// A new ID that has begun to resolve `peer`. With no `source`, the kernel picks one.
fn resolve(qp: &QueuePair<Rc>, source: Option<IpAddr>, peer: SocketAddr) -> Result<CmId> {
    let host = qp.pd().context().sysfs().host.clone();
    let (id, options) = (CmId::new(host).map_err(Error::kernel("open_rdma_cm"))?, qp.options());
    for (name, value) in
        [(option::TOS, options.traffic_class), (option::ACK_TIMEOUT, options.timeout)]
    {
        value
            .map(|value| id.set_option(name, value))
            .transpose()
            .map_err(Error::kernel(CONNECT))?;
    }
    if let Some(source) = source {
        id.bind(local_address(source, peer)?).map_err(Error::kernel("bind_source"))?;
    }
    id.resolve_address(peer).map_err(Error::kernel(CONNECT))?;
    Ok(id)
}

/// What to bind, to call `peer` from `source`. A link-local source is on the peer's interface.
fn local_address(source: IpAddr, peer: SocketAddr) -> Result<SocketAddr> {
    match (source, peer) {
        (IpAddr::V4(_), SocketAddr::V4(_)) => Ok((source, 0).into()),
        (IpAddr::V6(source), SocketAddr::V6(peer)) => {
            Ok(SocketAddrV6::new(source, 0, 0, peer.scope_id()).into())
        }
        _ => {
            let reason = format!("the source {source} and the peer {peer} differ in IP version");
            Err(Error::invalid(CONNECT, reason))
        }
    }
}

/// The address of `peer`'s family that shares the longest prefix with it.
fn nearest(addresses: impl Iterator<Item = IpAddr>, peer: IpAddr) -> Option<IpAddr> {
    let distance = |address| match (address, peer) {
        (IpAddr::V4(own), IpAddr::V4(peer)) => Some(u128::from(own.to_bits() ^ peer.to_bits())),
        // A link-local address cannot be bound without its interface's index.
        (IpAddr::V6(own), IpAddr::V6(peer)) if !own.is_unicast_link_local() => {
            Some(own.to_bits() ^ peer.to_bits())
        }
        _ => None,
    };
    let ranked = addresses.filter_map(|address| Some((distance(address)?, address)));
    ranked.min().map(|(_, address)| address)
}

/// What this end proposes.
fn offer(
    verb: &'static str,
    qp: &QueuePair<Rc>,
    private_data: &[u8],
    room: u8,
) -> Result<ConnParam> {
    let state = qp.query()?.state;
    if state != QpState::Init {
        return Err(Error::invalid(verb, format!("the QP is in {state}, but must be in INIT")));
    }
    let reads = qp.options().reads_or(qp.pd().context().limits().reads_in_flight);
    let resends = qp.options().resends_or(Resends::DEFAULT);
    Ok(ConnParam {
        qp_num: qp.number(),
        srq: qp.has_srq().into(),
        responder_resources: reads,
        initiator_depth: reads,
        retry_count: resends.retries,
        rnr_retry_count: resends.rnr_retries,
        ..carrying(verb, private_data, room)?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_address_is_the_one_on_the_peers_subnet() {
        let ip = |text: &str| text.parse().unwrap();
        let own = ["fe80::1", "198.51.100.7", "192.0.2.200", "203.0.113.7"].map(ip);
        let source = |peer| nearest(own.into_iter(), ip(peer));
        assert_eq!(source("192.0.2.7"), Some(ip("192.0.2.200")));
        assert_eq!(source("2001:db8::1"), None);
    }
}
