//! The provider under a kernel that answers anything: in replies, pages, events and sysfs.
//!
//! It may refuse to work, but must not crash, hang, or allocate by a size that is absurd.
#![expect(unsafe_code, reason = "stands where the kernel stands")]

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

use arbitrary::Arbitrary;
use bnxt_re::abi::ioctl::{Attribute, Header, invoke_write};
use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::{CommandHeader, GetContextReply, QueryDeviceReply, QueryPortReply};
use bnxt_re::abi::{driver, vendor};
use bnxt_re::kernel::boundary::{DeviceFile, DoorbellCallback, Host};
use bnxt_re::{Context, Device, QpConfig, Rc, Request, Result, Ud};
use memmap2::{MmapMut, MmapRaw};
use zerocopy::{FromBytes, IntoBytes};

use crate::input::Damage;

/// What becomes of one reply, page, event file or sysfs file.
#[derive(Arbitrary)]
pub enum Step {
    Plausible,
    Damaged(Damage),
    Refused(u8),
}

#[derive(Arbitrary)]
pub struct Wishes {
    abi: u8,
    offers: u16,
    chip: u8,
    variable: bool,
    depth: u8,
    sges: u8,
    inline_bytes: u8,
}

#[derive(Clone)]
struct Kernel {
    steps: Arc<Mutex<VecDeque<Step>>>,
    abi: &'static str,
    context: Vec<u8>,
    file: Arc<io::PipeReader>,
}

impl Kernel {
    fn answer(&self, plausible: &[u8], room: &mut [u8]) -> io::Result<()> {
        room.iter_mut().zip(plausible).for_each(|(to, from)| *to = *from);
        match self.steps.lock().unwrap().pop_front() {
            Some(Step::Damaged(damage)) => damage.apply(room),
            Some(Step::Refused(errno)) => return Err(io::Error::from_raw_os_error(errno.into())),
            Some(Step::Plausible) | None => {}
        }
        Ok(())
    }

    /// A descriptor is the one thing that the provider has to take on trust.
    fn event_file(&self, room: &mut [u8]) -> io::Result<()> {
        let mut events = [0; 32];
        self.answer(&[], &mut events)?;
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(&events)?;
        let reply = [reader.into_raw_fd(), 1];
        room.copy_from_slice(&reply.as_bytes()[..room.len()]);
        Ok(())
    }

    fn reply(&self, command: u32, core: &mut [u8], driver: &mut [u8]) -> io::Result<()> {
        let device = QueryDeviceReply {
            max_qp_wr: 4351,
            max_sge: 13,
            max_srq_wr: 4351,
            max_srq_sge: 6,
            ..Default::default()
        };
        let port = QueryPortReply { gid_tbl_len: 1, active_mtu: 3, ..Default::default() };
        match command {
            GET_CONTEXT => {
                self.answer(&self.context, driver)?;
                self.event_file(core)
            }
            CREATE_COMP_CHANNEL => self.event_file(core),
            QUERY_DEVICE if core.is_empty() => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
            QUERY_DEVICE => self.answer(device.as_bytes(), core),
            QUERY_PORT => self.answer(port.as_bytes(), core),
            _ => self.answer(&[], core).and_then(|()| self.answer(&[], driver)),
        }
    }
}

impl Host for Kernel {
    fn read_sysfs(&self, path: &str) -> io::Result<String> {
        let files = [
            ("verbs/abi_version", "6"),
            ("abi_version", self.abi),
            ("ibdev", "bnxt_re0"),
            ("modalias", "pci:v000014E4"),
            ("gids/0", "::ffff:192.0.2.1"),
            ("types/0", "RoCE v2"),
        ];
        let file = files.iter().find(|file| path.ends_with(file.0));
        let mut text = file.ok_or(io::ErrorKind::NotFound)?.1.as_bytes().to_vec();
        self.answer(&[], &mut text)?;
        Ok(String::from_utf8_lossy(&text).into())
    }

    fn list_sysfs(&self, _: &str) -> io::Result<Vec<String>> {
        Ok(vec!["uverbs0".into()])
    }

    fn open(&self, _: &str) -> io::Result<Box<dyn DeviceFile>> {
        Ok(Box::new(self.clone()))
    }
}

impl AsFd for Kernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

