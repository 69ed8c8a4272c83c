//! A software bnxt_re adapter: a model of the kernel driver and the NIC.
//!
//! It stands behind the same commands, rings, doorbells and event files as the real device, and
//! moves real data as RoCE v2 packets that never leave the machine.

mod adapter;
#[doc(hidden)]
pub mod cm;
mod cm_file;
mod controls;
mod counters;
mod device;
mod dmabuf;
mod engine;
mod environment;
mod function;
mod gid;
#[doc(hidden)]
pub mod gsi;
mod host;
mod kernel;
#[doc(hidden)]
pub mod link;
mod log;
mod memory;
mod model;
mod netdev;
mod netlink;
mod nldev;
mod os;
mod page;
mod profile;
mod qp1;
#[doc(hidden)]
pub mod reserved;
#[cfg(target_arch = "x86_64")]
#[doc(hidden)]
pub mod store;
mod summary;
#[doc(hidden)]
pub mod testing;
mod violation;

pub use adapter::{Adapter, Builder};
#[doc(hidden)]
pub use bnxt_re_nic::Side;
pub use controls::Controls;
#[doc(hidden)]
pub use controls::Trace;
#[doc(hidden)]
pub use counters::is_counter_name;
#[doc(hidden)]
pub use environment::Environment;
#[doc(hidden)]
pub use kernel::{Sysfs, SysfsEntry};
#[doc(hidden)]
pub use log::Traced;
#[doc(hidden)]
pub use model::{DESCRIPTION, PCI_BUS};
#[doc(hidden)]
pub use os::uncancellable;
pub use profile::Profile;
#[doc(hidden)]
pub use summary::Summary;
pub use violation::{Violation, ViolationKind};
