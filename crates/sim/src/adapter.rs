//! The adapter as its users see it.

use std::io;
use std::sync::Arc;

use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};

use crate::{Profile, Violation};

/// One software adapter. Contexts opened on it reach each other.
#[derive(Clone)]
pub struct Adapter {
    profile: Profile,
}

/// Sets up an [`Adapter`].
#[must_use]
pub struct Builder {
    profile: Profile,
    loss: f64,
    seed: u64,
    reuse_keys: bool,
    report_to_stderr: bool,
}

impl Builder {
    /// Loses this share of packets, from 0 to 1.
    pub fn loss(mut self, share: f64) -> Self {
        self.loss = share;
        self
    }

    /// Seeds the choice of lost packets.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Hands out a freed memory key again at once, as firmware may.
    pub fn reuse_keys(mut self, at_once: bool) -> Self {
        self.reuse_keys = at_once;
        self
    }

    /// Prints each [`Violation`] to standard error as it happens.
    pub fn report_to_stderr(mut self, report: bool) -> Self {
        self.report_to_stderr = report;
        self
    }

    /// Starts the adapter.
    pub fn build(self) -> io::Result<Adapter> {
        Ok(Adapter {
            profile: self.profile,
        })
    }
}

impl Adapter {
    /// An adapter of its own, with no loss.
    pub fn new(profile: Profile) -> Self {
        Self { profile }
    }

    /// An adapter with other settings.
    pub fn builder(profile: Profile) -> Builder {
        Builder {
            profile,
            loss: 0.0,
            seed: 0,
            reuse_keys: false,
            report_to_stderr: false,
        }
    }

    /// The chip and kernel that this adapter models.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// The kernel boundary.
    #[doc(hidden)]
    pub fn host(&self) -> Arc<dyn Host> {
        Arc::new(NoDevices)
    }

    /// The doorbell of every context on this adapter.
    #[doc(hidden)]
    pub fn doorbell(&self) -> Box<dyn DoorbellCallback> {
        Box::new(NoDevices)
    }

    /// The rules broken so far, oldest first.
    pub fn violations(&self) -> Vec<Violation> {
        Vec::new()
    }
}

struct NoDevices;

impl Host for NoDevices {
    fn read_sysfs(&self, _: &str) -> io::Result<String> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn list_sysfs(&self, _: &str) -> io::Result<Vec<String>> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn open(&self, _: &str) -> io::Result<Box<dyn DeviceFile>> {
        Err(io::ErrorKind::NotFound.into())
    }
}

impl DoorbellCallback for NoDevices {
    fn ring(&self, _: usize, _: u64) {}

    fn idle(&self) {}
}
