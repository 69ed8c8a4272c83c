//! The function's Ethernet port: the frames that wait to leave it, and the state of its link.

use std::collections::VecDeque;

/// A sender waits while this many frames are queued.
const QUEUED_FRAMES: usize = 64;
pub const HEADER_BYTES: usize = 14;
/// The largest frame that bnxt_en's MTU allows, with two VLAN tags.
pub const MAX_FRAME_BYTES: usize = 9500 + HEADER_BYTES + 8;

pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;

pub struct Port {
    pub mac: [u8; 6],
    /// Something is at the other end, or there is no other end to wait for.
    pub has_carrier: bool,
    /// The driver has shut the link down.
    pub is_forced_down: bool,
    pub outgoing: VecDeque<Vec<u8>>,
    /// RoCE frames from this function to itself.
    pub looped: VecDeque<Vec<u8>>,
    loss: f64,
    random: fastrand::Rng,
}

impl Port {
    pub fn new(mac: [u8; 6], loss: f64, seed: u64) -> Self {
        Self {
            mac,
            has_carrier: true,
            is_forced_down: false,
            outgoing: VecDeque::new(),
            looped: VecDeque::new(),
            loss,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_up(&self) -> bool {
        self.has_carrier && !self.is_forced_down
    }

    pub fn has_room(&self) -> bool {
        self.outgoing.len().max(self.looped.len()) < QUEUED_FRAMES
    }

    /// Queues a frame, for the link or to be looped back, unless it is lost.
    pub fn send(&mut self, frame: Vec<u8>, looped: bool) {
        if self.is_up() && self.random.f64() >= self.loss {
            if looped { &mut self.looped } else { &mut self.outgoing }.push_back(frame);
        }
    }
}
