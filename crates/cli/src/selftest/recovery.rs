//! Ring wrap, QP reset and resending, together.
//!
//! A doorbell's epoch flips when a ring wraps, and the provider keeps both it and its place in the
//! MSN table over a reset. Only hardware can say whether that is right. If it is not, a reset QP
//! hangs, or resends the wrong bytes.

use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result};
use bnxt_re::{Opcode, Request};

use super::rig::{Pair, holding, pattern};

/// The depth of each queue, and the number of messages in flight.
pub const DEPTH: u32 = 3;
/// No message is longer than this many packets.
pub const PACKETS: usize = 3;
/// How many times the queues are filled between resets. For any size that a ring of this depth can
/// have, some resets come after an odd number of wraps and some after an even number.
const FILLS: [usize; 8] = [1, 2, 11, 23, 47, 97, 193, 5];
/// One fill in this many is sent before its receives are posted.
const RESEND_PERIOD: usize = 7;
/// Longer than the RNR timer.
const UNTIL_REFUSED: Duration = Duration::from_millis(2);

/// Two connected QPs of [`DEPTH`], through either interface. `slot` is below that depth.
pub trait Connection {
    fn post_send(&mut self, slot: usize, message: &[u8]) -> Result<()>;
    fn post_recv(&mut self, slot: usize, length: usize) -> Result<()>;
    /// Waits for the oldest send and the oldest receive, which must have got `message`.
    fn expect_delivery(&mut self, slot: usize, message: &[u8]) -> Result<()>;
    /// Moves both QPs to RESET, and connects them again.
    fn reset(&mut self) -> Result<()>;
}

pub fn wrap_reset_and_resend(connection: &mut impl Connection, mtu: usize) -> Result<()> {
    for (resets, fills) in FILLS.into_iter().enumerate() {
        for fill in 0..fills {
            let resends = fill % RESEND_PERIOD == 0;
            let longest = if resends { PACKETS * mtu } else { DEPTH as usize + fills };
            let lengths = [longest / 2, longest - fill % mtu, 1];
            exchange(connection, &lengths.map(pattern), resends)
                .with_context(|| format!("after {resets} resets and {fill} more fills"))?;
        }
        connection.reset()?;
    }
    Ok(())
}

fn exchange(
    connection: &mut impl Connection,
    messages: &[Vec<u8>; DEPTH as usize],
    resends: bool,
) -> Result<()> {
    let slots = || messages.iter().enumerate();
    // The first send always finds its receive, so that a resend starts in the middle of the queue.
    let early = if resends { 1 } else { messages.len() };
    slots()
        .take(early)
        .try_for_each(|(slot, message)| connection.post_recv(slot, message.len()))?;
    slots().try_for_each(|(slot, message)| connection.post_send(slot, message))?;
    for (slot, message) in slots().skip(early) {
        thread::sleep(UNTIL_REFUSED);
        connection.post_recv(slot, message.len())?;
    }
    slots().try_for_each(|(slot, message)| connection.expect_delivery(slot, message))
}

impl Connection for Pair {
    fn post_send(&mut self, _: usize, message: &[u8]) -> Result<()> {
        self.near.post(Request::send(holding(&self.pd, message)?))
    }

    fn post_recv(&mut self, _: usize, length: usize) -> Result<()> {
        self.far.offer(length)
    }

    fn expect_delivery(&mut self, _: usize, message: &[u8]) -> Result<()> {
        self.near.complete(Opcode::Send)?;
        self.far.receive(message).map(drop)
    }

    fn reset(&mut self) -> Result<()> {
        for end in [&mut self.near, &mut self.far] {
            end.qp.reset([&mut end.cq])?;
            end.qp.init()?;
        }
        self.connect()
    }
}
