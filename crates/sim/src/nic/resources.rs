//! What QPs share.

use std::collections::BTreeMap;

use super::cq::Cq;
use super::cqe::Cqe;
use super::keys::Keys;
use super::receive_queue::Srq;
use crate::log::Log;
use crate::model::Model;
use crate::wire::Route;

/// Tells the open device nodes of one adapter apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContextId(pub u64);

/// Behaviour that tests choose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switches {
    pub paused: bool,
    pub withhold_terminal: bool,
    pub withhold_cut_off: bool,
    pub arm_fires_for_old_cqes: Option<bool>,
    pub plain_doorbells: bool,
}

pub struct AddressHandle {
    pub pd: u32,
    pub route: Route,
}

/// What a QP is for its whole life.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub number: u32,
    pub service: Service,
    pub context: ContextId,
    pub pd: u32,
    /// What the provider wants to find in its CQEs.
    pub handle: u64,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub signal_all: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Reliable,
    Datagram,
    /// It can be made and modified, but no Ethernet frame ever comes.
    Raw,
}

/// Every object of the NIC but the QPs, by the NIC's own IDs.
pub struct Resources {
    pub model: Model,
    pub cqs: BTreeMap<u32, Cq>,
    pub srqs: BTreeMap<u32, Srq>,
    pub address_handles: BTreeMap<u32, AddressHandle>,
    pub keys: Keys,
    pub log: Log,
    pub switches: Switches,
    /// The QP at work has met an overrun CQ.
    pub(super) lost_cqe: bool,
}

impl Resources {
    pub fn new(model: Model) -> Self {
        Self {
            model,
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            address_handles: BTreeMap::new(),
            keys: Keys::default(),
            log: Log::default(),
            switches: Switches::default(),
            lost_cqe: false,
        }
    }

    /// Writes a CQE of the QP numbered `qp`.
    pub(super) fn complete(&mut self, qp: u32, cq_id: u32, cqe: Cqe, solicited: bool) {
        let Some(cq) = self.cqs.get_mut(&cq_id) else {
            return;
        };
        let known = cq.has_overrun();
        if !cq.push(cqe, solicited) {
            self.lost_cqe = true;
            if !known {
                let room = cq.depth() - 1;
                self.log.broken(format_args!(
                    "QP {qp:#x}: CQ {cq_id} is overrun, as its {room} entries were not polled"
                ));
            }
        }
    }
}
