//! Queue pairs: making, modifying, resetting and closing them.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;

use super::{
    Completion, CompletionQueue, Loan, ProtectionDomain, QpAttributes, QpStatus, RecvQueue,
    SendQueue, SharedRecvQueue, Transport,
};
use crate::abi::qp_state::{QpMask, QpState};
use crate::error::{Error, Refused, Result};
use crate::queue::size::QpCapacity;
use crate::resource::cq::Cq;
use crate::resource::qp::{NewQp, QpRequirements};
use crate::resource::qp_control::{Qp, move_to};
use crate::resource::srq::Srq;

/// What to make a queue pair with.
#[derive(Clone)]
#[must_use = "a configuration does nothing until it is passed to `create_qp`"]
pub struct QpConfig {
    send_cq: Arc<Cq<Loan>>,
    recv_cq: Arc<Cq<Loan>>,
    srq: Option<Arc<Srq<Loan>>>,
    capacity: QpCapacity,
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
        Self { send_cq: cq.cq.clone(), recv_cq: cq.cq.clone(), srq: None, capacity }
    }

    /// Completes receives on another CQ.
    pub fn recv_cq(mut self, cq: &CompletionQueue) -> Self {
        self.recv_cq = cq.cq.clone();
        self
    }

    /// Takes receives from a shared queue.
    pub fn srq(mut self, srq: &SharedRecvQueue) -> Self {
        self.srq = Some(srq.srq.clone());
        self
    }

    /// How many requests the send and the receive queue hold at least.
    pub fn depths(mut self, send: u32, recv: u32) -> Self {
        (self.capacity.send_depth, self.capacity.recv_depth) = (send, recv);
        self
    }

    /// How long the scatter lists of sends and of receives may be.
    pub fn sges(mut self, send: u32, recv: u32) -> Self {
        (self.capacity.send_sges, self.capacity.recv_sges) = (send, recv);
        self
    }

    /// How many bytes a request may carry inline.
    pub fn inline_bytes(mut self, bytes: u32) -> Self {
        self.capacity.inline_bytes = bytes;
        self
    }
}

/// A queue pair of transport `K`, which is [`Rc`](crate::Rc) or [`Ud`](crate::Ud).
///
/// Its halves can be moved to different threads, and put together again. When both are dropped the
/// QP is destroyed, and its CQs free the outstanding buffers at their next poll.
#[derive(Debug)]
pub struct QueuePair<K> {
    /// Where sends, writes, reads and atomics are posted.
    pub send: SendQueue<K>,
    /// Where receives are posted.
    pub recv: RecvQueue,
}

impl ProtectionDomain {
    /// Makes a queue pair, and moves it to INIT, where it takes receives.
    pub fn create_qp<K: Transport>(&self, config: &QpConfig) -> Result<QueuePair<K>> {
        let events = self.context().async_events();
        let user_handle = events.new_handle();
        let wanted = QpRequirements {
            qp_type: K::TYPE,
            pd: &self.object,
            send_cq: &config.send_cq,
            recv_cq: &config.recv_cq,
            srq: config.srq.as_ref(),
            capacity: config.capacity,
            signal_all: false,
            signal_when_full: true,
            allocator: None,
            user_handle,
        };
        let NewQp { qp, send, recv } = wanted.create(self.context().resources())?;
        events.watch(user_handle, &qp);
        let psn_seed = RandomState::new().hash_one(qp.number) as u32;
        let pair = QueuePair {
            recv: RecvQueue { ring: recv, qp: qp.clone(), pd: self.identity() },
            send: SendQueue { ring: send, qp, pd: self.clone(), psn_seed, transport: PhantomData },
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
    pub fn number(&self) -> u32 {
        self.qp().number
    }

    /// What it holds, which is at least what was asked for.
    pub fn capacity(&self) -> QpCapacity {
        self.qp().capacity
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.qp().srq.is_some()
    }

    /// The domain that it was made in.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.send.pd
    }

    /// Sets attributes. A move to [`QpState::Error`] flushes every request through the CQs.
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        attributes.check(&self.pd().context().limits())?;
        self.qp().modify(&attributes.0)
    }

    /// Asks the adapter for the state and attributes.
    pub fn query(&self) -> Result<QpStatus> {
        let all = QpMask::all() - QpMask::RATE_LIMIT;
        QpStatus::from_kernel(&self.qp().query(all.bits())?)
    }

    /// Moves it to RESET, and returns its outstanding requests as flushed, sends first. No
    /// completion from before will appear in `cqs`, which must be the QP's one or two CQs.
    ///
    /// Flushed does not mean undone here: a request may have been carried out but not polled.
    /// [`init`](Self::init) starts the QP again.
    pub fn reset<'a>(
        &mut self,
        cqs: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<Vec<Completion>> {
        let mut cqs: Vec<_> = cqs.into_iter().collect();
        self.check_parts("reset", &cqs)?;
        self.qp().modify(&move_to(QpState::Reset))?;
        self.send.psn_seed = RandomState::new().hash_one(self.send.psn_seed) as u32;
        Ok(self.reclaim(&mut cqs))
    }

    /// Destroys it, and returns its outstanding requests as [`reset`](Self::reset) does.
    pub fn close<'a>(
        mut self,
        cqs: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<Vec<Completion>, Refused<Self>> {
        let mut cqs: Vec<_> = cqs.into_iter().collect();
        if let Err(error) =
            self.check_parts("close", &cqs).and_then(|()| self.qp().object.destroy())
        {
            return Err(Refused::new(error, self));
        }
        let outstanding = self.reclaim(&mut cqs);
        cqs.iter_mut().for_each(|cq| cq.poller.detach(self.qp().handle));
        Ok(outstanding)
    }

    fn check_parts(&self, verb: &'static str, cqs: &[&mut CompletionQueue]) -> Result<()> {
        if !Arc::ptr_eq(&self.send.qp, &self.recv.qp) {
            return Err(Error::invalid(verb, "the send and receive queues are of different QPs"));
        }
        match self.qp().cqs().find(|own| !cqs.iter().any(|given| Arc::ptr_eq(own, &given.cq))) {
            Some(own) => Err(Error::invalid(verb, format!("the QP's CQ {} was not given", own.id))),
            None => Ok(()),
        }
    }

    /// The device has stopped, and the borrows show that no poster or poller is at work.
    fn reclaim(&mut self, cqs: &mut [&mut CompletionQueue]) -> Vec<Completion> {
        self.send.ring.rewind();
        self.recv.ring.rewind();
        let mut outstanding = Vec::new();
        for own in self.qp().cqs() {
            for given in cqs.iter_mut().filter(|given| Arc::ptr_eq(own, &given.cq)) {
                outstanding.extend(given.poller.purge(self.qp().handle));
            }
        }
        outstanding.into_iter().map(Completion::new).collect()
    }
}

impl std::fmt::Debug for QpConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("QpConfig").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
