//! A model of the Broadcom bnxt_re NIC, as its kernel driver and user space see it.
//!
//! It is the part that `bnxt-re-sim` and `bnxt-re pci` share, and its interface changes with
//! theirs. It has no thread, clock, socket or `unsafe` code. A front end gives a [`Nic`]:
//!
//! | In | Out |
//! |---|---|
//! | firmware commands, such as [`Nic::create_qp`] | their results |
//! | doorbells, by page: [`Nic::ring`] | notifications and errors: [`Nic::next_event`] |
//! | packets: [`Nic::receive`] | frames, on a [`Link`]: [`Nic::transmit`] |
//! | the time: [`Nic::expire`] | [`Nic::deadline`] |
//!
//! Rings and memory regions are reached through [`Dma`]. Nothing that they hold is trusted.
#![forbid(unsafe_code)]

mod chip;
mod counters;
mod dma;
mod doorbells;
mod event;
mod firmware;
mod hsi;
mod mr;
mod nic;
mod port;
mod qp;
mod queue;
mod scheduler;
mod testing;
#[cfg(test)]
mod tests;
mod transport;
pub mod wire;

pub use chip::{Chip, Config, limits};
pub use counters::Counters;
pub use dma::Dma;
pub use doorbells::KERNEL_DPI;
pub use event::{Entry, Event, Fault, QpError};
pub use firmware::{CqConfig, Error, QpChange, RecvConfig, SqConfig, SrqConfig};
pub use mr::{Access, Mr};
pub use nic::Nic;
pub use port::{Full, Link};
pub use qp::{QpAttributes, QpConfig, QpState, QpType};
pub use queue::TableFormat;
pub use testing::Side;
pub use transport::SendError;
