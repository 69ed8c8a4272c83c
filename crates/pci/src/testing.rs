//! A small driver for tests and the fuzzer. It shares no layout with the function.

use std::time::{Duration, Instant};

use crate::{Chip, Function, Memory};

/// The guest's pages, by what the driver keeps in them.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "their names say it")]
pub enum Page {
    Response = 1,
    Cmdq,
    Creq,
    Nq,
    Completions,
    Transmit,
    Receive,
    Cq,
    Srq,
    /// The page list of the SQ and the table after it.
    SqList,
    Sq,
    SqTable,
    Rq,
    /// The page list of a region with the two pages after it.
    RegionList,
    Source,
    Target,
    /// The table of the pages of copies of RQ doorbells, and the one such page.
    CopyTable,
    Copies,
}

/// How much memory the guest has, from address 0.
pub const MEMORY_BYTES: usize = 32 * 4096;
/// The address of the region that [`Driver::load`] registers.
pub const IOVA: u64 = 0x7000_0000;
/// The doorbell page of the context that has the QP.
pub const DPI: u8 = 1;
/// The depth of each of Ethernet's rings, and of the NQs.
const DEPTH: u32 = 256;

impl Page {
    /// Its bus address.
    pub fn address(self) -> u64 {
        self as u64 * 4096
    }
}

/// `LENGTH` bytes with the given little-endian fields.
#[macro_export]
macro_rules! bytes {
    ($length:expr $(, $offset:expr => $value:expr)* $(,)?) => {{
        let mut bytes = vec![0u8; $length];
        $(let field = $value.to_le_bytes();
        bytes[$offset..][..field.len()].copy_from_slice(&field);)*
        bytes
    }};
}

/// A function, and the guest's side of it.
pub struct Driver {
    /// The device.
    pub function: Function,
    /// The guest's memory.
    pub memory: Memory,
    /// The time, which passes only when a test says so.
    pub now: Instant,
    /// Each HWRM request that has been made.
    pub requests: Vec<Vec<u8>>,
    /// Each RoCE command that has been made.
    pub commands: Vec<Vec<u8>>,
    /// The key of the region.
    pub key: u32,
    /// The number of an RC QP that is connected to itself.
    pub qp: u32,
    /// The ID of Ethernet's transmit ring.
    pub transmit_ring: u32,
    creq: u16,
    slots_posted: u16,
    responses_seen: u32,
}

impl Driver {
    /// Sets up the rings of Ethernet, and one of each RoCE object.
    pub fn load(chip: Chip) -> Self {
        let memory = Memory::default();
        memory.map(0, MEMORY_BYTES, None).expect("anonymous memory");
        let function = Function::new(chip, &memory, [2; 6], 0.0, 0);
        let mut driver = Self {
            function,
            memory,
            now: Instant::now(),
            requests: Vec::new(),
            commands: Vec::new(),
            key: 0,
            qp: 0,
            transmit_ring: 0,
            creq: 0,
            slots_posted: 0,
            responses_seen: 0,
        };
        let nq = driver.load_ethernet();
        driver.load_roce(nq);
        assert_eq!(driver.function.take_explanations(), [""; 0]);
        driver
    }

    fn load_ethernet(&mut self) -> u16 {
        let mut ring = |kind: u8, page: Page, parent: u16| {
            let request = bytes!(96, 0 => 0x50u16, 20 => kind, 24 => page.address(), 40 => DEPTH,
                46 => parent, 54 => parent);
            self.hwrm(request).expect("a ring")
        };
        let (creq, nq) = (ring(5, Page::Creq, 0), ring(5, Page::Nq, 0));
        let completions = ring(0, Page::Completions, nq);
        let (transmit, receive) = (ring(1, Page::Transmit, completions), ring(2, Page::Receive, 0));
        (self.creq, self.transmit_ring) = (creq, transmit.into());
        let vnic = bytes!(48, 0 => 0x42u16, 20 => 0x60u32, 36 => receive, 38 => completions);
        self.hwrm(vnic).expect("a VNIC");
        let entry = bytes!(16, 0 => 0x503u16, 4 => u16::from(DPI), 8 => Page::Copies.address());
        self.poke(Page::CopyTable, 0, &entry);
        let table = bytes!(64, 0 => 0x1a3u16, 16 => 0x17u16, 24 => Page::CopyTable.address());
        self.hwrm(table).expect("a table of copies");
        let buffer = bytes!(16, 2 => 2048u16, 8 => Page::Target.address());
        self.poke(Page::Receive, 0, &buffer);
        self.ring(0, 2 << 60 | 1 << 56 | u64::from(receive) << 32 | 1);
        nq
    }

