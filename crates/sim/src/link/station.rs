//! One adapter instance's slot on the fabric: its QP numbers and its sleep.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;
use std::{fs, io};

use super::fabric::Fabric;
use super::presence::Presence;
use super::signal;
use super::table::{MAX_STATIONS, QP_NUMBERS, StationId, StationSlot};
use super::totals::Totals;
use crate::os;

/// QP0 and QP1 are special.
const FIRST_QP_NUMBER: u32 = 2;

/// An adapter's identity on the fabric. All that it holds lapses when it is dropped or killed.
pub struct Station {
    pub(super) fabric: Fabric,
    id: StationId,
    presence: Option<Presence>,
}

impl Station {
    pub(super) fn join(fabric: Fabric, capture: u64) -> io::Result<Self> {
        let table = fabric.table();
        let (id, presence) = fabric.exclusively(|| {
            // Processes mostly end without leaving.
            discard_unused_rings(&fabric);
            let free = (0..MAX_STATIONS).find(|&slot| !is_taken(&fabric, slot));
            let index = free.ok_or_else(|| {
                io::Error::other(format!("{MAX_STATIONS} processes already use the adapter"))
            })?;
            let presence = fabric.hold(index)?;
            let id = StationId::new(index, table.arrivals.fetch_add(1, Relaxed));
            let slot = &table.slots[index];
            slot.pending.iter().for_each(|word| word.store(0, Relaxed));
            slot.signal.store(0, Relaxed);
            slot.identity.capture.store(capture, Relaxed);
            slot.identity.namespace.store(network_namespace(), Relaxed);
            slot.identity.id.store(id.0, Release);
            io::Result::Ok((id, presence))
        })??;
        Ok(Self { fabric, id, presence })
    }

    /// This station's name.
    pub fn id(&self) -> StationId {
        self.id
    }

    /// The counters of the port that has this interface, or all for 0, in this network namespace.
    pub fn port_counters(&self, ifindex: u32) -> io::Result<Totals> {
        let totals = self.fabric.totals(&format!("counters-{}-{ifindex}", network_namespace()))?;
        self.fabric.exclusively(|| totals.reset_unless_of(os::network_cookie()))?;
        Ok(totals)
    }

    pub(super) fn slot_of(&self, station: StationId) -> &StationSlot {
        &self.fabric.table().slots[station.slot()]
    }

    /// False once `station` has left. A killed one stays attached until its slot is needed.
    pub(super) fn is_attached(&self, station: StationId) -> bool {
        station.0 != 0 && self.slot_of(station).identity.id.load(Acquire) == station.0
    }

    /// Whether `station` is still there. It may cost a system call.
    pub fn is_alive(&self, station: StationId) -> bool {
        station == self.id || self.is_attached(station) && self.fabric.is_held(station.slot())
    }

    /// Takes the next free QP number, below 2^20. Frames for it come to this station.
    pub fn allocate_qp_number(&self) -> Option<u32> {
        let table = self.fabric.table();
        let next = |_| table.next_qp_number.fetch_add(1, Relaxed) % QP_NUMBERS as u32;
        (0..QP_NUMBERS).map(next).find(|&number| {
            let entry = &table.qp_owners[number as usize];
            let owner = entry.load(Acquire);
            number >= FIRST_QP_NUMBER
                && !self.is_alive(StationId(owner))
                && entry.compare_exchange(owner, self.id.0, SeqCst, Relaxed).is_ok()
        })
    }

    /// Makes the search for a free QP number go on from `number`.
    pub fn set_next_qp_number(&self, number: u32) {
        self.fabric.table().next_qp_number.store(number, Relaxed);
    }

    /// Gives back a number from [`allocate_qp_number`](Self::allocate_qp_number).
    pub fn release_qp_number(&self, number: u32) {
        if let Some(entry) = self.fabric.table().qp_owners.get(number as usize) {
            _ = entry.compare_exchange(self.id.0, 0, SeqCst, Relaxed);
        }
    }

    /// Whether a frame may be waiting, or a full ring has room again. It reads one cache line.
    ///
    /// It stays true until [`Receiver::receive`](super::Receiver::receive) has found nothing.
    pub fn has_work(&self) -> bool {
        let slot = self.slot_of(self.id);
        slot.pending.iter().any(|word| word.load(SeqCst) != 0) || slot.room.load(SeqCst) != 0
    }

    /// Sleeps until there is work, `deadline` or a [`wake`](Self::wake). It may return early.
    ///
    /// Only one thread may wait or nap at a time.
    pub fn wait(&self, deadline: Option<Instant>) {
        signal::sleep(&self.slot_of(self.id).signal, deadline, Some(&|| self.has_work()));
    }

    /// As [`wait`](Self::wait), but deaf to frames, so that senders make no system call.
    /// It is for the adapter's thread while a spinning poller does the work.
    pub fn nap(&self, deadline: Instant) {
        signal::sleep(&self.slot_of(self.id).signal, Some(deadline), None);
    }

    /// Ends the current wait or nap, or else the next. A system call only if one is under way.
    pub fn wake(&self) {
        signal::wake(&self.slot_of(self.id).signal);
    }
}

/// Without `/proc`, all processes count as being in one.
fn network_namespace() -> u32 {
    fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino() as u32)
}

fn is_taken(fabric: &Fabric, slot: usize) -> bool {
    fabric.table().slots[slot].identity.id.load(Acquire) != 0 && fabric.is_held(slot)
}

/// Gives back the rings' memory and the ports' slots if no station is left. A failure only wastes it.
fn discard_unused_rings(fabric: &Fabric) {
    if !(0..MAX_STATIONS).any(|slot| is_taken(fabric, slot)) {
        _ = fabric.discard_rings();
        fabric.table().claims.clear();
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        let (fabric, presence) = (&self.fabric, self.presence.take());
        // On failure the slot lapses as a killed station's does.
        _ = fabric.exclusively(|| {
            fabric.table().slots[self.id.slot()].identity.id.store(0, Release);
            drop(presence);
            discard_unused_rings(fabric);
        });
    }
}
