//! Ethernet frames to and from bnxt_en's rings. All arrive on one ring, with no offload.

mod offload;

use anyhow::{Context, Result, ensure};

use crate::layout::{Layout, layouts};
use crate::memory::Memory;
use crate::port::{MAX_FRAME_BYTES, Port};
use crate::rings::{Entry, Ring, Rings, Role};

const TYPE_MASK: u16 = 0x3f;
const TX_BD_LONG: u16 = 0x10;
const TX_NO_COMPLETION: u16 = 0x80;
const TX_BD_COUNT_SHIFT: u16 = 8;
const TX_MAX_BDS: u16 = 32;
const TX_CHECKSUM: u16 = 0x01;
const TX_LSO: u16 = 0x20;
const TX_META_VLAN: u32 = 1;
const TX_META_8021Q: u32 = 1 << 16;
/// The most that one large send may hold.
const TX_MAX_BYTES: usize = 0x1_0000 + MAX_FRAME_BYTES;

const TX_COMPLETION: u16 = 0x00;
const RX_COMPLETION: u16 = 0x11;
const RX_AGGREGATION: u16 = 0x12;
const RX_MAX_AGGREGATED: usize = 31;

layouts! {
    /// `tx_bd` and `rx_bd`.
    struct Descriptor {
        0 => flags_type: u16,
        2 => length: u16,
        4 => opaque: u32,
        8 => address: u64,
    }

    /// `tx_bd_ext`, the second half of a long descriptor.
    struct Offloads {
        0 => lflags: u16,
        4 => mss: u16,
        12 => cfa_meta: u32,
    }

    /// `tx_cmp`, `rx_agg_cmp` and the first half of `rx_cmp`.
    struct Completion {
        0 => flags_type: u16,
        2 => length: u16,
        4 => opaque: u32,
        /// From bit 1, how many aggregation buffers follow.
        8 => agg_bufs: u8,
    }
}

/// The rings that take received frames.
#[derive(Clone, Copy)]
pub struct Vnic {
    pub receive: u16,
    pub completions: u16,
}

/// Sends the next frame of a transmit ring. False if none waits, or the port has no room.
pub fn transmit(rings: &mut Rings, memory: &Memory, port: &mut Port) -> Result<bool> {
    let waiting =
        rings.find(|ring| matches!(ring.role, Role::Transmit { .. }) && ring.pending() > 0);
    let Some(id) = waiting.filter(|_| port.has_room()) else {
        return Ok(false);
    };
    let ring = rings.get(id)?;
    let first = ring.peek::<Descriptor>(0).inspect_err(|_| ring.consume(ring.pending()))?;
    let count = match (first.flags_type >> TX_BD_COUNT_SHIFT) % TX_MAX_BDS {
        0 => TX_MAX_BDS.into(),
        count => count.into(),
    };
    let frames = gather(ring, memory, count);
    ring.consume(count.min(ring.pending()));
    if let Role::Transmit { completions } = ring.role
        && first.flags_type & TX_NO_COMPLETION == 0
    {
        let done = Completion { flags_type: TX_COMPLETION, opaque: first.opaque, ..<_>::default() };
        rings.post(completions, &[done.to_bytes()])?;
    }
    for frame in frames.with_context(|| format!("a frame of transmit ring {id} is dropped"))? {
        port.send(frame, false);
    }
    Ok(true)
}

/// The frames that the next `count` descriptors make.
fn gather(ring: &Ring, memory: &Memory, count: u32) -> Result<Vec<Vec<u8>>> {
    ensure!(count <= ring.pending(), "its {count} descriptors go beyond the doorbell");
    let is_long = ring.peek::<Descriptor>(0)?.flags_type & TYPE_MASK == TX_BD_LONG;
    let offloads: Offloads = if is_long { ring.peek(1)? } else { Offloads::default() };
    let mut frame = Vec::new();
    for ahead in (0..count).filter(|&ahead| !(is_long && ahead == 1)) {
        let (buffer, start) = (ring.peek::<Descriptor>(ahead)?, frame.len());
        let end = start + usize::from(buffer.length);
        ensure!(end <= TX_MAX_BYTES, "it has more than {TX_MAX_BYTES} bytes");
        frame.resize(end, 0);
        memory.read(buffer.address, &mut frame[start..])?;
    }
    let mut frames = if offloads.lflags & TX_LSO != 0 {
        offload::segment(&frame, offloads.mss.into())?
    } else {
        if offloads.lflags & TX_CHECKSUM != 0 {
            offload::fill_checksums(&mut frame)?;
        }
        vec![frame]
    };
    for frame in &mut frames {
        if offloads.cfa_meta >> 28 == TX_META_VLAN {
            let is_8021q = offloads.cfa_meta & TX_META_8021Q != 0;
            offload::insert_vlan_tag(frame, is_8021q, offloads.cfa_meta as u16)?;
        }
        let length = frame.len();
        ensure!((1..=MAX_FRAME_BYTES).contains(&length), "a frame cannot have {length} bytes");
    }
    Ok(frames)
}

/// Gives the guest a frame. One that finds too few buffers is dropped, which is no fault.
pub fn receive(rings: &mut Rings, memory: &Memory, vnic: Vnic, frame: &[u8]) -> Result<()> {
    let ring = rings.get(vnic.receive)?;
    ensure!(ring.role == Role::Receive, "the VNIC's ring {} is no receive ring", vnic.receive);
    if ring.pending() == 0 {
        return Ok(());
    }
    let mut buffers = vec![ring.peek::<Descriptor>(0)?];
    let aggregation = rings.find(|ring| ring.role == Role::Aggregation { receive: vnic.receive });
    while buffers.iter().map(|buffer| usize::from(buffer.length)).sum::<usize>() < frame.len() {
        let taken = buffers.len() - 1;
        match aggregation.map(|id| rings.get(id)).transpose()? {
            Some(ring) if taken < RX_MAX_AGGREGATED.min(ring.pending() as usize) => {
                buffers.push(ring.peek(taken as u32)?);
            }
            _ => return Ok(()),
        }
    }
    if rings.get(vnic.completions)?.room() as usize <= buffers.len() {
        return Ok(());
    }

    let aggregated = buffers.len() as u8 - 1;
    rings.get(vnic.receive)?.consume(1);
    if let Some(id) = aggregation {
        rings.get(id)?.consume(aggregated.into());
    }
    let (mut rest, mut entries) = (frame, Vec::new());
    for Descriptor { length, opaque, address, .. } in buffers {
        let part;
        (part, rest) = rest.split_at(rest.len().min(length.into()));
        memory.write(address, part)?;
        let done = Completion { length: part.len() as u16, opaque, ..<_>::default() };
        if entries.is_empty() {
            let done = Completion { flags_type: RX_COMPLETION, agg_bufs: aggregated << 1, ..done };
            // The second half would tell of checksums, VLAN tags and errors.
            entries.extend([done.to_bytes(), Entry::default()]);
        } else {
            entries.push(Completion { flags_type: RX_AGGREGATION, ..done }.to_bytes());
        }
    }
    rings.post(vnic.completions, &entries)
}