    fn load_roce(&mut self, nq: u16) {
        const GID: u128 = 0xffff_c000_0201;
        let list = |first: Page| bytes!(16, 0 => first.address(), 8 => first.address() + 4096);
        self.poke(Page::SqList, 0, &list(Page::Sq));
        self.poke(Page::RegionList, 0, &list(Page::Source));
        let mut make = |command| self.command(command).expect("a good command");
        make(bytes!(48, 0 => 0x11u8, 16 => GID));
        make(bytes!(64, 0 => 0x15u8, 24 => GID.swap_bytes()));
        let key = make(bytes!(64, 0 => 0x0fu8, 2 => 1u16, 16 => 12u8 << 2 | 1, 17 => 0xfu8,
            24 => Page::RegionList.address(), 32 => IOVA, 40 => 8192u64));
        let cq = make(bytes!(64, 0 => 0x09u8, 28 => nq, 36 => 128u32, 40 => Page::Cq.address()));
        make(bytes!(64, 0 => 0x05u8, 26 => nq, 28 => 32u16, 40 => Page::Srq.address()));
        let qp = make(bytes!(112, 0 => 0x01u8, 24 => 0x16u32, 28 => 2u8, 29 => 1u8, 32 => DPI,
            36 => 256u32, 40 => 32u32, 46 => 6u16, 48 => cq, 52 => cq, 64 => Page::SqList.address(),
            72 => Page::Rq.address()));
        for (state, mask) in [(1u8, 0x5u32), (2, 0x401_1021), (3, 0xa_e001)] {
            make(bytes!(144, 0 => 0x03u8, 16 => mask, 20 => qp, 24 => state, 25 => 0xfu8,
                32 => GID.swap_bytes(), 63 => 0x20u8, 64 => 14u8, 65 => 7u8, 76 => 2u8, 96 => qp));
        }
        (self.key, self.qp) = (key, qp);
    }

    /// Writes to a page of the guest's.
    pub fn poke(&self, page: Page, offset: u64, bytes: &[u8]) {
        self.memory.write(page.address() + offset, bytes).expect("the guest's memory");
    }

    /// Reads from a page of the guest's.
    pub fn peek<const N: usize>(&self, page: Page, offset: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.read(page.address() + offset, &mut bytes).expect("the guest's memory");
        bytes
    }

    /// Lets the function work, for a bounded number of rounds.
    pub fn run(&mut self, time: Duration) {
        self.now += time;
        _ = (0..200).find(|_| !self.function.run(self.now));
    }

    /// Rings a doorbell on the page `dpi`, with its valid bit set.
    pub fn ring(&mut self, dpi: u8, doorbell: u64) {
        let page = 0x1_0000 + u64::from(dpi) * 4096;
        self.function.write(2, page, &(doorbell | 1 << 58).to_le_bytes());
        self.run(Duration::ZERO);
    }

    /// Makes an HWRM request. Gives the first field of the response, or its error code.
    pub fn hwrm(&mut self, mut request: Vec<u8>) -> Result<u16, u16> {
        request[2..16].copy_from_slice(&bytes!(14, 0 => 0xffffu16, 6 => Page::Response.address()));
        self.poke(Page::Response, 0, &[0; 8]);
        self.function.write(0, 0, &[0; 256]);
        self.function.write(0, 0, &request);
        self.function.write(0, 0x100, &[1, 0, 0, 0]);
        self.requests.push(request);
        let field = |offset| u16::from_le_bytes(self.peek(Page::Response, offset));
        assert_ne!(field(6), 0, "every request is answered");
        if field(0) == 0 { Ok(field(8)) } else { Err(field(0)) }
    }

    /// Makes a RoCE command. Gives the ID in the response, unless it failed or none came.
    pub fn command(&mut self, mut command: Vec<u8>) -> Option<u32> {
        command[1] = (command.len() / 16) as u8;
        for slot in command.chunks(16) {
            self.poke(Page::Cmdq, u64::from(self.slots_posted % 256) * 16, slot);
            self.slots_posted = self.slots_posted.wrapping_add(1);
        }
        let mailbox = bytes!(16, 0 => Page::Cmdq.address(), 8 => 256u16 << 2, 10 => self.creq,
            12 => self.slots_posted);
        self.function.write(0, 0x600, &mailbox);
        self.function.write(0, 0x700, &[1, 0, 0, 0]);
        self.run(Duration::ZERO);
        let opcode = command[0];
        self.commands.push(command);
        let mut entries = std::iter::from_fn(|| self.next_creq_entry()).take(DEPTH as usize);
        let [_, status, _, _, a, b, c, d, ..] = entries.find(|entry| entry[9] == opcode)?;
        (status == 0).then(|| u32::from_le_bytes([a, b, c, d]))
    }

    /// Takes the next response or event from the CREQ.
    pub fn next_creq_entry(&mut self) -> Option<[u8; 16]> {
        let (lap, index) = (self.responses_seen / DEPTH, self.responses_seen % DEPTH);
        let entry: [u8; 16] = self.peek(Page::Creq, u64::from(index) * 16);
        (u32::from(entry[8] & 1) != lap % 2).then(|| {
            self.responses_seen += 1;
            self.ring(0, 0xb << 60 | u64::from(self.creq) << 32 | u64::from((index + 1) % DEPTH));
            entry
        })
    }

    /// The WQE of a signalled RDMA write of `length` bytes from the source page to the target.
    pub fn write_request(&self, length: u32) -> Vec<u8> {
        bytes!(48, 0 => 0x03_01_04u32, 8 => length, 16 => IOVA + 4096, 24 => self.key,
            32 => IOVA, 40 => self.key, 44 => length)
    }
}
