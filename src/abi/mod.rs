//! Kernel and hardware layouts, and what a context learns from the kernel.

#[macro_use]
mod layout;

pub mod access;
pub mod capabilities;
pub mod driver;
pub mod hardware;
pub mod ioctl;
pub mod libibverbs;
pub mod outcome;
pub mod qp_state;
pub mod rdma_cm;
pub mod uverbs;
pub mod vendor;
