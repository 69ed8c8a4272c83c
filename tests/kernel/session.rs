//! An open device of either kernel, and the driver's part of the commands that make queues.
#![expect(unsafe_code, reason = "issues commands")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bnxt_re::GidEntry;
use bnxt_re::abi::driver::{CqRequest, QpRequest, ResizeCqRequest, SrqRequest};
use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;
use bnxt_re::abi::qp_state::QpType;
use bnxt_re::abi::uverbs::*;
use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};
use bnxt_re::kernel::discovery::{SysfsDevice, devices};
use bnxt_re::kernel::events::EventFile;
use bnxt_re::kernel::linux::Linux;
use bnxt_re::kernel::object::Object;
use bnxt_re::kernel::uverbs::Uverbs;
use bnxt_re::{Error, Result};
use bnxt_re_sim::{Adapter, Profile};
use memmap2::{MmapMut, MmapRaw};

pub const PORT: u8 = 1;
pub const MEMORY_BYTES: usize = 1 << 20;
const DRIVER_RXE: u32 = 14;

/// Room for what either driver adds to a reply.
pub type DriverReply = [u64; 8];

/// The driver of the guest that this runs in. Outside one, the adapter stands for the kernel.
fn guests_driver() -> Option<String> {
    std::env::var("BNXT_RE_TEST_KERNEL").ok()
}

pub fn is_soft_roce() -> bool {
    guests_driver().is_some_and(|driver| driver == "soft-roce")
}

/// Whether the driver is the bnxt_re of Linux 6.1, which neither resizes nor polls a CQ.
pub fn is_bnxt_re_of_6_1() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    guests_driver().is_some() && !is_soft_roce() && release.starts_with("6.1.")
}

/// The kernel's one device.
pub fn device() -> SysfsDevice {
    let host: Arc<dyn Host> = match guests_driver() {
        Some(_) => Arc::new(Linux),
        None => Adapter::new(Profile::P5).host(),
    };
    let mut devices = devices(&host).unwrap();
    assert_eq!(devices.len(), 1);
    devices.remove(0)
}

/// A RoCE v2 GID for an address of this machine, an IPv4 one if there is any.
pub fn own_gid(device: &SysfsDevice) -> GidEntry {
    let gids = device.gids(PORT, 8).filter(|it| it.roce_v2);
    gids.min_by_key(|it| it.gid.to_ipv4_mapped().is_none()).unwrap()
}

/// The errno of an outcome, or 0.
pub fn errno<T>(outcome: Result<T>) -> i32 {
    outcome.as_ref().err().map_or(0, Error::errno)
}

/// A node that takes only one kind of call, so that no command can fall back on the other.
struct OneWay {
    file: Box<dyn DeviceFile>,
    by_ioctl: bool,
}

impl AsFd for OneWay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

// SAFETY: a command either reaches the kernel or fails.
unsafe impl DeviceFile for OneWay {
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        let opens = command.starts_with(&command::GET_CONTEXT.to_ne_bytes());
        assert!(opens || !self.by_ioctl, "the kernel's ioctl was not noticed");
        // SAFETY: passed on to the caller.
        unsafe { self.file.write(command) }
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        match self.by_ioctl {
            // SAFETY: passed on to the caller.
            true => unsafe { self.file.ioctl(request) },
            false => Err(io::Error::from_raw_os_error(libc::ENOTTY)),
        }
    }

    fn map(&self, offset: u64, length: usize, writable: bool) -> io::Result<MmapRaw> {
        self.file.map(offset, length, writable)
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        None
    }
}

/// A context with one PD and one CQ.
pub struct Session {
    pub cq: Object,
    pub pd: Object,
    pub uverbs: Arc<Uverbs>,
    pub device: SysfsDevice,
    pub gid: GidEntry,
    pub by_ioctl: bool,
    pub async_events: EventFile,
    pub completion_vectors: u32,
    /// Every region and every ring. They may overlap, as nothing is sent.
    pub memory: MmapRaw,
}

/// Runs `test` with commands going by ioctl, and again by `write`.
pub fn both_ways(test: impl Fn(&Session)) {
    for by_ioctl in [true, false] {
        println!("by {}:", if by_ioctl { "ioctl" } else { "write" });
        test(&Session::open(device(), by_ioctl));
    }
}

/// Calls a method of `Uverbs`. Soft-RoCE makes its own rings, and refuses to be told of any.
macro_rules! with_ring {
    ($uverbs:expr, $method:ident($($argument:expr),*), $ring:expr $(, $kept:expr)?) => {{
        let (uverbs, ring) = ($uverbs, $ring);
        // SAFETY: the ring is in the session's memory, which is its last field to go.
        unsafe {
            match is_soft_roce() {
                true => uverbs.$method::<DriverReply>($($argument,)* &() $(, $kept)?),
                false => uverbs.$method::<DriverReply>($($argument,)* &ring $(, $kept)?),
            }
        }
    }};
}

