//! A driver of the barest kind, which writes what no real provider would.
#![expect(unsafe_code, reason = "sends commands, and shares rings with the adapter")]

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

use bnxt_re::abi::driver::*;
use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use bnxt_re::kernel::boundary::DeviceFile;
use memmap2::{MmapMut, MmapRaw};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Adapter, Profile};

pub const RC: u8 = 2;
pub const UD: u8 = 4;
pub const INIT: u8 = 1;
pub const RTR: u8 = 2;
pub const RTS: u8 = 3;
pub const ERR: u8 = 6;
pub const ALL_ACCESS: u32 = 0xf;
/// The slots of a variable send ring, and the WQEs of a static one.
pub const SEND_DEPTH: u32 = 256;
pub const STATIC_WQE_BYTES: usize = 128;
pub const QP_HANDLE: u64 = 0x1122_3344_5566_7788;

pub type Errno = i32;
pub type Cqe = [u8; 32];

/// Memory that the adapter may touch at any time.
pub struct Memory(pub MmapRaw);

impl Memory {
    #[expect(clippy::new_without_default, reason = "it maps memory")]
    pub fn new() -> Self {
        Self(MmapMut::map_anon(1 << 16).unwrap().into())
    }

    pub fn address(&self) -> u64 {
        self.0.as_mut_ptr().expose_provenance() as u64
    }

    pub fn put(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.0.len());
        // SAFETY: the bytes are inside the mapping.
        unsafe { self.0.as_mut_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        assert!(offset + N <= self.0.len());
        // SAFETY: the bytes are inside the mapping.
        unsafe { self.0.as_ptr().add(offset).cast::<[u8; N]>().read_volatile() }
    }

    /// Makes the memory as good as unmapped, while nothing else can take its place.
    pub fn revoke(&self) {
        // SAFETY: nothing borrows from the mapping.
        let status =
            unsafe { libc::mprotect(self.0.as_mut_ptr().cast(), self.0.len(), libc::PROT_NONE) };
        assert_eq!(status, 0);
    }
}

pub struct EventFile(File);

impl EventFile {
    pub fn own(descriptor: i32) -> Self {
        // SAFETY: the adapter has just handed the descriptor over.
        let file = unsafe { File::from_raw_fd(descriptor) };
        rustix::io::ioctl_fionbio(&file, true).unwrap();
        Self(file)
    }

    pub fn next<T: FromBytes + IntoBytes>(&self) -> Option<T> {
        let mut event = T::new_zeroed();
        (&self.0).read_exact(event.as_mut_bytes()).ok().map(|()| event)
    }
}

/// The device node, open.
pub struct Node(pub Box<dyn DeviceFile>);

impl Node {
    /// Sends a command in its two parts, and returns the two parts of its reply.
    pub fn call<Core: FromBytes, Ours: FromBytes>(
        &self,
        number: u32,
        core: impl IntoBytes + Immutable,
        ours: impl IntoBytes + Immutable,
    ) -> Result<(Core, Ours), Errno> {
        let mut reply = vec![0_u8; size_of::<Core>() + size_of::<Ours>()];
        let mut body = [core.as_bytes(), ours.as_bytes()].concat();
        if !reply.is_empty() {
            body[..8].copy_from_slice(&reply.as_mut_ptr().expose_provenance().to_ne_bytes());
        }
        let header = CommandHeader {
            command: number,
            in_words: body.len() as u16 / 4 + 2,
            out_words: reply.len() as u16 / 4,
        };
        // SAFETY: the reply has the room that the header says, and rings outlive the node.
        unsafe { self.0.write(&[header.as_bytes(), &body].concat()) }
            .map_err(|error| error.raw_os_error().unwrap())?;
        let (core, rest) = Core::read_from_prefix(&reply).ok().unwrap();
        Ok((core, Ours::read_from_bytes(rest).ok().unwrap()))
    }

