//! The PCI function, with no I/O of its own: accesses, frames and the time go in, and frames and
//! interrupts come out.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bnxt_re_nic::wire::{Headers, Packet};
use bnxt_re_nic::{Full, KERNEL_DPI, Link};

use crate::chip::{Chip, FIFO_ROOM_REGISTER, FIFO_ROOM_SHIFT};
use crate::config::{ConfigSpace, DOORBELL_BAR, REGISTER_BAR};
use crate::doorbell::{Doorbell, FIRST_PAGE, FIRST_PUSH_BUFFER, PAGES};
use crate::ethernet;
use crate::explain::Explanations;
use crate::hwrm::{self, Hardware, Hwrm};
use crate::layout::{get, put};
use crate::memory::Memory;
use crate::pbl::PAGE_BYTES;
use crate::port::{HEADER_BYTES, IPV4, IPV6, Port};
use crate::rcfw::{Gids, Rcfw};
use crate::rings::Rings;

/// The number that VFIO gives configuration space, among the BARs' own.
pub const CONFIG_REGION: u32 = 7;

const HWRM_TRIGGER: u64 = 0x100;
const HEALTH: u64 = 0x520;
const HEALTHY: u32 = 0x8000;
const CMDQ_MAILBOX: usize = 0x600;
const CMDQ_TRIGGER: u64 = 0x700;
/// The driver maps the pacing register's page of the chip's address space here.
const FIFO_ROOM: u64 = 0x2000 + FIFO_ROOM_REGISTER as u64 % PAGE_BYTES;

/// Is shown each RoCE packet that is sent or received, from its IP header on.
pub type Tap = Box<dyn FnMut(&[u8]) + Send>;

/// One adapter with one port.
pub struct Function {
    chip: Chip,
    memory: Memory,
    config: ConfigSpace,
    mailboxes: [u8; CMDQ_TRIGGER as usize],
    rings: Rings,
    hwrm: Hwrm,
    rcfw: Rcfw,
    pub(crate) port: Port,
    /// What the driver was last told of the link.
    link_was_up: bool,
    pub(crate) tap: Option<Tap>,
    /// Whether doorbells are compared with their copies, which only an explanation would show.
    pub(crate) checks_copies: bool,
    explanations: Explanations,
}

impl Function {
    /// A function with a link that is up, and that loses the share `loss` of what it sends.
    pub fn new(chip: Chip, memory: &Memory, mac: [u8; 6], loss: f64, seed: u64) -> Self {
        Self {
            chip,
            memory: memory.clone(),
            config: ConfigSpace::new(chip.number(), mac),
            mailboxes: [0; _],
            rings: Rings::default(),
            hwrm: Hwrm::default(),
            rcfw: Rcfw::new(chip, memory),
            port: Port::new(mac, loss, seed),
            link_was_up: true,
            tap: None,
            checks_copies: true,
            explanations: Explanations::default(),
        }
    }

    /// Forgets all that the drivers have made, and so stops using the guest's memory.
    pub fn reset(&mut self) {
        (self.rings, self.hwrm) = Default::default();
        self.rcfw = Rcfw::new(self.chip, &self.memory);
    }

    /// A load from a BAR or from configuration space.
    pub fn read(&self, region: u32, offset: u64, out: &mut [u8]) {
        out.fill(0);
        match (region, offset) {
            (CONFIG_REGION, _) => self.config.read(offset as usize, out),
            (REGISTER_BAR, HEALTH) => put(out, 0, &HEALTHY),
            // Every doorbell before this load has been taken, so the FIFO is empty.
            (REGISTER_BAR, FIFO_ROOM) => {
                put(out, 0, &(self.chip.doorbell_fifo_depth() << FIFO_ROOM_SHIFT));
            }
            _ => {}
        }
    }

    /// A store to a BAR or to configuration space. Most of its work waits for [`run`](Self::run).
    pub fn write(&mut self, region: u32, offset: u64, data: &[u8]) {
        let outcome = match region {
            CONFIG_REGION => return self.config.write(offset as usize, data),
            REGISTER_BAR => self.write_register(offset, data),
            DOORBELL_BAR => self.write_doorbell(offset, data),
            _ => return,
        };
        self.explanations.check(outcome);
        self.rcfw.report(&mut self.rings, &mut self.explanations);
    }

    fn write_register(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        match offset {
            HWRM_TRIGGER => {
                if Hwrm::is_reset(&self.mailboxes) {
                    self.reset();
                }
                let Self { chip, memory, rings, port, .. } = self;
                let request = &self.mailboxes[..hwrm::REQUEST_BYTES];
                self.hwrm.serve(request, &mut Hardware { chip: *chip, memory, rings, port })
            }
            CMDQ_TRIGGER => self.rcfw.trigger(&self.mailboxes[CMDQ_MAILBOX..]),
            _ => {
                let places = self.mailboxes.iter_mut().skip(offset as usize);
                places.zip(data).for_each(|(place, byte)| *place = *byte);
                Ok(())
            }
        }
    }

