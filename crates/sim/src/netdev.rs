//! The machine's network interfaces, as rtnetlink tells of them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::FromBytes;

use crate::netlink::{self, Header, find, find_text, find_value};
use crate::reserved::Reserved;

/// The longest datagram that the kernel makes of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
const GROUPS: i32 = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Netdev {
    pub index: u32,
    pub name: String,
    /// Zero unless it is Ethernet.
    pub mac: [u8; 6],
    pub mtu: u32,
    /// It is up and has a carrier.
    pub is_up: bool,
    /// With their prefix lengths, oldest first.
    pub addresses: Vec<(IpAddr, u8)>,
}

/// `struct ifinfomsg`.
#[derive(FromBytes)]
#[repr(C)]
struct LinkMessage {
    family: u8,
    _kind: [u8; 3],
    index: u32,
    flags: i32,
    _changed: u32,
}

/// `struct ifaddrmsg`.
#[derive(FromBytes)]
#[repr(C)]
struct AddressMessage {
    _family: u8,
    prefix_length: u8,
    _flags_and_scope: u16,
    index: u32,
}

/// The interfaces of the network namespace in which this was made.
pub struct Netdevs {
    pub by_index: BTreeMap<u32, Netdev>,
    /// Readable when there is news.
    pub socket: Arc<Reserved<OwnedFd>>,
    datagram: Vec<u8>,
    unread: VecDeque<(u16, Vec<u8>)>,
}

impl Netdevs {
    /// The interfaces as they are now.
    pub fn list() -> io::Result<Self> {
        Self::open(0)
    }

    /// The interfaces, which [`advance`](Self::advance) keeps up to date.
    pub fn monitor() -> io::Result<Self> {
        Self::open(GROUPS)
    }

    fn open(groups: i32) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        let mut netdevs = Self {
            by_index: BTreeMap::new(),
            socket: Arc::new(Reserved::new(socket)),
            datagram: Vec::with_capacity(DATAGRAM_BYTES),
            unread: VecDeque::new(),
        };
        netdevs.reload()?;
        Ok(netdevs)
    }

    pub fn named(&self, name: &str) -> io::Result<&Netdev> {
        self.by_index.values().find(|netdev| netdev.name == name).ok_or_else(|| {
            let names: Vec<_> = self.by_index.values().map(|netdev| &*netdev.name).collect();
            let message =
                format!("there is no network interface {name}, only {}", names.join(", "));
            io::Error::new(io::ErrorKind::NotFound, message)
        })
    }

    /// Takes in one piece of news, so that a link that flaps is seen to. False if there is none.
    pub fn advance(&mut self) -> bool {
        match self.next_message(RecvFlags::DONTWAIT) {
            Ok((kind, body)) => _ = self.apply(kind, &body),
            Err(Errno::NOBUFS) => return self.reload().is_ok(),
            Err(_) => return false,
        }
        true
    }

    /// Starts from nothing, until no news has been lost meanwhile.
    fn reload(&mut self) -> io::Result<()> {
        loop {
            while matches!(self.next_message(RecvFlags::DONTWAIT), Ok(_) | Err(Errno::NOBUFS)) {}
            self.by_index.clear();
            if self.dump(libc::RTM_GETLINK)? && self.dump(libc::RTM_GETADDR)? {
                return Ok(());
            }
        }
    }

    /// False if news has been lost.
    fn dump(&mut self, kind: u16) -> io::Result<bool> {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        let request = Header { kind, flags, ..Header::default() };
        let all_families = request.with(&[0; size_of::<LinkMessage>()]);
        net::send(&**self.socket, &all_families, SendFlags::empty())?;
        let mut is_whole = true;
        loop {
            match self.next_message(RecvFlags::empty()) {
                Ok((kind, _)) if i32::from(kind) == libc::NLMSG_DONE => return Ok(is_whole),
                Ok((kind, body)) if i32::from(kind) == libc::NLMSG_ERROR => {
                    let errno = i32::read_from_prefix(&body).map_or(libc::EIO, |(it, _)| -it);
                    return Err(io::Error::from_raw_os_error(errno));
                }
                Ok((kind, body)) => _ = self.apply(kind, &body),
                Err(Errno::NOBUFS) => is_whole = false,
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn next_message(&mut self, flags: RecvFlags) -> Result<(u16, Vec<u8>), Errno> {
        loop {
            if let Some(message) = self.unread.pop_front() {
                return Ok(message);
            }
            self.datagram.clear();
            retry_on_intr(|| net::recv(&**self.socket, spare_capacity(&mut self.datagram), flags))?;
            let messages = netlink::messages(&self.datagram);
            self.unread.extend(messages.map(|(header, body)| (header.kind, body.to_vec())));
        }
    }

    fn apply(&mut self, kind: u16, body: &[u8]) -> Option<()> {
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.apply_link(kind, body),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.apply_address(kind, body),
            _ => None,
        }
    }

    fn apply_link(&mut self, kind: u16, body: &[u8]) -> Option<()> {
        // A bridge tells of its ports with the same messages, under its own family.
        let (link, attributes) =
            LinkMessage::read_from_prefix(body).ok().filter(|(link, _)| link.family == 0)?;
        if kind == libc::RTM_DELLINK {
            return self.by_index.remove(&link.index).map(drop);
        }
        let name = find_text(attributes, libc::IFLA_IFNAME)?;
        let mtu = find_value(attributes, libc::IFLA_MTU)?;
        let netdev = self.by_index.entry(link.index).or_default();
        (netdev.index, netdev.name, netdev.mtu) = (link.index, name, mtu);
        netdev.mac = find_value(attributes, libc::IFLA_ADDRESS).unwrap_or_default();
        netdev.is_up = link.flags & libc::IFF_LOWER_UP != 0;
        Some(())
    }

    fn apply_address(&mut self, kind: u16, body: &[u8]) -> Option<()> {
        let (message, attributes) = AddressMessage::read_from_prefix(body).ok()?;
        // On a point-to-point link IFA_ADDRESS is the peer's.
        let bytes = find(attributes, libc::IFA_LOCAL).or(find(attributes, libc::IFA_ADDRESS))?;
        let ip = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        let ip = ip.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
        let address = (ip, message.prefix_length);
        let addresses = &mut self.by_index.get_mut(&message.index)?.addresses;
        if kind == libc::RTM_DELADDR {
            addresses.retain(|other| *other != address);
        } else if !addresses.contains(&address) {
            addresses.push(address);
        }
        Some(())
    }
}
