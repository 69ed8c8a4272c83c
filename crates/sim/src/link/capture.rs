//! Frames written to a pcap file, which several processes may share.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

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

/// A pcap file that frames are appended to.
#[derive(Clone, Debug)]
pub struct Capture {
    file: Arc<Reserved<File>>,
    id: u64,
}

impl Capture {
    /// Starts an empty capture at `path`, in place of any file there.
    pub fn create(path: &Path) -> io::Result<Self> {
        let header = [MAGIC_NANOSECONDS, VERSION_2_4, 0, 0, SNAPSHOT_LENGTH, LINKTYPE_RAW_IP];
        std::fs::write(path, header.map(u32::to_le_bytes).as_flattened())?;
        Self::append(path)
    }

    /// Adds to a capture that [`create`](Self::create) started, perhaps in another process.
    pub fn append(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).open(path)?;
        let metadata = file.metadata()?;
        let id = metadata.dev().rotate_left(u32::BITS) ^ metadata.ino();
        Ok(Self { file: Arc::new(Reserved::new(file)), id })
    }

    /// The same for every capture to one file.
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn record(&self, frame: &[u8]) {
        let Some((covered, _)) = frame.split_last_chunk::<ICRC_BYTES>() else {
            return;
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = frame.len() as u32;
        let header = [now.as_secs() as u32, now.subsec_nanos(), length, length];
        let header = header.map(u32::to_le_bytes);
        // One write, so that the records of several processes never mix.
        let record = [header.as_flattened(), covered, &icrc(covered).to_le_bytes()].concat();
        if let Err(error) = (&**self.file).write_all(&record) {
            static TOLD: AtomicBool = AtomicBool::new(false);
            warn_once(&TOLD, format_args!("packets are missing from the capture: {error}"));
        }
    }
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
