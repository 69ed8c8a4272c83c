//! Queue pairs: making, modifying, resetting and closing them.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;

use super::attributes::{QpAttributes, QpStatus};
use super::completion::Completion;
use super::completion_queue::CompletionQueue;
use super::domain::ProtectionDomain;
use super::options::ConnectOptions;
use super::receive::{RecvQueue, SharedRecvQueue};
use super::request::Transport;
use super::send::SendQueue;
use super::stage::Loan;
use crate::abi::qp_state::{QpMask, QpState};
use crate::error::{Error, Refused, Result};
use crate::queue::size::QpCapacity;
use crate::resource::cq::Cq;
use crate::resource::qp::{NewQp, QpRequirements};
use crate::resource::qp_control::{Qp, move_to};

/// What to make a queue pair with: its CQs, its SRQ and its sizes.
///
/// ```
/// # use bnxt_re::{QpConfig, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// let (sends, receives) = (context.create_cq(512)?, context.create_cq(512)?);
/// let config = QpConfig::new(&sends).recv_cq(&receives).depths(128, 256).sges(2, 1);
/// let qp = context.alloc_pd()?.create_qp::<Rc>(&config)?;
/// assert!(qp.capacity().send_depth >= 128);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a configuration does nothing until it is passed to `create_qp`"]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpConfig {
    send_cq: Arc<Cq<Loan>>,
    recv_cq: Arc<Cq<Loan>>,
    pub(crate) srq: Option<SharedRecvQueue>,
    capacity: QpCapacity,
    options: ConnectOptions,
}

impl QpConfig {
    /// Both queues on `cq`, each for 64 requests of one buffer, and 64 bytes of inline data.
    pub fn new(cq: &CompletionQueue) -> Self {
        let capacity = QpCapacity {
            send_depth: 64,
            recv_depth: 64,
            send_sges: 1,
            recv_sges: 1,
            inline_bytes: 64,
        };
        let options = ConnectOptions::new();
        Self { send_cq: cq.cq.clone(), recv_cq: cq.cq.clone(), srq: None, capacity, options }
    }

    /// Completes receives on another CQ.
    pub fn recv_cq(mut self, cq: &CompletionQueue) -> Self {
        self.recv_cq = cq.cq.clone();
        self
    }

    /// Takes receives from a shared queue.
    pub fn srq(mut self, srq: &SharedRecvQueue) -> Self {
        self.srq = Some(srq.clone());
        self
    }

    /// How many requests the send and the receive queue hold at least.
    #[doc(alias("max_send_wr", "max_recv_wr"))]
    pub fn depths(mut self, send: u32, recv: u32) -> Self {
        (self.capacity.send_depth, self.capacity.recv_depth) = (send, recv);
        self
    }

    /// How long the scatter lists of sends and of receives may be.
    #[doc(alias("max_send_sge", "max_recv_sge"))]
    pub fn sges(mut self, send: u32, recv: u32) -> Self {
        (self.capacity.send_sges, self.capacity.recv_sges) = (send, recv);
        self
    }

    /// How many bytes a request may carry inline.
    #[doc(alias = "max_inline_data")]
    pub fn inline_bytes(mut self, bytes: u32) -> Self {
        self.capacity.inline_bytes = bytes;
        self
    }

    /// The traffic class, time-outs and other settings with which the QP connects.
    pub fn connect_options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn uses_only(&self, cq: &CompletionQueue) -> bool {
        Arc::ptr_eq(&self.send_cq, &cq.cq) && Arc::ptr_eq(&self.recv_cq, &cq.cq)
    }
}

/// A queue pair of transport `K`, which is [`Rc`](crate::Rc) or [`Ud`](crate::Ud).
///
/// Its halves can be moved to different threads, and put together again. When both are dropped the
/// QP is destroyed, and its outstanding buffers are freed.
///
/// ```
/// # use bnxt_re::{QpConfig, QpState, Rc};
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(256)?);
/// let mut qp = pd.create_qp::<Rc>(&QpConfig::new(&cq))?;
/// qp.recv.post(7, pd.buffer(4096)?)?;
/// assert_eq!(qp.query()?.state, QpState::Init);
///
/// let outstanding = qp.close([&mut cq])?;
/// assert_eq!(outstanding[0].id(), 7);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias("ibv_qp", "qp"))]
pub struct QueuePair<K> {
    /// Where sends, writes, reads and atomics are posted.
    pub send: SendQueue<K>,
    /// Where receives are posted.
    pub recv: RecvQueue,
}

