//! The adapter at its byte-level boundary, with no provider in between.

mod kernel;
mod nic;
mod vendor;
