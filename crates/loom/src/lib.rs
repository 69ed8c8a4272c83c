//! Model checks of the hand-offs between poster, poller and destroyer.
//!
//! The provider's own shadow queue, commands and biased lock are compiled here on loom's atomics
//! and cells. Loom then tries every interleaving, and every stale value that a weakly ordered processor
//! may read. An atomic stands in for the device and its rings.
#![cfg(test)]
#![expect(unsafe_code, reason = "drives the shadow queue")]
#![expect(dead_code, reason = "the provider's files have more than the models use")]

mod cq;
mod locking;
mod posting;
#[path = "../../../src/queue"]
mod queue {
    pub mod lock;
    pub mod shadow;

    pub mod control {
        pub struct Stopped<Queue>(pub Queue);
    }
}
mod sync;
