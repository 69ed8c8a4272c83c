//! The doorbell's format, and the order in which doorbells must come.

const INDEX_MASK: u64 = 0xff_ffff;
const EPOCH_BIT: u32 = 24;
const TOGGLE_SHIFT: u32 = 25;
pub const TOGGLE_MASK: u8 = 3;
const QUEUE_SHIFT: u32 = 32;
const QUEUE_MASK: u64 = 0xf_ffff;
const PATH_SHIFT: u32 = 56;
const PATH_MASK: u64 = 3;
const VALID_BIT: u32 = 58;
const TYPE_SHIFT: u32 = 60;
const DPI_LOW_SHIFT: u32 = 24;
const DPI_HIGH_SHIFT: u32 = 52;
const DPI_HIGH_MASK: u64 = 0xf;

/// What a doorbell says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Receive,
    Srq,
    ArmSrq,
    Cq,
    ArmSolicited,
    ArmAll,
    CutOffAck,
    PushStart,
    PushEnd,
}

/// One store to the doorbell page.
#[derive(Clone, Copy, Debug)]
pub struct Doorbell {
    pub kind: Kind,
    pub queue: u32,
    pub index: u32,
    /// Absent where the chip ignores it.
    pub epoch: Option<bool>,
    pub toggle: u8,
    /// For a push, the page that holds the buffer.
    pub dpi: u32,
}

impl Doorbell {
    /// A `strict` chip heeds the valid bit and the epoch.
    pub fn decode(value: u64, strict: bool) -> Result<Self, &'static str> {
        let kind = match value >> TYPE_SHIFT {
            0x0 => Kind::Send,
            0x1 => Kind::Receive,
            0x2 => Kind::Srq,
            0x3 => Kind::ArmSrq,
            0x4 => Kind::Cq,
            0x5 => Kind::ArmSolicited,
            0x6 => Kind::ArmAll,
            0x7 | 0x8 => return Err("only the kernel may enable arming"),
            0x9 => Kind::CutOffAck,
            0xc => Kind::PushStart,
            0xd => Kind::PushEnd,
            _ => return Err("its type is unknown"),
        };
        if value >> PATH_SHIFT & PATH_MASK != 0 {
            return Err("its path is not RoCE");
        }
        if strict && value >> VALID_BIT & 1 == 0 {
            return Err("its valid bit is clear");
        }
        let dpi_high = (value >> DPI_HIGH_SHIFT & DPI_HIGH_MASK) as u32;
        Ok(Self {
            kind,
            queue: (value >> QUEUE_SHIFT & QUEUE_MASK) as u32,
            index: (value & INDEX_MASK) as u32,
            epoch: strict.then_some(value >> EPOCH_BIT & 1 != 0),
            toggle: (value >> TOGGLE_SHIFT) as u8 & TOGGLE_MASK,
            dpi: dpi_high << u8::BITS | u32::from((value >> DPI_LOW_SHIFT) as u8),
        })
    }
}

/// A queue's last doorbell.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub index: u32,
    /// Absent when the next doorbell may bring either.
    epoch: Option<bool>,
}

impl Position {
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
