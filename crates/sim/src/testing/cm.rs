//! Processes on one fabric, driven by their commands, on virtual time and a wire that the test holds.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bnxt_re::abi::rdma_cm::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cm::{ChannelId, LocalAddress, Management, Platform, UserMemory};
use crate::gsi::Datagram;
use crate::link::{Fabric, Link, StationId};

pub const UID: u64 = 0x1234;
pub const CLIENT_QP: u32 = 0x11;
pub const SERVER_QP: u32 = 0x22;
pub const SERVICE: &str = "127.0.0.1:7471";

/// Memory in which an address is an index.
struct Buffer(RefCell<[u8; 512]>);

impl UserMemory for Buffer {
    fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.0.borrow()[address as usize..][..bytes.len()]);
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.borrow_mut()[address as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

pub type Errno = i32;

pub struct Process {
    pub management: Management,
    pub channel: ChannelId,
    readable: Arc<AtomicBool>,
    station: StationId,
    memory: Buffer,
    pub now: Instant,
}

pub fn address(text: &str) -> InetAddress {
    text.parse::<SocketAddr>().unwrap().into()
}

pub fn param(qp_num: u32, private_data: &[u8]) -> ConnParam {
    ConnParam {
        qp_num,
        private_data: padded(private_data).unwrap(),
        private_data_len: private_data.len() as u8,
        valid: 1,
        ..ConnParam::default()
    }
}

pub fn param_of<T: FromBytes>(event: &Event) -> T {
    T::read_from_prefix(&event.param).unwrap().0
}

/// The addresses of a device whose port is up and has the MTU 4096.
pub fn device(addresses: &[&str]) -> Vec<LocalAddress> {
    let local = |(gid_index, text): (u8, &&str)| LocalAddress {
        ip: text.parse().unwrap(),
        gid_index,
        guid: [1; 8],
        mtu: 5,
        port_is_up: true,
    };
    (0..).zip(addresses).map(local).collect()
}

/// `N` processes of a user who is not root.
pub fn processes<const N: usize>() -> [Process; N] {
    in_namespaces([(0, "192.0.2.1"); N])
}

/// Processes that each have a network namespace's number, and its address besides loopback's.
pub fn in_namespaces<const N: usize>(namespaces: [(u32, &str); N]) -> [Process; N] {
    let (fabric, now) = (Fabric::private().unwrap(), Instant::now());
    namespaces.map(|(namespace, address)| {
        let station = Link::attach(&fabric, None).unwrap().station;
        station.set_namespace(namespace);
        let id = station.id();
        let mut management = Management::new(Platform::new(station, false));
        management.set_addresses(device(&[address, "127.0.0.1", "::1"]));
        let readable = Arc::new(AtomicBool::new(false));
        let signal = readable.clone();
        Process {
            channel: management.open(Box::new(move |ready| signal.store(ready, Relaxed))),
            management,
            readable,
            station: id,
            memory: Buffer(RefCell::new([0; 512])),
            now,
        }
    })
}

impl Process {
    /// Every reply is at address 0.
    pub fn ask<R: FromBytes>(
        &mut self,
        command: u32,
        body: impl IntoBytes + Immutable,
    ) -> Result<R, Errno> {
        let header = CommandHeader {
            command,
            in_size: size_of_val(&body) as u16,
            out_size: size_of::<R>() as u16,
        };
        let written = [header.as_bytes(), body.as_bytes()].concat();
        let outcome = self.management.write(self.channel, &written, &self.memory, self.now);
        outcome.map_err(|error| error.raw_os_error().unwrap())?;
        Ok(R::read_from_prefix(&*self.memory.0.borrow()).unwrap().0)
    }

    pub fn query<R: FromBytes>(
        &mut self,
        command: u32,
        id: u32,
        argument: u32,
    ) -> Result<R, Errno> {
        self.ask(command, Query { response: 0, id, argument })
    }

    pub fn create(&mut self, port_space: u16) -> u32 {
        let create = CreateId { uid: UID, port_space, ..CreateId::default() };
        self.ask::<Id>(command::CREATE_ID, create).unwrap().id
    }

    pub fn destroy(&mut self, id: u32) -> u32 {
        self.query(command::DESTROY_ID, id, 0).unwrap()
    }

    pub fn set_option(
        &mut self,
        id: u32,
        (level, name): (u32, u32),
        bytes: &[u8],
    ) -> Result<(), Errno> {
        self.memory.write(0, bytes).unwrap();
        let length = bytes.len() as u32;
        self.ask(command::SET_OPTION, SetOption { value: 0, id, level, name, length })
    }

    pub fn bind(&mut self, id: u32, text: &str) -> Result<(), Errno> {
        self.ask(command::BIND_IP, BindIp { response: 0, address: address(text), id })
    }

    pub fn listen(&mut self, space: u16, text: &str, backlog: u32) -> u32 {
        let id = self.create(space);
        self.bind(id, text).unwrap();
        self.ask::<()>(command::LISTEN, IdAndValue { id, value: backlog }).unwrap();
        id
    }

    pub fn resolve(&mut self, space: u16, text: &str) -> u32 {
        let id = self.create(space);
        let resolve = ResolveIp { destination: address(text), id, ..ResolveIp::default() };
        self.ask::<()>(command::RESOLVE_IP, resolve).unwrap();
        id
    }

    pub fn route(&mut self, space: u16, text: &str) -> u32 {
        let id = self.resolve(space, text);
        self.expect(event::ADDR_RESOLVED, 0);
        self.ask::<()>(command::RESOLVE_ROUTE, IdAndValue { id, value: 1 }).unwrap();
        self.expect(event::ROUTE_RESOLVED, 0);
        id
    }

    pub fn connect(&mut self, id: u32, param: ConnParam) -> Result<(), Errno> {
        self.ask(command::CONNECT, Connect { param, id, reserved: 0 })
    }

    pub fn call(&mut self, space: u16, text: &str) -> u32 {
        let id = self.route(space, text);
        self.connect(id, param(CLIENT_QP, b"hello")).unwrap();
        id
    }

    pub fn accept(&mut self, id: u32, param: ConnParam) -> Result<(), Errno> {
        self.ask(command::ACCEPT, Accept { uid: UID, param, id, reserved: 0 })
    }

    pub fn disconnect(&mut self, id: u32) {
        self.ask::<()>(command::DISCONNECT, Id { id }).unwrap();
    }

    pub fn event(&mut self) -> Option<Event> {
        let readable = self.readable.load(Relaxed);
        let outcome = self.ask(command::GET_EVENT, GetEvent { response: 0 });
        assert_eq!(outcome.as_ref().err(), (!readable).then_some(&libc::EAGAIN));
        outcome.ok()
    }

    #[track_caller]
    pub fn expect(&mut self, kind: u32, status: i32) -> Event {
        let event = self.event().expect("an event");
        assert_eq!((event.kind, event.status, event.uid), (kind, status, UID));
        event
    }
}

/// Lets `span` pass. Each datagram arrives as many times as `copies` says.
pub fn run_over(
    processes: &mut [&mut Process],
    span: Duration,
    mut copies: impl FnMut(&Datagram) -> usize,
) {
    let end = processes[0].now + span;
    loop {
        while let Some((from, mut datagram)) = next_datagram(processes) {
            let to = std::mem::replace(&mut datagram.route.station, from);
            std::mem::swap(&mut datagram.route.local, &mut datagram.route.remote);
            let count = copies(&datagram);
            for receiver in processes.iter_mut().filter(|process| process.station == to) {
                (0..count)
                    .for_each(|_| receiver.management.receive(datagram.clone(), receiver.now));
            }
        }
        let deadlines = processes.iter().filter_map(|process| process.management.deadline());
        let next = deadlines.min().filter(|next| *next <= end);
        for process in processes.iter_mut() {
            process.now = next.unwrap_or(end).max(process.now);
            process.management.expire(process.now);
        }
        if next.is_none() {
            return;
        }
    }
}

fn next_datagram(processes: &mut [&mut Process]) -> Option<(StationId, Datagram)> {
    processes.iter_mut().find_map(|process| Some((process.station, process.management.transmit()?)))
}

/// Lets `seconds` pass on a perfect wire.
pub fn run(processes: &mut [&mut Process], seconds: u64) {
    run_over(processes, Duration::from_secs(seconds), |_| 1);
}

/// Returns the client's and the server's ID.
pub fn establish(client: &mut Process, server: &mut Process) -> (u32, u32) {
    server.listen(port_space::TCP, SERVICE, 0);
    let active = client.call(port_space::TCP, SERVICE);
    run(&mut [client, server], 0);
    let passive = server.expect(event::CONNECT_REQUEST, 0).id;
    server.accept(passive, param(SERVER_QP, b"")).unwrap();
    run(&mut [client, server], 0);
    client.expect(event::CONNECT_RESPONSE, 0);
    client.accept(active, ConnParam::default()).unwrap();
    run(&mut [client, server], 0);
    server.expect(event::ESTABLISHED, 0);
    (active, passive)
}
