//! Bringing a queue pair up, and what two peers exchange to do so.

use std::net::Ipv6Addr;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::attributes::QpAttributes;
use super::options::Resends;
use super::queue_pair::QueuePair;
use super::request::{Rc, Transport, Ud};
use super::route::Route;
use crate::abi::access::Access;
use crate::abi::hardware::MAX_24_BITS;
use crate::abi::qp_state::{Mtu, QpState, QpType};
use crate::error::{Error, Result};
use crate::kernel::discovery::GidEntry;

/// All that a peer needs to reach a queue pair. Send it by any means.
///
/// ```
/// # use bnxt_re::{Endpoint, QpConfig, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_cq(256)?);
/// # let (qp, peer) = (pd.create_qp::<Rc>(&QpConfig::new(&cq))?, pd.create_qp::<Rc>(&QpConfig::new(&cq))?);
/// let local = qp.endpoint()?;
/// let for_the_peer = local.to_bytes();
/// # let from_the_peer = peer.endpoint()?.to_bytes();
/// qp.connect(&local, &Endpoint::from_bytes(&from_the_peer)?)?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The port's GID. Any other of the port's may be put here.
    pub gid: Ipv6Addr,
    /// The QP's number.
    pub qp_number: u32,
    /// The first PSN that it sends.
    pub psn: u32,
    /// The port's MTU.
    pub mtu: Mtu,
    /// How many reads and atomics it serves at a time.
    pub reads_in_flight: u8,
}

/// Version 1 of the byte form. Numbers are big-endian.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    version: u8,
    mtu: u8,
    reads_in_flight: u8,
    reserved: [u8; 5],
    qp_number: U32,
    psn: U32,
    gid: [u8; 16],
}

impl Endpoint {
    /// The length of the byte form.
    pub const BYTES: usize = 32;
    const VERSION: u8 = 1;

    /// The byte form, which every later release reads.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(Encoded {
            version: Self::VERSION,
            mtu: self.mtu as u8,
            reads_in_flight: self.reads_in_flight,
            reserved: [0; 5],
            qp_number: self.qp_number.into(),
            psn: self.psn.into(),
            gid: self.gid.octets(),
        })
    }

    /// Reads the byte form that [`to_bytes`](Self::to_bytes) writes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bad = |reason: String| Error::invalid("read_endpoint", reason);
        let encoded = Encoded::read_from_bytes(bytes).map_err(|_| {
            bad(format!("an endpoint has {} bytes, not {}", Self::BYTES, bytes.len()))
        })?;
        if encoded.version != Self::VERSION {
            return Err(bad(format!("format version {} is unknown; 1 is known", encoded.version)));
        }
        let (qp_number, psn) = (encoded.qp_number.get(), encoded.psn.get());
        if qp_number.max(psn) > MAX_24_BITS {
            return Err(bad(format!("QP number {qp_number:#x} or PSN {psn:#x} has over 24 bits")));
        }
        let mtu = Mtu::from_kernel(encoded.mtu)
            .ok_or_else(|| bad(format!("MTU code {} is not 1 to 5", encoded.mtu)))?;
        Ok(Self {
            gid: encoded.gid.into(),
            qp_number,
            psn,
            mtu,
            reads_in_flight: encoded.reads_in_flight,
        })
    }
}

impl<K: Transport> QueuePair<K> {
    /// Moves the QP from RESET to INIT. A new QP is there already.
    ///
    /// An RC QP lets its peer do whatever each region allows; a UD QP gets the Q_Key 0.
    #[doc(alias = "IBV_QPS_INIT")]
    pub fn init(&self) -> Result<()> {
        let init = QpAttributes::new().state(QpState::Init).port();
        let mut access = Access::all();
        access.set(Access::REMOTE_ATOMIC, self.pd().context().limits().atomics);
        self.modify(&if K::TYPE == QpType::Rc { init.access(access) } else { init.qkey(0) })
    }

    /// This QP as peers see it, on its [source address](crate::ConnectOptions::source) or else the
    /// [routable GID](crate::Context::routable_gid). The PSN is random, and changes at each reset.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let context = self.pd().context();
        let source = match self.options().source_gid() {
            Some(gid) => self.find_gid("endpoint", gid)?,
            None => context.routable_gid()?,
        };
        Ok(Endpoint {
            gid: source.gid,
            qp_number: self.number(),
            psn: self.first_psn(),
            mtu: context.port()?.mtu,
            reads_in_flight: self.options().reads_or(context.limits().reads_in_flight),
        })
    }

    fn find_gid(&self, verb: &'static str, gid: Ipv6Addr) -> Result<GidEntry> {
        let entry = self.pd().context().read_gids()?.find(|it| it.roce_v2 && it.gid == gid);
        entry.ok_or_else(|| Error::invalid(verb, format!("{gid} is no RoCE v2 GID of the port")))
    }

    fn first_psn(&self) -> u32 {
        self.send.psn_seed & MAX_24_BITS
    }
}

impl QueuePair<Rc> {
    /// Moves the QP from INIT to RTS, connected to `peer`. `local` is the endpoint that the peer got.
    ///
    /// Unless its [`ConnectOptions`](crate::ConnectOptions) say otherwise, it resends 7 times, 67 ms
    /// apart, and waits for ever for the peer to post a receive.
    #[doc(alias("IBV_QPS_RTR", "IBV_QPS_RTS"))]
    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        if local.qp_number != self.number() {
            let reason =
                format!("`local` is of QP {:#x}, not {:#x}", local.qp_number, self.number());
            return Err(Error::invalid("connect", reason));
        }
        let (options, source) = (self.options(), self.find_gid("connect", local.gid)?);
        let to_receive = QpAttributes::new()
            .state(QpState::ReadyToReceive)
            .route(&options.route_or(Route::new(peer.gid, source.index)))
            .mtu(local.mtu.min(peer.mtu))
            .peer_qp(peer.qp_number)
            .recv_psn(peer.psn)
            .incoming_reads(local.reads_in_flight)
            .rnr_timer(options.rnr_timer_or_default());
        let to_send = options
            .resends_or(Resends::DEFAULT)
            .attributes()
            .state(QpState::ReadyToSend)
            .send_psn(local.psn)
            .outgoing_reads(local.reads_in_flight.min(peer.reads_in_flight));
        to_send.check(&self.pd().context().limits())?;
        self.modify(&to_receive)?;
        self.modify(&to_send)
    }
}

impl QueuePair<Ud> {
    /// Moves the QP from INIT to RTS, to take datagrams that carry `qkey`.
    pub fn activate(&self, qkey: u32) -> Result<()> {
        self.modify(&QpAttributes::new().state(QpState::ReadyToReceive).qkey(qkey))?;
        self.modify(&QpAttributes::new().state(QpState::ReadyToSend).send_psn(self.first_psn()))
    }
}
