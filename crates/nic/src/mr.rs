//! Memory regions, and the keys that are the only way to them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::chip::limits::MAX_MRS;
use crate::dma::Dma;
use crate::wire::Sge;

/// In the WQEs of a kernel's QP, this lkey makes the address a physical one.
const RESERVED_LKEY: u32 = u32::MAX;
const TAG_BITS: u32 = 8;
/// Index 0 stays unused, so that a forgotten key is a bad one.
const INDICES: std::ops::Range<u32> = 1..RESERVED_LKEY >> TAG_BITS;
/// Odd, so that every tag has its turn.
const TAG_STEP: u8 = 0x6b;

bitflags::bitflags! {
    /// What a region or a QP allows. Local reads always are.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, reads and atomics may store here.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 2;
        /// A peer may read.
        const REMOTE_READ = 4;
        /// A peer may do atomics.
        const REMOTE_ATOMIC = 8;
        /// Requests name a region's bytes by their offset, whatever its `iova`.
        const ZERO_BASED = 0x20;
    }
}

impl Access {
    fn writes(self) -> bool {
        !(self - Self::REMOTE_READ).is_empty()
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// A memory region.
#[derive(Clone)]
pub struct Mr {
    /// All its bytes.
    pub memory: Arc<dyn Dma>,
    /// The address by which requests name the first byte.
    pub iova: u64,
    /// What requests may do.
    pub access: Access,
}

/// On whose behalf a key is used.
#[derive(Clone, Copy)]
pub struct Domain {
    pub pd: u32,
    /// The reserved lkey is allowed.
    pub privileged: bool,
}

/// Bytes that a key has given access to.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// Absent if there are no bytes.
    memory: Option<&'a dyn Dma>,
    offset: u64,
}

impl Span<'_> {
    pub fn read(self, out: &mut [u8]) {
        self.memory.inspect(|memory| memory.read(self.offset, out));
    }

    pub fn write(self, data: &[u8]) {
        self.memory.inspect(|memory| memory.write(self.offset, data));
    }

    pub fn update(self, change: impl Fn(u64) -> u64) -> Option<u64> {
        self.memory?.update(self.offset, &change)
    }
}

/// Why a key gives no way to some bytes.
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    wanted: Sge,
    reason: Reason,
}

#[derive(Clone, Copy, Debug)]
enum Reason {
    Unknown,
    OtherPd,
    Lacks(Access),
    Outside { iova: u64, length: u64 },
    Unmapped,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sge { address, key, length } = self.wanted;
        match self.reason {
            Reason::Unknown => {
                write!(f, "key {key:#x} belongs to no region, or has been invalidated")
            }
            Reason::OtherPd => write!(f, "key {key:#x} belongs to another protection domain"),
            Reason::Lacks(access) => write!(f, "the region of key {key:#x} lacks {access} access"),
            Reason::Outside { iova, length: size } => write!(
                f,
                "{length} bytes at {address:#x} are outside the region of key {key:#x}, {size} bytes at {iova:#x}"
            ),
            Reason::Unmapped => write!(
                f,
                "{length} bytes at {address:#x} were unmapped while key {key:#x} held them"
            ),
        }
    }
}

struct Entry {
    key: u32,
    pd: u32,
    /// Absent while the key is not registered, or has been invalidated.
    mr: Option<Mr>,
}

/// The table of keys.
#[derive(Default)]
pub struct Keys {
    /// A new region gets the key that was freed last, if any.
    pub reuse_at_once: bool,
    physical: Option<Mr>,
    entries: BTreeMap<u32, Entry>,
    freed: Vec<u32>,
    last_index: u32,
    last_tag: u8,
}

impl Keys {
    pub fn new(physical_memory: Option<Arc<dyn Dma>>) -> Self {
        let physical =
            physical_memory.map(|memory| Mr { memory, iova: 0, access: Access::LOCAL_WRITE });
        Self { physical, ..Self::default() }
    }

    /// Returns a key with no memory yet, unless the table is full.
    pub fn allocate(&mut self, pd: u32) -> Option<u32> {
        if self.entries.len() >= MAX_MRS as usize {
            return None;
        }
        let key = self.freed.pop().or_else(|| self.fresh_key())?;
        self.entries.insert(key >> TAG_BITS, Entry { key, pd, mr: None });
        Some(key)
    }

    fn fresh_key(&mut self) -> Option<u32> {
        let mut indices = (self.last_index + 1..INDICES.end).chain(INDICES);
        self.last_index = indices.find(|index| !self.entries.contains_key(index))?;
        // A lap is no multiple of 256 steps, so an index does not meet its old tag again.
        self.last_tag = self.last_tag.wrapping_add(TAG_STEP);
        Some(self.last_index << TAG_BITS | u32::from(self.last_tag))
    }

    /// The place for the region of `key`, if that is allocated.
    pub fn mr_of(&mut self, key: u32) -> Option<&mut Option<Mr>> {
        let entry = self.entries.get_mut(&(key >> TAG_BITS)).filter(|entry| entry.key == key);
        entry.map(|entry| &mut entry.mr)
    }

    pub fn deallocate(&mut self, key: u32) -> Option<()> {
        self.mr_of(key)?;
        self.freed.extend(self.reuse_at_once.then_some(key));
        self.entries.remove(&(key >> TAG_BITS)).map(drop)
    }

    fn find(&self, domain: Domain, key: u32) -> Result<&Mr, Reason> {
        if key == RESERVED_LKEY && domain.privileged {
            return self.physical.as_ref().ok_or(Reason::Unknown);
        }
        let entry = self.entries.get(&(key >> TAG_BITS)).filter(|entry| entry.key == key);
        match entry {
            Some(Entry { pd, mr: Some(mr), .. }) if *pd == domain.pd => Ok(mr),
            Some(Entry { mr: Some(_), .. }) => Err(Reason::OtherPd),
            _ => Err(Reason::Unknown),
        }
    }

