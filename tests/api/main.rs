//! The Rust API, on the software adapter.
#![expect(unsafe_code, reason = "tests the raw layer, and makes system calls")]

mod support;

mod batches;
mod buffers;
mod completions;
mod datagrams;
mod driver_faults;
mod events;
mod faults;
mod flushes;
mod kernel;
mod lifecycle;
mod memory;
mod operations;
#[cfg(target_arch = "x86_64")]
mod plain_stores;
mod receives;
mod refusals;
mod resize;
mod sends;
mod shadow;
mod shared_memory;
mod sizes;
mod soak;
mod soundness;
