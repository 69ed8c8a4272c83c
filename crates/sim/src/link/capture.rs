//! Frames written to a pcap file or a FIFO, which several processes may share.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};
use std::{process, thread};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd, ioctl_fionread};
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};

use crate::log::warn_once;
use crate::reserved::Reserved;

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const VERSION_2_4: u32 = 4 << 16 | 2;
const SNAPSHOT_LENGTH: u32 = 65535;
const LINKTYPE_RAW_IP: u32 = 101;

const ICRC_BYTES: usize = 4;
/// The ICRC starts with ones in place of InfiniBand's local route header.
const ABSENT_LRH: [u8; 8] = [0xff; 8];
/// Bytes that routers may change, which the ICRC counts as ones: type of service, time to live,
/// the IP and UDP checksums, and the BTH's congestion byte.
const VARIANT_IPV4: [usize; 7] = [1, 8, 10, 11, 26, 27, 32];
/// Likewise the traffic class, flow label, hop limit, UDP checksum and congestion byte.
const VARIANT_IPV6: [usize; 7] = [1, 2, 3, 7, 46, 47, 52];

/// The most that Linux lets any user's pipe hold.
const PIPE_BYTES: usize = 1 << 20;
/// How long a pipe's reader may hold the adapter up. Peers' QPs time out if that is much longer.
const READER_PATIENCE: Duration = Duration::from_millis(100);
/// Above the numbers that shells and programs pick for `dup2`.
const HELD_DESCRIPTOR: RawFd = 200;

/// A pcap file or a pipe that frames are appended to.
#[derive(Clone, Debug)]
pub struct Capture {
    file: Arc<Reserved<File>>,
    id: u64,
    /// For a pipe: whether its reader has fallen behind, or left.
    reader_is_late: Option<Arc<AtomicBool>>,
}

impl Capture {
    /// Starts an empty capture at `path`, in place of any file there. For a FIFO, it waits for a
    /// reader.
    pub fn create(path: &Path) -> io::Result<Self> {
        let header = [MAGIC_NANOSECONDS, VERSION_2_4, 0, 0, SNAPSHOT_LENGTH, LINKTYPE_RAW_IP];
        let first = File::create(path)?;
        let capture = Self::append(path)?;
        (&first).write_all(header.map(u32::to_le_bytes).as_flattened())?;
        Ok(capture)
    }

    /// As [`create`](Self::create), for the programs that this process is about to start. Gives
    /// the path at which they find it, whatever their working directory and descriptors.
    pub fn start(path: &Path) -> io::Result<PathBuf> {
        let capture = Self::create(path)?;
        if capture.reader_is_late.is_none() {
            return path.canonicalize();
        }
        _ = fcntl_setpipe_size(&**capture.file, PIPE_BYTES);
        // The reader sees the end once no writer is left, so this copy outlasts `exec`.
        let copy = |lowest| fcntl_dupfd_cloexec(&**capture.file, lowest);
        let held = copy(HELD_DESCRIPTOR).or_else(|_| copy(0))?;
        fcntl_setfd(&held, FdFlags::empty())?;
        let held = held.into_raw_fd();
        // A shell's `>(command)` has no name but its descriptor's.
        Ok(path
            .canonicalize()
            .unwrap_or_else(|_| format!("/proc/{}/fd/{held}", process::id()).into()))
    }

    /// Adds to a capture that another process has started. If that has gone, it says so.
    pub fn join(path: &Path) -> Option<Self> {
        let explain = |error: &_| explain_gap(format_args!("{}: {error}", path.display()));
        Self::append(path).inspect_err(explain).ok()
    }

    /// Adds to a capture that [`create`](Self::create) started, perhaps in another process.
    pub fn append(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        let is_pipe = metadata.file_type().is_fifo();
        // A pipe that is open for reading too opens at once, and never gives the program SIGPIPE.
        let file = File::options().append(true).read(is_pipe).open(path)?;
        Ok(Self {
            file: Arc::new(Reserved::new(file)),
            id: metadata.dev().rotate_left(u32::BITS) ^ metadata.ino(),
            reader_is_late: is_pipe.then(Arc::default),
        })
    }

    /// The same for every capture to one file.
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// Adds a RoCE packet, given from its IP header on.
    #[doc(hidden)]
    pub fn record(&self, frame: &[u8]) {
        let Some((covered, _)) = frame.split_last_chunk::<ICRC_BYTES>() else {
            return;
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = frame.len() as u32;
        let header = [now.as_secs() as u32, now.subsec_nanos(), length, length];
        let header = header.map(u32::to_le_bytes);
        // One write, so that the records of several processes never mix.
        let record = [header.as_flattened(), covered, &icrc(covered).to_le_bytes()].concat();
        let outcome = match &self.reader_is_late {
            Some(is_late) => write_to_pipe(&self.file, &record, is_late),
            None => (&**self.file).write_all(&record),
        };
        outcome.unwrap_or_else(explain_gap);
    }
}

fn explain_gap(why: impl Display) {
    static TOLD: AtomicBool = AtomicBool::new(false);
    warn_once(&TOLD, format_args!("packets are missing from the capture: {why}"));
}

/// Writes all of `record` or none. A pipe would mix records of more than a page, hence the lock.
fn write_to_pipe(mut pipe: &File, record: &[u8], reader_is_late: &AtomicBool) -> io::Result<()> {
    let start = Instant::now();
    while !(has_room(pipe)? && pipe.try_lock().is_ok()) {
        if reader_is_late.load(Relaxed) || start.elapsed() > READER_PATIENCE {
            reader_is_late.store(true, Relaxed);
            return Err(io::Error::other("its reader has left, or does not keep up"));
        }
        thread::sleep(Duration::from_micros(100));
    }
    reader_is_late.store(false, Relaxed);
    pipe.write_all(record).and(pipe.unlock())
}

/// A pipe's pages may be only half used, and other processes may write at the same moment.
fn has_room(pipe: &File) -> io::Result<bool> {
    Ok(ioctl_fionread(pipe)? as usize <= fcntl_getpipe_size(pipe)? / 4)
}

/// The invariant CRC of a RoCE v2 packet, given from its IP header to its padding.
fn icrc(packet: &[u8]) -> u32 {
    let mut masked = packet.to_vec();
    let variant = match masked.first_mut() {
        Some(first) if *first >> 4 == 6 => {
            *first |= 0x0f;
            VARIANT_IPV6
        }
        _ => VARIANT_IPV4,
    };
    for offset in variant.into_iter().filter(|&offset| offset < packet.len()) {
        masked[offset] = 0xff;
    }
    let mut crc = crc32fast::Hasher::new();
    crc.update(&ABSENT_LRH);
    crc.update(&masked);
    crc.finalize()
}
