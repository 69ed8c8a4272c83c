//! The wire between adapters, in one process or in several.
//!
//! Every adapter instance is a [`Station`] on a [`Fabric`]. A frame is an IP packet. All stations
//! share the device's addresses, so frames are routed by QP number, which the fabric hands out.
//!
//! The fabric is one shared file: a table, then a ring for each ordered pair of stations. A ring
//! has one writer and one reader, so a process may be killed at any point without harm.

mod capture;
mod directory;
mod fabric;
mod ports;
mod presence;
mod receive;
mod ring;
mod signal;
mod station;
mod table;
#[cfg(test)]
mod tests;
mod totals;
mod transmit;

use std::io;
use std::sync::Arc;

pub use capture::Capture;
pub use directory::default_directory;
pub use fabric::Fabric;
pub use ports::{PortClaim, PortTicket, PortUse};
pub use receive::{Frame, Receiver};
pub use ring::MAX_FRAME;
pub use station::Station;
pub use table::StationId;
pub use totals::Totals;
pub use transmit::{Destination, LIVENESS_PERIOD, Transmitter};

/// One adapter's attachment. The parts are separate so that a frame can be answered while held.
pub struct Link {
    /// Names, liveness and sleep. Any thread may use it, with no lock.
    pub station: Arc<Station>,
    /// The sending half.
    pub transmitter: Transmitter,
    /// The receiving half.
    pub receiver: Receiver,
}

impl Link {
    /// Joins `fabric` as a new station. What it sends and receives is copied to `capture`.
    pub fn attach(fabric: &Fabric, capture: Option<Capture>) -> io::Result<Self> {
        let capture_id = capture.as_ref().map_or(0, Capture::id);
        let station = Arc::new(Station::join(fabric.clone(), capture_id)?);
        Ok(Self {
            transmitter: Transmitter::new(station.clone(), capture.clone()),
            receiver: Receiver::new(station.clone(), capture),
            station,
        })
    }
}
