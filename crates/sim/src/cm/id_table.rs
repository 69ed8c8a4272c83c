//! The table of IDs: ties each to its file and its connection, and turns notices into events.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use bnxt_re::abi::rdma_cm::{ConnParam, Event, QpAttr, event, port_space, reject_reason};

use super::addressing::IpRequest;
use super::channel::{Channel, ChannelId, Handle, Readiness};
use super::connection::{Connection, Notice, State, WrongState};
use super::id::{CmId, RC, Stage, UD, errno, require};
use super::manager::{Manager, Report};
use super::message::{CommId, Message, RELIABLE_CONNECTION, Reject, SidrReply, sidr_status};
use super::pending::{PendingRequest, PendingRequests};
use super::platform::{LocalAddress, Platform};
use super::{describe, translate};
use crate::gsi::Sender;

/// A listener in the InfiniBand port space may leave its QP type open.
const ANY_QP_TYPE: u8 = 0;

pub struct IdTable {
    pub platform: Platform,
    pub manager: Manager,
    channels: HashMap<ChannelId, Channel>,
    last_channel: u64,
    ids: HashMap<Handle, CmId>,
    last_handle: Handle,
    owners: HashMap<CommId, Handle>,
    /// By port space and port.
    listeners: BTreeSet<((u16, u16), Handle)>,
    pending: PendingRequests,
}

/// Methods take handles that [`check`](Self::check) has passed.
impl IdTable {
    pub fn new(platform: Platform) -> Self {
        Self {
            platform,
            manager: Manager::new(fastrand::u32(..)),
            channels: HashMap::new(),
            last_channel: 0,
            ids: HashMap::new(),
            last_handle: 0,
            owners: HashMap::new(),
            listeners: BTreeSet::new(),
            pending: PendingRequests::default(),
        }
    }

    pub fn open(&mut self, readiness: Readiness) -> ChannelId {
        self.last_channel += 1;
        let id = ChannelId(self.last_channel);
        self.channels.insert(id, Channel::new(readiness));
        id
    }

    pub fn close(&mut self, wire: &mut Sender, channel: ChannelId) {
        for handle in self.channels.remove(&channel).map(|it| it.ids).unwrap_or_default() {
            self.destroy(wire, handle);
        }
    }

    /// Lets a command through if `handle` belongs to the file that it was written to.
    pub fn check(&self, channel: ChannelId, handle: Handle) -> io::Result<Handle> {
        let cm_id = self.ids.get(&handle);
        require(cm_id.ok_or_else(|| errno(libc::ENOENT))?.channel == channel)?;
        Ok(handle)
    }

    pub fn cm_id(&mut self, handle: Handle) -> (&mut CmId, &Platform) {
        let cm_id = self.ids.get_mut(&handle);
        (cm_id.expect("the handle was checked"), &self.platform)
    }

    pub fn create(
        &mut self,
        channel: ChannelId,
        uid: u64,
        space: u16,
        asked_type: u8,
    ) -> io::Result<Handle> {
        let qp_type = match space {
            port_space::TCP => RC,
            port_space::UDP | port_space::IPOIB => UD,
            port_space::IB => asked_type,
            _ => return Err(errno(libc::EINVAL)),
        };
        Ok(self.insert(CmId::new(channel, uid, space, qp_type)))
    }

    fn insert(&mut self, cm_id: CmId) -> Handle {
        while self.ids.contains_key(&self.last_handle) {
            self.last_handle = self.last_handle.wrapping_add(1);
        }
        let handle = self.last_handle;
        self.last_handle = handle.wrapping_add(1);
        self.channels.entry(cm_id.channel).and_modify(|channel| _ = channel.ids.insert(handle));
        self.ids.insert(handle, cm_id);
        handle
    }

    pub fn listen(&mut self, handle: Handle, backlog: u32) -> io::Result<()> {
        let (cm_id, platform) = self.cm_id(handle);
        cm_id.listen(platform, backlog)?;
        let service = cm_id.service();
        self.listeners.insert((service, handle));
        Ok(())
    }