    pub fn get_context(&self) -> (GetContextReply, ContextReply) {
        self.call(GET_CONTEXT, Bare::default(), request_mask::VARIABLE_WQES).unwrap()
    }
}

/// A context with one PD, one region, one CQ and one QP that is connected to itself.
pub struct Driver {
    pub node: Node,
    pub adapter: Adapter,
    pub events: EventFile,
    pub channel: EventFile,
    pub pd: u32,
    pub cq: (CreateCqReply, CqReply),
    pub qp: CreateQpReply,
    pub key: u32,
    pub data: Memory,
    pub send_ring: Memory,
    pub receive_ring: Memory,
    pub cq_ring: Memory,
    doorbell: MmapRaw,
}

impl Driver {
    pub fn new(profile: Profile, qp_type: u8) -> Self {
        Self::on(Adapter::new(profile), qp_type)
    }

    /// The CQ has eight entries.
    pub fn on(adapter: Adapter, qp_type: u8) -> Self {
        let node = Node(adapter.host().open("uverbs0").unwrap());
        let events = EventFile::own(node.get_context().0.async_fd);
        let (pd, page): (u32, PdReply) = node.call(ALLOC_PD, Bare::default(), ()).unwrap();
        let (channel, ()) = node.call(CREATE_COMP_CHANNEL, Bare::default(), ()).unwrap();
        let mut driver = Self {
            doorbell: node.0.map(u64::from_ne_bytes(page.doorbell_offset), 4096, true).unwrap(),
            node,
            adapter,
            events,
            channel: EventFile::own(channel),
            pd,
            cq: Default::default(),
            qp: CreateQpReply::default(),
            key: 0,
            data: Memory::new(),
            send_ring: Memory::new(),
            receive_ring: Memory::new(),
            cq_ring: Memory::new(),
        };
        driver.key = driver.register(driver.data.address(), ALL_ACCESS).unwrap().lkey;
        driver.cq = driver.create_cq(&driver.cq_ring, 1);
        driver.qp = driver.create_qp(qp_type).unwrap();
        driver.connect(qp_type);
        driver
    }

    pub fn register(&self, start: u64, access_flags: u32) -> Result<RegMrReply, Errno> {
        let request = RegMr {
            response: 0,
            start,
            length: 4096,
            hca_va: start,
            pd_handle: self.pd,
            access_flags,
        };
        self.node.call(REG_MR, request, ()).map(|(reply, ())| reply)
    }

    pub fn create_cq(&self, ring: &Memory, user_handle: u64) -> (CreateCqReply, CqReply) {
        let request = CreateCq {
            user_handle,
            cqe: 7,
            comp_channel: self.channel.0.as_raw_fd(),
            ..CreateCq::default()
        };
        self.node
            .call(CREATE_CQ, request, CqRequest { ring: ring.address(), ..CqRequest::default() })
            .unwrap()
    }

    pub fn create_qp(&self, qp_type: u8) -> Result<CreateQpReply, Errno> {
        let request = CreateQp {
            pd_handle: self.pd,
            send_cq_handle: self.cq.0.cq_handle,
            recv_cq_handle: self.cq.0.cq_handle,
            max_send_wr: 16,
            max_recv_wr: 15,
            max_send_sge: 1,
            max_recv_sge: 1,
            qp_type,
            ..CreateQp::default()
        };
        let ours = QpRequest {
            send_ring: self.send_ring.address(),
            recv_ring: self.receive_ring.address(),
            qp_handle: QP_HANDLE,
            sq_slots: SEND_DEPTH,
            ..QpRequest::default()
        };
        self.node.call::<_, QpReply>(CREATE_QP, request, ours).map(|reply| reply.0)
    }

    pub fn own_gid(&self) -> [u8; 16] {
        let text =
            self.adapter.host().read_sysfs("class/infiniband/bnxt_re0/ports/1/gids/0").unwrap();
        text.trim().parse::<std::net::Ipv6Addr>().unwrap().octets()
    }

