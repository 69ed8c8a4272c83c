//! Connections by socket address, through the kernel's connection manager.

mod connection;
mod handshake;
mod listener;

pub use connection::Connection;
pub use listener::{ConnectRequest, Listener};

#[cfg(feature = "tokio")]
pub(crate) use handshake::Handshake;
