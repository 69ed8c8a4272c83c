//! The rings in the host's memory, and how far the NIC has come in each.

mod cq;
mod index;
mod notifier;
mod retransmit;
mod rq;
mod sq;

pub use cq::Cq;
pub use index::check_index;
pub use retransmit::{Table, TableEntry, TableFormat};
pub use rq::{ReceiveQueue, ReceiveWqe, Srq};
pub use sq::{SendQueue, SendWqe};
