//! The shim that `bnxt-re run` preloads. It stands in for the C library's calls that reach the
//! kernel's RDMA subsystem, and serves them from the software adapter.
//!
//! Every other call goes straight on to the C library, with no lock or allocation. The adapter
//! starts only when a process first looks for an RDMA device.

mod controls;
mod descriptors;
mod exit;
mod exports;
mod glue;
mod interpose;
mod last_thread;
mod old_glibc;
mod process;
mod thread_sanitizer;
#[cfg(target_arch = "x86_64")]
mod trap;
mod tree;
