//! All the state of one adapter: the NIC, the kernel above it and the link below.

use std::iter;
use std::time::Instant;

use bnxt_re_nic::Nic;
use bnxt_re_nic::wire::Packet;

use crate::cm::{LocalAddress, Management, Platform};
use crate::gid::Gid;
use crate::kernel::{Kernel, Sysfs};
use crate::link::Link;
use crate::model::MAC;
use crate::os;
use crate::qp1::{self, Qp1};

/// Frames taken before any is answered. One acknowledgement then covers several.
const BATCH: usize = 16;

pub struct Device {
    pub kernel: Kernel,
    pub nic: Nic,
    pub link: Link,
    pub sysfs: Sysfs,
    pub management: Management,
    /// Packets and timers stand still.
    pub is_paused: bool,
    /// New contexts get no doorbell callback.
    pub plain_doorbells: bool,
    qp1: Qp1,
}

impl Device {
    pub fn new(kernel: Kernel, nic: Nic, link: Link) -> Self {
        let mut device = Self {
            management: Management::new(Platform::new(link.station.clone(), os::is_privileged())),
            kernel,
            nic,
            link,
            sysfs: Sysfs::default(),
            is_paused: false,
            plain_doorbells: false,
            qp1: Qp1::default(),
        };
        device.refresh_sysfs();
        device
    }

    /// Call this after changing anything that sysfs shows.
    pub fn refresh_sysfs(&mut self) {
        let (driver, port_is_up) = (&self.kernel.driver, self.nic.is_link_up());
        self.sysfs = Sysfs::new(driver, self.kernel.abi_version, port_is_up);
        if driver.is_removed {
            return self.management.remove_device();
        }
        let local = |(gid_index, gid): (u8, &Gid)| LocalAddress {
            ip: gid.address.to_canonical(),
            gid_index,
            guid: driver.guid,
            mtu: driver.active_mtu,
            port_is_up,
        };
        self.management.set_addresses((0..=u8::MAX).zip(&driver.gids).map(local).collect())
    }

    /// Does one round of work. False if there was none, or it must wait for the link.
    pub fn run(&mut self, now: Instant) -> bool {
        if self.is_paused {
            self.kernel.handle_events(&mut self.nic);
            return false;
        }
        // Before the other QPs too, which could keep the link full.
        let mut sent = self.send_management();
        let received = self.receive(now);
        // An answer that is already here must not be taken for lost.
        if received < BATCH {
            self.nic.expire(now);
        }
        sent |= self.nic.transmit(&mut self.link.transmitter.link(None), now);
        self.kernel.handle_events(&mut self.nic);
        if self.management.deadline().is_some_and(|due| due <= now) {
            self.management.expire(now);
        }
        self.send_management() || sent || received > 0
    }

    /// Takes a batch of frames, and returns how many there were.
    fn receive(&mut self, now: Instant) -> usize {
        for count in 0..BATCH {
            let Some(frame) = self.link.receiver.receive() else {
                return count;
            };
            if let Some(packet) = Packet::parse(&frame)
                && self.nic.receive(&packet, MAC, now)
                && let Some(datagram) = qp1::unpack(frame.sender(), &packet)
            {
                self.management.receive(datagram, now);
            }
        }
        BATCH
    }

    fn send_management(&mut self) -> bool {
        let new = iter::from_fn(|| self.management.transmit());
        self.qp1.send(&mut self.nic, &mut self.link.transmitter, new)
    }

    /// When [`run`](Self::run) may next have work that no doorbell, command or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        let timers = [self.nic.deadline(), self.management.deadline()];
        timers
            .into_iter()
            .filter(|_| !self.is_paused)
            .chain([self.kernel.events.deadline()])
            .flatten()
            .min()
    }

    /// Whether a packet waits for room in a ring.
    pub fn is_held_back(&self) -> bool {
        !self.is_paused && (self.nic.is_held_back() || self.qp1.is_held_back())
    }
}
