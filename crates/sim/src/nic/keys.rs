//! Memory regions, and the keys that are the only way to them.

use std::collections::BTreeMap;
use std::fmt;

use memmap2::MmapRaw;

use crate::memory::Span;
use crate::model::MAX_REGIONS;
use crate::wire::Remote;

const TAG_BITS: u32 = 8;
/// Index 0 stays unused, so that a forgotten key is a bad one.
const INDICES: std::ops::Range<u32> = 1..1 << (u32::BITS - TAG_BITS);
/// Odd, so that every tag has its turn.
const TAG_STEP: u8 = 0x6b;

bitflags::bitflags! {
    /// What a region or a QP allows. Local reads always are.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 2;
        const REMOTE_READ = 4;
        const REMOTE_ATOMIC = 8;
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

pub struct Region {
    pub pd: u32,
    pub iova: u64,
    pub memory: Span,
    pub access: Access,
    /// The adapter's own mapping of a dma-buf, which `memory` lies in.
    pub mapping: Option<MmapRaw>,
}

/// Why a key gives no way to some bytes.
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    wanted: Remote,
    reason: Reason,
}

#[derive(Clone, Copy, Debug)]
enum Reason {
    Unknown,
    OtherPd,
    Lacks(Access),
    Outside { iova: u64, length: usize },
    Unmapped,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Remote { address, key, length } = self.wanted;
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
    valid: bool,
    region: Region,
}

/// The table of regions.
#[derive(Default)]
pub struct Keys {
    /// A new region gets the key that was freed last, if any.
    pub reuse_at_once: bool,
    entries: BTreeMap<u32, Entry>,
    freed: Vec<u32>,
    last_index: u32,
    last_tag: u8,
}

impl Keys {
    /// Returns the region's key, unless the table is full.
    pub fn insert(&mut self, region: Region) -> Option<u32> {
        if self.entries.len() >= MAX_REGIONS as usize {
            return None;
        }
        let key = self.freed.pop().or_else(|| self.fresh_key())?;
        self.entries.insert(key >> TAG_BITS, Entry { key, valid: true, region });
        Some(key)
    }

    fn fresh_key(&mut self) -> Option<u32> {
        let mut indices = (self.last_index + 1..INDICES.end).chain(INDICES);
        self.last_index = indices.find(|index| !self.entries.contains_key(index))?;
        // The tag skips a step each lap, so an index does not meet its old tag again.
        let steps = if self.last_index == INDICES.start { 3 } else { 1 };
        self.last_tag = self.last_tag.wrapping_add(TAG_STEP.wrapping_mul(steps));
        Some(self.last_index << TAG_BITS | u32::from(self.last_tag))
    }

    pub fn remove(&mut self, key: u32) {
        if let Some(entry) = self.entries.remove(&(key >> TAG_BITS)) {
            drop(entry.region.mapping);
            self.freed.extend(self.reuse_at_once.then_some(key));
        }
    }

    fn find(&self, pd: u32, key: u32) -> Result<&Region, Reason> {
        let entry =
            self.entries.get(&(key >> TAG_BITS)).filter(|entry| entry.key == key && entry.valid);
        let region = &entry.ok_or(Reason::Unknown)?.region;
        if region.pd == pd { Ok(region) } else { Err(Reason::OtherPd) }
    }

    /// The memory behind `wanted`. No bytes need no key.
    pub fn resolve(&self, pd: u32, wanted: Remote, access: Access) -> Result<Span, Denial> {
        if wanted.length == 0 {
            return Ok(Span::default());
        }
        let deny = |reason| Denial { wanted, reason };
        let Region { iova, memory, access: allowed, .. } =
            *self.find(pd, wanted.key).map_err(deny)?;
        if !allowed.contains(access) {
            return Err(deny(Reason::Lacks(access)));
        }
        let offset = wanted.address.checked_sub(iova);
        let part = offset.and_then(|offset| memory.part(offset as usize, wanted.length as usize));
        part.ok_or(deny(Reason::Outside { iova, length: memory.len() }))
    }

    /// As [`resolve`](Self::resolve), and the program must still have the memory mapped.
    ///
    /// It costs a system call, so it is done once a message and not for every packet.
    pub fn admit(&self, pd: u32, wanted: Remote, access: Access) -> Result<Span, Denial> {
        let span = self.resolve(pd, wanted, access)?;
        span.is_mapped(access.writes())
            .then_some(span)
            .ok_or(Denial { wanted, reason: Reason::Unmapped })
    }

    /// Makes `key` useless until its region is deregistered.
    pub fn invalidate(&mut self, pd: u32, key: u32) -> Result<(), Denial> {
        let wanted = Remote { key, ..Remote::default() };
        self.find(pd, key).map_err(|reason| Denial { wanted, reason })?;
        self.entries.entry(key >> TAG_BITS).and_modify(|entry| entry.valid = false);
        Ok(())
    }

    /// Copies `data` to `offset` in a list of buffers, which must be long enough.
    pub fn scatter(
        &self,
        pd: u32,
        list: impl Iterator<Item = Remote>,
        offset: u32,
        data: &[u8],
    ) -> Result<(), Denial> {
        let mut done = 0;
        for piece in pieces(list, offset, data.len() as u32) {
            let span = self.resolve(pd, piece, Access::LOCAL_WRITE)?;
            span.write(0, &data[done..][..span.len()]);
            done += span.len();
        }
        Ok(())
    }

    /// Fills `out` from `offset` in a list of buffers, and with zeros where they fail.
    pub fn gather(&self, pd: u32, list: impl Iterator<Item = Remote>, offset: u32, out: &mut [u8]) {
        let mut done = 0;
        let pieces = pieces(list, offset, out.len() as u32);
        for span in pieces.map_while(|piece| self.resolve(pd, piece, Access::empty()).ok()) {
            span.read(0, &mut out[done..][..span.len()]);
            done += span.len();
        }
        out[done..].fill(0);
    }
}

/// The parts of `list` that hold the `length` bytes at `offset`.
pub fn pieces(
    list: impl Iterator<Item = Remote>,
    mut offset: u32,
    mut length: u32,
) -> impl Iterator<Item = Remote> {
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
        let region = Region {
            pd: PD,
            iova: 0,
            memory: Span::default(),
            access: Access::all(),
            mapping: None,
        };
        let key = keys.insert(region).unwrap();
        keys.remove(key);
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
        let buffer = |address, length| Remote { address, key: 0, length };
        let list = [buffer(100, 10), buffer(0, 0), buffer(200, 10), buffer(300, 10)];
        let found: Vec<_> =
            pieces(list.into_iter(), 8, 5).filter(|piece| piece.length > 0).collect();
        assert_eq!(found, [buffer(108, 2), buffer(200, 3)]);
    }
}
