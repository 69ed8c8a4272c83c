//! The floor: a loop that stores a request's WQE, PSN or MSN entry, shadow entry and doorbell, in
//! rings of the provider's sizes, and checks nothing.
#![expect(unsafe_code, reason = "stores with no bounds checks")]

use std::time::Duration;

use bnxt_re::WqeMode;
use bnxt_re::abi::hardware::{
    DOORBELL_EPOCH, HEADER_SLOTS, MAX_24_BITS, MAX_WQE_SLOTS, STATIC_SLOTS, Slot, wqe_flag,
    wqe_type,
};
use bnxt_re::abi::qp_state::QpType;
use bnxt_re::queue::barrier;
use bnxt_re::resource::context::Context;
use bnxt_re_sim::Profile;
use memmap2::{MmapOptions, MmapRaw};
use zerocopy::transmute;

use super::clock::time;
use super::rig::Rig;
use super::{BATCH, CHAIN, Inputs, MESSAGE_BYTES, Row, Work};

const MTU_SHIFT: u32 = 12;

struct Bare {
    inputs: Inputs,
    slot: u32,
    slots: u32,
    /// Of a receive ring.
    entry_slots: u32,
    psn: u32,
    position: u32,
    shadow_mask: u32,
    table_mask: u32,
    key_and_epoch: u64,
    ring: MmapRaw,
    table: MmapRaw,
    shadow: MmapRaw,
    doorbell: MmapRaw,
}

/// The first word of a WQE.
fn control(wqe_type: u8, flags: u8, slots: u32) -> u64 {
    u64::from(wqe_type) | u64::from(flags) << 8 | u64::from(slots) << 16
}

fn pages(slots: u32) -> MmapRaw {
    let bytes = slots as usize * size_of::<Slot>();
    MmapOptions::new().len(bytes).populate().map_anon().unwrap().into()
}

/// # Safety
/// The index must be inside `pages`.
#[inline(always)]
unsafe fn store<T>(pages: &MmapRaw, index: u32, value: T) {
    // SAFETY: passed on to the caller.
    unsafe { pages.as_mut_ptr().cast::<T>().add(index as usize).write(value) }
}

impl Bare {
    fn new(slots: u32, entry_slots: u32, depth: u32, table_entries: u32) -> Self {
        Self {
            inputs: Inputs::ANY,
            slot: 0,
            slots,
            entry_slots,
            psn: 0,
            position: 0,
            shadow_mask: depth.next_power_of_two() - 1,
            table_mask: table_entries - 1,
            key_and_epoch: 0,
            // A WQE runs on past the end rather than wrap.
            ring: pages(slots + MAX_WQE_SLOTS as u32),
            table: pages(slots.max(table_entries)),
            shadow: pages(depth.next_power_of_two()),
            doorbell: pages(1),
        }
    }

    #[inline(always)]
    fn sge(&self) -> [Slot; 1] {
        let [sge, ..] = self.inputs.sges;
        [[sge.address, u64::from(sge.lkey) | u64::from(sge.length) << 32]]
    }

    /// Stores a WQE and its shadow entry, and steps on by `stride` slots.
    #[inline(always)]
    fn put<const N: usize>(
        &mut self,
        header: [Slot; 2],
        data: [Slot; N],
        shadow: Slot,
        stride: u32,
    ) {
        let (slot, position) = (self.slot, self.position);
        // SAFETY: the ring has room for a WQE at any slot, and the mask fits the shadow queue.
        unsafe {
            let wqe = self.ring.as_mut_ptr().cast::<Slot>().add(slot as usize);
            wqe.cast::<[Slot; 2]>().write(header);
            wqe.add(header.len()).cast::<[Slot; N]>().write(data);
            store(&self.shadow, position & self.shadow_mask, shadow);
        }
        (self.slot, self.position) = (slot + stride, position.wrapping_add(1));
        if self.slot >= self.slots {
            std::hint::cold_path();
            self.slot -= self.slots;
            self.key_and_epoch ^= DOORBELL_EPOCH;
        }
    }

