//! Finds the adapter that a request is for, waiting a little for its listener.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::addressing::IpRequest;
use super::channel::Handle;
use super::message::Message;
use super::platform::gid_address;
use crate::gsi::Route;
use crate::link::Station;

/// How long a request waits for a listener before it is refused. qperf and perftest let their
/// clients call just before they listen, and count on the time that hardware takes.
const LISTENER_GRACE: Duration = Duration::from_millis(500);
const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// A request or a SIDR_REQ that has yet to be sent.
pub struct PendingRequest {
    pub handle: Handle,
    pub opening: Message,
    space: u16,
    source: SocketAddr,
    destination: SocketAddr,
    give_up: Instant,
}

impl PendingRequest {
    pub fn new(handle: Handle, opening: Message, ip: &IpRequest, now: Instant) -> Self {
        Self {
            handle,
            opening,
            space: ip.space,
            source: ip.source,
            destination: ip.destination,
            give_up: now + LISTENER_GRACE,
        }
    }

    /// The route to the listener's adapter. `None` while one may yet appear.
    pub fn route(&self, station: &Station, now: Instant) -> Option<Route> {
        let remote = self.destination.ip();
        let station = match station.listener(
            self.space,
            self.destination.port(),
            remote,
            gid_address(remote),
        ) {
            Ok(Some(listener)) => listener,
            // This adapter stands in for the kernel that would refuse.
            _ if now >= self.give_up => station.id(),
            _ => return None,
        };
        Some(Route { station, local: self.source.ip(), remote })
    }
}

/// The requests that have found no listener so far.
#[derive(Default)]
pub struct PendingRequests {
    requests: BTreeMap<Handle, PendingRequest>,
    next_retry: Option<Instant>,
}

impl PendingRequests {
    pub fn add(&mut self, request: PendingRequest, now: Instant) {
        self.next_retry.get_or_insert(now + RETRY_PERIOD);
        self.requests.insert(request.handle, request);
    }

    pub fn forget(&mut self, handle: Handle) {
        self.requests.remove(&handle);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_retry
    }

    /// All of them, if it is time to look for their listeners again.
    pub fn take_due(&mut self, now: Instant) -> Vec<PendingRequest> {
        match self.next_retry.take_if(|due| *due <= now) {
            Some(_) => std::mem::take(&mut self.requests).into_values().collect(),
            None => Vec::new(),
        }
    }
}