    /// Returns how many of its events the program has taken.
    pub fn destroy(&mut self, wire: &mut Sender, handle: Handle) -> u32 {
        let Some(mut cm_id) = self.ids.remove(&handle) else {
            return 0;
        };
        cm_id.release_port(&self.platform);
        self.listeners.remove(&(cm_id.service(), handle));
        self.pending.forget(handle);
        if let Some(connection) = cm_id.connection {
            self.owners.remove(&connection);
            self.manager.abandon(wire, connection);
        }
        let channel = self.channels.get_mut(&cm_id.channel);
        for (_, unread) in channel.map(|c| c.withdraw(handle)).unwrap_or_default() {
            if unread.kind == event::CONNECT_REQUEST {
                self.destroy(wire, unread.id);
            }
        }
        cm_id.events_reported
    }

    /// Moves an ID and its unread events to another file.
    pub fn migrate(&mut self, handle: Handle, to: ChannelId) -> io::Result<u32> {
        let cm_id = self.ids.get_mut(&handle).ok_or_else(|| errno(libc::ENOENT))?;
        let from = std::mem::replace(&mut cm_id.channel, to);
        let reported = cm_id.events_reported;
        let events = self.channels.get_mut(&from).map(|channel| channel.withdraw(handle));
        self.channels.entry(to).and_modify(|channel| _ = channel.ids.insert(handle));
        for (_, unread) in events.unwrap_or_default() {
            if unread.kind == event::CONNECT_REQUEST {
                // The request's own ID goes with its listener, unless the program has destroyed it.
                _ = self.migrate(unread.id, to);
            }
            self.enqueue(to, handle, unread);
        }
        Ok(reported)
    }

    pub fn next_event(&mut self, channel: ChannelId) -> Option<Event> {
        let (handle, event) = self.channels.get_mut(&channel)?.pop()?;
        let (cm_id, _) = self.cm_id(handle);
        cm_id.events_reported = cm_id.events_reported.wrapping_add(1);
        cm_id.backlog += u32::from(event.kind == event::CONNECT_REQUEST);
        Some(event)
    }

