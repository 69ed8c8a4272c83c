//! The commands that all RDMA drivers share, against the software adapter and real kernels.
//!
//! `cargo test` runs these against the adapter. `make test-kernel` runs the same, and the ignored
//! ones, against Soft-RoCE in a guest, and `make test-driver` runs them against Linux's bnxt_re.

mod arguments;
mod commands;
mod connections;
mod events;
mod session;
mod transitions;