    #[inline(always)]
    fn send<const VARIABLE: bool, const N: usize>(
        &mut self,
        id: usize,
        (kind, flags): (u8, u8),
        length: u32,
        data: [Slot; N],
    ) {
        let (used, slot, remote) = (HEADER_SLOTS + N as u32, self.slot, self.inputs.remote);
        let first = u64::from(self.psn);
        self.psn = (self.psn + (length.saturating_sub(1) >> MTU_SHIFT) + 1) & MAX_24_BITS;
        let next = u64::from(self.psn);
        // SAFETY: the table has an entry for each slot, and for each value under the mask.
        unsafe {
            if VARIABLE {
                let entry = first | next << 24 | u64::from(slot) << 48;
                store(&self.table, self.position & self.table_mask, entry);
            } else {
                let entry = [first | u64::from(kind) << 24 | next << 32, slot.into()];
                store(&self.table, slot / STATIC_SLOTS, entry);
            }
        }
        let control = control(kind, flags, used);
        let header = [[control, length.into()], [remote.address, remote.rkey.into()]];
        let shadow = [id as u64, u64::from(length) | u64::from(slot) << 32];
        self.put(header, data, shadow, if VARIABLE { used } else { STATIC_SLOTS });
    }

    #[inline(always)]
    fn write<const VARIABLE: bool>(&mut self, id: usize, flags: u8) {
        let length = self.inputs.sges[0].length;
        self.send::<VARIABLE, 1>(id, (wqe_type::WRITE, flags), length, self.sge());
    }

    #[inline(always)]
    fn ring(&mut self, index: u32) {
        barrier::wqes_before_doorbell();
        let register = self.doorbell.as_mut_ptr().cast::<u64>();
        // SAFETY: the page is ours.
        unsafe { register.write_volatile(self.key_and_epoch | u64::from(index)) };
    }

    #[inline(always)]
    fn ring_for_sends<const VARIABLE: bool>(&mut self) {
        self.ring(if VARIABLE { self.slot } else { self.slot / STATIC_SLOTS });
    }

    fn round<const VARIABLE: bool>(&mut self, work: Work) -> Duration {
        match work {
            Work::Write => time(self, BATCH, |bare, id| {
                bare.write::<VARIABLE>(id, wqe_flag::SIGNAL);
                bare.ring_for_sends::<VARIABLE>();
            }),
            Work::Inline => time(self, BATCH, |bare, id| {
                let data: [Slot; MESSAGE_BYTES / size_of::<Slot>()] = transmute!(bare.inputs.bytes);
                let kind = (wqe_type::SEND, wqe_flag::SIGNAL | wqe_flag::INLINE);
                bare.send::<VARIABLE, _>(id, kind, MESSAGE_BYTES as u32, data);
                bare.ring_for_sends::<VARIABLE>();
            }),
            Work::Chain => time(self, BATCH / CHAIN, |bare, _| {
                for id in 0..CHAIN {
                    bare.write::<VARIABLE>(id, if id + 1 < CHAIN { 0 } else { wqe_flag::SIGNAL });
                }
                bare.ring_for_sends::<VARIABLE>();
            }),
            Work::Receive => time(self, BATCH, |bare, id| {
                let control = control(wqe_type::RECEIVE, 0, HEADER_SLOTS + 1);
                let header = [[control, bare.position.into()], [0; 2]];
                bare.put(header, bare.sge(), [id as u64, 0], bare.entry_slots);
                bare.ring(bare.position);
            }),
            _ => unreachable!("it has no bare loop"),
        }
    }
}

/// Only the main posts have a bare loop.
pub fn rounds(profile: Profile, row: Row, rounds: usize) -> Option<Vec<Duration>> {
    let Row::Post(work @ (Work::Write | Work::Inline | Work::Chain | Work::Receive)) = row else {
        return None;
    };
    let rig = Rig::new(profile, row).unwrap();
    let (context, _events) = Context::open(rig.pd.context().sysfs().open().unwrap(), 1).unwrap();
    let (sizer, capacity) = (context.sizer, rig.qps[0].capacity());
    let send = sizer.send(QpType::Rc, &capacity).unwrap();
    let receive = sizer.recv(&capacity).unwrap();
    let mut bare = match work {
        Work::Receive => {
            Bare::new(receive.entries * receive.entry_slots, receive.entry_slots, receive.depth, 1)
        }
        _ => Bare::new(send.slots, 0, send.depth, send.entries.next_power_of_two() / 2),
    };
    let round = |_| match send.mode {
        WqeMode::Static => bare.round::<false>(work),
        _ => bare.round::<true>(work),
    };
    Some((0..rounds).map(round).collect())
}
