//! WQE builders, and the PSN and MSN entries that go with them.

pub mod header;
pub mod payload;
pub mod retransmit;
