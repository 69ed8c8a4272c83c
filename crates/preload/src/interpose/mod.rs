//! The C library's functions that the shim replaces.
//!
//! Variadic ones are declared with their longest argument list, which the calling conventions of
//! x86-64 and arm64 allow.
#![expect(unsafe_code, reason = "defines and calls C functions")]

mod files;
mod lifetime;
mod paths;
mod polling;
mod raw;
mod sockets;