    pub fn modify(&self, qp_state: u8, attr_mask: u32) -> Result<(), Errno> {
        let request = ModifyQp {
            dest: QpDest { dgid: self.own_gid(), is_global: 1, port_num: 1, ..QpDest::default() },
            qp_handle: self.qp.qp_handle,
            attr_mask,
            dest_qp_num: self.qp.qpn,
            qp_access_flags: ALL_ACCESS,
            qp_state,
            path_mtu: 1,
            port_num: 1,
            retry_cnt: 7,
            ..ModifyQp::default()
        };
        self.node.call::<(), ()>(MODIFY_QP, request, ()).map(drop)
    }

    fn connect(&self, qp_type: u8) {
        let masks = if qp_type == RC { [0x39, 0x12_9181, 0x1_2e01] } else { [0x71, 0x1, 0x1_0001] };
        for (state, mask) in [INIT, RTR, RTS].into_iter().zip(masks) {
            self.modify(state, mask).unwrap();
        }
    }

    /// `low` is the index, the epoch and the toggle.
    pub fn ring(&self, kind: u64, queue: u32, low: u32) {
        let value = kind << 60 | 1 << 58 | u64::from(queue) << 32 | u64::from(low);
        self.adapter.doorbell().ring(self.doorbell.as_ptr().addr(), value);
    }

    pub fn ring_send(&self, low: u32) {
        self.ring(0, self.qp.qpn, low);
    }

    /// A signalled write of `length` bytes from the start of the region to its middle, in 3 slots.
    pub fn write_wqe(&self, length: u32, remote_key: u32) -> Vec<u8> {
        let address = self.data.address();
        let header = [0x03_0104, length.into(), address + 2048, remote_key.into()];
        [header.as_bytes(), address.as_bytes(), [self.key, length].as_bytes()].concat()
    }

    pub fn has_variable_wqes(&self) -> bool {
        matches!(self.adapter.profile(), Profile::P7 | Profile::P7Linux2026)
    }

    /// Puts the `nth` WQE, of three slots, and its entry for the PSNs `psns` in their places.
    pub fn place(&self, nth: usize, wqe: &[u8], psns: std::ops::Range<u64>) {
        let (wqes, start) = (SEND_DEPTH as usize, nth as u64);
        if self.has_variable_wqes() {
            self.send_ring.put(nth * 48, wqe);
            self.send_ring.put(
                wqes * 16 + nth * 8,
                (psns.start | psns.end << 24 | (3 * start) << 48).as_bytes(),
            );
        } else if self.adapter.profile() == Profile::P7Linux6_11 {
            self.send_ring.put(nth * STATIC_WQE_BYTES, wqe);
            let entry = psns.start | psns.end << 24 | start << 48;
            self.send_ring.put(wqes * STATIC_WQE_BYTES + nth * 8, entry.as_bytes());
        } else {
            self.send_ring.put(nth * STATIC_WQE_BYTES, wqe);
            self.send_ring.put(
                wqes * STATIC_WQE_BYTES + nth * 16,
                [psns.start | psns.end << 32, 8 * start].as_bytes(),
            );
        }
    }

    /// The type, status and send index of each CQE of the first lap.
    pub fn cqes(&self) -> Vec<(u8, u8, u16)> {
        let entries = (0..8).map(|index| self.cq_ring.get(index * size_of::<Cqe>()));
        let describe =
            |cqe: Cqe| (cqe[24] >> 1 & 0xf, cqe[25], u16::from_le_bytes([cqe[8], cqe[9]]));
        entries.take_while(|cqe: &Cqe| cqe[24] & 1 == 1).map(describe).collect()
    }

    /// Asserts that exactly one rule has been broken, and that its report has `words`.
    #[track_caller]
    pub fn assert_reported(&self, words: &str) {
        let violations = self.adapter.violations();
        assert!(violations.len() == 1 && violations[0].message.contains(words), "{violations:#?}");
    }
}
