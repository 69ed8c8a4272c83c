//! Send and receive rings, their shadow queues and their doorbells.

pub mod barrier;
pub mod control;
pub mod doorbell;
pub mod lock;
pub mod memory;
pub mod pacing;
pub mod push;
pub mod recv;
pub mod send;
pub mod shadow;
pub mod size;
