//! The NIC's way onto the network.

use std::net::Ipv6Addr;

use crate::transport::Wire;
use crate::wire::{Body, Headers};

/// The network, as a front end provides it.
pub trait Link {
    /// Sends a frame of `length` bytes, from the IP header on, all of which `build` writes.
    /// The ICRC at its end is left zero. A frame for one of the NIC's own addresses must come back.
    fn send(
        &mut self,
        headers: &Headers,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full>;
}

/// A link has no room for a frame now. The number tells apart the peers that can be full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Full(pub u32);

pub struct Port {
    pub is_up: bool,
    /// The addresses that it takes packets for. Absent for all.
    pub gids: Option<Vec<Ipv6Addr>>,
    /// How many packets pass before one is dropped on purpose.
    pub drop_after: Option<u64>,
    pub tx_pkts: u64,
    pub tx_bytes: u64,
}

impl Port {
    pub const NEW: Self =
        Self { is_up: true, gids: None, drop_after: None, tx_pkts: 0, tx_bytes: 0 };

    pub fn accepts(&self, headers: &Headers) -> bool {
        self.is_up && self.gids.as_ref().is_none_or(|it| it.contains(&headers.route.destination))
    }

    /// Sends a packet whose `length` bytes of payload `fill` writes. A port that is down loses it.
    pub fn send(
        &mut self,
        link: &mut impl Link,
        headers: &Headers,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let frame_length = headers.frame_length(length);
        if self.is_up && self.drop_after != Some(0) {
            link.send(headers, frame_length, |frame| fill(headers.emit(frame, length)))?;
        }
        self.drop_after = self.drop_after.and_then(|count| count.checked_sub(1));
        self.tx_pkts += 1;
        self.tx_bytes += frame_length as u64;
        Ok(())
    }
}

/// One QP's turn on the link.
pub struct Turn<'a, L> {
    port: &'a mut Port,
    link: &'a mut L,
    /// How many more packets it may send. ACKs do not count.
    pub budget: usize,
    /// It had more to send than its budget.
    pub cut_short: bool,
    /// The peer that had no room for a packet.
    pub full: Option<Full>,
}

impl<'a, L> Turn<'a, L> {
    pub fn new(port: &'a mut Port, link: &'a mut L, budget: usize) -> Self {
        Self { port, link, budget, cut_short: false, full: None }
    }
}

impl<L: Link> Wire for Turn<'_, L> {
    fn send(&mut self, headers: &Headers, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let cost = usize::from(!matches!(headers.body, Body::Acknowledge(_)));
        if self.budget < cost {
            self.cut_short = true;
            return false;
        }
        let outcome = self.port.send(self.link, headers, length, fill);
        match outcome {
            Ok(()) => self.budget -= cost,
            Err(full) => self.full = Some(full),
        }
        outcome.is_ok()
    }
}
