//! Commands for a CQ's poller, which other threads can leave without waiting for it.
//!
//! A poll itself can stop a QP or drop it, and so sends commands with the CQ's lock held.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::work_queue::{QpHandle, RecvQueue, SendQueue};
use crate::queue::control::Stopped;
use crate::sync::{AtomicU8, Mutex};

pub enum Command<T> {
    AttachSends(SendQueue<T>),
    AttachReceives(RecvQueue<T>),
    /// The QP is in ERR, so what it has not completed is to be flushed.
    Flush(Stopped<QpHandle>),
    /// The kernel has destroyed the QP.
    Detach(Stopped<QpHandle>),
}

/// What can be known of a CQ without its lock.
pub mod flag {
    /// Commands are waiting.
    pub const COMMANDS: u8 = 1;
    /// Flushes, or CQEs that were taken out of the ring, come before it.
    pub const BACKLOG: u8 = 2;
    /// The kernel has refused to stop a failed QP, so an empty poll asks again.
    pub const UNSTOPPED: u8 = 4;
    /// The adapter is software, which works while the poller has nothing to do.
    pub const SOFTWARE: u8 = 8;
    /// The program has asked for an event, which it may have had since.
    pub const ARMED: u8 = 16;
    /// The device writes no more CQEs.
    pub const OVERFLOWED: u8 = 32;
    /// The CQ's owner wants to know of each QP that fails, even with nothing to flush.
    pub const LISTS_FAILED: u8 = 64;
}

pub struct Commands<T> {
    /// Arming and sending both change this word, so a poll after an arm sees any command whose
    /// sender did not see the arm.
    flags: AtomicU8,
    waiting: Mutex<Vec<Command<T>>>,
}

impl<T> Commands<T> {
    pub fn new(flags: u8) -> Self {
        Self { flags: flags.into(), waiting: Mutex::default() }
    }

    pub fn send(&self, command: Command<T>) {
        let mut waiting = self.waiting.lock();
        waiting.push(command);
        self.set(flag::COMMANDS, true);
    }

    /// Takes the commands that are waiting, whatever the flag shows.
    pub(super) fn take(&self) -> Vec<Command<T>> {
        let mut waiting = self.waiting.lock();
        self.set(flag::COMMANDS, false);
        std::mem::take(&mut waiting)
    }

    /// Whether any of these flags is raised.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.flags.load(Acquire) & flags != 0
    }

    /// Raises or lowers a flag, and returns whether it was raised.
    pub fn set(&self, flag: u8, raised: bool) -> bool {
        let before = match raised {
            true => self.flags.fetch_or(flag, AcqRel),
            false => self.flags.fetch_and(!flag, AcqRel),
        };
        before & flag != 0
    }
}