fn create_cq(uverbs: &Arc<Uverbs>, ring: u64, request: &CreateCq) -> Result<Object> {
    let ring = CqRequest { ring, ..Default::default() };
    with_ring!(uverbs, create_cq(request), ring, &Arc::new(())).map(|(cq, _)| cq)
}

pub fn cq_request() -> CreateCq {
    CreateCq { cqe: 63, comp_channel: -1, ..Default::default() }
}

impl Session {
    pub fn open(device: SysfsDevice, by_ioctl: bool) -> Self {
        let file = Box::new(OneWay { file: device.open().unwrap(), by_ioctl });
        let driver = if is_soft_roce() { DRIVER_RXE } else { DRIVER_BNXT_RE };
        let uverbs = Arc::new(Uverbs::new(file, driver));
        let (async_events, completion_vectors, _) = uverbs.get_context::<DriverReply>(&()).unwrap();
        let memory: MmapRaw = MmapMut::map_anon(MEMORY_BYTES).unwrap().into();
        let ring = memory.as_mut_ptr().expose_provenance() as u64;
        Self {
            pd: uverbs.alloc_pd::<DriverReply>().unwrap().0,
            cq: create_cq(&uverbs, ring, &cq_request()).unwrap(),
            uverbs,
            gid: own_gid(&device),
            device,
            by_ioctl,
            async_events: EventFile::new(async_events).unwrap(),
            completion_vectors,
            memory,
        }
    }

    pub fn address(&self) -> u64 {
        self.memory.as_mut_ptr().expose_provenance() as u64
    }

    /// The way to this port itself.
    pub fn route(&self) -> QpDest {
        QpDest {
            dgid: self.gid.gid.octets(),
            sgid_index: self.gid.index,
            hop_limit: 64,
            is_global: 1,
            port_num: PORT,
            ..Default::default()
        }
    }

    pub fn cq(&self, change: impl FnOnce(&mut CreateCq)) -> Result<Object> {
        let mut request = cq_request();
        change(&mut request);
        create_cq(&self.uverbs, self.address(), &request)
    }

    pub fn resize_cq(&self, handle: u32, cqe: u32) -> Result<DriverReply> {
        let ring = ResizeCqRequest { ring: self.address() };
        with_ring!(&self.uverbs, resize_cq(handle, cqe), ring)
    }

    pub fn qp(
        &self,
        change: impl FnOnce(&mut CreateQp),
    ) -> Result<(Object, CreateQpReply, DriverReply)> {
        let mut request = CreateQp {
            pd_handle: self.pd.handle(),
            send_cq_handle: self.cq.handle(),
            recv_cq_handle: self.cq.handle(),
            max_send_wr: 15,
            max_recv_wr: 15,
            max_send_sge: 1,
            max_recv_sge: 1,
            qp_type: QpType::Rc as u8,
            ..Default::default()
        };
        change(&mut request);
        let ring = self.address();
        let rings = QpRequest { send_ring: ring, recv_ring: ring, ..Default::default() };
        with_ring!(&self.uverbs, create_qp(&request), rings, &Arc::new(()))
    }

    pub fn srq(&self, change: impl FnOnce(&mut CreateSrq)) -> Result<Object> {
        let mut request =
            CreateSrq { pd_handle: self.pd.handle(), max_wr: 15, max_sge: 2, ..Default::default() };
        change(&mut request);
        let ring = SrqRequest { ring: self.address(), srq_handle: 0 };
        with_ring!(&self.uverbs, create_srq(&request), ring, &Arc::new(())).map(|(srq, _)| srq)
    }

    pub fn region(&self, change: impl FnOnce(&mut RegMr)) -> Result<(Object, RegMrReply)> {
        let mut request = RegMr {
            start: self.address(),
            hca_va: self.address(),
            length: 100,
            pd_handle: self.pd.handle(),
            ..Default::default()
        };
        change(&mut request);
        // SAFETY: nothing is sent, so the device never uses a region.
        unsafe { self.uverbs.reg_mr(&request) }
    }

    pub fn ah(&self, change: impl FnOnce(&mut AhAttr)) -> Result<Object> {
        let mut attributes = self.route().into();
        change(&mut attributes);
        self.uverbs.create_ah(self.pd.handle(), attributes).map(|(ah, ())| ah)
    }
}
