//! A user-space RDMA provider for Broadcom bnxt_re adapters. It talks to the kernel itself, with
//! no libibverbs.
//!
//! Start from [`Device::list`], or from the software adapter in the crate `bnxt-re-sim`. It drives no
//! other NIC.
//!
//! # Two layers on one ring
//!
//! In the safe layer a [`Buffer`] moves into its queue, and comes back with its [`Completion`].
//! An [`Arena`] makes buffers of the program's own memory. A [`FrozenBuffer`] goes to many peers at
//! once, and a peer writes a [`LentBuffer`] in place. Memory that peers may write at any time is an
//! [`ExposedMemory`], which never yields a slice.
//!
//! The raw layer (`post_raw`, [`Sge`], [`MemoryRegion`]) is `unsafe` and takes any registered memory.
//! Both layers can be used on the same queue.
//!
//! # Connections
//!
//! [`Context::listen`] and [`QueuePair::connect_to`] connect by socket address, as librdmacm does.
//!
//! # With tokio
//!
//! With the feature `tokio`, each wait for a completion or a connection has an `_async` twin, and
//! `Context::create_async_cq` makes a CQ whose QPs have a future for each request.
//!
//! # Threads
//!
//! [`SendQueue`], [`RecvQueue`] and [`CompletionQueue`] each have one owner, and each
//! may live on its own thread. So may a [`QueuePair`], which is the first two. Contexts,
//! domains, SRQs, channels and exposed memory can be shared.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("bnxt-re has device barriers for Linux on x86-64 and little-endian arm64 only");

// The hidden modules serve the other crates of this workspace, and may change in any release.
#[doc(hidden)]
pub mod abi;
#[cfg(feature = "tokio")]
mod awaiting;
mod connect;
#[doc(hidden)]
pub mod cq;
#[doc(hidden)]
pub mod driver;
mod error;
#[doc(hidden)]
pub mod kernel;
#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod resource;
mod sync;
mod verbs;
#[doc(hidden)]
pub mod wqe;

#[cfg(feature = "tokio")]
pub use self::awaiting::{
    AsyncCompletionQueue, AsyncQueuePair, AsyncRecvQueue, AsyncSendQueue, CompletionFuture,
};
#[doc(inline)]
pub use self::{
    abi::access::Access,
    abi::capabilities::{Chip, WqeMode},
    abi::outcome::{Opcode, Status},
    abi::qp_state::{Mtu, QpState},
    connect::{ConnectRequest, Connection, Listener},
    error::{Error, Refused, Result},
    kernel::discovery::GidEntry,
    queue::size::{Limits, QpCapacity},
    verbs::*,
    wqe::header::Remote,
    wqe::payload::Sge,
};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
