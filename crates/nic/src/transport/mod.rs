//! The reliable transport of RoCE, with no socket or clock inside.
//!
//! Packets and the time go in; packets and a deadline come out. Queues and memory are reached
//! through traits.

mod path;
mod requester;
mod responder;
#[cfg(test)]
mod tests;
mod timing;

pub use path::{Path, Wire, psn_add};
pub use requester::{Limits, Operation, PsnRange, Request, Requester, Requests, SendError};
pub use responder::{Message, Refusal, Responder, Target};
pub use timing::{ack_timeout, rnr_delay};
