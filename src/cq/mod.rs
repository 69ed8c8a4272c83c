//! The completion queue: its ring, and the poller that turns CQEs into work completions.

mod backlog;
pub mod commands;
pub mod completion;
pub mod memory;
pub mod poller;
pub mod ring;
pub mod work_queue;
