//! The bnxt_re driver: it turns verbs into firmware commands, and the NIC's events into verbs'.
//!
//! What depends on the driver's ABI, which is the structs, the mmap offsets and the sizing of
//! rings, is behind the trait [`Abi`]. The module `upstream` has that of Linux's own driver, and
//! `vendor` those of Broadcom's.

mod abi;
mod copies;
mod device;
mod model;
mod modify_qp;
mod mr;
mod pages;
mod query;
mod queues;
mod state_table;
mod ucontext;
mod upstream;
mod vendor;

pub use abi::Abi;
pub use device::{AsyncEvent, Call, Driver, Notice};
pub use model::Model;
pub use pages::Granted;
pub use queues::QpParents;
pub use state_table::Mask;
pub use ucontext::{ContextId, Element, Ucontext};

/// The driver whose `abi_version` in sysfs is `version`.
pub fn abi(version: u32) -> &'static dyn Abi {
    match version {
        6 => &vendor::Vendor { version: 6 },
        7 => &vendor::Vendor { version: 7 },
        8 => &vendor::Vendor { version: 8 },
        _ => &upstream::Upstream,
    }
}
