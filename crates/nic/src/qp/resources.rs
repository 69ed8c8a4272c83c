//! What QPs share.

use std::collections::{BTreeMap, VecDeque};

use crate::chip::Config;
use crate::counters::Counters;
use crate::event::{Events, Fault};
use crate::hsi::cqe::Cqe;
use crate::mr::Keys;
use crate::queue::{Cq, Srq};
use crate::wire::Route;

pub struct AddressHandle {
    pub pd: u32,
    pub route: Route,
}

/// Behaviour that tests choose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switches {
    pub withhold_terminal: bool,
    pub withhold_cut_off: bool,
    pub arm_fires_for_old_cqes: Option<bool>,
}

struct PendingCqe {
    qp: u32,
    cq: u32,
    cqe: Cqe,
    solicited: bool,
}

/// Every object of the NIC but the QPs, by ID.
pub struct Resources {
    pub config: Config,
    pub cqs: BTreeMap<u32, Cq>,
    pub armed_cqs: usize,
    pub srqs: BTreeMap<u32, Srq>,
    pub address_handles: BTreeMap<u32, AddressHandle>,
    pub keys: Keys,
    pub events: Events,
    pub counters: Counters,
    pub switches: Switches,
    /// CQEs wait until the ACKs have left, as a program may exit once it sees a receive complete.
    pending: VecDeque<PendingCqe>,
}

impl Resources {
    pub fn new(config: Config) -> Self {
        Self {
            keys: Keys::new(config.physical_memory.clone()),
            config,
            cqs: BTreeMap::new(),
            armed_cqs: 0,
            srqs: BTreeMap::new(),
            address_handles: BTreeMap::new(),
            events: Events::default(),
            counters: Counters::default(),
            switches: Switches::default(),
            pending: VecDeque::new(),
        }
    }

    /// Runs `action` on a CQ, if there is one with this ID, and keeps count of the armed ones.
    pub fn with_cq<T>(
        &mut self,
        id: u32,
        action: impl FnOnce(&mut Cq, &mut Events) -> T,
    ) -> Option<T> {
        let cq = self.cqs.get_mut(&id)?;
        self.armed_cqs -= usize::from(cq.is_armed());
        let result = action(cq, &mut self.events);
        self.armed_cqs += usize::from(cq.is_armed());
        Some(result)
    }

    /// Queues a CQE of the QP numbered `qp`, for [`write_cqes`](Self::write_cqes).
    pub fn complete(&mut self, qp: u32, cq: u32, cqe: Cqe, solicited: bool) {
        self.pending.push_back(PendingCqe { qp, cq, cqe, solicited });
    }

    /// Writes the queued CQEs up to one that finds no room, and returns the number of its QP.
    pub fn write_cqes(&mut self) -> Option<u32> {
        while let Some(PendingCqe { qp, cq: id, cqe, solicited }) = self.pending.pop_front() {
            let written = self.with_cq(id, |cq, events| {
                let (known, room) = (cq.has_overflowed(), cq.depth() - 1);
                let written = cq.push(cqe, solicited, events);
                if !written && !known {
                    let message = format_args!(
                        "QP {qp:#x}: CQ {id} is overrun, as its {room} entries were not polled"
                    );
                    events.report(Fault::Program, message);
                }
                written
            });
            if written == Some(false) {
                return Some(qp);
            }
        }
        None
    }
}
