//! The events that wait on one open `rdma_cm` file.

use std::collections::VecDeque;

use bnxt_re::abi::rdma_cm::Event;

/// Names an open `rdma_cm` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId(pub(super) u64);

/// The number of an `rdma_cm_id`.
pub type Handle = u32;

/// An event and the ID that it is reported on, which for a connection request is the listener.
pub type Queued = (Handle, Event);

/// Is told whenever a channel turns readable or stops being so.
pub type Readiness = Box<dyn Fn(bool) + Send>;

pub struct Channel {
    events: VecDeque<Queued>,
    readiness: Readiness,
}

impl Channel {
    pub fn new(readiness: Readiness) -> Self {
        Self { events: VecDeque::new(), readiness }
    }

    pub fn push(&mut self, queued: Queued) {
        self.change(|events| events.push_back(queued));
    }

    pub fn pop(&mut self) -> Option<Queued> {
        self.change(VecDeque::pop_front)
    }

    /// Takes out the events of one ID.
    pub fn withdraw(&mut self, handle: Handle) -> VecDeque<Queued> {
        self.change(|events| {
            let (withdrawn, kept) = events.drain(..).partition(|(owner, _)| *owner == handle);
            *events = kept;
            withdrawn
        })
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<Queued>) -> T) -> T {
        let was_empty = self.events.is_empty();
        let result = change(&mut self.events);
        if self.events.is_empty() != was_empty {
            (self.readiness)(was_empty);
        }
        result
    }
}
