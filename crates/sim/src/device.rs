//! All the state of one adapter: its functions, each a NIC with the kernel above it, and the link
//! below them.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use bnxt_re_nic::wire::{Headers, Packet};

use crate::cm::{Management, Platform};
use crate::function::Function;
use crate::kernel::Sysfs;
use crate::link::Link;
use crate::model::MAC;
use crate::netdev::Netdevs;
use crate::os;
use crate::qp1::{self, Qp1};
use crate::summary::Contribution;

/// Frames taken before any is answered. One acknowledgement then covers several.
const BATCH: usize = 16;

pub struct Device {
    /// There is at least one.
    pub functions: Vec<Function>,
    pub link: Link,
    pub sysfs: Arc<Sysfs>,
    pub management: Management,
    /// Packets and timers stand still.
    pub is_paused: bool,
    /// New contexts get no doorbell callback.
    pub plain_doorbells: bool,
    /// Present if the functions follow interfaces.
    pub netdevs: Option<Netdevs>,
    pub summary: Option<Contribution>,
    qp1: Qp1,
    /// The function that last sent goes last, so that none can keep the link full.
    last_sender: usize,
}

impl Device {
    pub fn new(functions: Vec<Function>, link: Link) -> Self {
        let mut device = Self {
            management: Management::new(Platform::new(link.station.clone(), os::is_privileged())),
            functions,
            link,
            sysfs: Arc::new(Sysfs::new()),
            is_paused: false,
            plain_doorbells: false,
            netdevs: None,
            summary: None,
            qp1: Qp1::default(),
            last_sender: 0,
        };
        device.refresh_sysfs();
        device
    }

    /// Call this after changing anything that sysfs shows.
    pub fn refresh_sysfs(&mut self) {
        let mut sysfs = Sysfs::new();
        for Function { kernel, nic, .. } in &self.functions {
            match kernel.driver.is_removed {
                true => self.management.remove_device(kernel.driver.guid),
                false => sysfs.add_device(&kernel.driver, kernel.abi_version, nic.is_link_up()),
            }
        }
        self.sysfs = Arc::new(sysfs);
        self.management.set_addresses(self.functions.iter().flat_map(Function::addresses).collect())
    }

    /// Has the functions catch up with their interfaces.
    pub fn follow_netdevs(&mut self) {
        let Some(netdevs) = &mut self.netdevs else { return };
        let mut changed = false;
        while netdevs.advance() {
            self.functions.iter_mut().for_each(|function| changed |= function.follow(netdevs));
        }
        if changed {
            self.refresh_sysfs();
        }
    }

    /// Does one round of work. False if there was none, or it must wait for the link.
    pub fn run(&mut self, now: Instant) -> bool {
        let mut has_worked = false;
        if !self.is_paused {
            // Before the other QPs too, which could keep the link full.
            has_worked = self.send_management();
            let received = self.receive(now);
            // An answer that is already here must not be taken for lost.
            if received < BATCH {
                self.functions.iter_mut().for_each(|function| function.nic.expire(now));
            }
            has_worked |= self.transmit(now) || received > 0;
            if self.management.deadline().is_some_and(|due| due <= now) {
                self.management.expire(now);
            }
            has_worked |= self.send_management();
        }
        for function in &mut self.functions {
            function.kernel.handle_events(&mut function.nic);
        }
        has_worked
    }

    /// Adds what the rounds have counted to the totals that other processes see.
    pub fn publish_counters(&mut self) {
        self.functions.iter_mut().for_each(Function::publish_counters);
        if let Some(summary) = &mut self.summary {
            summary.publish(&self.functions);
        }
    }

    /// Gives each function a turn on the link. True if a packet has left.
    fn transmit(&mut self, now: Instant) -> bool {
        let (first, mut sent) = (self.last_sender + 1, false);
        for index in (first..self.functions.len()).chain(0..first) {
            if self.functions[index].nic.transmit(&mut self.link.transmitter.link(None), now) {
                (self.last_sender, sent) = (index, true);
            }
        }
        sent
    }

    /// Takes a batch of frames, and returns how many there were.
    fn receive(&mut self, now: Instant) -> usize {
        for count in 0..BATCH {
            let Some(frame) = self.link.receiver.receive() else {
                return count;
            };
            if let Some(packet) = Packet::parse(&frame)
                && addressee(&mut self.functions, &packet.headers).nic.receive(&packet, MAC, now)
                && let Some(datagram) = qp1::unpack(frame.sender(), &packet)
            {
                self.management.receive(datagram, now);
            }
        }
        BATCH
    }

    fn send_management(&mut self) -> bool {
        let new = iter::from_fn(|| self.management.transmit());
        self.qp1.send(&mut self.functions, &mut self.link.transmitter, new)
    }

    /// When [`run`](Self::run) may next have work that no doorbell, command or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        let earlier = |a: Option<Instant>, b| a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b);
        let (mut timers, mut refills) = (self.management.deadline(), None);
        for Function { kernel, nic, .. } in &self.functions {
            timers = earlier(timers, nic.deadline());
            refills = earlier(refills, kernel.events.deadline());
        }
        earlier(timers.filter(|_| !self.is_paused), refills)
    }

    /// Whether a packet waits for room in a ring.
    pub fn is_held_back(&self) -> bool {
        let has_backlog = |function: &Function| function.nic.is_held_back();
        !self.is_paused && (self.functions.iter().any(has_backlog) || self.qp1.is_held_back())
    }

    /// Whether software may be asleep until a CQ has a new CQE.
    pub fn has_armed_cqs(&self) -> bool {
        self.functions.iter().any(|function| function.nic.has_armed_cqs())
    }

    /// Moves the backlogs of the event files to their pipes, if that is due.
    pub fn refill_event_files(&self, now: Instant) {
        self.functions.iter().for_each(|function| function.kernel.events.refill(now));
    }

    /// The function that has a doorbell page mapped at `address`, or else the first.
    pub fn doorbell_owner(&mut self, address: usize) -> &mut Function {
        let (first, others) = self.functions.split_first_mut().expect("there is a function");
        others.iter_mut().find(|it| it.kernel.doorbell_owner(address).is_some()).unwrap_or(first)
    }
}

/// The function that has the packet's GID or, where that does not decide, its QP.
fn addressee<'a>(functions: &'a mut [Function], headers: &Headers) -> &'a mut Function {
    let fit = |function: &&mut Function| {
        let driver = &function.kernel.driver;
        let has_gid = driver.gids.contains(headers.route.destination);
        (has_gid, driver.qps.contains_key(&headers.destination_qp), function.nic.is_link_up())
    };
    match functions {
        [only] => only,
        _ => functions.iter_mut().max_by_key(fit).expect("there is a function"),
    }
}
