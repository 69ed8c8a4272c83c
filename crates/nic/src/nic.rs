//! The device: packets and time go in, frames and events come out.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use crate::chip::Config;
use crate::counters::Counters;
use crate::event::{Event, QpError};
use crate::port::{Full, Link, Port, Turn};
use crate::qp::{Qp, Resources};
use crate::scheduler::{Membership, Scheduler};
use crate::wire::{Headers, Packet};

/// What one QP's turn may take at a peer that is short of processors.
const TURN_TIME: Duration = Duration::from_micros(100);

/// One RoCE function of a NIC, with one port.
///
/// Commands, doorbells, packets and timers only note what is to be done.
/// [`transmit`](Self::transmit) does it, and writes the CQEs.
pub struct Nic {
    pub(crate) resources: Resources,
    pub(crate) qps: BTreeMap<u32, Box<(Qp, Membership)>>,
    pub(crate) scheduler: Scheduler,
    pub(crate) port: Port,
    /// What has been written to each page of push buffers, by DPI.
    pub(crate) push_pages: BTreeMap<u32, Vec<u8>>,
    pub(crate) pushes: u64,
    pub(crate) last_id: u32,
    last_arrival: Option<Instant>,
}

impl Nic {
    /// A NIC with no objects, whose port is up and takes packets for any address.
    pub fn new(config: Config) -> Self {
        Self {
            resources: Resources::new(config),
            qps: BTreeMap::new(),
            scheduler: Scheduler::default(),
            port: Port::NEW,
            push_pages: BTreeMap::new(),
            pushes: 0,
            last_id: 0,
            last_arrival: None,
        }
    }

    /// What it was made with.
    pub fn config(&self) -> &Config {
        &self.resources.config
    }

    /// Takes the oldest event. They pile up without limit until they are taken.
    pub fn next_event(&mut self) -> Option<Event> {
        self.resources.events.queue.pop_front()
    }

    /// The port's statistics.
    pub fn counters(&self) -> Counters {
        let Port { tx_pkts, tx_bytes, .. } = self.port;
        Counters { tx_pkts, tx_bytes, ..self.resources.counters }
    }

    /// Whether the port is up.
    pub fn is_link_up(&self) -> bool {
        self.port.is_up
    }

    /// Takes the port up or down. While it is down, every packet is lost in both directions.
    pub fn set_link_up(&mut self, up: bool) {
        self.port.is_up = up;
    }

    /// Makes the port take packets only for these addresses or, with `None`, for any.
    pub fn set_gids(&mut self, gids: Option<Vec<Ipv6Addr>>) {
        self.port.gids = gids;
    }

    /// Whether software may be asleep until a CQ has a new CQE.
    pub fn has_armed_cqs(&self) -> bool {
        self.resources.armed_cqs > 0
    }

    /// Whether a QP has something to send, and waits for room on the link.
    pub fn is_held_back(&self) -> bool {
        self.scheduler.is_held_back()
    }

    /// Takes a packet from the network. True if the port accepts it, but no QP has its number.
    pub fn receive(&mut self, packet: &Packet, source_mac: [u8; 6], now: Instant) -> bool {
        if !self.port.accepts(&packet.headers) {
            self.resources.counters.rx_roce_discards += 1;
            return false;
        }
        self.resources.counters.count_received(packet);
        self.last_arrival = Some(now);
        let number = packet.headers.destination_qp;
        let Some((qp, member)) = self.qps.get_mut(&number).map(Box::as_mut) else {
            return true;
        };
        qp.receive(packet, source_mac, &mut self.resources, now);
        self.scheduler.wake(number, member);
        false
    }

    /// Sends a packet that belongs to no QP, for a front end that serves QP1 by itself.
    pub fn send(
        &mut self,
        link: &mut impl Link,
        headers: &Headers,
        payload: &[u8],
    ) -> Result<(), Full> {
        self.port.send(link, headers, payload.len(), |out| out.copy_from_slice(payload))
    }

    /// When [`expire`](Self::expire) may next have work.
    pub fn deadline(&self) -> Option<Instant> {
        self.scheduler.first_timer().map(|(at, _)| at)
    }

    /// Acts on the timers that have run out. Packets that have already arrived should be given to
    /// [`receive`](Self::receive) first, or an answer among them is taken for lost.
    pub fn expire(&mut self, now: Instant) {
        while let Some((_, number)) = self.scheduler.first_timer().filter(|(at, _)| *at <= now) {
            let round = self.peers_round(now);
            let (qp, member) = &mut **self.qps.get_mut(&number).expect("a timer ends with its QP");
            self.scheduler.cancel_timer(number, member);
            if qp.deadline().is_some_and(|deadline| deadline <= now) {
                qp.expire(&mut self.resources, self.scheduler.moved(member), round, now);
                self.scheduler.wake(number, member);
            } else {
                self.scheduler.set_timer(number, member, qp.deadline());
            }
        }
    }

    /// How long a peer may take to answer each of our QPs once. It is zero while no peer is busy.
    fn peers_round(&self, now: Instant) -> Duration {
        let round = TURN_TIME * self.qps.len() as u32;
        if self.last_arrival.is_some_and(|at| now < at + round) { round } else { Duration::ZERO }
    }

    /// Sends what the link has room for, and then writes the CQEs. True if a packet has left.
    pub fn transmit(&mut self, link: &mut impl Link, now: Instant) -> bool {
        let before = self.port.tx_pkts;
        let mut peer = None;
        while let Some(next) = self.scheduler.next_full_peer(peer) {
            self.serve_backlog(*peer.insert(next), link, now);
        }
        while let Some(number) = self.scheduler.next_ready() {
            let Some((qp, member)) = self.qps.get_mut(&number).map(Box::as_mut) else { continue };
            member.take_ready();
            let mut turn = Turn::new(&mut self.port, link, usize::MAX);
            qp.transmit(&mut self.resources, &mut turn, now);
            if let Some(peer) = turn.full {
                self.scheduler.wait(number, member, peer, false);
            }
            self.scheduler.set_timer(number, member, qp.deadline());
        }
        self.write_cqes();
        self.port.tx_pkts != before
    }

    /// Gives turns to the QPs that wait for `peer`, until it is full again or none is left.
    fn serve_backlog(&mut self, peer: Full, link: &mut impl Link, now: Instant) {
        while let Some((number, budget)) = self.scheduler.next_waiting(peer) {
            let Some((qp, member)) = self.qps.get_mut(&number).map(Box::as_mut) else { continue };
            if !member.take_turn(peer) {
                continue;
            }
            let mut turn = Turn::new(&mut self.port, link, budget);
            qp.transmit(&mut self.resources, &mut turn, now);
            let has_sent = turn.budget < budget;
            if has_sent {
                self.scheduler.note_moved(peer, now);
            }
            if let Some(awaited) = turn.full.or(turn.cut_short.then_some(peer)) {
                self.scheduler.wait(number, member, awaited, !has_sent);
            }
            self.scheduler.set_timer(number, member, qp.deadline());
            if turn.full == Some(peer) {
                return;
            }
        }
    }

    /// Writes the CQEs that are queued, and fails each QP whose CQ has no room.
    pub(crate) fn write_cqes(&mut self) {
        while let Some(number) = self.resources.write_cqes() {
            if let Some((qp, _)) = self.qps.get_mut(&number).map(Box::as_mut) {
                qp.stop(Some(QpError::CqOverflow), &mut self.resources);
            }
        }
    }
}
