//! The real mailbox, with links that are bare shadow queues.

mod hand_offs;
#[path = "../../../../src/cq/mailbox.rs"]
mod mailbox;

mod link {
    pub use crate::queue::shadow::{Consumer as RecvLink, Consumer as SendLink};

    pub struct Handle;
}
