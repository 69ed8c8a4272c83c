//! How a queue pair connects.

use std::net::{IpAddr, Ipv6Addr};

use super::attributes::QpAttributes;
use super::route::Route;
use crate::error::{Result, within};
use crate::queue::size::Limits;

/// About 67 ms.
const TIMEOUT: u8 = 14;
const RETRIES: u8 = 7;
/// For ever.
const RNR_RETRIES: u8 = 7;
/// 0.64 ms.
const RNR_TIMER: u8 = 12;

/// The settings with which a QP connects, be it by [`connect`](crate::QueuePair::connect),
/// [`connect_to`](crate::QueuePair::connect_to) or [`accept`](crate::ConnectRequest::accept).
///
/// What is set here always holds for this QP. When connecting by address, an end that leaves a
/// setting alone takes what the connection manager brings from its peer: so a server follows each
/// client's traffic class, time-out and retries.
///
/// ```
/// # use bnxt_re::{ConnectOptions, QpConfig, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_cq(256)?);
/// const DSCP: u8 = 26;
/// let lossless = ConnectOptions::new().traffic_class(DSCP << 2).timeout(18);
/// let qp = pd.create_qp::<Rc>(&QpConfig::new(&cq).connect_options(lossless))?;
/// qp.connect(&qp.endpoint()?, &qp.endpoint()?)?;
/// assert_eq!(qp.query()?.route.traffic_class, 104);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use = "options do nothing until they are passed to `QpConfig::connect_options`"]
#[doc(alias("rdma_conn_param", "rdma_set_option"))]
pub struct ConnectOptions {
    pub(crate) traffic_class: Option<u8>,
    service_level: Option<u8>,
    pub(crate) timeout: Option<u8>,
    retries: Option<u8>,
    rnr_retries: Option<u8>,
    rnr_timer: Option<u8>,
    reads_in_flight: Option<u8>,
    pub(crate) source: Option<IpAddr>,
}

/// When and how often a QP resends.
#[derive(Clone, Copy)]
pub(crate) struct Resends {
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
}

impl Resends {
    pub const DEFAULT: Self = Self { timeout: TIMEOUT, retries: RETRIES, rnr_retries: RNR_RETRIES };

    pub fn attributes(self) -> QpAttributes {
        QpAttributes::new()
            .timeout(self.timeout)
            .retries(self.retries)
            .rnr_retries(self.rnr_retries)
    }
}

impl ConnectOptions {
    /// Options with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The IP header's traffic class, which is the DSCP times 4 plus the ECN bits. The default is 0,
    /// or by address the port's own.
    #[doc(alias("RDMA_OPTION_ID_TOS", "tos", "dscp"))]
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// The VLAN priority, up to 7. The default is 0, or by address what the kernel maps the traffic
    /// class to. Linux's driver up to 6.12 ignores it.
    #[doc(alias = "sl")]
    pub fn service_level(self, level: u8) -> Self {
        Self { service_level: Some(level), ..self }
    }

    /// Resends when no acknowledgement has come in 4.096 µs × 2^`exponent`, up to 31. 0 waits for
    /// ever. The default is 14, about 67 ms, or by address the kernel's.
    #[doc(alias("RDMA_OPTION_ID_ACK_TIMEOUT", "ack_timeout"))]
    pub fn timeout(self, exponent: u8) -> Self {
        Self { timeout: Some(exponent), ..self }
    }

    /// How often to resend after a time-out, up to 7, which is the default.
    #[doc(alias("retry_count", "retry_cnt"))]
    pub fn retries(self, count: u8) -> Self {
        Self { retries: Some(count), ..self }
    }

    /// How often to resend when the peer has no receive posted. The default, 7, means for ever.
    #[doc(alias("rnr_retry_count", "rnr_retry"))]
    pub fn rnr_retries(self, count: u8) -> Self {
        Self { rnr_retries: Some(count), ..self }
    }

    /// The code, up to 31, for how long the peer waits when this QP has no receive posted. The
    /// default is 12, which is 0.64 ms.
    #[doc(alias("min_rnr_timer", "rdma_set_min_rnr_timer"))]
    pub fn rnr_timer(self, code: u8) -> Self {
        Self { rnr_timer: Some(code), ..self }
    }

    /// The most reads and atomics that may be in flight in each direction. The default is the
    /// adapter's [limit](Limits::reads_in_flight), and the peer may lower it.
    #[doc(alias("initiator_depth", "responder_resources", "max_rd_atomic"))]
    pub fn reads_in_flight(self, count: u8) -> Self {
        Self { reads_in_flight: Some(count), ..self }
    }

    /// The address of the port's that `connect_to` calls from, and that
    /// [`endpoint`](crate::QueuePair::endpoint) names. `accept` keeps the one that the peer called.
    #[doc(alias("rdma_bind_addr", "sgid"))]
    pub fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address.to_canonical()), ..self }
    }

    pub(super) fn check(&self, limits: &Limits) -> Result<()> {
        let checks = [
            ("service_level", self.service_level, 7),
            ("timeout", self.timeout, 31),
            ("retries", self.retries, 7),
            ("rnr_retries", self.rnr_retries, 7),
            ("rnr_timer", self.rnr_timer, 31),
            ("reads_in_flight", self.reads_in_flight, limits.reads_in_flight),
        ];
        checks.into_iter().try_for_each(|(option, value, limit)| {
            within("create_qp", option, value.unwrap_or(0), 0..=limit.into())
        })
    }

    pub(crate) fn route_or(&self, route: Route) -> Route {
        Route {
            traffic_class: self.traffic_class.unwrap_or(route.traffic_class),
            service_level: self.service_level.unwrap_or(route.service_level),
            ..route
        }
    }

    pub(crate) fn resends_or(&self, resends: Resends) -> Resends {
        Resends {
            timeout: self.timeout.unwrap_or(resends.timeout),
            retries: self.retries.unwrap_or(resends.retries),
            rnr_retries: self.rnr_retries.unwrap_or(resends.rnr_retries),
        }
    }

    pub(crate) fn rnr_timer_or_default(&self) -> u8 {
        self.rnr_timer.unwrap_or(RNR_TIMER)
    }

    pub(crate) fn reads_or(&self, limit: u8) -> u8 {
        self.reads_in_flight.unwrap_or(limit)
    }

    pub(super) fn source_gid(&self) -> Option<Ipv6Addr> {
        self.source.map(|address| match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        })
    }
}
