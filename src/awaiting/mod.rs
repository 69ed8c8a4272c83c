//! Futures for tokio: the blocking waits' twins, and queues whose requests can each be awaited.

mod completion_queue;
mod dispatcher;
mod inbox;
mod queue_pair;
mod unclaimed;
mod waits;

pub use completion_queue::AsyncCompletionQueue;
pub use queue_pair::{AsyncQueuePair, AsyncRecvQueue, AsyncSendQueue, CompletionFuture};
