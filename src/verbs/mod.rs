//! The public API.
#![expect(clippy::result_large_err, reason = "a refusal hands its value back")]

mod arena;
mod attributes;
mod buffer;
mod completion;
mod completion_queue;
mod context;
mod device;
mod domain;
mod endpoint;
mod events;
mod exposed;
mod free_list;
mod lent;
#[cfg(doctest)]
mod misuse;
mod options;
mod queue_pair;
mod receive;
mod region;
mod request;
mod route;
mod send;
mod stage;

pub use arena::Arena;
pub use attributes::{QpAttributes, QpStatus};
pub use buffer::{Buffer, FrozenBuffer};
pub use completion::{Completion, Sender};
pub use completion_queue::{CompletionChannel, CompletionQueue};
pub use context::{Context, Port};
pub use device::Device;
pub use domain::ProtectionDomain;
pub use endpoint::Endpoint;
pub use events::{AsyncEvent, AsyncEvents};
pub use exposed::ExposedMemory;
pub use lent::LentBuffer;
pub use options::ConnectOptions;
pub use queue_pair::{QpConfig, QueuePair};
pub use receive::{RecvQueue, SharedRecvQueue};
pub use region::MemoryRegion;
pub use request::{Data, Rc, Request, Target, Transport, Ud};
pub use route::{AddressHandle, Route};
pub use send::{Batch, SendQueue};

pub(crate) use options::Resends;
