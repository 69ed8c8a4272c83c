//! Send and receive rings, their shadow queues and their doorbells.

pub mod barrier;
pub mod doorbell;
pub mod lock;
pub mod memory;
pub mod owner;
pub mod pacing;
pub mod push;
pub mod recv;
pub mod send;
pub mod shadow;
pub mod shared_recv;
pub mod size;
