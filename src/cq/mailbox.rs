//! How other threads reach a poller, which takes no lock: they leave mail, and raise a flag.

use std::sync::atomic::Ordering;

use super::link::{Handle, RecvLink, SendLink};
use crate::sync::{AtomicU8, Mutex};

pub enum Mail<T> {
    AttachSends(SendLink<T>),
    AttachReceives(RecvLink<T>),
    /// The device has stopped with this QP, so what it has not completed can be flushed.
    Stopped(Handle),
    /// The kernel has destroyed this QP.
    Detach(Handle),
}

/// Reasons for a poll to do more than look at the ring.
pub mod attention {
    pub const MAIL: u8 = 1;
    /// Flushes, or CQEs that were taken out of the ring, come before it.
    pub const BACKLOG: u8 = 2;
    /// A QP has failed, so an empty ring may still mean completions.
    pub const FAILED: u8 = 4;
    /// The adapter is software, which works while the poller has nothing to do.
    pub const SOFTWARE: u8 = 8;
}

pub struct Mailbox<T> {
    attention: AtomicU8,
    mail: Mutex<Vec<Mail<T>>>,
}

impl<T> Mailbox<T> {
    pub fn new(attention: u8) -> Self {
        Self { attention: attention.into(), mail: Mutex::default() }
    }

    pub fn send(&self, mail: Mail<T>) {
        let mut waiting = self.mail.lock();
        waiting.push(mail);
        self.set(attention::MAIL, true);
    }

    /// Takes the mail, whatever the flag shows.
    pub(super) fn collect(&self) -> Vec<Mail<T>> {
        let mut waiting = self.mail.lock();
        self.set(attention::MAIL, false);
        std::mem::take(&mut waiting)
    }

    /// The flags are hints, and the lock orders the mail itself.
    #[inline(always)]
    pub fn attention(&self) -> u8 {
        self.attention.load(Ordering::Relaxed)
    }

    pub(super) fn set(&self, reason: u8, raised: bool) {
        match raised {
            true => self.attention.fetch_or(reason, Ordering::Relaxed),
            false => self.attention.fetch_and(!reason, Ordering::Relaxed),
        };
    }
}
