//! The installed libibverbs, used as a C program uses it.
//!
//! That happens in a child process, since the library loads every provider, speaks on standard
//! error, and may crash or hang. The child frees nothing that it does not mean to test.
#![expect(unsafe_code, reason = "calls libibverbs")]

pub mod child;
mod device;
mod queue_pair;

pub use device::{Device, Libibverbs};
pub use queue_pair::QueuePair;
