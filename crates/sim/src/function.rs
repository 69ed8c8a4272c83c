//! One PCI function of the adapter, which is one RDMA device with one port.

use std::io;

use bnxt_re_nic::{Counters, Nic};

use crate::cm::LocalAddress;
use crate::counters::HW_COUNTERS;
use crate::gid::{self, Gid, GidTable, GidType};
use crate::kernel::{AsyncEvent, Kernel};
use crate::link::{Station, Totals};
use crate::model::{MTU_4096, PORT};
use crate::netdev::{Netdev, Netdevs};

/// The headers that Linux allows for in a frame: GRH, UDP, BTH, XRCETH, AtomicETH and ICRC.
const ROCE_OVERHEAD: u32 = 40 + 8 + 12 + 4 + 28 + 4;

pub struct Function {
    pub kernel: Kernel,
    pub nic: Nic,
    /// The interface that it follows, as last seen. Without one it has all of the machine's
    /// addresses, and takes packets for any.
    netdev: Option<Netdev>,
    /// The `hw_counters` of all processes that have this device.
    pub hw_counters: Totals,
    /// What has been added to them.
    published: Counters,
    slot: usize,
}

impl Function {
    pub fn new(
        mut kernel: Kernel,
        nic: Nic,
        station: &Station,
        netdev: Option<&Netdev>,
    ) -> io::Result<Self> {
        let driver = &mut kernel.driver;
        match netdev {
            Some(netdev) => driver.guid = gid::eui64(netdev.mac),
            None => driver.gids = GidTable::of_machine(),
        }
        let hw_counters = station.port_counters(netdev.map_or(0, |netdev| netdev.index))?;
        let (published, slot) = (Counters::default(), station.id().slot());
        let mut function = Self { kernel, nic, netdev: None, hw_counters, published, slot };
        netdev.inspect(|netdev| function.adopt(netdev));
        Ok(function)
    }

    /// Catches up with its interface, and is unplugged if that is gone. True if anything changed.
    pub fn follow(&mut self, netdevs: &Netdevs) -> bool {
        let Some(before) = &self.netdev else { return false };
        match netdevs.by_index.get(&before.index) {
            Some(netdev) if netdev == before => return false,
            Some(netdev) => self.adopt(netdev),
            None => {
                self.netdev = None;
                self.nic.set_link_up(false);
                self.kernel.remove_device(&mut self.nic);
            }
        }
        true
    }

    /// Takes on the state, MTU and addresses of an interface, with their events.
    fn adopt(&mut self, netdev: &Netdev) {
        self.netdev = Some(netdev.clone());
        let driver = &mut self.kernel.driver;
        driver.active_mtu = active_mtu(netdev.mtu);
        let gids_have_changed = driver.gids.follow(netdev);
        self.nic.set_gids(Some(driver.gids.iter().map(|(_, gid)| gid.address).collect()));
        self.set_port_up(netdev.is_up);
        if gids_have_changed {
            self.kernel.events.broadcast(AsyncEvent::GidChange, PORT.into());
        }
    }

    /// Takes the port down or up, with an event.
    pub fn set_port_up(&mut self, up: bool) {
        if self.nic.is_link_up() != up {
            self.nic.set_link_up(up);
            let event = if up { AsyncEvent::PortActive } else { AsyncEvent::PortError };
            self.kernel.events.broadcast(event, PORT.into());
        }
    }

    /// The addresses that the connection manager can use.
    pub fn addresses(&self) -> impl Iterator<Item = LocalAddress> {
        let driver = &self.kernel.driver;
        let usable = |(_, gid): &(u8, &Gid)| gid.gid_type == GidType::RoceV2 && !driver.is_removed;
        driver.gids.iter().filter(usable).map(|(gid_index, gid)| LocalAddress {
            ip: gid.address.to_canonical(),
            gid_index,
            guid: driver.guid,
            mtu: driver.active_mtu,
            port_is_up: self.nic.is_link_up(),
        })
    }

    /// Adds what the NIC has counted since the last call to the shared `hw_counters`.
    pub fn publish_counters(&mut self) {
        let counters = self.nic.counters();
        if counters != self.published {
            let growth =
                HW_COUNTERS.iter().map(|it| (it.value)(&counters) - (it.value)(&self.published));
            self.hw_counters.add(self.slot, growth);
            self.published = counters;
        }
    }
}

/// The code of the largest MTU that fits an interface's frames, or 0 if none does.
fn active_mtu(interface_mtu: u32) -> u8 {
    (1..=MTU_4096).rfind(|code| (128 << code) + ROCE_OVERHEAD <= interface_mtu).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_active_mtu_leaves_room_for_the_headers() {
        let mtus = [68, 352, 1119, 1120, 1500, 4191, 4192, 9000, 65536];
        assert_eq!(mtus.map(super::active_mtu), [0, 1, 2, 3, 3, 4, 5, 5, 5]);
    }
}
