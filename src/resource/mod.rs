//! Kernel objects joined to their rings. The Rust API and the C provider are both built on these.
//!
//! A child keeps its parents alive, and an object is destroyed in the kernel before its memory is
//! freed. `T` is what a request holds until it retires.

pub mod context;
pub mod cq;
pub mod qp;
pub mod qp_control;
pub mod srq;
mod wake;
