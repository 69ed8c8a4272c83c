//! What the shadow queue, the mailbox and the spin lock are built from.
//!
//! The crate `bnxt-re-loom` compiles those three files with a model checker's types in place of these.

pub use std::cell::UnsafeCell;
pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
pub use std::thread::yield_now;

pub use parking_lot::Mutex;
