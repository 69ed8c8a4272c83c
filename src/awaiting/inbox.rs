//! Takes one QP's completions to the futures that await them.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::abi::outcome::{Opcode, Status};
use crate::abi::qp_state::QpType;
use crate::error::{Error, Result};
use crate::verbs::{Buffer, Completion, QueuePair, SharedRecvQueue, Transport};

pub struct Inbox {
    /// A permit for each free entry of the send queue. It is closed once the QP has ended.
    pub room: Semaphore,
    pub srq: Option<SharedRecvQueue>,
    /// How many entries of the CQ the QP can fill, apart from its SRQ's.
    pub cq_entries: u64,
    is_datagram: bool,
    state: Mutex<State>,
}

struct State {
    /// One for each request in the send queue. All are signalled, so they complete in this order.
    sends: VecDeque<oneshot::Sender<Result<Completion>>>,
    messages: Result<mpsc::UnboundedSender<Completion>, Ended>,
}

/// Why a QP takes no more requests.
#[derive(Clone)]
pub struct Ended {
    errno: i32,
    reason: String,
}

impl Ended {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { errno: libc::EINVAL, reason: reason.into() }
    }

    pub fn by(error: &Error) -> Self {
        Self { errno: error.errno(), reason: error.to_string() }
    }

    pub fn error(&self, verb: &'static str) -> Error {
        match self.errno {
            libc::EINVAL => Error::invalid(verb, self.reason.clone()),
            _ => Error::device(verb, self.reason.clone()),
        }
    }
}

impl Inbox {
    /// The inbox of a new QP, and where its messages come out.
    pub fn new<K: Transport>(
        qp: &QueuePair<K>,
        srq: Option<SharedRecvQueue>,
    ) -> (Self, mpsc::UnboundedReceiver<Completion>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let receives = if srq.is_some() { 0 } else { qp.capacity().recv_depth };
        let inbox = Self {
            room: Semaphore::new(qp.send.room() as usize),
            srq,
            // The last is for the terminal CQE of a QP that fails.
            cq_entries: u64::from(qp.send.room()) + u64::from(receives) + 1,
            is_datagram: K::TYPE == QpType::Ud,
            state: Mutex::new(State { sends: VecDeque::new(), messages: Ok(sender) }),
        };
        (inbox, receiver)
    }

    /// Fails if the QP has ended.
    pub fn check(&self, verb: &'static str) -> Result<()> {
        self.state.lock().messages.as_ref().map(drop).map_err(|ended| ended.error(verb))
    }

    /// Awaits the completion of the request that is posted next, unless the QP has ended.
    pub fn expect_send(&self) -> Result<oneshot::Receiver<Result<Completion>>> {
        let mut state = self.state.lock();
        state.messages.as_ref().map_err(|ended| ended.error("post_send"))?;
        let (sender, receiver) = oneshot::channel();
        state.sends.push_back(sender);
        Ok(receiver)
    }

    /// Undoes [`expect_send`](Self::expect_send), for a request that was refused.
    pub fn cancel_send(&self) {
        self.state.lock().sends.pop_back();
    }

    /// Passes a completion on, and returns its buffer if nobody takes that.
    pub fn deliver(&self, completion: Completion) -> Option<Buffer> {
        let is_receive = matches!(completion.opcode(), Opcode::Receive | Opcode::ReceiveWrite);
        match completion.status() {
            Status::Success => {}
            // A UD QP outlives a datagram that is too long.
            Status::LocalLength if is_receive && self.is_datagram => {}
            status => self.end(|| Ended::new(format!("the QP has failed: {status}"))),
        }
        let mut state = self.state.lock();
        if is_receive {
            let unread = match &state.messages {
                Ok(messages) => messages.send(completion).err()?.0,
                Err(_) => completion,
            };
            drop(state);
            return self.recycle(unread);
        }
        let Some(waiter) = state.sends.pop_front() else { return completion.into_buffer() };
        drop(state);
        self.room.add_permits(1);
        waiter.send(Ok(completion)).err()?.ok()?.into_buffer()
    }

    /// Runs `work` while no message is on its way into the stream.
    pub fn while_idle(&self, work: impl FnOnce()) {
        let _state = self.state.lock();
        work();
    }

    /// Posts a receive that nobody will see to its SRQ again, or else returns its buffer.
    pub fn recycle(&self, receive: Completion) -> Option<Buffer> {
        match (&self.srq, receive.id(), receive.into_buffer()) {
            (Some(srq), id, Some(buffer)) => srq.post(id, buffer).err().map(|it| it.value),
            (Some(srq), id, None) => {
                // A refusal means that the SRQ is full without it.
                _ = srq.post_empty(id);
                None
            }
            (None, _, buffer) => buffer,
        }
    }

    /// Ends the stream of messages, and refuses requests from now. The first reason stands.
    pub fn end(&self, why: impl FnOnce() -> Ended) {
        let mut state = self.state.lock();
        if state.messages.is_ok() {
            state.messages = Err(why());
        }
        self.room.close();
    }

    /// Ends the QP, and fails the futures of its requests, since no completion will come.
    pub fn abandon(&self, why: &Ended) {
        self.end(|| why.clone());
        let sends = std::mem::take(&mut self.state.lock().sends);
        sends.into_iter().for_each(|waiter| _ = waiter.send(Err(why.error("poll_cq"))));
    }
}
