//! Connection management: the CM protocol on QP1, and the `rdma_cm` node on top of it.
//!
//! From the bottom up: `message` is the wire format, `connection` the state machine and `manager`
//! the table of connections. `id` is an `rdma_cm_id`, `id_table` the table of those, and
//! `command` what programs write. None of it has a socket or a clock.

mod addressing;
mod channel;
mod command;
mod connection;
mod describe;
mod id;
mod id_table;
mod manager;
mod message;
mod pending;
mod platform;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

pub use channel::{ChannelId, Readiness};
pub use command::UserMemory;
pub use platform::{LocalAddress, Platform};

use crate::gsi::mad::method;
use crate::gsi::{Agent, Datagram, Delivery, Gsi};
use crate::link::StationId;
use id_table::IdTable;

/// How often the processes at the far end of connections are asked after.
const LIVENESS_CHECK_PERIOD: Duration = Duration::from_millis(200);

/// One adapter's general services, with the connection manager as their consumer.
pub struct Management {
    gsi: Gsi,
    agent: Agent,
    table: IdTable,
    next_liveness_check: Option<Instant>,
    /// Found dead at the last liveness check. Until the next, what they sent last can still arrive.
    missing: BTreeSet<StationId>,
}

impl Management {
    pub fn new(platform: Platform) -> Self {
        let mut gsi = Gsi::default();
        let agent = gsi.register(message::CLASS, &[method::SEND]);
        gsi.snoop(|direction, Datagram { route, mad }| {
            tracing::trace!("QP1 {direction:?}, peer {}: {mad}", route.remote);
        });
        Self {
            gsi,
            agent: agent.expect("the first claim has no rival"),
            table: IdTable::new(platform),
            next_liveness_check: None,
            missing: BTreeSet::new(),
        }
    }

    /// Follows a change of any GID table or port.
    pub fn set_addresses(&mut self, addresses: Vec<LocalAddress>) {
        self.table.platform.set_addresses(addresses);
    }

    /// The device with this node GUID has been unplugged.
    pub fn remove_device(&mut self, guid: [u8; 8]) {
        self.table.remove_device(guid);
    }

    /// Opens `rdma_cm`.
    pub fn open(&mut self, readiness: Readiness) -> ChannelId {
        self.table.open(readiness)
    }

    /// Closes the file, which destroys its IDs.
    pub fn close(&mut self, channel: ChannelId, now: Instant) {
        let wire = &mut self.gsi.sender(self.agent, now);
        self.table.close(wire, channel);
    }

    /// Carries out one command. GET_EVENT never waits: it fails with `EAGAIN`.
    pub fn write(
        &mut self,
        channel: ChannelId,
        written: &[u8],
        memory: &dyn UserMemory,
        now: Instant,
    ) -> io::Result<()> {
        let wire = &mut self.gsi.sender(self.agent, now);
        let outcome = command::execute(&mut self.table, wire, channel, written, memory);
        self.watch_peers(now);
        outcome
    }

    /// Takes a datagram that has arrived on QP1.
    pub fn receive(&mut self, datagram: Datagram, now: Instant) {
        if let Some((_, delivery)) = self.gsi.receive(datagram) {
            self.deliver(delivery, now);
            self.watch_peers(now);
        }
    }

    /// The next datagram to leave by QP1.
    pub fn transmit(&mut self) -> Option<Datagram> {
        self.gsi.transmit()
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [self.gsi.deadline(), self.table.deadline(), self.next_liveness_check];
        deadlines.into_iter().flatten().min()
    }

    /// Does what is due by `now`.
    pub fn expire(&mut self, now: Instant) {
        for (_, delivery) in self.gsi.expire(now) {
            self.deliver(delivery, now);
        }
        if self.table.deadline().is_some_and(|due| due <= now) {
            self.table.expire(&mut self.gsi.sender(self.agent, now));
            self.watch_peers(now);
        }
        if self.next_liveness_check.is_some_and(|due| due <= now) {
            self.check_liveness(now);
        }
    }

    fn deliver(&mut self, delivery: Delivery, now: Instant) {
        let wire = &mut self.gsi.sender(self.agent, now);
        if let Some((connection, report)) = self.table.manager.deliver(wire, delivery) {
            self.table.take_report(wire, connection, report);
        }
    }

    fn watch_peers(&mut self, now: Instant) {
        if self.next_liveness_check.is_none() && !self.table.manager.is_empty() {
            self.next_liveness_check = Some(now + LIVENESS_CHECK_PERIOD);
        }
    }

    fn check_liveness(&mut self, now: Instant) {
        let wire = &mut self.gsi.sender(self.agent, now);
        for &station in &self.missing {
            for (connection, report) in self.table.manager.end_connections_to(wire, station) {
                self.table.take_report(wire, connection, report);
            }
        }
        let station = &self.table.platform.station;
        let mut peers = self.table.manager.peers();
        peers.remove(&station.id());
        self.next_liveness_check = (!peers.is_empty()).then(|| now + LIVENESS_CHECK_PERIOD);
        peers.retain(|&peer| !station.is_alive(peer));
        self.missing = peers;
    }
}
