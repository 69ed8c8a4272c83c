//! Ring indices, and the order in which doorbells must come.

use crate::hsi::doorbell::Doorbell;

/// The index and epoch of a queue's last doorbell.
#[derive(Clone, Copy, Debug)]
pub struct DoorbellIndex {
    pub index: u32,
    /// Absent when the next doorbell may bring either.
    epoch: Option<bool>,
}

impl DoorbellIndex {
    pub const NEW: Self = Self { index: 0, epoch: Some(false) };
    /// Every known driver keeps its epoch across a reset, so the NIC is taken to accept any.
    pub const AFTER_RESET: Self = Self { index: 0, epoch: None };

    pub fn of(doorbell: &Doorbell) -> Self {
        Self { index: doorbell.index, epoch: doorbell.epoch }
    }

    /// Where a doorbell for `index` would leave the queue.
    pub fn moved_to(self, index: u32) -> Self {
        Self { index, epoch: self.epoch.map(|epoch| epoch ^ (index < self.index)) }
    }

    /// Refuses a doorbell that looks older than this one.
    pub fn precedes(self, doorbell: &Doorbell) -> Result<(), &'static str> {
        let in_order = match self.epoch.zip(doorbell.epoch) {
            Some((old, new)) if old == new => doorbell.index >= self.index,
            Some(_) => doorbell.index <= self.index,
            None => true,
        };
        in_order.then_some(()).ok_or("its epoch makes it look older than the last one")
    }

    /// Takes the producer's doorbell for a ring whose oldest busy entry is `consumer`.
    pub fn produce(
        &mut self,
        doorbell: &Doorbell,
        consumer: u32,
        depth: u32,
    ) -> Result<(), &'static str> {
        check_index(doorbell, depth)?;
        self.precedes(doorbell)?;
        if ring_distance(consumer, doorbell.index, depth)
            < ring_distance(consumer, self.index, depth)
        {
            return Err("its index goes backwards, or over entries that are still in use");
        }
        *self = Self::of(doorbell);
        Ok(())
    }
}

pub fn check_index(doorbell: &Doorbell, depth: u32) -> Result<(), &'static str> {
    (doorbell.index < depth).then_some(()).ok_or("its index is beyond the ring")
}

/// How many steps lead from `from` to `to`, going round.
pub fn ring_distance(from: u32, to: u32, depth: u32) -> u32 {
    if to >= from { to - from } else { to + depth - from }
}

/// The index `count` steps on, where `count` is no more than a lap.
pub fn ring_add(index: u32, count: u32, depth: u32) -> u32 {
    let sum = index + count;
    if sum >= depth { sum - depth } else { sum }
}
