//! A bnxt_re adapter as a PCI function for QEMU, on which Linux's own bnxt_en and bnxt_re run.
//!
//! The RDMA work is `bnxt-re-nic`'s. This crate is what lies between that and a driver: the BARs,
//! the two firmware interfaces, interrupts, page tables and Ethernet. The guest is not trusted.
#![forbid(unsafe_code)]

mod cable;
mod chip;
mod config;
mod copies;
mod device;
mod doorbell;
mod ethernet;
mod explain;
mod function;
mod hwrm;
mod layout;
mod memory;
mod pbl;
mod port;
mod rcfw;
mod rings;
mod server;
#[doc(hidden)]
pub mod testing;

use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use anyhow::Result;
use cable::Cable;
pub use chip::Chip;
use device::Device;
#[doc(hidden)]
pub use function::Function;
pub use function::Tap;
#[doc(hidden)]
pub use memory::Memory;

/// A locally administered address, and the one that the in-process adapter has.
const MAC: [u8; 6] = [0x02, 0x14, 0xe4, 0x00, 0x00, 0x01];

/// What kind of function to serve.
pub struct Options {
    /// The chip that it is.
    pub chip: Chip,
    /// The Unix socket at which it meets another function. With none, its link leads nowhere.
    pub link: Option<PathBuf>,
    /// The share of the frames that it sends which are lost.
    pub loss: f64,
    /// Decides which are lost.
    pub seed: u64,
    /// Is shown its RoCE packets.
    pub tap: Option<Tap>,
    /// Whether to say on standard error what the guest did wrong.
    pub explain: bool,
}

/// Serves one function to the QEMU that connects to `socket`, and returns when that has gone.
pub fn serve(socket: &Path, options: Options) -> Result<()> {
    let Options { chip, link, loss, seed, tap, explain } = options;
    let mut mac = MAC;
    if link.is_some() {
        // Two functions on one link must differ, and each has a socket of its own.
        let hash = crc32fast::hash(path::absolute(socket)?.as_os_str().as_bytes());
        mac[2..].copy_from_slice(&hash.to_be_bytes());
    }
    let memory = Memory::default();
    let mut function = Function::new(chip, &memory, mac, loss, seed);
    function.tap = tap;
    function.checks_copies = explain;
    let cable = link.as_deref().map(Cable::new).transpose()?;
    let mut device = Device { function, cable, interrupts: Default::default(), explain };
    device.receive()?;
    server::serve(socket, device, memory)
}
