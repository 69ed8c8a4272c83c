//! Kernel and hardware layouts, and what a context learns from the kernel.

#[macro_use]
mod layout;

pub mod driver;
pub mod ioctl;
pub mod rdma_cm;
pub mod uverbs;
