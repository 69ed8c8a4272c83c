//! Queue pairs: they join their rings and the memory keys to the transport.

mod config;
mod queue_pair;
mod receive;
mod resources;
mod send;

pub use config::{QpAttributes, QpConfig, QpState, QpType};
pub use queue_pair::Qp;
pub use receive::Receives;
pub use resources::{AddressHandle, Resources};
