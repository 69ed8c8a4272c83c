//! All the state of one adapter.

use std::iter;
use std::time::Instant;

use crate::cm::{LocalAddress, Management, Platform};
use crate::gid::Gid;
use crate::kernel::{Kernel, Sysfs};
use crate::model::{GUID, MTU_4096};
use crate::nic::Nic;
use crate::os;
use crate::qp1::{self, Qp1};

pub struct Device {
    pub kernel: Kernel,
    pub nic: Nic,
    pub sysfs: Sysfs,
    pub management: Management,
    qp1: Qp1,
}

impl Device {
    pub fn new(kernel: Kernel, nic: Nic) -> Self {
        let management = Management::new(Platform::new(nic.station.clone(), os::is_privileged()));
        let mut device =
            Self { kernel, nic, sysfs: Sysfs::default(), management, qp1: Qp1::default() };
        device.refresh_sysfs();
        device
    }

    /// Call this after changing anything that sysfs shows.
    pub fn refresh_sysfs(&mut self) {
        self.sysfs = Sysfs::new(&self.kernel.driver, self.nic.port.is_up);
        let gids = self.kernel.driver.gids.iter();
        match self.kernel.is_removed() {
            true => self.management.remove_device(),
            false => {
                let local = |(gid_index, gid): (u8, &Gid)| LocalAddress {
                    ip: gid.address.to_canonical(),
                    gid_index,
                    guid: GUID,
                    mtu: MTU_4096,
                    port_is_up: self.nic.port.is_up,
                };
                self.management.set_addresses((0..=u8::MAX).zip(gids).map(local).collect())
            }
        }
    }

    pub fn is_paused(&self) -> bool {
        self.nic.resources.switches.paused
    }

    /// Does one round of work. False if there was none, or it must wait for the link.
    pub fn run(&mut self, now: Instant) -> bool {
        // Before the other QPs too, which could keep the link full.
        let sent = self.send_management();
        let worked = self.nic.run(now, |sender, packet| {
            if let Some(datagram) = qp1::unpack(sender, packet) {
                self.management.receive(datagram, now);
            }
        });
        if self.management.deadline().is_some_and(|due| due <= now) {
            self.management.expire(now);
        }
        self.send_management() || sent || worked
    }

    fn send_management(&mut self) -> bool {
        let new = iter::from_fn(|| self.management.transmit());
        self.qp1.send(&mut self.nic.port, new)
    }

    /// When [`run`](Self::run) may next have work that no doorbell, command or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        self.nic.deadline().into_iter().chain(self.management.deadline()).min()
    }

    /// Whether a thread may be asleep until a frame comes.
    pub fn has_sleepers(&self) -> bool {
        self.nic.resources.cqs.values().any(|cq| cq.is_armed())
    }

    /// A store of `value` to `address`.
    pub fn ring(&mut self, address: usize, value: u64) {
        match self.kernel.register(address) {
            Some(register) => self.nic.ring(&register, value),
            None if self.kernel.is_removed() => {}
            None => {
                let message =
                    format_args!("doorbell {value:#018x}: {address:#x} is in no doorbell page");
                self.nic.resources.log.malformed(message);
            }
        }
    }

    /// Whether a packet waits for room in a ring.
    pub fn is_held_back(&self) -> bool {
        self.nic.is_held_back() || self.qp1.is_held_back()
    }
}
