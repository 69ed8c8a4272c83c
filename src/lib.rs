//! A user-space RDMA provider for Broadcom bnxt_re adapters.

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
pub mod kernel;
