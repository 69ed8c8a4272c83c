//! The port's GID table: one RoCE v2 GID for each address of this machine.
#![expect(unsafe_code, reason = "calls getifaddrs")]

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{iter, ptr};

use crate::model::GID_TABLE_LENGTH;

const LOOPBACK_NAME: &str = "lo";
const LOOPBACK_INDEX: u32 = 1;

/// An entry of the GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// An IPv4 address is mapped into IPv6.
    pub address: Ipv6Addr,
    pub interface: String,
    pub interface_index: u32,
}

impl Gid {
    fn on_loopback(address: Ipv6Addr) -> Self {
        Self { address, interface: LOOPBACK_NAME.into(), interface_index: LOOPBACK_INDEX }
    }

    /// Programs take the first GID that they find, so the most ordinary ones come first.
    fn rank(&self) -> (bool, bool, bool) {
        let address = self.address.to_canonical();
        (self.address.is_unicast_link_local(), address.is_ipv6(), address.is_loopback())
    }
}

/// The table for this machine. It has 127.0.0.1 even where no interface is up.
pub fn local_table() -> Vec<Gid> {
    let mut table = interface_addresses();
    let loopback = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
    if table.iter().all(|gid| gid.address != loopback) {
        table.push(Gid::on_loopback(loopback));
    }
    table.sort_by_key(Gid::rank);
    table.truncate(GID_TABLE_LENGTH as usize);
    table
}

/// The table of a port whose interface has been given no address.
pub fn link_local_table() -> Vec<Gid> {
    const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;
    let address = LINK_LOCAL_PREFIX | u128::from(u64::from_be_bytes(crate::model::GUID));
    vec![Gid::on_loopback(address.into())]
}

fn interface_addresses() -> Vec<Gid> {
    let mut list = ptr::null_mut();
    // SAFETY: it stores one pointer.
    if unsafe { libc::getifaddrs(&raw mut list) } != 0 {
        return Vec::new();
    }
    // SAFETY: each link of the list is null or valid until it is freed.
    let follow = |link: *mut libc::ifaddrs| unsafe { link.as_ref() };
    let entries = iter::successors(follow(list), |entry| follow(entry.ifa_next));
    // SAFETY: the entries come from getifaddrs.
    let table = entries.filter_map(|entry| unsafe { gid_of(entry) }).collect();
    // SAFETY: nothing borrows from the list any more.
    unsafe { libc::freeifaddrs(list) };
    table
}

/// # Safety
/// `entry` must be as `getifaddrs` made it.
unsafe fn gid_of(entry: &libc::ifaddrs) -> Option<Gid> {
    let socket = entry.ifa_addr;
    // SAFETY: the address is null or of the type that its family names.
    let address = unsafe {
        match i32::from(socket.as_ref()?.sa_family) {
            libc::AF_INET => {
                IpAddr::from((*socket.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes())
            }
            libc::AF_INET6 => {
                IpAddr::from((*socket.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
            }
            _ => return None,
        }
    };
    // SAFETY: the name is a C string.
    let (name, interface_index) =
        unsafe { (CStr::from_ptr(entry.ifa_name), libc::if_nametoindex(entry.ifa_name)) };
    // An alias, such as eth0:1, belongs to the interface before the colon.
    let interface = name.to_str().ok()?.split(':').next()?.to_owned();
    Some(Gid { address: from_ip(address), interface, interface_index })
}

/// The GID that serves `address`. All of 127.0.0.0/8 is local, and has the one of 127.0.0.1.
pub fn serving(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) if address.is_loopback() => Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
        _ => from_ip(address),
    }
}

/// The GID that stands for `address`.
pub fn from_ip(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
