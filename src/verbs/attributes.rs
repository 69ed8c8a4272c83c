//! The attributes of a queue pair.

use super::route::Route;
use crate::abi::access::Access;
use crate::abi::hardware::MAX_24_BITS;
use crate::abi::qp_state::{Mtu, QpMask, QpState};
use crate::abi::uverbs::{ExModifyQp, QueryQpReply};
use crate::error::{Error, Result, within};
use crate::queue::size::Limits;
use crate::resource::context::PORT;

/// Attributes to set with [`QueuePair::modify`](crate::QueuePair::modify).
///
/// Each move between states needs certain ones; the error names those missing or surplus.
///
/// ```
/// # use bnxt_re::{QpAttributes, QpConfig, QpState, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let qp = context.alloc_pd()?.create_qp::<Rc>(&QpConfig::new(&context.create_cq(256)?))?;
/// let too_little = QpAttributes::new().state(QpState::ReadyToReceive).peer_qp(5);
/// assert!(qp.modify(&too_little).unwrap_err().to_string().contains("PATH_MTU"));
/// qp.modify(&QpAttributes::new().state(QpState::Error))?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use = "attributes do nothing until they are passed to `modify`"]
#[doc(alias("ibv_qp_attr", "ibv_qp_attr_mask"))]
pub struct QpAttributes(pub(crate) ExModifyQp);

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) $mask:ident { $($field:ident).+ = $set:expr })*) => {
        impl QpAttributes {$(
            $(#[$doc])*
            pub fn $name(mut self, $value: $type) -> Self {
                self.0.base.attr_mask |= QpMask::$mask.bits();
                self.0.$($field).+ = $set;
                self
            }
        )*}
    };
}

setters! {
    /// `STATE`: the state to move to.
    #[doc(alias = "IBV_QP_STATE")]
    state(state: QpState) STATE { base.qp_state = state as u8 }
    /// `ACCESS_FLAGS`: what the peer may do, as far as each region allows it too.
    ///
    /// Older kernels, Linux 6.12 among them, turn remote reads and writes on whatever is asked here.
    /// So protect memory by the access of its region.
    #[doc(alias = "IBV_QP_ACCESS_FLAGS")]
    access(access: Access) ACCESS_FLAGS { base.qp_access_flags = (access - Access::RELAXED_ORDERING).bits() }
    /// `QKEY`: the key that datagrams must carry.
    #[doc(alias = "IBV_QP_QKEY")]
    qkey(qkey: u32) QKEY { base.qkey = qkey }
    /// `AV`: the way to the peer.
    #[doc(alias = "IBV_QP_AV")]
    route(route: &Route) AV { base.dest = route.to_kernel() }
    /// `PATH_MTU`: the most payload that a packet carries.
    #[doc(alias = "IBV_QP_PATH_MTU")]
    mtu(mtu: Mtu) PATH_MTU { base.path_mtu = mtu as u8 }
    /// `DEST_QPN`: the number of the peer's QP.
    #[doc(alias = "IBV_QP_DEST_QPN")]
    peer_qp(number: u32) DEST_QPN { base.dest_qp_num = number }
    /// `RQ_PSN`: the first PSN that the peer sends.
    #[doc(alias = "IBV_QP_RQ_PSN")]
    recv_psn(psn: u32) RQ_PSN { base.rq_psn = psn }
    /// `SQ_PSN`: the first PSN to send.
    #[doc(alias = "IBV_QP_SQ_PSN")]
    send_psn(psn: u32) SQ_PSN { base.sq_psn = psn }
    /// `MAX_DEST_RD_ATOMIC`: how many reads and atomics the peer may have in flight.
    #[doc(alias = "IBV_QP_MAX_DEST_RD_ATOMIC")]
    incoming_reads(count: u8) MAX_DEST_RD_ATOMIC { base.max_dest_rd_atomic = count }
    /// `MAX_QP_RD_ATOMIC`: how many reads and atomics this QP may have in flight.
    #[doc(alias = "IBV_QP_MAX_QP_RD_ATOMIC")]
    outgoing_reads(count: u8) MAX_QP_RD_ATOMIC { base.max_rd_atomic = count }
    /// `MIN_RNR_TIMER`: the code, up to 31, for how long a peer waits when no receive is posted.
    #[doc(alias = "IBV_QP_MIN_RNR_TIMER")]
    rnr_timer(code: u8) MIN_RNR_TIMER { base.min_rnr_timer = code }
    /// `TIMEOUT`: resend after 4.096 µs × 2^`exponent`, up to 31. 0 waits for ever.
    #[doc(alias = "IBV_QP_TIMEOUT")]
    timeout(exponent: u8) TIMEOUT { base.timeout = exponent }
    /// `RETRY_CNT`: how often to resend, up to 7.
    #[doc(alias = "IBV_QP_RETRY_CNT")]
    retries(count: u8) RETRY_CNT { base.retry_cnt = count }
    /// `RNR_RETRY`: how often to resend when the peer has no receive. 7 means for ever.
    #[doc(alias = "IBV_QP_RNR_RETRY")]
    rnr_retries(count: u8) RNR_RETRY { base.rnr_retry = count }
    /// `EN_SQD_ASYNC_NOTIFY`: whether a move to SQD gives an event when the queue has drained.
    #[doc(alias = "IBV_QP_EN_SQD_ASYNC_NOTIFY")]
    notify_when_drained(notify: bool) EN_SQD_ASYNC_NOTIFY { base.en_sqd_async_notify = notify.into() }
    /// `RATE_LIMIT`, in kbit/s. It needs a recent kernel.
    #[doc(alias = "IBV_QP_RATE_LIMIT")]
    rate_limit(kbit_per_second: u32) RATE_LIMIT { rate_limit = kbit_per_second }
}