    pub fn resolve_address(
        &mut self,
        handle: Handle,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> io::Result<()> {
        let (cm_id, platform) = self.cm_id(handle);
        let event = match cm_id.resolve(platform, source, destination)? {
            true => translate::bare_event(event::ADDR_RESOLVED, 0),
            false => translate::bare_event(event::ADDR_ERROR, -libc::ENETUNREACH),
        };
        self.post(handle, event);
        Ok(())
    }

    pub fn resolve_route(&mut self, handle: Handle) -> io::Result<()> {
        let (cm_id, _) = self.cm_id(handle);
        require(cm_id.stage == Stage::AddressResolved)?;
        cm_id.stage = Stage::RouteResolved;
        self.post(handle, translate::bare_event(event::ROUTE_RESOLVED, 0));
        Ok(())
    }

    pub fn connect(
        &mut self,
        wire: &mut Sender,
        handle: Handle,
        param: &ConnParam,
    ) -> io::Result<()> {
        let (cm_id, _) = self.cm_id(handle);
        let route = cm_id.route().filter(|_| cm_id.stage == Stage::RouteResolved);
        let (source, destination) = route.ok_or_else(|| errno(libc::EINVAL))?;
        let ip = IpRequest {
            space: cm_id.space,
            source,
            destination,
            private_data: param.private_data(),
        };
        let opening = translate::opening(cm_id, &ip, param)?;
        cm_id.stage = Stage::Connecting;
        self.send_or_defer(wire, PendingRequest::new(handle, opening, &ip, wire.now()));
        Ok(())
    }

    /// Sends a request to whoever listens, or else keeps it to try again.
    fn send_or_defer(&mut self, wire: &mut Sender, request: PendingRequest) {
        let Some(route) = request.route(&self.platform.station, wire.now()) else {
            return self.pending.add(request, wire.now());
        };
        let connection = self.manager.start(wire, route, request.opening);
        self.attach(request.handle, connection);
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.pending.deadline().into_iter().chain(self.manager.deadline()).min()
    }

    pub fn expire(&mut self, wire: &mut Sender) {
        for request in self.pending.take_due(wire.now()) {
            self.send_or_defer(wire, request);
        }
        while let Some((connection, report)) = self.manager.expire(wire.now()) {
            self.take_report(wire, connection, report);
        }
    }

    fn attach(&mut self, handle: Handle, connection: CommId) {
        let (cm_id, _) = self.cm_id(handle);
        (cm_id.stage, cm_id.connection) = (Stage::Connecting, Some(connection));
        self.owners.insert(connection, handle);
    }

    /// Accepts a request or a SIDR_REQ or, without `param`, the reply to our own request.
    pub fn accept(
        &mut self,
        wire: &mut Sender,
        handle: Handle,
        param: Option<&ConnParam>,
    ) -> io::Result<()> {
        require(self.cm_id(handle).0.stage == Stage::Connecting)?;
        let outcome = self.try_accept(wire, handle, param);
        if outcome.is_err() {
            // The peer must not be left waiting; if it waits for nothing, this fails too.
            _ = self.reject(wire, handle, reject_reason::CONSUMER, &[]);
        }
        outcome
    }

    fn try_accept(
        &mut self,
        wire: &mut Sender,
        handle: Handle,
        param: Option<&ConnParam>,
    ) -> io::Result<()> {
        let (cm_id, _) = self.cm_id(handle);
        if cm_id.qp_type == UD {
            let reply = translate::sidr_reply(cm_id, &param.copied().unwrap_or_default())?;
            return self.act(handle, |connection| connection.answer(wire, reply));
        }
        match param.map(|param| translate::reply(cm_id, param)).transpose()? {
            Some(reply) => self.act(handle, |connection| connection.reply(wire, reply)),
            None => self.act(handle, |connection| connection.confirm(wire)),
        }
    }

    pub fn reject(
        &mut self,
        wire: &mut Sender,
        handle: Handle,
        reason: u16,
        data: &[u8],
    ) -> io::Result<()> {
        if self.cm_id(handle).0.qp_type == UD {
            let refusal = SidrReply {
                private_data: translate::private_data(data)?,
                ..SidrReply::with_status(sidr_status::REJECTED)
            };
            return self.act(handle, |connection| connection.answer(wire, refusal));
        }
        let reject =
            Reject { private_data: translate::private_data(data)?, ..Reject::because(reason) };
        self.act(handle, |connection| connection.reject(wire, reject))
    }

    pub fn disconnect(&mut self, wire: &mut Sender, handle: Handle) -> io::Result<()> {
        self.act(handle, |connection| {
            connection.disconnect(wire);
            Ok(())
        })
    }

    /// The program has seen data arrive on the connection.
    pub fn establish(&mut self, wire: &mut Sender, handle: Handle) -> io::Result<()> {
        if self.connection(handle).is_some_and(|c| c.state == State::Established) {
            return Err(errno(libc::EISCONN));
        }
        self.act(handle, |connection| connection.establish(wire))?;
        self.post(handle, translate::bare_event(event::ESTABLISHED, 0));
        Ok(())
    }

    pub fn qp_attributes(&self, handle: Handle, state: u32) -> io::Result<QpAttr> {
        let cm_id = &self.ids[&handle];
        require(cm_id.device.is_some())?;
        describe::qp_attributes(cm_id, self.connection(handle), state)
    }

    fn connection(&self, handle: Handle) -> Option<&Connection> {
        self.manager.get(self.ids[&handle].connection?)
    }

    fn act(
        &mut self,
        handle: Handle,
        action: impl FnOnce(&mut Connection) -> Result<(), WrongState>,
    ) -> io::Result<()> {
        let connection = self.cm_id(handle).0.connection;
        require(connection.and_then(|id| self.manager.update(id, action)) == Some(Ok(())))
    }

    /// Tells each ID that is tied to a device, once, that it has gone.
    pub fn remove_device(&mut self, guid: [u8; 8]) {
        if !self.platform.remove_device(guid) {
            return;
        }
        let tied = self.ids.iter().filter(|(_, id)| id.device.is_some_and(|it| it.guid == guid));
        for handle in tied.map(|(handle, _)| *handle).collect::<Vec<_>>() {
            self.post(handle, translate::bare_event(event::DEVICE_REMOVAL, 0));
        }
    }

    /// Turns a report of the connection manager into an event.
    pub fn take_report(&mut self, wire: &mut Sender, connection: CommId, report: Report) {
        match report {
            Report::Opened(opening) => self.give_to_listener(wire, connection, &opening),
            Report::Changed(notice) => self.notify(connection, notice),
        }
    }

    fn notify(&mut self, connection: CommId, notice: Notice) {
        let Some(&handle) = self.owners.get(&connection) else {
            return;
        };
        let (cm_id, _) = self.cm_id(handle);
        let event = translate::notice_event(cm_id, notice);
        match (cm_id.stage, event.kind) {
            (Stage::Disconnected, event::TIMEWAIT_EXIT) => {}
            (Stage::Disconnected, _) | (_, event::TIMEWAIT_EXIT) => return,
            (_, event::DISCONNECTED) => cm_id.stage = Stage::Disconnected,
            _ => {}
        }
        self.post(handle, event);
    }

    /// Gives a request or a SIDR_REQ to its listener, under a new ID.
    fn give_to_listener(&mut self, wire: &mut Sender, connection: CommId, opening: &Message) {
        let (ip, request) = match opening {
            Message::Request(request) if request.transport == RELIABLE_CONNECTION => {
                (IpRequest::parse(request.service_id, &request.private_data), Some(request))
            }
            Message::SidrRequest(lookup) => {
                (IpRequest::parse(lookup.service_id, &lookup.private_data), None)
            }
            _ => (None, None),
        };
        let qp_type = request.map_or(UD, |_| RC);
        let found = ip.and_then(|ip| {
            let device = self.platform.local(ip.destination.ip()).filter(|it| it.port_is_up)?;
            Some((self.listener(&ip, qp_type)?, device, ip))
        });
        let Some((listening, device, ip)) = found else {
            return self.reject_unknown_service(wire, connection);
        };
        let (listener, _) = self.cm_id(listening);
        let Some(backlog) = listener.backlog.checked_sub(1) else {
            // The peer will repeat its request, and by then there may be room.
            return self.manager.forget(wire, connection);
        };
        listener.backlog = backlog;
        let (channel, uid) = (listener.channel, listener.uid);
        let mut cm_id = CmId::new(channel, 0, ip.space, qp_type);
        (cm_id.local, cm_id.remote) = (Some(ip.destination), Some(ip.source));
        cm_id.traffic_class = request.map_or(listener.traffic_class, |r| r.traffic_class);
        cm_id.device = Some(LocalAddress { mtu: request.map_or(device.mtu, |r| r.mtu), ..device });
        let id = self.insert(cm_id);
        self.attach(id, connection);
        let event = translate::request_event(&ip, request);
        self.enqueue(channel, listening, Event { uid, id, ..event });
    }

    fn listener(&self, ip: &IpRequest, qp_type: u8) -> Option<Handle> {
        let service = (ip.space, ip.destination.port());
        let on_port = self.listeners.range((service, 0)..=(service, Handle::MAX));
        on_port.map(|(_, handle)| *handle).find(|handle| {
            let cm_id = &self.ids[handle];
            cm_id.listens_on(ip.destination.ip()) && [qp_type, ANY_QP_TYPE].contains(&cm_id.qp_type)
        })
    }

    fn reject_unknown_service(&mut self, wire: &mut Sender, id: CommId) {
        self.manager.update(id, |connection| {
            let reject = Reject::because(reject_reason::INVALID_SERVICE_ID);
            let refusal = SidrReply::with_status(sidr_status::UNSUPPORTED);
            connection.reject(wire, reject).or_else(|_| connection.answer(wire, refusal))
        });
        self.manager.abandon(wire, id);
    }

    fn post(&mut self, id: Handle, event: Event) {
        let CmId { channel, uid, .. } = self.ids[&id];
        if uid != 0 {
            self.enqueue(channel, id, Event { uid, id, ..event });
        }
    }

    fn enqueue(&mut self, channel: ChannelId, handle: Handle, event: Event) {
        if let Some(channel) = self.channels.get_mut(&channel) {
            channel.push((handle, event));
        }
    }
}
