//! Device discovery and commands to `/dev/infiniband`.

pub mod boundary;
pub(crate) mod call;
pub mod commands;
pub mod discovery;
pub mod events;
pub mod linux;
pub mod object;
pub mod pages;
pub mod rdma_cm;
mod readiness;
pub mod stderr;
pub mod uverbs;
