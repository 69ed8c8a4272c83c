//! Bringing a queue pair up, and what two peers exchange to do so.

use std::net::Ipv6Addr;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{QpAttributes, QueuePair, Rc, Route, Transport, Ud};
use crate::abi::access::Access;
use crate::abi::hardware::MAX_24_BITS;
use crate::abi::qp_state::{Mtu, QpState, QpType};
use crate::error::{Error, Result};

/// About 67 ms.
const TIMEOUT: u8 = 14;
pub(crate) const RETRIES: u8 = 7;
/// 0.64 ms, and for ever.
pub(crate) const RNR_TIMER: u8 = 12;
pub(crate) const RNR_RETRIES: u8 = 7;

/// All that a peer needs to reach a queue pair. Send it by any means.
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

    /// Reads the byte form.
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
    /// Moves it from RESET to INIT. A new QP is there already.
    ///
    /// An RC QP lets its peer do whatever each region allows; a UD QP gets the Q_Key 0.
    pub fn init(&self) -> Result<()> {
        let init = QpAttributes::new().state(QpState::Init).port();
        let mut access = Access::all();
        access.set(Access::REMOTE_ATOMIC, self.pd().context().limits().atomics);
        self.modify(&if K::TYPE == QpType::Rc { init.access(access) } else { init.qkey(0) })
    }

    /// This QP as peers see it, on the [routable GID](crate::Context::routable_gid).
    /// The PSN is random, and changes at each reset.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let context = self.pd().context();
        Ok(Endpoint {
            gid: context.routable_gid()?.gid,
            qp_number: self.number(),
            psn: self.first_psn(),
            mtu: context.port()?.mtu,
            reads_in_flight: context.limits().reads_in_flight,
        })
    }

    fn first_psn(&self) -> u32 {
        self.send.psn_seed & MAX_24_BITS
    }
}

impl QueuePair<Rc> {
    /// Moves it from INIT to RTS, connected to `peer`. `local` is the endpoint that the peer got.
    ///
    /// It resends 7 times, 67 ms apart, and waits for ever for the peer to post a receive. For
    /// other settings use [`modify`](Self::modify).
    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        if local.qp_number != self.number() {
            let reason = format!("`local` is of QP {}, not {}", local.qp_number, self.number());
            return Err(Error::invalid("connect", reason));
        }
        let mut gids = self.pd().context().read_gids()?;
        let source = gids.find(|it| it.roce_v2 && it.gid == local.gid).ok_or_else(|| {
            Error::invalid("connect", format!("{} is no RoCE v2 GID of the port", local.gid))
        })?;
        let to_receive = QpAttributes::new()
            .state(QpState::ReadyToReceive)
            .route(&Route::new(peer.gid, source.index))
            .mtu(local.mtu.min(peer.mtu))
            .peer_qp(peer.qp_number)
            .recv_psn(peer.psn)
            .incoming_reads(local.reads_in_flight)
            .rnr_timer(RNR_TIMER);
        let to_send = QpAttributes::new()
            .state(QpState::ReadyToSend)
            .send_psn(local.psn)
            .outgoing_reads(local.reads_in_flight.min(peer.reads_in_flight))
            .timeout(TIMEOUT)
            .retries(RETRIES)
            .rnr_retries(RNR_RETRIES);
        to_send.check(&self.pd().context().limits())?;
        self.modify(&to_receive)?;
        self.modify(&to_send)
    }
}

impl QueuePair<Ud> {
    /// Moves it from INIT to RTS, to take datagrams that carry `qkey`.
    pub fn activate(&self, qkey: u32) -> Result<()> {
        self.modify(&QpAttributes::new().state(QpState::ReadyToReceive).qkey(qkey))?;
        self.modify(&QpAttributes::new().state(QpState::ReadyToSend).send_psn(self.first_psn()))
    }
}
