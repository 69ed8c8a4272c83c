//! Polls a shared CQ, and hands each completion to the inbox of its QP.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, yield_now};

use super::inbox::{Ended, Inbox};
use super::unclaimed::Unclaimed;
use crate::error::{Error, Result};
use crate::verbs::{Buffer, CompletionChannel, CompletionQueue, QpConfig, QueuePair, Transport};

/// How many completions the task hands out before the runtime's other tasks get a turn.
const BATCH: u32 = 64;

pub struct Dispatcher {
    state: Mutex<State>,
    pub unclaimed: Unclaimed,
}

struct State {
    cq: CompletionQueue,
    inboxes: HashMap<u32, Arc<Inbox>>,
    /// How many of the QPs use each SRQ.
    srq_users: HashMap<u32, usize>,
    /// How many entries of the CQ its QPs and their SRQs can fill.
    cq_entries: u64,
    /// Why the CQ is polled no more.
    ended: Option<Ended>,
    task: Option<AbortHandle>,
}

impl Dispatcher {
    /// Starts the task that polls `cq`, which has `channel` to itself.
    pub fn start(runtime: &Handle, cq: CompletionQueue, channel: CompletionChannel) -> Arc<Self> {
        cq.list_failed_qps();
        let (inboxes, srq_users) = <_>::default();
        let state = State { cq, inboxes, srq_users, cq_entries: 0, ended: None, task: None };
        let dispatcher = Arc::new(Self { state: state.into(), unclaimed: Unclaimed::default() });
        let task = Task { dispatcher: Arc::downgrade(&dispatcher), channel };
        let task = runtime.spawn(task.run()).abort_handle();
        dispatcher.state.lock().task = Some(task);
        dispatcher
    }

    pub fn qp_config(&self) -> QpConfig {
        QpConfig::new(&self.state.lock().cq)
    }

    /// Runs `work`, and then, with the lock released, hands over the buffers that it has left.
    fn locked<T>(&self, work: impl FnOnce(&mut State, &mut Vec<Buffer>) -> T) -> T {
        let mut unclaimed = Vec::new();
        let result = work(&mut self.state.lock(), &mut unclaimed);
        self.unclaimed.hand_over(unclaimed);
        result
    }

    /// Takes on a new QP, if the CQ has room for all that it can complete.
    pub fn attach(&self, qp_number: u32, config: &QpConfig, inbox: &Arc<Inbox>) -> Result<()> {
        const VERB: &str = "create_qp";
        let state = &mut *self.state.lock();
        if let Some(ended) = &state.ended {
            return Err(ended.error(VERB));
        }
        if !config.uses_only(&state.cq) {
            return Err(Error::invalid(VERB, "both queues of an async QP must be on its async CQ"));
        }
        let new_srq = inbox.srq.as_ref().filter(|srq| !state.srq_users.contains_key(&srq.id()));
        let needed = state.cq_entries + inbox.cq_entries;
        let needed = needed + new_srq.map_or(0, |srq| srq.depth().into());
        let depth = state.cq.depth().into();
        if needed > depth {
            return Err(Error::limit(VERB, "the CQ depth that its QPs need", needed, depth));
        }
        state.cq_entries = needed;
        if let Some(srq) = &inbox.srq {
            *state.srq_users.entry(srq.id()).or_default() += 1;
        }
        state.inboxes.insert(qp_number, inbox.clone());
        Ok(())
    }

    /// Hands out the completions that are in the CQ now.
    pub fn drain(&self) {
        self.locked(|state, unclaimed| state.dispatch(state.cq.depth(), unclaimed));
    }

    /// Destroys a QP, and hands out its outstanding requests as flushed.
    ///
    /// The lock is held until its number is forgotten, since the next QP may get the same one.
    pub fn close<K: Transport>(&self, qp: QueuePair<K>, inbox: &Inbox) {
        self.locked(|state, unclaimed| {
            // Closing would report a request that has succeeded as flushed.
            state.dispatch(state.cq.depth(), unclaimed);
            state.detach(qp.number(), inbox);
            match qp.close([&mut state.cq]) {
                Ok(left) => unclaimed.extend(left.into_iter().filter_map(|it| inbox.deliver(it))),
                Err(refused) => inbox.abandon(&Ended::by(&refused.error)),
            }
        });
    }

    /// Fails every QP's futures, since nothing will poll the CQ any more.
    fn end(&self, why: Ended) {
        // If the handler of unclaimed buffers has panicked, a second panic would abort.
        if !std::thread::panicking() {
            self.drain();
        }
        let state = &mut *self.state.lock();
        let why = state.ended.get_or_insert(why);
        state.inboxes.values().for_each(|inbox| inbox.abandon(why));
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.state.get_mut().task.iter().for_each(AbortHandle::abort);
    }
}

impl State {
    /// Hands out up to `most` completions. Returns whether the CQ has been found empty.
    fn dispatch(&mut self, most: u32, unclaimed: &mut Vec<Buffer>) -> bool {
        let is_empty = (0..most).any(|_| {
            match self.cq.poll() {
                Ok(None) => return true,
                Ok(Some(completion)) => {
                    unclaimed.extend(match self.inboxes.get(&completion.qp_number()) {
                        Some(inbox) => inbox.deliver(completion),
                        None => completion.into_buffer(),
                    });
                }
                Err(error) => tracing::warn!(%error, cq = self.cq.id(), "polling goes on"),
            }
            false
        });
        // A QP on an SRQ may have no request whose completion would show that it has failed.
        for inbox in self.cq.take_failed_qps().iter().filter_map(|qp| self.inboxes.get(qp)) {
            inbox.end(|| Ended::new("the QP has failed, or been aborted"));
        }
        is_empty
    }

    fn detach(&mut self, qp_number: u32, inbox: &Inbox) {
        self.inboxes.remove(&qp_number);
        self.cq_entries -= inbox.cq_entries;
        let Some(srq) = &inbox.srq else { return };
        let users = self.srq_users.entry(srq.id()).or_default();
        *users -= 1;
        if *users == 0 {
            self.srq_users.remove(&srq.id());
            self.cq_entries -= u64::from(srq.depth());
        }
    }
}

struct Task {
    dispatcher: Weak<Dispatcher>,
    channel: CompletionChannel,
}

impl Task {
    async fn run(self) {
        while let Some(is_armed_and_empty) = self.dispatch() {
            if !is_armed_and_empty {
                yield_now().await;
            } else if let Err(error) = self.channel.next_event_async("poll_cq").await {
                return self.end(Ended::by(&error));
            }
        }
    }

    fn dispatch(&self) -> Option<bool> {
        Some(self.dispatcher.upgrade()?.locked(|state, unclaimed| {
            state.dispatch(BATCH, unclaimed) && {
                // A completion from before the arm may give no event, so poll once more.
                state.cq.arm();
                state.dispatch(BATCH, unclaimed)
            }
        }))
    }

    fn end(&self, why: Ended) {
        if let Some(dispatcher) = self.dispatcher.upgrade() {
            dispatcher.end(why);
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.end(Ended::new("the CQ's task has panicked, or its runtime has shut down"));
    }
}
