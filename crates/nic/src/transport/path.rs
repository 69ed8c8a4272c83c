//! What requester and responder share: the path, the wire and PSN arithmetic.

use crate::wire::{Body, Headers, MASK_24, Route};

/// The way to the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub route: Route,
    pub dest_qp: u32,
    pub mtu: u32,
}

impl Path {
    /// How many packets, and so PSNs, a message of `length` bytes takes.
    pub(super) fn packets(&self, length: u32) -> u32 {
        length.div_ceil(self.mtu).max(1)
    }

    pub(super) fn headers(&self, psn: u32, body: Body) -> Headers {
        Headers::new(self.route, self.dest_qp, psn & MASK_24, body)
    }
}

/// Takes packets away.
pub trait Wire {
    /// Sends a packet whose `length` bytes of payload `fill` writes, unless there is no room now.
    fn send(&mut self, headers: &Headers, length: usize, fill: impl FnOnce(&mut [u8])) -> bool;
}

/// How far `psn` lies after `base`, going round.
pub fn psn_distance(base: u32, psn: u32) -> u32 {
    psn.wrapping_sub(base) & MASK_24
}

pub fn psn_add(psn: u32, count: u32) -> u32 {
    psn.wrapping_add(count) & MASK_24
}
