//! Sending: routing, back-pressure and seeded loss.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

use bnxt_re_nic::Full;
use bnxt_re_nic::wire::{Body, Headers};

use super::capture::Capture;
use super::ring::{Label, MAX_FRAME, Ring};
use super::signal;
use super::station::Station;
use super::table::{MAX_STATIONS, StationId};

/// How often a sender that is held back should try again, to find out whether its peer still lives.
pub const LIVENESS_PERIOD: Duration = Duration::from_millis(20);
/// A peer that takes no frame for this long has stopped. RC would have given up on it by then.
const STOPPED_AFTER: Duration = Duration::from_millis(400);
/// The part of each ring that only ACKs may fill, so that they never wait behind data.
const ACK_ROOM: usize = 16 << 10;

/// Where a frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The station that has this QP number.
    Qp(u32),
    /// A station by name, for QP1, which each of them has.
    Station(StationId),
}

/// What a frame does about a ring that is filling up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// It may use the room that the others leave.
    Ack,
    /// It waits for room.
    Reliable,
    /// It waits for room, but is lost once the peer has stopped.
    Datagram,
}

struct Route {
    ring: Ring,
    /// The last station that was asked after, when, and whether it lived.
    asked: Option<(StationId, Instant, bool)>,
    /// The reader's position when the ring was last found full, and since when it has been there.
    stuck: Option<(u64, Instant)>,
}

impl Route {
    fn peer_has_stopped(&mut self) -> bool {
        let position = self.ring.read_position();
        self.stuck.take_if(|(before, _)| *before != position);
        self.stuck.get_or_insert_with(|| (position, Instant::now())).1.elapsed() > STOPPED_AFTER
    }

    fn peer_lives(&mut self, station: &Station, peer: StationId) -> bool {
        match self.asked {
            Some((who, when, lives)) if who == peer && when.elapsed() < LIVENESS_PERIOD => lives,
            _ => self.asked.insert((peer, Instant::now(), station.is_alive(peer))).2,
        }
    }
}

/// The sending half of a link.
pub struct Transmitter {
    routes: Vec<Option<Route>>,
    loss: Option<(f64, fastrand::Rng)>,
    capture: Option<Capture>,
    station: Arc<Station>,
}

impl Transmitter {
    pub(super) fn new(station: Arc<Station>, capture: Option<Capture>) -> Self {
        Self { routes: Vec::new(), loss: None, capture, station }
    }

    /// Loses each frame from now on with `probability`, in an order that `seed` decides.
    pub fn set_loss(&mut self, probability: f64, seed: u64) {
        // Two ends with one seed must not lose in step.
        let seed = seed ^ (self.station.id().slot() as u64).rotate_right(u8::BITS);
        self.loss = (probability > 0.0).then(|| (probability, fastrand::Rng::with_seed(seed)));
    }

    /// Sends a frame of `length` bytes, all of which `build` must write, in place.
    ///
    /// `build` runs unless a live peer's ring is full: then try again when the station has work,
    /// or after [`LIVENESS_PERIOD`]. A frame for nobody, or for a dead station, is
    /// built and then vanishes, as a lost one does. Its last four bytes, the ICRC, may hold
    /// anything: nothing corrupts frames here, so only a capture computes it.
    ///
    /// # Panics
    /// If `length` is above [`MAX_FRAME`].
    pub fn send(
        &mut self,
        destination: Destination,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        self.send_as(Class::Reliable, destination, length, build)
    }

    /// The NIC's link. Its frames go to `station`, or else to the one that has their QP.
    pub(crate) fn link(&mut self, station: Option<StationId>) -> impl bnxt_re_nic::Link {
        NicLink { transmitter: self, station }
    }

    fn send_as(
        &mut self,
        class: Class,
        destination: Destination,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let peer = self.reach(class, destination, length)?;
        let lost =
            self.loss.as_mut().is_some_and(|(probability, random)| random.f64() < *probability);
        let build = |frame: &mut [u8]| {
            build(frame);
            if let Some(capture) = &self.capture {
                capture.record(frame);
            }
        };
        let route = peer.and_then(|peer| Some((peer, self.routes[peer.slot()].as_mut()?)));
        match route {
            Some((to, route)) if !lost => {
                let from = self.station.id();
                route.ring.push(Label { length: length as u32, from, to }, build);
                announce(&self.station, to);
            }
            _ => build(&mut [0; MAX_FRAME][..length]),
        }
        Ok(())
    }

    /// Finds the station behind `destination`, if any, and room in the ring to it.
    fn reach(
        &mut self,
        class: Class,
        destination: Destination,
        length: usize,
    ) -> Result<Option<StationId>, Full> {
        let station = &*self.station;
        let peer = match destination {
            Destination::Station(peer) => Some(peer),
            Destination::Qp(number) => {
                let owner = station.fabric.table().qp_owners.get(number as usize);
                owner.map(|owner| StationId(owner.load(Acquire)))
            }
        };
        let Some(peer) = peer.filter(|&peer| station.is_attached(peer)) else {
            return Ok(None);
        };
        let Some(route) = route_to(&mut self.routes, station, peer) else {
            return Ok(None);
        };
        if route.ring.has_room(length + if class == Class::Ack { 0 } else { ACK_ROOM }) {
            return Ok(Some(peer));
        }
        let has_stopped = route.peer_has_stopped();
        if class == Class::Datagram && has_stopped || !route.peer_lives(station, peer) {
            return Ok(None);
        }
        // The ring may be full of frames for an earlier station, of which this one is unaware.
        announce(station, peer);
        // Those that wait for a stopped peer move to a line of their own, so that a datagram behind
        // them gets its turn to be lost.
        Err(Full((peer.slot() + if has_stopped { MAX_STATIONS } else { 0 }) as u32))
    }
}

struct NicLink<'a> {
    transmitter: &'a mut Transmitter,
    station: Option<StationId>,
}

impl bnxt_re_nic::Link for NicLink<'_> {
    fn send(
        &mut self,
        headers: &Headers,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let class = match headers.body {
            Body::Acknowledge(_) => Class::Ack,
            Body::Datagram { .. } => Class::Datagram,
            _ => Class::Reliable,
        };
        let to = self.station.map_or(Destination::Qp(headers.destination_qp), Destination::Station);
        self.transmitter.send_as(class, to, length, build)
    }
}

fn route_to<'a>(
    routes: &'a mut Vec<Option<Route>>,
    station: &Station,
    peer: StationId,
) -> Option<&'a mut Route> {
    if routes.len() <= peer.slot() {
        routes.resize_with(peer.slot() + 1, || None);
    }
    let route = &mut routes[peer.slot()];
    if route.is_none() {
        let ring = station.fabric.ring(station.id().slot(), peer.slot())?;
        *route = Some(Route { ring, asked: None, stuck: None });
    }
    route.as_mut()
}

/// Tells `peer` to look at the ring from `station`.
fn announce(station: &Station, peer: StationId) {
    let (slot, from) = (station.slot_of(peer), station.id().slot());
    let word = &slot.pending[from / u64::BITS as usize];
    let bit = 1 << (from % u64::BITS as usize);
    if word.load(SeqCst) & bit == 0 {
        word.fetch_or(bit, SeqCst);
    }
    signal::notify(&slot.signal);
}
