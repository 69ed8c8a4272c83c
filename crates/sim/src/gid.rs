//! The port's GID table.

use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::model::{GID_TABLE_LENGTH, GUID};
use crate::netdev::{Netdev, Netdevs};

const LOOPBACK_NAME: &str = "lo";
const LOOPBACK_INDEX: u32 = 1;

/// Numbered as in `enum ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidType {
    RoceV1 = 1,
    RoceV2 = 2,
}

/// An entry of the GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    /// An IPv4 address is mapped into IPv6.
    pub address: Ipv6Addr,
    pub gid_type: GidType,
    pub interface: String,
    pub interface_index: u32,
}

impl Gid {
    fn new(address: Ipv6Addr, gid_type: GidType, netdev: &Netdev) -> Self {
        Self { address, gid_type, interface: netdev.name.clone(), interface_index: netdev.index }
    }

    fn on_loopback(address: Ipv6Addr) -> Self {
        let (interface, interface_index) = (LOOPBACK_NAME.into(), LOOPBACK_INDEX);
        Self { address, gid_type: GidType::RoceV2, interface, interface_index }
    }

    /// Programs take the first GID that they find, so the most ordinary ones come first.
    fn rank(&self) -> (bool, bool, bool) {
        let address = self.address.to_canonical();
        (self.address.is_unicast_link_local(), address.is_ipv6(), address.is_loopback())
    }
}

/// An entry keeps its index for as long as it exists, so the table can have holes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GidTable(Vec<Option<Gid>>);

impl GidTable {
    /// A RoCE v2 GID for each address of this machine, and for 127.0.0.1 even if that is missing.
    pub fn of_machine() -> Self {
        let netdevs = Netdevs::list().map(|netdevs| netdevs.by_index).unwrap_or_default();
        let mut gids = Vec::new();
        for netdev in netdevs.values() {
            let gid = |&(ip, _): &_| Gid::new(from_ip(ip), GidType::RoceV2, netdev);
            gids.extend(netdev.addresses.iter().map(gid));
        }
        let loopback = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
        if gids.iter().all(|gid| gid.address != loopback) {
            gids.push(Gid::on_loopback(loopback));
        }
        gids.sort_by_key(Gid::rank);
        Self(gids.into_iter().take(GID_TABLE_LENGTH as usize).map(Some).collect())
    }

    /// The table of a port whose interface has been given no address.
    pub fn link_local() -> Self {
        Self(vec![Some(Gid::on_loopback(link_local(GUID)))])
    }

    /// Keeps the table as Linux does: a v1 and a v2 entry for the MAC's link-local address, and
    /// then such a pair for each address, in the first free places. True if an address has changed.
    pub fn follow(&mut self, netdev: &Netdev) -> bool {
        let default = link_local(eui64(netdev.mac));
        let ips = netdev.addresses.iter().map(|&(ip, _)| from_ip(ip));
        let wanted: Vec<_> = iter::once(default).chain(ips).collect();
        let mut changed = false;
        for entry in &mut self.0 {
            changed |= entry.take_if(|gid| !wanted.contains(&gid.address)).is_some();
            entry.iter_mut().for_each(|gid| gid.interface.clone_from(&netdev.name));
        }
        for address in wanted {
            for gid_type in [GidType::RoceV1, GidType::RoceV2] {
                changed |= self.insert(Gid::new(address, gid_type, netdev));
            }
        }
        changed
    }

    /// False if the table has it already, or is full.
    fn insert(&mut self, gid: Gid) -> bool {
        let free = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        if free == GID_TABLE_LENGTH as usize || self.iter().any(|(_, other)| *other == gid) {
            return false;
        }
        self.0.resize(self.0.len().max(free + 1), None);
        self.0[free] = Some(gid);
        true
    }

    pub fn get(&self, index: usize) -> Option<&Gid> {
        self.0.get(index)?.as_ref()
    }

    /// The entries in use, with their indices.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &Gid)> {
        (0..=u8::MAX).zip(&self.0).filter_map(|(index, gid)| Some((index, gid.as_ref()?)))
    }

    pub fn contains(&self, address: Ipv6Addr) -> bool {
        self.iter().any(|(_, gid)| gid.address == address)
    }
}

/// The modified EUI-64 of a MAC address, which is also the node GUID.
pub fn eui64([a, b, c, d, e, f]: [u8; 6]) -> [u8; 8] {
    [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}

fn link_local(eui64: [u8; 8]) -> Ipv6Addr {
    const PREFIX: u128 = 0xfe80 << 112;
    (PREFIX | u128::from(u64::from_be_bytes(eui64))).into()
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

#[cfg(test)]
mod tests {
    use super::*;

    fn netdev(addresses: impl IntoIterator<Item = [u8; 4]>) -> Netdev {
        let addresses = addresses.into_iter().map(|ip| (ip.into(), 24)).collect();
        Netdev { mac: [2, 0, 0, 0, 0, 9], addresses, ..Netdev::default() }
    }

    fn v2_entries(table: &GidTable) -> Vec<String> {
        let entries = table.iter().filter(|(_, gid)| gid.gid_type == GidType::RoceV2);
        entries.map(|(index, gid)| format!("{index} {}", gid.address.to_canonical())).collect()
    }

    #[test]
    fn an_entry_keeps_its_index_and_a_new_one_fills_the_first_hole() {
        let mut table = GidTable::default();
        assert!(table.follow(&netdev([[192, 0, 2, 1], [192, 0, 2, 2]])));
        assert_eq!(v2_entries(&table), ["1 fe80::ff:fe00:9", "3 192.0.2.1", "5 192.0.2.2"]);
        assert!(table.follow(&netdev([[192, 0, 2, 2]])));
        assert_eq!(v2_entries(&table), ["1 fe80::ff:fe00:9", "5 192.0.2.2"]);
        assert!(table.follow(&netdev([[192, 0, 2, 2], [192, 0, 2, 3]])));
        assert_eq!(v2_entries(&table), ["1 fe80::ff:fe00:9", "3 192.0.2.3", "5 192.0.2.2"]);
    }

    #[test]
    fn addresses_that_do_not_fit_are_left_out() {
        let (mut table, netdev) = (GidTable::default(), netdev((0..200).map(|n| [192, 0, 2, n])));
        assert!(table.follow(&netdev) && !table.follow(&netdev));
        assert_eq!(table.iter().count(), GID_TABLE_LENGTH as usize);
    }
}
