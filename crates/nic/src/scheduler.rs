//! Which QP sends next, and whose timer runs out next.
//!
//! No step looks at a QP that has nothing to do, so idle and waiting QPs slow nobody down.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use crate::port::Full;

/// The QPs that wait for room at one peer share this many packets for each round of turns.
/// Rounds are then short, and the requesters at the far end see progress before they time out.
const PACKETS_PER_ROUND: usize = 1024;

/// Which of the scheduler's lists a QP is in.
#[derive(Default)]
pub struct Membership {
    ready: bool,
    waits_for: Option<Full>,
    /// The time under which it is filed. Its deadline is no earlier.
    timer: Option<Instant>,
}

/// The QPs that wait for room at one peer, in turn.
#[derive(Default)]
struct Backlog {
    qps: VecDeque<u32>,
    /// When the peer last took one of their packets.
    moved: Option<Instant>,
}

#[derive(Default)]
pub struct Scheduler {
    ready: VecDeque<u32>,
    backlogs: BTreeMap<Full, Backlog>,
    timers: BTreeSet<(Instant, u32)>,
}

impl Scheduler {
    /// Notes that a QP may have something to send.
    pub fn wake(&mut self, qp: u32, member: &mut Membership) {
        if !std::mem::replace(&mut member.ready, true) {
            self.ready.push_back(qp);
        }
    }

    /// The next QP that may have something to send. It must be given [`Membership::take_ready`].
    pub fn next_ready(&mut self) -> Option<u32> {
        self.ready.pop_front()
    }

    pub fn is_held_back(&self) -> bool {
        !self.backlogs.is_empty()
    }

    /// The first peer after `previous` that QPs wait for.
    pub fn next_full_peer(&self, previous: Option<Full>) -> Option<Full> {
        let from = previous.map_or(Some(0), |Full(peer)| peer.checked_add(1))?;
        self.backlogs.range(Full(from)..).next().map(|(peer, _)| *peer)
    }

    /// Takes the QP whose turn it is at `peer`, and says how many packets it may send.
    pub fn next_waiting(&mut self, peer: Full) -> Option<(u32, usize)> {
        let qps = &mut self.backlogs.get_mut(&peer)?.qps;
        let budget = PACKETS_PER_ROUND.div_ceil(qps.len().max(1));
        let qp = qps.pop_front();
        if qp.is_none() {
            self.backlogs.remove(&peer);
        }
        qp.map(|qp| (qp, budget))
    }

    /// Makes a QP wait for room at `peer`: behind the others, unless it `keeps_turn`.
    pub fn wait(&mut self, qp: u32, member: &mut Membership, peer: Full, keeps_turn: bool) {
        if member.waits_for.replace(peer) != Some(peer) {
            let qps = &mut self.backlogs.entry(peer).or_default().qps;
            if keeps_turn { qps.push_front(qp) } else { qps.push_back(qp) }
        }
    }

    pub fn note_moved(&mut self, peer: Full, now: Instant) {
        self.backlogs.entry(peer).and_modify(|backlog| backlog.moved = Some(now));
    }

    /// When the peer that a QP waits for last took a packet.
    pub fn moved(&self, member: &Membership) -> Option<Instant> {
        self.backlogs.get(&member.waits_for?)?.moved
    }

    /// Sees to it that a QP is looked at by `deadline`. One that moves later costs nothing.
    pub fn set_timer(&mut self, qp: u32, member: &mut Membership, deadline: Option<Instant>) {
        if let Some(at) = deadline.filter(|&at| member.timer.is_none_or(|filed| at < filed)) {
            self.cancel_timer(qp, member);
            self.timers.insert((*member.timer.insert(at), qp));
        }
    }

    pub fn cancel_timer(&mut self, qp: u32, member: &mut Membership) {
        if let Some(filed) = member.timer.take() {
            self.timers.remove(&(filed, qp));
        }
    }

    /// The earliest timer, and its QP.
    pub fn first_timer(&self) -> Option<(Instant, u32)> {
        self.timers.first().copied()
    }
}

impl Membership {
    /// Leaves the list of ready QPs.
    pub fn take_ready(&mut self) {
        self.ready = false;
    }

    /// Leaves the backlog of `peer`. False if the QP has since gone to wait elsewhere.
    pub fn take_turn(&mut self, peer: Full) -> bool {
        self.waits_for.take_if(|awaited| *awaited == peer).is_some()
    }
}
