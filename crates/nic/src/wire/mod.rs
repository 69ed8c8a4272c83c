//! RoCE v2 packets: IP, UDP, the InfiniBand transport headers, payload, padding and ICRC.
#![expect(missing_docs, reason = "fields have the specification's names")]

mod body;
mod cursor;
mod ip;
mod packet;
#[cfg(test)]
mod tests;

pub use body::{Ack, Atomic, Body, ImmOrInv, MASK_24, Nak, Segment, Sge, Syndrome};
pub use ip::{GRH_BYTES, Route, is_ipv4, udp_source_port};
pub use packet::{DEFAULT_PKEY, Headers, MAX_MTU, Packet};
