//! What the adapter remembers for its user: violations, and on request a trace.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Violation, ViolationKind};

/// A program that breaks a rule in a loop must not use up memory.
const KEPT_PER_KIND: usize = 1000;

fn print(message: Arguments) {
    _ = io::stderr().write_all(format!("bnxt-re: {message}\n").as_bytes());
}

/// Tells of trouble in the adapter's surroundings, which no status or errno can explain.
pub fn warn_once(told: &AtomicBool, message: Arguments) {
    if !told.swap(true, Relaxed) {
        print(message);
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
    violations: Vec<Violation>,
    counts: [usize; 2],
}

impl Log {
    pub fn violations(&self) -> &[Violation] {
        &self.violations
    }

    /// A well-formed request broke a rule.
    pub fn broken(&mut self, message: Arguments) {
        self.report(ViolationKind::Request, message);
    }

    /// The provider wrote something that the NIC cannot use.
    pub fn malformed(&mut self, message: Arguments) {
        self.report(ViolationKind::Malformed, message);
    }

    #[cold]
    pub fn report(&mut self, kind: ViolationKind, message: Arguments) {
        if self.to_stderr {
            print(message);
        }
        let count = &mut self.counts[kind as usize];
        if *count < KEPT_PER_KIND {
            *count += 1;
            self.violations.push(Violation { kind, message: message.to_string() });
        }
    }

    pub fn trace(&mut self, describe: impl FnOnce() -> Traced) {
        if let Some(observer) = &mut self.observer {
            observer(describe());
        }
    }
}
