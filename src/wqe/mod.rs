//! WQE builders, and the PSN and MSN entries that go with them.

pub mod operation;
pub mod payload;
pub mod retransmit;
