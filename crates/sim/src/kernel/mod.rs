//! The kernel: Linux's uverbs core, and the bnxt_re driver that gives the NIC its commands.

mod driver;
mod errno;
mod release;
mod sysfs;
mod udata;
mod uverbs;

pub use driver::{AsyncEvent, ContextId, Element, Model};
pub use errno::Errno;
pub use sysfs::{Sysfs, SysfsEntry};
pub use uverbs::{EventFiles, InFlight, Kernel};
