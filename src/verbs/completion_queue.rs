//! Completion queues, and the channels that wake their pollers.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::completion::Completion;
use super::context::Context;
use super::stage::Loan;
use crate::abi::uverbs::CompletionEvent;
use crate::cq::completion::WorkCompletion;
use crate::cq::poller::Poller;
use crate::error::{Error, Result};
use crate::kernel::events::{Deadline, EventFile};
use crate::queue::lock::{Guard, Owner};
use crate::resource::cq::{Cq, CqRequirements};

/// Where requests come back. It has one owner, so polling needs no atomic exchange.
///
/// It must be deep enough for every request that can be outstanding on it, and one more for each
/// QP, which the adapter uses when that fails. Otherwise it overflows.
pub struct CompletionQueue {
    pub(super) cq: Arc<Cq<Loan>>,
    owner: Owner,
    channel: Option<CompletionChannel>,
    context: Context,
}

/// A descriptor that becomes readable when an armed CQ gets a completion. Clones share it.
#[derive(Clone)]
pub struct CompletionChannel {
    pub(crate) file: Arc<EventFile>,
    context: Context,
}

impl Context {
    /// Makes a CQ for at least `depth` completions, to be polled.
    pub fn create_cq(&self, depth: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, depth, None, 0)
    }

    /// Makes a channel, on which CQs can then be made.
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        let fd = self.resources().uverbs.create_comp_channel()?;
        let file = EventFile::new(fd).map_err(Error::kernel("create_comp_channel"))?;
        Ok(CompletionChannel { file: Arc::new(file), context: self.clone() })
    }

    /// How many interrupt vectors there are to spread CQs over.
    pub fn completion_vectors(&self) -> u32 {
        self.resources().completion_vectors
    }
}

impl CompletionChannel {
    /// Makes a CQ for at least `depth` completions, whose events come here.
    pub fn create_cq(&self, depth: u32) -> Result<CompletionQueue> {
        self.create_cq_on_vector(depth, 0)
    }

    /// The same, with its interrupts on one of the [vectors](Context::completion_vectors).
    pub fn create_cq_on_vector(&self, depth: u32, vector: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.context, depth, Some(self.clone()), vector)
    }

    /// The [id](CompletionQueue::id) of the next CQ with an event, or `None` if none comes in time.
    /// A time-out of zero never blocks.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<u32>> {
        let deadline = Deadline::after(timeout);
        while let Some(CompletionEvent { user_handle }) =
            self.file.next(deadline).map_err(Error::kernel("get_cq_event"))?
        {
            if let Some(cq) = self.context.async_events().subject(user_handle) {
                return Ok(Some(cq.number()));
            }
        }
        Ok(None)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl CompletionQueue {
    fn new(
        context: &Context,
        depth: u32,
        channel: Option<CompletionChannel>,
        vector: u32,
    ) -> Result<Self> {
        let user_handle = context.async_events().new_handle();
        let fd = channel.as_ref().map(|channel| channel.as_fd().as_raw_fd());
        let wanted = CqRequirements { depth, channel: fd, vector, user_handle, allocator: None };
        let cq = Cq::create(context.resources(), &wanted)?;
        context.async_events().watch(user_handle, &cq);
        Ok(Self { cq, owner: Owner::default(), channel, context: context.clone() })
    }

    /// The number by which events name it.
    pub fn id(&self) -> u32 {
        self.cq.id
    }

    /// How many completions it holds.
    pub fn depth(&self) -> u32 {
        self.cq.depth()
    }

    /// The channel that it was made on.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.channel.as_ref()
    }

    /// The next completion, if there is one.
    ///
    /// Each request that is signalled, fails or has a buffer gives one, in order within its queue.
    /// An error means that the adapter wrote a CQE that makes no sense; polling can go on.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if self.cq.shared.is_idle() {
            return Ok(None);
        }
        let mut found = None;
        if let Some(mut poller) = self.cq.poller.lock_fast(self.owner.user()) {
            poller.poll_fast(
                #[inline(always)]
                |wc| {
                    std::mem::forget(found.replace(Completion::new(wc)));
                    false
                },
            );
        }
        if found.is_none() {
            found = self.poll_slow()?.map(Completion::new);
        }
        Ok(found)
    }

    #[cold]
    #[inline(never)]
    fn poll_slow(&mut self) -> Result<Option<WorkCompletion<Loan>>> {
        self.cq.idle();
        self.poller().poll_slow(true)
    }

    fn poller(&mut self) -> Guard<'_, Poller<Loan>> {
        self.cq.poller.lock(self.owner.user())
    }

    /// The next completion, or `None` if none comes in time.
    ///
    /// A CQ with a channel sleeps on it and takes its events, so it should have that to itself.
    /// Any other CQ spins. Once a CQ has overflowed, this returns the requests of its QPs as
    /// flushed, and then fails. It reads no async event.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp"))]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let deadline = Deadline::after(timeout);
        let mut found = self.poll_before_sleep(!timeout.is_zero())?;
        while found.is_none() && !deadline.left().is_zero() {
            found = match &self.channel {
                Some(channel) if channel.next_event(deadline.left())?.is_none() => self.poll()?,
                Some(_) => self.poll_before_sleep(true)?,
                None => {
                    std::thread::yield_now();
                    self.poll_before_sleep(false)?
                }
            };
        }
        Ok(found)
    }

    /// The next completion. If there is none and the CQ has a channel, it is armed if asked, so that
    /// the caller may sleep until the channel has an event. It fails if none can ever come.
    pub(crate) fn poll_before_sleep(&mut self, arm: bool) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let arm = arm && self.channel.is_some();
        let mut poller = self.poller();
        let has_overflowed = poller.has_overflowed();
        if arm && !has_overflowed {
            poller.arm(false);
        }
        drop(poller);
        // A completion from before the arm may give no event, so poll once more.
        match self.poll()? {
            None if has_overflowed => {
                let (id, depth) = (self.id(), self.depth());
                let reason =
                    format!("CQ {id} has overflowed its {depth} entries, and is of no more use");
                Err(Error::invalid("wait", reason))
            }
            found => Ok(found),
        }
    }

    /// The numbers of the QPs that have failed and been flushed since the last call.
    #[cfg(feature = "tokio")]
    pub(crate) fn take_failed_qps(&mut self) -> Vec<u32> {
        self.poller().take_failed()
    }

    /// Starts the list that [`take_failed_qps`](Self::take_failed_qps) takes.
    #[cfg(feature = "tokio")]
    pub(crate) fn list_failed_qps(&self) {
        self.cq.shared.commands.set(crate::cq::commands::flag::LISTS_FAILED, true);
    }

    /// Asks for one event on the channel, at the next completion. Poll again before sleeping.
    pub fn arm(&mut self) {
        self.poller().arm(false);
    }

    /// As [`arm`](Self::arm), but only for a solicited receive or a failure.
    pub fn arm_solicited(&mut self) {
        self.poller().arm(true);
    }

    /// Makes it hold at least `depth` completions. Those that are waiting stay, in order.
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        let sizer = self.context.resources().sizer;
        self.poller().resize(&sizer, depth)
    }
}

impl Drop for CompletionQueue {
    /// Nobody will poll what is waiting, so its buffers are freed, and its SRQs get their room back.
    fn drop(&mut self) {
        if !self.cq.object().is_inherited() {
            self.poller().discard();
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.id()).finish()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionChannel").field(&self.as_fd()).finish()
    }
}
