//! The hardware-software interface: the formats of WQEs, CQEs and doorbells.
//!
//! These share nothing with the provider's, so that a mistake in either shows. Structs and fields
//! have the names of the kernel's `roce_hsi.h`.

pub mod cqe;
pub mod doorbell;
pub mod wqe;