impl QpAttributes {
    /// An empty set of attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// `PORT` and `PKEY_INDEX`, which the move to INIT needs. The adapter has one of each.
    #[doc(alias("IBV_QP_PORT", "IBV_QP_PKEY_INDEX"))]
    pub fn port(mut self) -> Self {
        self.0.base.attr_mask |= (QpMask::PORT | QpMask::PKEY_INDEX).bits();
        self.0.base.port_num = PORT;
        self
    }

    /// The kernel would cut these numbers short, or refuse them without saying which.
    pub(super) fn check(&self, limits: &Limits) -> Result<()> {
        const VERB: &str = "modify_qp";
        let set = &self.0.base;
        if set.attr_mask & QpMask::STATE.bits() != 0 && set.qp_state == QpState::Reset as u8 {
            return Err(Error::invalid(VERB, "a move to RESET returns buffers, so use `reset`"));
        }
        let reads = limits.reads_in_flight.into();
        for (attribute, value, limit) in [
            ("DEST_QPN", set.dest_qp_num, MAX_24_BITS),
            ("RQ_PSN", set.rq_psn, MAX_24_BITS),
            ("SQ_PSN", set.sq_psn, MAX_24_BITS),
            ("MAX_DEST_RD_ATOMIC", set.max_dest_rd_atomic.into(), reads),
            ("MAX_QP_RD_ATOMIC", set.max_rd_atomic.into(), reads),
            ("MIN_RNR_TIMER", set.min_rnr_timer.into(), 31),
            ("TIMEOUT", set.timeout.into(), 31),
            ("RETRY_CNT", set.retry_cnt.into(), 7),
            ("RNR_RETRY", set.rnr_retry.into(), 7),
        ] {
            within(VERB, attribute, value, 0..=limit)?;
        }
        Route::from_kernel(&set.dest).check(VERB)
    }
}

/// A queue pair's attributes as the adapter has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QpStatus {
    /// `STATE`: the state that it is in.
    pub state: QpState,
    /// `ACCESS_FLAGS`: what the peer may do.
    pub access: Access,
    /// `QKEY`: the key that datagrams must carry.
    pub qkey: u32,
    /// `AV`: the way to the peer.
    pub route: Route,
    /// `PATH_MTU`, once it is set.
    pub mtu: Option<Mtu>,
    /// `DEST_QPN`: the number of the peer's QP.
    pub peer_qp: u32,
    /// `RQ_PSN`: the PSN of the receive queue.
    pub recv_psn: u32,
    /// `SQ_PSN`: the PSN of the send queue.
    pub send_psn: u32,
    /// `MAX_DEST_RD_ATOMIC`: how many reads and atomics the peer may have in flight.
    pub incoming_reads: u8,
    /// `MAX_QP_RD_ATOMIC`: how many reads and atomics this QP may have in flight.
    pub outgoing_reads: u8,
    /// `MIN_RNR_TIMER`: the code for how long a peer waits when no receive is posted.
    pub rnr_timer: u8,
    /// `TIMEOUT`: it resends after 4.096 µs times two to this power.
    pub timeout: u8,
    /// `RETRY_CNT`: how often it resends.
    pub retries: u8,
    /// `RNR_RETRY`: how often it resends when the peer has no receive.
    pub rnr_retries: u8,
}

impl QpStatus {
    pub(super) fn from_kernel(reply: &QueryQpReply) -> Result<Self> {
        let unknown = || Error::device("query_qp", format!("state {} is unknown", reply.qp_state));
        Ok(Self {
            state: QpState::from_kernel(reply.qp_state).ok_or_else(unknown)?,
            access: Access::from_bits_truncate(reply.qp_access_flags),
            qkey: reply.qkey,
            route: Route::from_kernel(&reply.dest),
            mtu: Mtu::from_kernel(reply.path_mtu),
            peer_qp: reply.dest_qp_num,
            recv_psn: reply.rq_psn,
            send_psn: reply.sq_psn,
            incoming_reads: reply.max_dest_rd_atomic,
            outgoing_reads: reply.max_rd_atomic,
            rnr_timer: reply.min_rnr_timer,
            timeout: reply.timeout,
            retries: reply.retry_cnt,
            rnr_retries: reply.rnr_retry,
        })
    }
}