    fn write_doorbell(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let page = offset.checked_sub(FIRST_PAGE).map(|offset| offset / PAGE_BYTES);
        let dpi = page.filter(|&page| page < PAGES.into());
        let dpi = dpi.with_context(|| format!("BAR 2 has no doorbell at {offset:#x}"))? as u32;
        let offset = (offset % PAGE_BYTES) as usize;
        if offset >= FIRST_PUSH_BUFFER {
            self.rcfw.nic.write_push_buffer(dpi, offset, data);
            return Ok(());
        }
        let Ok(doorbell) = data.try_into().map(u64::from_le_bytes).map(Doorbell) else {
            bail!("a doorbell must be one store of 8 bytes, and not of {}", data.len());
        };
        if !doorbell.is_for_hwrm_ring() {
            self.rcfw.nic.ring(dpi, offset, doorbell.0);
            if !self.checks_copies || dpi == KERNEL_DPI {
                return Ok(());
            }
            let tables = &self.hwrm.doorbell_copies;
            let compared = self.rcfw.copies.compare(&self.memory, tables, dpi, doorbell);
            return compared.context("the doorbell copies cannot be read");
        }
        let rung = match dpi {
            KERNEL_DPI => self.rings.ring(doorbell),
            _ => Err(anyhow::anyhow!("only the kernel's page may ring Ethernet and the NQs")),
        };
        rung.with_context(|| format!("doorbell {:#018x}", doorbell.0))
    }

    /// Takes a frame from the link.
    pub fn receive(&mut self, frame: &[u8], now: Instant) {
        if !self.port.is_up() {
            return;
        }
        if self.receive_roce(frame, now) {
            self.tap.iter_mut().for_each(|tap| tap(&frame[HEADER_BYTES..]));
        } else if let Some(vnic) = self.hwrm.vnic {
            self.explanations.check(ethernet::receive(&mut self.rings, &self.memory, vnic, frame));
        }
    }

    /// False if the frame is not RoCE for one of this port's GIDs.
    fn receive_roce(&mut self, frame: &[u8], now: Instant) -> bool {
        let is_ip = matches!(u16::from_be_bytes(get(frame, 12)), IPV4 | IPV6);
        let packet = frame.get(HEADER_BYTES..).filter(|_| is_ip).and_then(Packet::parse);
        let packet = packet.filter(|it| self.rcfw.gids.contains(it.headers.route.destination));
        packet.map(|packet| self.rcfw.nic.receive(&packet, get(frame, 6), now)).is_some()
    }

    /// Does one round of work, of bounded size. True if there may be more.
    pub fn run(&mut self, now: Instant) -> bool {
        let is_up = self.port.is_up();
        if std::mem::replace(&mut self.link_was_up, is_up) != is_up {
            self.explanations.check(self.hwrm.announce_link(is_up, &mut self.rings));
        }
        let looped = std::mem::take(&mut self.port.looped);
        for frame in &looped {
            self.receive_roce(frame, now);
        }
        let Self { rcfw, rings, memory, port, tap, explanations, .. } = self;
        rcfw.report(rings, explanations);
        let served = rcfw.serve(rings, explanations);
        let transmitted = ethernet::transmit(rings, memory, port);
        let busy = [served, transmitted].map(|outcome| explanations.check(outcome).unwrap_or(true));
        if looped.is_empty() {
            rcfw.nic.expire(now);
        }
        let sent = rcfw.nic.transmit(&mut RoceLink { port, tap, gids: &rcfw.gids }, now);
        rcfw.report(rings, explanations);
        sent || busy.contains(&true) || !looped.is_empty()
    }

    /// When [`run`](Self::run) next has work that no access or frame brings.
    pub fn deadline(&self) -> Option<Instant> {
        self.rcfw.nic.deadline()
    }

    /// The frames that wait for the link. Senders pause while there are many.
    pub fn outgoing(&mut self) -> &mut VecDeque<Vec<u8>> {
        &mut self.port.outgoing
    }

    /// A bit for each MSI-X vector that has been raised since the last call.
    pub fn take_interrupts(&mut self) -> u32 {
        std::mem::take(&mut self.rings.raised)
    }

    /// A line for each rule that the guest has broken since the last call.
    pub fn take_explanations(&mut self) -> Vec<String> {
        std::mem::take(&mut self.explanations.0)
    }
}

/// Puts the NIC's packets in Ethernet frames.
struct RoceLink<'a> {
    port: &'a mut Port,
    tap: &'a mut Option<Tap>,
    gids: &'a Gids,
}

impl Link for RoceLink<'_> {
    fn send(
        &mut self,
        headers: &Headers,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        if !self.port.has_room() {
            return Err(Full(0));
        }
        let mut frame = vec![0; HEADER_BYTES + length];
        build(&mut frame[HEADER_BYTES..]);
        let ethertype = if frame[HEADER_BYTES] >> 4 == 4 { IPV4 } else { IPV6 };
        put(&mut frame, 0, &[headers.route.destination_mac, self.port.mac]);
        put(&mut frame, 12, &ethertype.to_be_bytes());
        self.tap.iter_mut().for_each(|tap| tap(&frame[HEADER_BYTES..]));
        self.port.send(frame, self.gids.contains(headers.route.destination));
        Ok(())
    }
}
