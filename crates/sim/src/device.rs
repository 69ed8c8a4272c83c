//! All the state of one adapter.

use std::time::Instant;

use crate::kernel::{Kernel, Sysfs};
use crate::nic::Nic;

pub struct Device {
    pub kernel: Kernel,
    pub nic: Nic,
    pub sysfs: Sysfs,
}

impl Device {
    pub fn new(kernel: Kernel, nic: Nic) -> Self {
        let mut device = Self {
            kernel,
            nic,
            sysfs: Sysfs::default(),
        };
        device.refresh_sysfs();
        device
    }

    /// Call this after changing anything that sysfs shows.
    pub fn refresh_sysfs(&mut self) {
        self.sysfs = Sysfs::new(&self.kernel.driver, self.nic.port.is_up);
    }

    pub fn is_paused(&self) -> bool {
        self.nic.resources.switches.paused
    }

    /// Does one round of work. False if there was none, or it must wait for the link.
    pub fn run(&mut self, now: Instant) -> bool {
        self.nic.run(now, |_, _| {})
    }

    /// When [`run`](Self::run) may next have work that no doorbell, command or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        self.nic.deadline()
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
}
