//! A software bnxt_re adapter: a model of the kernel driver and the NIC.

mod adapter;
#[doc(hidden)]
pub mod cm;
#[doc(hidden)]
pub mod link;
mod profile;
#[doc(hidden)]
pub mod services;
mod violation;

pub use adapter::{Adapter, Builder};
pub use profile::Profile;
pub use violation::{Violation, ViolationKind};
