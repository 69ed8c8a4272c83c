//! The command queue: one block of 16-byte slots, which the mailbox in BAR 0 describes.

use anyhow::{Result, ensure};

use super::layouts::{CmdqBase, CmdqInit, FIRST_COMMAND, TLV_ENCAP, Tlv};
use crate::layout::Layout;
use crate::memory::Memory;

pub const SLOT_BYTES: usize = 16;

#[derive(Default)]
pub struct Cmdq {
    /// The ring that takes responses, and errors of QPs and CQs.
    pub creq: u16,
    address: u64,
    depth: u16,
    /// Both count slots, and wrap only as a `u16` does.
    producer: u16,
    consumer: u16,
}

impl Cmdq {
    /// Whether `mailbox` comes with the first command of a driver that has just loaded.
    pub fn is_fresh_start(mailbox: &[u8]) -> bool {
        CmdqInit::parse(mailbox).prod_idx & FIRST_COMMAND != 0
    }

    pub fn trigger(&mut self, mailbox: &[u8]) -> Result<()> {
        let CmdqInit { cmdq_pbl, cmdq_size_cmdq_lvl, creq_ring_id, prod_idx } =
            Layout::parse(mailbox);
        let (depth, producer) = (cmdq_size_cmdq_lvl >> 2, prod_idx as u16);
        ensure!(depth.is_power_of_two(), "the command queue's depth, {depth}, is no power of two");
        let waiting = producer.wrapping_sub(self.consumer);
        ensure!(waiting <= depth, "{waiting} slots cannot wait in a command queue of {depth}");
        *self = Self { creq: creq_ring_id, address: cmdq_pbl, depth, producer, ..*self };
        Ok(())
    }

    /// Takes the next command. One that cannot be read takes all that wait with it.
    pub fn next(&mut self, memory: &Memory) -> Result<Option<Vec<u8>>> {
        if self.consumer == self.producer {
            return Ok(None);
        }
        self.take(memory).map(Some).inspect_err(|_| self.consumer = self.producer)
    }

    fn take(&mut self, memory: &Memory) -> Result<Vec<u8>> {
        let first = self.take_slot(memory)?;
        let (slots, mut command) = match Tlv::parse(&first) {
            Tlv { cmd_discr: TLV_ENCAP, total_size } => (total_size, Vec::new()),
            _ => (CmdqBase::parse(&first).cmd_size, first.to_vec()),
        };
        for _ in 1..slots {
            command.extend(self.take_slot(memory)?);
        }
        Ok(command)
    }

    fn take_slot(&mut self, memory: &Memory) -> Result<[u8; SLOT_BYTES]> {
        ensure!(self.consumer != self.producer, "a command goes beyond the producer index");
        let (offset, mut slot) = (usize::from(self.consumer % self.depth) * SLOT_BYTES, [0; _]);
        memory.read(self.address.wrapping_add(offset as u64), &mut slot)?;
        self.consumer = self.consumer.wrapping_add(1);
        Ok(slot)
    }
}
