//! What a guest can do to `bnxt-re pci`: stores to its BARs, commands, tables, WQEs and frames.
//!
//! The crate has no `unsafe`, so a stray access would be a panic.

use std::time::Duration;

use arbitrary::Arbitrary;
use bnxt_re_pci::testing::{Driver, MEMORY_BYTES, Page};
use bnxt_re_pci::{Chip, bytes};

use crate::input::{Damage, Number};

#[derive(Arbitrary)]
pub enum Step {
    /// One of those that have been made before.
    Request(u8, Damage),
    Command(u8, Damage),
    /// A command of any opcode, about an object.
    Opcode(u8, Number, Damage),
    Store {
        region: u8,
        offset: u32,
        value: u64,
        length: u8,
    },
    Load {
        region: u8,
        offset: u16,
        length: u8,
    },
    Doorbell {
        dpi: Number,
        kind: u8,
        is_l2: bool,
        queue: Number,
        index: Number,
    },
    Scribble {
        page: u8,
        offset: u8,
        value: Number,
    },
    Post(u16, Damage),
    /// A TCP packet and its descriptors.
    Transmit(Damage, Damage),
    /// The oldest frame that has been sent comes back.
    Reflect(Damage),
    Wait(u16),
}

fn damaged(mut bytes: Vec<u8>, damage: &Damage) -> Vec<u8> {
    damage.apply(&mut bytes);
    bytes
}

pub fn run(is_p7: bool, steps: Vec<Step>) {
    let mut driver = Driver::load(if is_p7 { Chip::P7 } else { Chip::P5 });
    let pick = |made: &[Vec<u8>], nth: u8| made[usize::from(nth) % made.len()].clone();
    let (mut slots, mut descriptors) = (0, 0);
    for step in steps {
        match step {
            Step::Request(nth, damage) => {
                _ = driver.hwrm(damaged(pick(&driver.requests, nth), &damage));
            }
            Step::Command(nth, damage) => {
                driver.command(damaged(pick(&driver.commands, nth), &damage));
            }
            Step::Opcode(opcode, id, damage) => {
                let command = bytes!(48, 0 => opcode, 16 => id.get(), 24 => Page::Cq.address());
                driver.command(damaged(command, &damage));
            }
            Step::Store { region, offset, value, length } => {
                let offset = offset >> (region >> 3);
                let data = &value.to_le_bytes()[..usize::from(length % 9)];
                driver.function.write((region % 8).into(), offset.into(), data);
            }
            Step::Load { region, offset, length } => {
                let out = &mut [0; 8][..usize::from(length % 9)];
                driver.function.read((region % 8).into(), offset.into(), out);
            }
            Step::Doorbell { dpi, kind, is_l2, queue, index } => {
                let upper = u32::from(kind) << 28 | u32::from(is_l2) << 24 | queue.get();
                driver.ring(dpi.get() as u8, u64::from(upper) << 32 | u64::from(index.get()));
            }
            Step::Scribble { page, offset, value } => {
                let address = (usize::from(page) * 4096 + usize::from(offset)) % MEMORY_BYTES;
                driver.memory.write(address as u64, &value.get().to_le_bytes()).unwrap();
            }
            Step::Post(length, damage) => {
                let wqe = damaged(driver.write_request(length.into()), &damage);
                driver.poke(Page::Sq, slots * 16, &wqe);
                slots += 3;
                driver.ring(0, u64::from(driver.qp) << 32 | slots);
            }
            Step::Transmit(to_packet, to_descriptors) => {
                let packet = bytes!(128, 12 => 0x45_00_08u32, 17 => 114u8, 23 => 6u8, 46 => 0x50u8);
                driver.poke(Page::Source, 0, &damaged(packet, &to_packet));
                let pair = bytes!(32, 0 => 0x0250u16, 2 => 128u16, 8 => Page::Source.address(),
                    16 => 0x21u16, 20 => 30u16);
                driver.poke(Page::Transmit, descriptors * 16, &damaged(pair, &to_descriptors));
                descriptors += 2;
                driver.ring(0, 1 << 56 | u64::from(driver.transmit_ring) << 32 | descriptors);
            }
            Step::Reflect(damage) => {
                if let Some(frame) = driver.function.outgoing().pop_front() {
                    driver.function.receive(&damaged(frame, &damage), driver.now);
                }
            }
            Step::Wait(milliseconds) => driver.run(Duration::from_millis(milliseconds.into())),
        }
        driver.run(Duration::ZERO);
    }
}
