//! The completion queue: its ring, and the poller that turns CQEs into retired requests.

pub mod link;
pub mod mailbox;
pub mod poller;
pub mod retired;
pub mod ring;