impl ProtectionDomain {
    /// Makes a queue pair, and moves it to INIT, where it takes receives.
    #[doc(alias("ibv_create_qp", "rdma_create_qp"))]
    pub fn create_qp<K: Transport>(&self, config: &QpConfig) -> Result<QueuePair<K>> {
        config.options.check(&self.context().limits())?;
        let events = self.context().async_events();
        let user_handle = events.new_handle();
        let wanted = QpRequirements {
            qp_type: K::TYPE,
            pd: &self.object,
            send_cq: &config.send_cq,
            recv_cq: &config.recv_cq,
            srq: config.srq.as_ref().map(|shared| &shared.srq),
            capacity: config.capacity,
            signal_all: false,
            allocator: None,
            user_handle,
        };
        let NewQp { qp, send, recv } = wanted.create(self.context().resources())?;
        events.watch(user_handle, &qp);
        let psn_seed = RandomState::new().hash_one(qp.number) as u32;
        let pair = QueuePair {
            recv: RecvQueue { ring: recv, qp: qp.clone(), pd: self.identity() },
            send: SendQueue {
                ring: send,
                qp,
                pd: self.clone(),
                pd_identity: self.identity(),
                psn_seed,
                options: config.options,
                transport: PhantomData,
            },
        };
        pair.init()?;
        Ok(pair)
    }
}

impl<K: Transport> QueuePair<K> {
    fn qp(&self) -> &Qp<Loan> {
        &self.send.qp
    }

    /// The number by which peers and completions name it.
    #[doc(alias("qp_num", "qpn"))]
    pub fn number(&self) -> u32 {
        self.qp().number
    }

    /// The depths, SGEs and inline bytes that it holds, which are at least what was asked for.
    #[doc(alias = "ibv_qp_cap")]
    pub fn capacity(&self) -> QpCapacity {
        self.qp().capacity
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.qp().srq.is_some()
    }

    pub(crate) fn options(&self) -> &ConnectOptions {
        &self.send.options
    }

    /// The domain that it was made in.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.send.pd
    }

    /// Sets attributes. A move to [`QpState::Error`] flushes every request through the CQs.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        attributes.check(&self.pd().context().limits())?;
        self.qp().modify(&attributes.0)
    }

    /// Asks the adapter for the state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpStatus> {
        let all = QpMask::all() - QpMask::RATE_LIMIT;
        QpStatus::from_kernel(&self.qp().query(all.bits())?)
    }

    /// Moves it to RESET, and returns its outstanding requests as flushed, sends first. No
    /// completion from before will appear in `cqs`, which must be the QP's one or two CQs.
    ///
    /// Flushed does not mean undone here: a request may have been carried out but not polled.
    /// [`init`](Self::init) starts the QP again.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset<'a>(
        &mut self,
        cqs: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<Vec<Completion>> {
        self.check_parts("reset", cqs)?;
        let outstanding = self.send.qp.clone().reset(&move_to(QpState::Reset), || self.rewind())?;
        self.send.psn_seed = RandomState::new().hash_one(self.send.psn_seed) as u32;
        Ok(outstanding.into_iter().map(Completion::new).collect())
    }

    /// Destroys it, and returns its outstanding requests as [`reset`](Self::reset) does.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn close<'a>(
        mut self,
        cqs: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<Vec<Completion>, Refused<Self>> {
        let qp = self.send.qp.clone();
        match self.check_parts("close", cqs).and_then(|()| qp.destroy(|| self.rewind())) {
            Ok((_, outstanding)) => Ok(outstanding.into_iter().map(Completion::new).collect()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    fn check_parts<'a>(
        &self,
        verb: &'static str,
        cqs: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<()> {
        let cqs: Vec<_> = cqs.into_iter().collect();
        if !Arc::ptr_eq(&self.send.qp, &self.recv.qp) {
            return Err(Error::invalid(verb, "the send and receive queues are of different QPs"));
        }
        match self.qp().cqs().find(|own| !cqs.iter().any(|given| Arc::ptr_eq(own, &given.cq))) {
            Some(own) => Err(Error::invalid(verb, format!("the QP's CQ {} was not given", own.id))),
            None => Ok(()),
        }
    }

    fn rewind(&mut self) {
        self.send.ring.rewind();
        self.recv.ring.rewind();
    }
}

impl std::fmt::Debug for QpConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("QpConfig").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
