//! The reliable transport of RoCE, with no socket or clock inside.
//!
//! Packets and the time go in; packets and a deadline come out. Queues and memory are reached
//! through traits.

mod requester;
mod responder;
#[cfg(test)]
mod tests;
mod timing;

pub use requester::{Limits, Operation, PsnRange, Request, Requester, Requests, SendError};
pub use responder::{Arrival, Refusal, Responder, Target};
pub use timing::ack_timeout;

use crate::wire::{Body, Headers, MASK_24, Route};

/// The way to the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub route: Route,
    pub remote_qp: u32,
    pub mtu: u32,
}

impl Path {
    /// How many packets, and so PSNs, a message of `length` bytes takes.
    fn packets(&self, length: u32) -> u32 {
        length.div_ceil(self.mtu).max(1)
    }

    fn headers(&self, psn: u32, body: Body) -> Headers {
        Headers::new(self.route, self.remote_qp, psn & MASK_24, body)
    }
}

/// Takes packets away.
pub trait Wire {
    /// Sends a packet whose `length` bytes of payload `fill` writes, unless there is no room now.
    fn send(&mut self, headers: &Headers, length: usize, fill: impl FnOnce(&mut [u8])) -> bool;
}

/// How far `psn` lies after `base`, going round.
fn psn_distance(base: u32, psn: u32) -> u32 {
    psn.wrapping_sub(base) & MASK_24
}

fn psn_add(psn: u32, count: u32) -> u32 {
    psn.wrapping_add(count) & MASK_24
}