    /// The memory behind `wanted`, if its key allows `access`. No bytes need no key.
    #[inline]
    pub fn resolve(&self, domain: Domain, wanted: Sge, access: Access) -> Result<Span<'_>, Denial> {
        if wanted.length == 0 {
            return Ok(Span { memory: None, offset: 0 });
        }
        let deny = |reason| Denial { wanted, reason };
        let mr = self.find(domain, wanted.key).map_err(deny)?;
        if !mr.access.contains(access) {
            return Err(deny(Reason::Lacks(access)));
        }
        let iova = if mr.access.contains(Access::ZERO_BASED) { 0 } else { mr.iova };
        let length = mr.memory.size();
        let last_start = length.checked_sub(wanted.length.into());
        match wanted.address.checked_sub(iova).zip(last_start) {
            Some((offset, last)) if offset <= last => {
                Ok(Span { memory: Some(&*mr.memory), offset })
            }
            _ => Err(deny(Reason::Outside { iova, length })),
        }
    }

    /// Checks `wanted` as [`resolve`](Self::resolve) does, and that its memory is still mapped.
    ///
    /// That may cost a system call, so it is done once a message and not for every packet.
    pub fn admit(&self, domain: Domain, wanted: Sge, access: Access) -> Result<Span<'_>, Denial> {
        let span = self.resolve(domain, wanted, access)?;
        let (length, writable) = (wanted.length.into(), access.writes());
        let mapped = span.memory.is_none_or(|it| it.is_mapped(span.offset, length, writable));
        mapped.then_some(span).ok_or(Denial { wanted, reason: Reason::Unmapped })
    }

    /// Makes `key` useless until it is registered again.
    pub fn invalidate(&mut self, pd: u32, key: u32) -> Result<(), Denial> {
        let wanted = Sge { key, ..Sge::default() };
        let domain = Domain { pd, privileged: false };
        self.find(domain, key).map_err(|reason| Denial { wanted, reason })?;
        self.entries.entry(key >> TAG_BITS).and_modify(|entry| entry.mr = None);
        Ok(())
    }

    /// Copies `data` to `offset` in a list of SGEs, which must be long enough.
    pub fn scatter(
        &self,
        domain: Domain,
        list: impl Iterator<Item = Sge>,
        offset: u32,
        mut data: &[u8],
    ) -> Result<(), Denial> {
        for piece in pieces(list, offset, data.len() as u32) {
            let (part, rest) = data.split_at(piece.length as usize);
            self.resolve(domain, piece, Access::LOCAL_WRITE)?.write(part);
            data = rest;
        }
        Ok(())
    }

    /// Fills `out` from `offset` in a list of SGEs, and with zeros where they fail.
    pub fn gather(
        &self,
        domain: Domain,
        list: impl Iterator<Item = Sge>,
        offset: u32,
        out: &mut [u8],
    ) {
        let mut done = 0;
        for piece in pieces(list, offset, out.len() as u32) {
            let Ok(span) = self.resolve(domain, piece, Access::empty()) else { break };
            span.read(&mut out[done..][..piece.length as usize]);
            done += piece.length as usize;
        }
        out[done..].fill(0);
    }
}

/// The parts of `list` that hold the `length` bytes at `offset`.
pub fn pieces(
    list: impl Iterator<Item = Sge>,
    mut offset: u32,
    mut length: u32,
) -> impl Iterator<Item = Sge> {
    list.map(move |buffer| {
        let piece = buffer.skip(offset).limit(length);
        offset = offset.saturating_sub(buffer.length);
        length -= piece.length;
        piece
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const PD: u32 = 1;

    fn cycle(keys: &mut Keys) -> u32 {
        let key = keys.allocate(PD).unwrap();
        keys.deallocate(key).unwrap();
        key
    }

    #[test]
    fn a_freed_index_stays_unused_and_every_tag_has_its_turn() {
        let mut keys = Keys::default();
        let used: Vec<_> = (0..100_000).map(|_| cycle(&mut keys)).collect();
        let distinct = |part: fn(&u32) -> u32| used.iter().map(part).collect::<BTreeSet<_>>().len();
        assert_eq!(distinct(|key| key >> TAG_BITS), used.len());
        assert_eq!(distinct(|key| key % (1 << TAG_BITS)), 1 << TAG_BITS);
    }

    #[test]
    fn an_index_has_another_tag_on_its_next_lap() {
        let mut keys = Keys::default();
        let first = cycle(&mut keys);
        let again = (0..INDICES.len()).map_while(|_| keys.fresh_key()).last().unwrap();
        assert_eq!(again >> TAG_BITS, first >> TAG_BITS);
        assert_ne!(again, first);
    }

    #[test]
    fn a_switch_gives_the_same_key_at_once() {
        let mut keys = Keys { reuse_at_once: true, ..Keys::default() };
        assert_eq!(cycle(&mut keys), cycle(&mut keys));
    }

    #[test]
    fn pieces_cross_buffers_and_skip_empty_ones() {
        let buffer = |address, length| Sge { address, key: 0, length };
        let list = [buffer(100, 10), buffer(0, 0), buffer(200, 10), buffer(300, 10)];
        let found: Vec<_> =
            pieces(list.into_iter(), 8, 5).filter(|piece| piece.length > 0).collect();
        assert_eq!(found, [buffer(108, 2), buffer(200, 3)]);
    }
}
