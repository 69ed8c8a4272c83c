//! The real commands, with work queues that are bare shadow queues.

#[path = "../../../../src/cq/commands.rs"]
mod commands;
mod hand_offs;

mod work_queue {
    pub type SendQueue<T> = crate::queue::shadow::Consumer<u64, T>;
    pub type RecvQueue<T> = SendQueue<T>;

    pub struct QpHandle;
}
