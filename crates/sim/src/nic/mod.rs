//! The NIC: doorbells and WQEs go in, packets and CQEs come out.

mod cq;
mod cqe;
mod doorbell;
mod keys;
mod port;
mod qp;
mod receive_queue;
mod receiving;
mod resources;
mod retransmit;
mod ringing;
mod send_queue;
mod sending;
mod shortcut;
mod toggle;
mod wqe;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use cq::Cq;
pub use cqe::Cqe;
pub use keys::{Access, Region};
pub use port::Port;
pub use qp::{Qp, State};
pub use receive_queue::{ReceiveQueue, Srq};
pub use receiving::Source;
pub use resources::{AddressHandle, ContextId, Identity, Resources, Service, Switches};
pub use retransmit::{Format, Table};
pub use ringing::Register;
pub use send_queue::SendQueue;
pub use toggle::Toggle;

use crate::link::{Link, Receiver, Station, StationId};
use crate::model::Model;
use crate::wire::Packet;

/// The QP of the general services, which has no rings here.
pub const MANAGEMENT_QP: u32 = 1;
/// Frames taken before any is answered. One acknowledgement then covers several.
const BATCH: usize = 16;

/// The QPs that may have something to send, in turn.
#[derive(Default)]
struct Schedule(VecDeque<u32>);

impl Schedule {
    fn add(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.scheduled, true) {
            self.0.push_back(qp.identity.number);
        }
    }
}

pub struct Nic {
    pub resources: Resources,
    pub qps: BTreeMap<u32, Box<Qp>>,
    pub port: Port,
    pub station: Arc<Station>,
    /// No acknowledgement times out sooner, whatever a QP asks.
    pub shortest_timeout: Duration,
    pub pushes: u64,
    /// A CQ has been armed since this was last cleared.
    pub newly_armed: bool,
    receiver: Receiver,
    schedule: Schedule,
    /// No QP's timer runs out before this.
    deadline: Option<Instant>,
}

impl Nic {
    pub fn new(model: Model, link: Link, shortest_timeout: Duration) -> Self {
        Self {
            resources: Resources::new(model),
            qps: BTreeMap::new(),
            port: Port::new(link.transmitter),
            station: link.station,
            shortest_timeout,
            pushes: 0,
            newly_armed: false,
            receiver: link.receiver,
            schedule: Schedule::default(),
            deadline: None,
        }
    }

    /// When [`run`](Self::run) may next have work that no doorbell or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether a QP has something to send and is waiting for room on the link.
    pub fn is_held_back(&self) -> bool {
        !self.schedule.0.is_empty()
    }

    /// Lets a QP whose state or attributes have changed look for work.
    pub fn revisit(&mut self, number: u32) {
        if let Some(qp) = self.qps.get_mut(&number) {
            self.schedule.add(qp);
        }
    }

    /// Does one round of work. False if there was none, or it must wait for the link.
    ///
    /// `management` is shown each packet for QP1, with its sender.
    pub fn run(&mut self, now: Instant, management: impl FnMut(StationId, &Packet)) -> bool {
        let received = self.receive(now, management);
        // An answer that is already here must not be taken for lost.
        if received < BATCH && self.deadline.is_some_and(|deadline| deadline <= now) {
            self.expire(now);
        }
        let sent = self.port.packets_sent;
        self.transmit(now);
        received > 0 || self.port.packets_sent != sent
    }

    fn receive(&mut self, now: Instant, mut management: impl FnMut(StationId, &Packet)) -> usize {
        for count in 0..BATCH {
            let Some(frame) = self.receiver.receive() else {
                return count;
            };
            let Some(packet) = Packet::parse(&frame).filter(|_| self.port.is_up) else {
                continue;
            };
            let number = packet.headers.destination_qp;
            if number == MANAGEMENT_QP {
                management(frame.sender(), &packet);
            } else if let Some(qp) = self.qps.get_mut(&number) {
                qp.receive(&packet, &mut self.resources, now);
                self.schedule.add(qp);
            }
        }
        BATCH
    }

    fn transmit(&mut self, now: Instant) {
        for _ in 0..self.schedule.0.len() {
            let number = self.schedule.0.pop_front();
            let Some(qp) = number.and_then(|number| self.qps.get_mut(&number)) else {
                continue;
            };
            (qp.scheduled, self.port.was_full) = (false, false);
            qp.transmit(&mut self.resources, &mut self.port, now);
            if self.port.was_full {
                self.schedule.add(qp);
            }
            self.deadline = self.deadline.into_iter().chain(qp.deadline()).min();
        }
    }

    fn expire(&mut self, now: Instant) {
        for qp in self.qps.values_mut() {
            if qp.deadline().is_some_and(|deadline| deadline <= now) {
                qp.expire(&mut self.resources, now);
                self.schedule.add(qp);
            }
        }
        self.deadline = self.qps.values().filter_map(|qp| qp.deadline()).min();
    }
}
