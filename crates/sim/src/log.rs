//! What the adapter remembers for its user: violations, and on request a trace.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bnxt_re::kernel::stderr::warn;
use bnxt_re_nic::{Entry, Fault};

use crate::violation::{Violation, ViolationKind};

/// A program that breaks a rule in a loop must not use up memory.
const KEPT_PER_KIND: usize = 1000;

/// Tells of trouble in the adapter's surroundings, which no status or errno can explain.
pub fn warn_once(told: &AtomicBool, message: Arguments) {
    if !told.swap(true, Relaxed) {
        warn(message);
    }
}

/// Something that crossed the boundary from the provider.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Traced {
    /// A command, whether it came by `write` or through `INVOKE_WRITE`.
    Command {
        /// Its number, with the flag of an extended command.
        number: u32,
        /// The part that all drivers share, less the header.
        core: Vec<u8>,
        /// The driver's part.
        driver: Vec<u8>,
    },
    /// Any other ioctl method.
    Method {
        /// The object's ID.
        object: u16,
        /// The method's ID.
        method: u16,
        /// The ID of each attribute and, unless it is an output, its bytes.
        attributes: Vec<(u16, Vec<u8>)>,
    },
    /// A store to the doorbell page.
    Doorbell {
        /// Where in the page.
        offset: usize,
        /// What was stored.
        value: u64,
    },
    /// A send WQE, when the NIC fetches it.
    Send {
        /// The QP's number.
        qp: u32,
        /// The slots that its size covers.
        bytes: Vec<u8>,
    },
    /// The PSN or MSN entry of the RC send WQE before it.
    Retransmit {
        /// The QP's number.
        qp: u32,
        /// The whole entry.
        bytes: Vec<u8>,
    },
    /// A receive WQE, when a message takes it.
    Receive {
        /// The QP's number.
        qp: u32,
        /// The slots that its size covers.
        bytes: Vec<u8>,
    },
}

/// Is shown each thing that crosses the boundary. It must not call the adapter.
pub type Observer = Box<dyn FnMut(Traced) + Send>;

#[derive(Default)]
pub struct Log {
    pub to_stderr: bool,
    pub observer: Option<Observer>,
    /// How many violations there have been, not counting those that good programs have too.
    pub total: u64,
    violations: Vec<Violation>,
    kept: [usize; 2],
}

impl Log {
    pub fn violations(&self) -> &[Violation] {
        &self.violations
    }

    pub fn report(&mut self, fault: Fault, message: String) {
        if fault != Fault::Rnr {
            self.total += 1;
            self.explain(&message);
        }
        let kind = if fault == Fault::Provider {
            ViolationKind::Malformed
        } else {
            ViolationKind::Request
        };
        if self.kept[kind as usize] < KEPT_PER_KIND {
            self.kept[kind as usize] += 1;
            self.violations.push(Violation { kind, message });
        }
    }

    /// Tells the user of `--explain` why something has failed.
    pub fn explain(&self, message: &str) {
        if self.to_stderr {
            warn(message);
        }
    }

    pub fn trace(&mut self, describe: impl FnOnce() -> Traced) {
        if let Some(observer) = &mut self.observer {
            observer(describe());
        }
    }

    pub fn trace_fetched(&mut self, qp: u32, entry: Entry, bytes: Vec<u8>) {
        self.trace(|| match entry {
            Entry::SendWqe => Traced::Send { qp, bytes },
            Entry::Retransmit => Traced::Retransmit { qp, bytes },
            Entry::ReceiveWqe => Traced::Receive { qp, bytes },
        });
    }
}
