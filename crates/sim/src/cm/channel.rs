//! The events that wait on one open `rdma_cm` file.

use std::collections::{BTreeMap, BTreeSet};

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
    /// The IDs that belong to the file.
    pub ids: BTreeSet<Handle>,
    /// By the order of their arrival.
    events: BTreeMap<u64, Queued>,
    /// Where each ID's events are in that order.
    by_id: BTreeSet<(Handle, u64)>,
    arrivals: u64,
    readiness: Readiness,
}

impl Channel {
    pub fn new(readiness: Readiness) -> Self {
        let (ids, events, by_id) = Default::default();
        Self { ids, events, by_id, arrivals: 0, readiness }
    }

    pub fn push(&mut self, queued: Queued) {
        let place = self.arrivals;
        self.arrivals += 1;
        self.by_id.insert((queued.0, place));
        self.change(|events| events.insert(place, queued));
    }

    pub fn pop(&mut self) -> Option<Queued> {
        let (place, queued) = self.change(BTreeMap::pop_first)?;
        self.by_id.remove(&(queued.0, place));
        Some(queued)
    }

    /// Takes out an ID and its events.
    pub fn withdraw(&mut self, handle: Handle) -> Vec<Queued> {
        self.ids.remove(&handle);
        let places = self.by_id.extract_if((handle, 0)..=(handle, u64::MAX), |_| true);
        let places: Vec<_> = places.collect();
        self.change(|events| places.iter().filter_map(|(_, place)| events.remove(place)).collect())
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut BTreeMap<u64, Queued>) -> T) -> T {
        let was_empty = self.events.is_empty();
        let result = change(&mut self.events);
        if self.events.is_empty() != was_empty {
            (self.readiness)(was_empty);
        }
        result
    }
}
