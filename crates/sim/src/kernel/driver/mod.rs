//! The bnxt_re driver: it turns verbs into firmware commands, and the NIC's events into verbs'.
//!
//! What depends on the driver's ABI, which is the structs, the mmap offsets and the sizing of
//! rings, is behind the trait [`Abi`]. The module `upstream` has that of Linux's own driver.

mod abi;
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

pub use abi::Abi;
pub use device::{AsyncEvent, Call, Driver, Element, Notice};
pub use model::Model;
pub use pages::Granted;
pub use queues::QpParents;
pub use state_table::Mask;
pub use ucontext::{ContextId, Ucontext};
pub use upstream::Upstream;
