//! The connection manager: the consumer of the CM's class, and the table of connections.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use super::connection::{Connection, Notice, REPEAT_SPAN, State};
use super::message::{CommId, DisconnectReply, Message};
use crate::gsi::{Datagram, Delivery, Route, Sender};
use crate::link::StationId;

/// What has happened to one connection.
pub enum Report {
    /// A peer has opened it with this request or SIDR_REQ.
    Opened(Message),
    Changed(Notice),
}

#[derive(Default)]
pub struct Manager {
    last_id: CommId,
    connections: HashMap<CommId, Connection>,
    /// The connections that peers opened, by the peer's ID: this is how a repeat is known.
    passive: HashMap<(StationId, CommId), CommId>,
    time_waits: BTreeSet<(Instant, CommId)>,
    /// Connections with no owner, kept until the peer can repeat nothing more. Oldest first.
    abandoned: VecDeque<(Instant, CommId)>,
}

impl Manager {
    /// IDs follow `seed`, so that those of different adapters differ in a capture.
    pub fn new(seed: u32) -> Self {
        Self { last_id: seed, ..Self::default() }
    }

    fn new_id(&mut self) -> CommId {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.connections.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    /// Opens an exchange with a request or a SIDR_REQ.
    pub fn start(&mut self, wire: &mut Sender, route: Route, opening: Message) -> CommId {
        let id = self.new_id();
        let connection = Connection::start(wire, id, route, opening);
        self.connections.insert(id, connection);
        id
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub fn get(&self, id: CommId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    /// Lets `action` change a connection, and keeps its timer in step.
    pub fn update<T>(
        &mut self,
        id: CommId,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(&id)?;
        let result = action(connection);
        if let State::TimeWait(end) = connection.state {
            self.time_waits.insert((end, id));
        }
        Some(result)
    }

    /// The owner has gone: tells the peer, and forgets the connection in due course.
    pub fn abandon(&mut self, wire: &mut Sender, id: CommId) {
        // Here rather than on a timer, so that an idle adapter stays asleep.
        let now = wire.now();
        while let Some((_, old)) = self.abandoned.pop_front_if(|(end, _)| *end <= now) {
            self.forget(wire, old);
        }
        self.update(id, |connection| connection.abandon(wire));
        self.abandoned.push_back((now + REPEAT_SPAN, id));
    }

    /// Drops a connection and sends nothing. A repeat of its request counts as a new one.
    pub fn forget(&mut self, wire: &mut Sender, id: CommId) {
        wire.cancel(id);
        if let Some(connection) = self.connections.remove(&id) {
            let key = (connection.route.station, connection.remote_id);
            if self.passive.get(&key) == Some(&id) {
                self.passive.remove(&key);
            }
        }
    }

    /// Takes what the GSI has for the CM's agent.
    pub fn deliver(&mut self, wire: &mut Sender, delivery: Delivery) -> Option<(CommId, Report)> {
        match delivery {
            Delivery::Unsolicited(datagram) => self.receive(wire, datagram),
            Delivery::TimedOut(id) => {
                self.update(id, |known| (id, Report::Changed(known.time_out(wire))))
            }
            // The CM's answers are messages of their own, never responses.
            Delivery::Response(..) => None,
        }
    }

    fn receive(&mut self, wire: &mut Sender, datagram: Datagram) -> Option<(CommId, Report)> {
        let message = Message::parse(&datagram.mad)?;
        let transaction = datagram.mad.transaction.get();
        let (sender_id, receiver_id) = message.ids();
        if let Some(id) = self.find(datagram.route.station, sender_id, receiver_id) {
            let notice = self.update(id, |known| known.receive(wire, transaction, message))??;
            return Some((id, Report::Changed(notice)));
        }
        if let Message::Disconnect(_) = message {
            // Our reply was lost, and the connection has been forgotten since.
            let reply =
                Message::from(DisconnectReply { local_id: receiver_id, remote_id: sender_id });
            let mad = reply.to_mad(transaction);
            wire.send(Datagram { mad, ..datagram });
            return None;
        }
        let id = self.new_id();
        let connection = Connection::opened_by(id, &datagram, &message)?;
        self.passive.insert((datagram.route.station, sender_id), id);
        self.connections.insert(id, connection);
        Some((id, Report::Opened(message)))
    }

    fn find(&self, station: StationId, sender_id: CommId, receiver_id: CommId) -> Option<CommId> {
        if receiver_id == 0 {
            return self.passive.get(&(station, sender_id)).copied();
        }
        let connection = self.connections.get(&receiver_id)?;
        let same_peer = connection.route.station == station
            && (connection.remote_id == sender_id || connection.remote_id == 0);
        same_peer.then_some(receiver_id)
    }

    /// The adapters whose death would end a connection.
    pub fn peers(&self) -> BTreeSet<StationId> {
        let open = self.connections.values().filter(|c| c.final_message().is_some());
        open.map(|connection| connection.route.station).collect()
    }

    /// Ends every exchange with an adapter whose process has died.
    pub fn end_connections_to(
        &mut self,
        wire: &mut Sender,
        station: StationId,
    ) -> Vec<(CommId, Report)> {
        let affected = self.connections.values().filter(|c| c.route.station == station);
        let mut final_messages: Vec<_> =
            affected.filter_map(|c| Some((c.id, c.final_message()?))).collect();
        final_messages.sort_by_key(|(id, _)| *id);
        let deliver = |(id, message)| {
            let transaction = wire.transaction();
            let notice = self.update(id, |known| known.receive(wire, transaction, message))??;
            Some((id, Report::Changed(notice)))
        };
        final_messages.into_iter().filter_map(deliver).collect()
    }

    /// Ends one time-wait that is over.
    pub fn expire(&mut self, now: Instant) -> Option<(CommId, Report)> {
        self.deadline().filter(|end| *end <= now)?;
        let (_, id) = self.time_waits.pop_first()?;
        self.update(id, |connection| connection.state = State::Over);
        Some((id, Report::Changed(Notice::TimeWaitOver)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.time_waits.first().map(|(end, _)| *end)
    }
}
