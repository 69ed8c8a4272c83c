//! Sending: routing, back-pressure and seeded loss.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

use super::capture::Capture;
use super::ring::{Label, MAX_FRAME, Ring};
use super::signal;
use super::station::Station;
use super::table::StationId;

/// How often a sender that is held back should try again, to find out whether its peer still lives.
pub const LIVENESS_PERIOD: Duration = Duration::from_millis(20);

/// Where a frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The station that has this QP number.
    Qp(u32),
    /// A station by name, for QP1, which each of them has.
    Station(StationId),
}

/// A live peer's ring is full. Nothing was built: try again when the station has work, or after
/// [`LIVENESS_PERIOD`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

struct Route {
    ring: Ring,
    /// The last occupant that was asked after, when, and whether it lived.
    asked: Option<(StationId, Instant, bool)>,
}

impl Route {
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
        let seed = seed ^ (self.station.id().seat() as u64).rotate_right(u8::BITS);
        self.loss = (probability > 0.0).then(|| (probability, fastrand::Rng::with_seed(seed)));
    }

    /// Sends a frame of `length` bytes, all of which `build` must write, in place.
    ///
    /// `build` runs unless the result is [`Full`]. A frame for nobody, or for a dead station, is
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
        let peer = self.reach(destination, length)?;
        let lost =
            self.loss.as_mut().is_some_and(|(probability, random)| random.f64() < *probability);
        let build = |frame: &mut [u8]| {
            build(frame);
            if let Some(capture) = &self.capture {
                capture.record(frame);
            }
        };
        let route = peer.and_then(|peer| Some((peer, self.routes[peer.seat()].as_mut()?)));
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
        let Some(peer) = peer.filter(|&peer| station.is_seated(peer)) else {
            return Ok(None);
        };
        let Some(route) = route_to(&mut self.routes, station, peer) else {
            return Ok(None);
        };
        if route.ring.has_room(length) {
            return Ok(Some(peer));
        }
        if !route.peer_lives(station, peer) {
            return Ok(None);
        }
        // The ring may be full of frames for an earlier occupant, of which this one is unaware.
        announce(station, peer);
        Err(Full)
    }
}

fn route_to<'a>(
    routes: &'a mut Vec<Option<Route>>,
    station: &Station,
    peer: StationId,
) -> Option<&'a mut Route> {
    if routes.len() <= peer.seat() {
        routes.resize_with(peer.seat() + 1, || None);
    }
    let route = &mut routes[peer.seat()];
    if route.is_none() {
        let ring = station.fabric.ring(station.id().seat(), peer.seat())?;
        *route = Some(Route { ring, asked: None });
    }
    route.as_mut()
}

/// Tells `peer` to look at the ring from `station`.
fn announce(station: &Station, peer: StationId) {
    let (seat, from) = (station.seat_of(peer), station.id().seat());
    let word = &seat.pending[from / u64::BITS as usize];
    let bit = 1 << (from % u64::BITS as usize);
    if word.load(SeqCst) & bit == 0 {
        word.fetch_or(bit, SeqCst);
    }
    signal::notify(&seat.signal);
}