// SAFETY: it writes only to replies, its descriptors and mappings are real, and it has no NIC.
unsafe impl DeviceFile for Kernel {
    /// Only GET_CONTEXT comes this way, since this kernel has the ioctl.
    unsafe fn write(&self, command: &[u8]) -> io::Result<()> {
        let (header, body) = CommandHeader::read_from_prefix(command).unwrap();
        let start = ptr::with_exposed_provenance_mut(usize::read_from_prefix(body).unwrap().0);
        // SAFETY: the caller lends the reply's room for the call.
        let room = unsafe { slice::from_raw_parts_mut(start, usize::from(header.out_words) * 4) };
        let (core, driver) = room.split_at_mut(size_of::<GetContextReply>());
        self.reply(header.command, core, driver)
    }

    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        let (header, rest) = Header::read_from_prefix(request).unwrap();
        let attributes = <[Attribute]>::ref_from_bytes(rest).unwrap();
        let find = |id| attributes.iter().find(|it| it.attr_id == id);
        let output = |id| match find(id) {
            // SAFETY: the caller lends each output for the call, and none is taken twice.
            Some(it) => unsafe {
                let start = ptr::with_exposed_provenance_mut(it.data as usize);
                slice::from_raw_parts_mut(start, it.len.into())
            },
            None => &mut [][..],
        };
        match find(invoke_write::COMMAND).filter(|_| header.object_id == 0) {
            Some(command) => self.reply(
                command.data as u32,
                output(invoke_write::CORE_OUT),
                output(invoke_write::DRIVER_OUT),
            ),
            // Of the driver's attributes, those whose data is an address are outputs.
            None if header.object_id != 0 => attributes
                .iter()
                .filter(|it| it.data > u32::MAX.into())
                .try_for_each(|it| self.answer(&[], output(it.attr_id))),
            None => Err(io::Error::from_raw_os_error(libc::EPROTONOSUPPORT)),
        }
    }

    fn map(&self, _: u64, length: usize, _: bool) -> io::Result<MmapRaw> {
        let mut page = MmapMut::map_anon(length)?;
        self.answer(&[], &mut page)?;
        Ok(page.into())
    }

    fn doorbell_callback(&self) -> Option<Box<dyn DoorbellCallback>> {
        None
    }
}

/// Fills every queue that the provider agrees to make.
fn exercise(context: &Context, wishes: &Wishes) -> Result<()> {
    let pd = context.alloc_pd()?;
    let channel = context.create_channel()?;
    let mut cq = channel.create_cq(wishes.depth.into())?;
    assert!(context.create_cq(u32::MAX).is_err() && pd.create_srq(u32::MAX, 1).is_err());
    let (depth, sges) = (wishes.depth.into(), u32::from(wishes.sges % 16));
    let config = QpConfig::new(&cq).sges(sges, sges).inline_bytes(wishes.inline_bytes.into());
    assert!(pd.create_qp::<Rc>(&config.clone().depths(u32::MAX, 1)).is_err());
    let config = config.depths(depth, depth);
    let mut qp = pd.create_qp::<Rc>(&config)?;
    let itself = qp.endpoint()?;
    qp.connect(&itself, &itself)?;
    let bytes = vec![0; wishes.inline_bytes.into()];
    let mut batch = qp.send.batch();
    while batch.add(Request::send(&bytes[..])).is_ok() {}
    batch.commit();
    qp.recv.post(0, pd.buffer(1)?)?;
    cq.arm();
    _ = (qp.query(), cq.poll(), channel.next_event(Duration::ZERO));
    _ = context.async_events().next(Duration::ZERO);
    let srq = pd.create_srq(depth, 1)?;
    srq.post(0, pd.buffer(1)?)?;
    _ = (srq.set_limit(1), srq.limit());
    pd.create_ah(&context.route_to(itself.gid)?)?;
    pd.create_qp::<Ud>(&config)?.activate(1)
}

pub fn run(wishes: Wishes, steps: Vec<Step>) {
    let abi = ["1", "1", "6", "7", "8"][usize::from(wishes.abi % 5)];
    let (cqe_size, max_cq_depth, mode) = (32, 0xf_ffff, wishes.variable.into());
    let chip_id0 = [0x16d7, 0x1750, 0x1760][usize::from(wishes.chip % 3)];
    // Release 238 of Broadcom's driver sets bit 63.
    let comp_mask = u64::from(wishes.offers).rotate_right(1);
    let linux = driver::ContextReply {
        cqe_size,
        max_cq_depth,
        comp_mask,
        chip_id0,
        mode,
        ..Default::default()
    };
    let broadcom = vendor::ContextReply {
        cqe_size,
        max_cq_depth,
        comp_mask,
        chip_id0,
        mode,
        ..Default::default()
    };
    let kernel = Kernel {
        steps: Arc::new(Mutex::new(steps.into())),
        abi,
        context: if abi == "1" { linux.as_bytes() } else { broadcom.as_bytes() }.into(),
        file: Arc::new(io::pipe().unwrap().0),
    };
    let devices = Device::list_on(Arc::new(kernel)).unwrap_or_default();
    for context in devices.iter().flat_map(Device::open) {
        _ = exercise(&context, &wishes).map_err(|error| error.to_string());
    }
}
